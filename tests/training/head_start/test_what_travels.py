"""A policy's limits and its base, when it is resumed, played, exported or given to another run."""

import shutil
import signal
import sys
from functools import partial

import numpy as np
import pytest
import torch
from arms import Arm, sent
from commands import Runs, export_policy
from folders import FIXTURES
from internal.saved import open_run
from run_files import amend_checkpoint, newest_checkpoint, write_checkpoint
from teams import noted
from tools.export.export_support import BOX, VECTOR, save_run

from alf_async import AsyncUnroller, ConfError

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


class Idle(torch.nn.Module):
    def forward(self, observation):
        return torch.zeros(1, 2)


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

    def moving(run, steps):
        motor = run.motors / "motor0"
        return run.wait_for(lambda: motor.exists() and motor.read_text().count("\n") > steps, "steps")

    launch(30, "num_env_steps=120").finish()
    assert not plays_alone(launch(30, "num_env_steps=140").finish(), 30)
    source = f"init_from={str(runs.root_dir)!r}, num_env_steps=100"  # A base plays a fifth of it alone.
    assert not plays_alone(launch(30, source, root="same").finish(), 30)
    assert plays_alone(launch(-30, source, root="other").finish(), -30)

    moving(launch(-30, "initial_collect_steps=10**6"), 5).kill()
    resumed = moving(launch(-30, "num_env_steps=10**6"), 25)
    assert plays_alone(resumed.signal(signal.SIGINT).finish(130), -30)


def test_a_filter_is_left_out_only_on_request(runs):
    start(runs, "action_filter=at_most_fifty, num_env_steps=30").finish()
    for setting in ("base_policy", "init_from"):
        refused = start(runs, f"{setting}={str(runs.root_dir)!r}", setting).finish(2)
        assert "was trained under an action_filter" in refused.output and not refused.motors.exists()
    path = runs.folder / "policy.pt2"
    with pytest.raises(ConfError, match="--without_filter"):
        export_policy(runs.root_dir, path)
    assert not path.exists()
    assert "action_filter is NOT in the file" in export_policy(runs.root_dir, path, without_filter=True)
    assert path.exists()


@pytest.mark.parametrize(
    ("then", "since", "limit"),
    [(None, [0.1, 0.2], [0.1, 0.2]), (0.1, None, 0.1), ([0.1, 0.4], 0.2, [0.1, 0.2])],
)
def test_an_older_checkpoint_has_the_tighter_of_its_own_limit_and_the_newest(tmp_path, then, since, limit):
    save_run(
        root := tmp_path / "run", "Sac", VECTOR, BOX, f"TrainerConfig.unroll_max_action_change = {since}"
    )
    best = newest_checkpoint(root) | {"limits": {"max_action_change": then}}
    write_checkpoint(root / "checkpoints/best.pt", best)
    assert open_run(root, "best").run_conf.options().max_action_change == limit
    export_policy(root, path := tmp_path / "policy.pt2", checkpoint_step="best")
    program = torch.export.load(path)
    action, _ = program.module()(*program.example_inputs[0])
    rest = torch.zeros(2).clamp(torch.tensor(BOX.low), torch.tensor(BOX.high))
    assert (action - rest).abs().tolist() == pytest.approx(
        (torch.tensor(limit) * torch.ones(2)).tolist(), abs=1e-6
    )


@pytest.fixture(scope="module")
def limited(tmp_path_factory):
    """A run at 200 Hz, whose joints were allowed 0.2 a step. Its actor now pushes both as hard as it may."""
    runs = Runs(tmp_path_factory.mktemp("limited"))
    start(runs, "unroll_max_action_change=0.2, num_env_steps=20").finish()
    weights = newest_checkpoint(runs.root_dir)["agent"]
    [*_, bias] = (key for key in weights if ".actor." in key and key.endswith("bias"))
    weights[bias][:2] = 1e3
    amend_checkpoint(runs.root_dir, agent=weights)
    return runs.root_dir


def largest_changes(run):
    return np.abs(np.diff(sent(run.motors, "command")[:5], axis=0)).max(axis=0).tolist()


def test_a_base_does_not_loosen_the_limit_of_init_from(limited, runs):
    base = f"base_policy={str(limited)!r}, num_env_steps=50"
    start(runs, f"{base}, unroll_max_action_change=[0.1, 0.4]", "source").finish()
    run = start(runs, f"{base}, init_from={str(runs.folder / 'source')!r}").finish()
    assert largest_changes(run) == pytest.approx([0.1, 0.2], rel=1e-3)


# The cold unroller shows that the plain API imports all that a trained base is built from.
@pytest.mark.parametrize(
    ("interval", "limit"),
    [pytest.param(0.005, 0.2, marks=pytest.mark.cold), (0.01, 0.2), (0.00125, 0.05), (0, 0.2)],
)
def test_a_limit_that_travels_allows_no_more_for_a_step_or_for_a_second(limited, tmp_path, interval, limit):
    options = {"base_policy": str(limited), "residual_scale": 0, "safe_action": [0, 90], "max_env_steps": 5}
    with AsyncUnroller(partial(Arm, tmp_path), Idle, step_interval=interval, **options) as unroller:
        unroller.update_parameter(Idle())
        unroller.gather_transitions(5)
    assert np.diff(sent(tmp_path, "command")[:5], axis=0) == pytest.approx(np.full((4, 2), limit), rel=1e-3)


def test_the_limits_of_a_released_run_are_read_from_its_settings(runs):
    root, log = shutil.copytree(FIXTURES / "self_play_v1", runs.root_dir), runs.folder / "log"
    checkpoint = newest_checkpoint(root)
    assert "limits" not in checkpoint
    conf = checkpoint["policy_conf"].replace("max_action_change = None", "max_action_change = 0.25")
    amend_checkpoint(root, policy_conf=conf)
    flags = [f"--root_dir={root}", f"--conf_param=create_environment.env_kwargs={ {'log': str(log)} }"]
    runs.start([sys.executable, "-m", "alf_async.play", "--num_episodes=1", *flags]).finish()
    commands = np.array([list(each.values()) for each in noted(log, "step")[:5]])
    assert np.abs(np.diff(commands, axis=0, prepend=0)).max() == pytest.approx(0.25)


def test_a_resume_needs_the_filter_of_the_run_that_it_began_from(limited, runs):
    source = shutil.copytree(limited, runs.folder / "source")
    amend_checkpoint(source, limits=newest_checkpoint(source)["limits"] | {"has_filter": True})
    start(runs, f"init_from={str(source)!r}, action_filter=at_most_fifty, num_env_steps=5").finish()
    refused = start(runs, "num_env_steps=10").finish(2)
    assert "was trained under an action_filter" in refused.output and not refused.motors.exists()
