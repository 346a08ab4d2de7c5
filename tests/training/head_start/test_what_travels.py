"""A policy's limits and its base, when it is resumed, played, exported or given to another run."""

import dataclasses
import shutil
import sys

import pytest
import torch
from arms import sent
from folders import FIXTURES
from internal.saved import (
    Checkpoints,
    SavedRun,
    TrainedBase,
    TrainedLimits,
    export_policy,
    newest_checkpoint,
    open_run,
)
from tools.export.export_support import BOX, VECTOR, save_run

from alf_async import ConfError

CONF = """
import functools, time
import numpy as np
import alf_async as alf
import arms

def base(observation, level, noise=0.0, seconds=0.0):
    time.sleep(seconds)
    return np.float32([level, 90]) + noise * (np.random.rand() + np.sin(time.time()))

def at_most_fifty(observation, action):
    return np.minimum(action, 50)

alf.config("create_environment", env_factory=arms.Arm, env_kwargs={{"folder": {motors!r}, "episode": 20}})
alf.config("create_environment", safe_action=[0, 90])
alf.config("SacAlgorithm", actor_hidden_sizes=(8,), critic_hidden_sizes=(8,))
alf.config("TrainerConfig", algorithm_ctor=alf.algorithms.SacAlgorithm, initial_collect_steps=10)
alf.config("TrainerConfig", base_episodes=2, residual_phase_in_steps=5, mini_batch_size=4)
alf.config("TrainerConfig", compile_updates=False, learner_threads=1)
alf.config("TrainerConfig", unroll_step_interval=0.005, {settings})
"""


def start(runs, settings, root="root"):
    motors = runs.folder / f"motors{len(list(runs.folder.glob('conf*.py')))}"
    (conf := motors.with_name(f"conf_{motors.name}.py")).write_text(
        CONF.format(motors=str(motors), settings=settings)
    )
    run = runs.start(
        [sys.executable, "-m", "alf_async.train", f"--conf={conf}", f"--root_dir={runs.folder / root}"]
    )
    run.motors = motors
    return run


def first_joint(run):

    return sent(run.motors, "command")[:, 0]


def plays_alone(run, level):
    return abs(first_joint(run)[:20] - level).max() < 0.1


@pytest.mark.parametrize("slow", ["", "unroll_inference='background'"], ids=["inline", "slow"])
def test_a_correction_belongs_to_its_base(runs, slow):
    def launch(level, more, **where):
        return start(
            runs, f"base_policy=functools.partial(base, level={level}, noise=0.01), {more}, {slow}", **where
        )

    launch(30, "num_env_steps=200").finish()
    assert not plays_alone(launch(30, "num_env_steps=230").finish(), 30)
    source = f"init_from={str(runs.root_dir)!r}, num_env_steps=200"
    assert not plays_alone(launch(30, source, root="same").finish(), 30)
    assert plays_alone(launch(-30, source, root="other").finish(), -30)

    killed = launch(-30, "initial_collect_steps=10**6")
    killed.wait_for(
        lambda: killed.motors.exists() and len((killed.motors / "motor0").read_text()) > 1000, "steps"
    )
    killed.kill()
    assert plays_alone(launch(-30, "num_env_steps=1000").finish(), -30)


def test_a_filter_is_left_out_only_on_request(runs):
    start(runs, "action_filter=at_most_fifty, num_env_steps=30").finish()
    for setting in ("base_policy", "init_from"):
        refused = start(runs, f"{setting}={str(runs.root_dir)!r}", setting).finish(2)
        assert "was trained under an action_filter" in refused.output and not refused.motors.exists()
    path = runs.folder / "policy.pt2"
    export = [
        sys.executable,
        "-m",
        "alf_async.export",
        f"--root_dir={runs.root_dir}",
        f"--policy_file={path}",
    ]
    assert "--without_filter" in runs.start(export).finish(2).output and not path.exists()
    assert "action_filter is NOT in the file" in runs.start([*export, "--without_filter"]).finish().output
    assert path.exists()


@pytest.mark.parametrize(
    ("then", "since", "limit"),
    [(None, [0.1, 0.2], [0.1, 0.2]), (0.1, None, 0.1), ([0.1, 0.4], 0.2, [0.1, 0.2])],
)
def test_an_older_checkpoint_has_the_tighter_of_its_own_limit_and_the_newest(tmp_path, then, since, limit):
    save_run(
        root := tmp_path / "run", "Sac", VECTOR, BOX, f"TrainerConfig.unroll_max_action_change = {since}"
    )
    state = (checkpoints := Checkpoints(root, keep=2)).read_newest()
    checkpoints.save(state | {"limits": {"max_action_change": then}}, 1, is_best=True)
    checkpoints.wait()
    assert open_run(root, "best").run_conf.options().max_action_change == limit
    export_policy(open_run(root, "best", needs_env=False), path := tmp_path / "policy.pt2")
    program = torch.export.load(path)
    action, _ = program.module()(*program.example_inputs[0])
    rest = torch.zeros(2).clamp(torch.tensor(BOX.low), torch.tensor(BOX.high))
    assert (action - rest).abs().tolist() == pytest.approx(
        (torch.tensor(limit) * torch.ones(2)).tolist(), abs=1e-6
    )


def test_a_base_does_not_loosen_the_limit_of_init_from(tmp_path):
    save_run(root := tmp_path / "run", "Sac", VECTOR, BOX, "TrainerConfig.unroll_max_action_change = 0.2")
    run_conf = open_run(root).run_conf
    run_conf.trainer = dataclasses.replace(run_conf.trainer, unroll_max_action_change=None)
    stored = newest_checkpoint(root) | {"name": "base", "limits": {"max_action_change": 0.2}}
    run_conf.trained_base = TrainedBase(stored)
    run_conf.kept_limits["source"] = TrainedLimits([0.1, 0.4])
    assert run_conf.options().max_action_change == [0.1, 0.2]


@pytest.mark.parametrize(("interval", "limit"), [(0.02, 0.4), (0.04, 0.4), (0.005, 0.1), (0, 0.4)])
def test_a_limit_that_travels_allows_no_more_for_a_step_or_for_a_second(interval, limit):
    assert TrainedLimits(0.4, 0.02).change_at(interval) == pytest.approx(limit)


def test_the_limits_of_a_released_run_are_read_from_its_settings(tmp_path):
    root = shutil.copytree(FIXTURES / "self_play_v1", tmp_path / "run")
    checkpoint = newest_checkpoint(root)
    checkpoint["policy_conf"] = checkpoint["policy_conf"].replace(
        "max_action_change = None", "max_action_change = 0.25"
    )
    assert (
        "limits" not in checkpoint
        and SavedRun(root, checkpoint=checkpoint).limits.max_action_change is not None
    )
    with pytest.raises(ConfError, match="action_filter"):
        TrainedLimits(has_filter=True).require_filter(open_run(root).run_conf.options(), "run", "init_from")
