"""Somebody else's run gives its weights, and runs its code only once it is trusted."""

import dataclasses
import os
import sys

import gymnasium as gym
import pytest
import torch
from commands import call
from folders import FIXTURES
from internal.config import Conf, ConfTexts
from internal.core import PlantDescription
from internal.saved import TrainedBase, Transfer, Trust, open_run, own_parts, text_without_code
from run_files import amend_checkpoint, newest_checkpoint, write_checkpoint
from tools.export.export_support import BOX, VECTOR, Dice
from training.head_start.test_other_runs import messages, started_from, trained  # noqa: F401

from alf_async import ConfError, configurable, create_algorithm
from alf_async.transformers import DataTransformer

SAC = "TrainerConfig.algorithm_ctor = @SacAlgorithm\n"
LIMITS = {"limits": {"step_interval": 0.0}}

gym.register("Rolling-v0", lambda: Dice(VECTOR, BOX))


def conf_of(path, text, *overrides):
    return Conf(str(path), overrides, ConfTexts({str(path): text}))


class Foreign:
    """A run whose saved conf leaves a mark when it is run."""

    def __init__(self, folder, **entries):
        self.root, self.mark = folder / "their run", folder / "mark"
        self.name, self.agent = str(self.root), trained(self.root, "Sac")
        self.conf = conf_of(
            folder / "theirs.py",
            f"import alf_async as alf\nopen({str(self.mark)!r}, 'w').close()\n"
            "alf.config('TrainerConfig', algorithm_ctor=alf.algorithms.SacAlgorithm)",
        )
        self.conf.save(self.root)
        amend_checkpoint(self.root, **entries)


USES = {
    "init_from": lambda run, trusted: Transfer(run.name, Trust(trusted)),
    "base_policy": lambda run, trusted: TrainedBase.read(run.name, Trust(trusted)),
    "export": lambda run, trusted: open_run(run.root, needs_env=False, trusted=trusted),
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_a_policy_of_built_in_parts_needs_no_trust(tmp_path, use):
    use(run := Foreign(tmp_path, policy_conf=SAC, **LIMITS), [])
    assert not run.mark.exists()


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_a_conf_that_alone_knows_the_limits_is_run_only_in_a_trusted_folder(tmp_path, use):
    run = Foreign(tmp_path)
    for trusted in ([], [""], [str(tmp_path / "their")]):
        with pytest.raises(
            ConfError, match=r"(?s)would have to be run.*(trusted_runs = |--trust ).*their run"
        ):
            use(run, trusted)
    assert not run.mark.exists()
    use(run, [str(tmp_path)])
    assert run.mark.exists()


def test_weights_that_fit_the_own_conf_are_taken_without_running_theirs(tmp_path):
    run = Foreign(tmp_path, **LIMITS)
    agent, is_whole = started_from(run.root, "Sac")
    assert is_whole and all(map(torch.equal, agent.parameters(), run.agent.parameters()))
    with pytest.raises(ConfError, match=r"not this conf's.*trusted_runs"):
        started_from(run.root, "Sac", lines="TrainerConfig.data_transformer_ctor = @ActionHistory")
    with pytest.raises(ConfError, match="to build its policy"):
        TrainedBase.read(run.name)
    assert not run.mark.exists()
    source = Transfer(run.name, Trust(run.name))
    assert source.fill(create_algorithm(VECTOR, BOX), PlantDescription(VECTOR, BOX)) and run.mark.exists()


@configurable
class Negating(DataTransformer):
    def transform_observation(self, observation):
        return -observation


@pytest.mark.parametrize("entries", [{"own_parts": ["Negating"]}, {}], ids=["listed", "released"])
def test_a_transformer_without_weights_is_not_dropped_in_silence(tmp_path, caplog, entries):
    line = f"import {__name__}\nTrainerConfig.data_transformer_ctor = [@Negating, @RewardClipping]"
    root = tmp_path / "theirs"
    assert own_parts(trained(root, "Sac", lines=line)) == ["Negating"]
    amend_checkpoint(root, policy_conf=None, **LIMITS, **entries)
    assert started_from(root, "Sac", lines=line)[1]
    with pytest.raises(ConfError, match=r"(?s)this conf lacks: Negating\. .*same parts.*trusted_runs"):
        started_from(root, "Sac")
    assert "lacks" not in caplog.text
    assert Transfer(str(root), Trust(str(root))).fill(
        create_algorithm(VECTOR, BOX), PlantDescription(VECTOR, BOX)
    )
    assert "this conf lacks: Negating." in caplog.text


def test_an_export_does_not_run_the_conf_of_a_base_that_the_checkpoint_holds(tmp_path):
    run = Foreign(tmp_path, **LIMITS)
    base = {"name": "base", "policy_conf": None, "conf": dataclasses.asdict(run.conf)}
    base["spaces_json"] = newest_checkpoint(run.root)["spaces_json"]
    amend_checkpoint(run.root, policy_conf=f"{SAC}TrainerConfig.base_policy = 'base'", trained_base=base)
    with pytest.raises(ConfError, match="to build its base_policy"):
        open_run(run.root, needs_env=False)
    assert not run.mark.exists()


@pytest.mark.parametrize(
    "line",
    [
        "import fakes",
        "include 'other.gin'",
        "SacAlgorithm.encoder_ctor = @not_built_in",
        "SacAlgorithm.encoder_ctor = {'a': [@create_environment()]}",
        "SacAlgorithm.gamma = @FrameStacker()",
        "SacAlgorithm.gamma = %of_the_users_conf",
    ],
)
def test_gin_counts_as_code_if_it_reaches_beyond_the_built_in_parts(tmp_path, line):
    assert text_without_code(conf_of("a.gin", f"G = 0.5\nSacAlgorithm.gamma = %G\n{SAC}"))
    assert text_without_code(conf_of("a.gin", SAC + line)) is None
    assert text_without_code(conf_of("a.gin", SAC, line)) is None
    with pytest.raises(ConfError, match="which no trainer writes"):
        TrainedBase.read(Foreign(tmp_path, policy_conf=SAC + line, **LIMITS).name)


def test_a_checkpoint_with_pickled_code_is_refused(tmp_path):
    class Marking:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "mark"),)

    write_checkpoint(tmp_path / "policy.pt", {"agent": Marking()})
    with pytest.raises(ConfError, match="more than tensors and plain values"):
        Transfer(str(tmp_path / "policy.pt"))
    assert not (tmp_path / "mark").exists()


@pytest.mark.parametrize(
    ("name", "interval"), [("runs_v1/qualified", 0.01), ("runs_v1/ppo", 0), ("xqc_v1", 0)]
)
def test_a_released_run_gives_its_rate_and_needs_no_trust(name, interval):
    folder = str(FIXTURES / name)
    assert Transfer(folder).plant.step_interval == interval
    assert TrainedBase.read(folder).stored["conf"] is None


def test_train_refuses_before_the_env_opens_and_prints_the_setting_that_helps(runs):
    run = Foreign(runs.folder, **LIMITS)
    (runs.folder / "own.gin").write_text(
        f"{SAC}create_environment.env_name = 'training.head_start.test_foreign_runs:Rolling-v0'\n"
        f"TrainerConfig.base_policy = {run.name!r}\nTrainerConfig.num_env_steps = 10\n"
        "TrainerConfig.async_unroll = False\n"
    )
    train = [sys.executable, "-m", "alf_async.train", "--conf=own.gin", "--root_dir=root"]
    refusal = runs.start(train).finish(2).output
    assert not run.mark.exists()
    setting = next(line.strip() for line in refusal.splitlines() if "trusted_runs = " in line)
    assert "Running the conf" in runs.start([*train, f"--conf_param={setting}"]).finish().output
    assert run.mark.exists()


def test_export_takes_the_folder_as_a_flag(tmp_path):
    run, path = Foreign(tmp_path, **LIMITS), tmp_path / "policy.pt2"
    call("export", root_dir=run.root, policy_file=path, trust=run.root)
    assert path.exists() and run.mark.exists()
