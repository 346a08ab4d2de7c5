"""`python -m alf_async.train`, from the outside."""

import os
import pty
import signal
import subprocess
import sys

import numpy as np
import pytest
from run_files import stored_rows
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

PYTHON_CONF = """
import gymnasium as gym
import numpy as np

import alf_async as alf
from alf_async.algorithms import SacAlgorithm


class Bandit(gym.Env):
    observation_space = action_space = gym.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        return np.zeros(1), {}

    def step(self, action):
        return np.zeros(1), np.array([self.pay]), True, False, {}


def make(pay):
    Bandit.pay = pay
    return Bandit()


alf.config("create_environment", env_factory=make, env_kwargs={"pay": 1}, wrappers=[lambda env: env])
alf.config("TrainerConfig", algorithm_ctor=SacAlgorithm, async_unroll=True, num_env_steps=60)
alf.config("TrainerConfig", initial_collect_steps=10, unroll_length=8, mini_batch_size=8)
"""


def test_a_run_shows_and_keeps_all_it_should(runs):
    run = runs.train(num_env_steps=400, env={"fault": "print@5"}, evaluate=True, num_eval_episodes=3).finish()
    summary, (trainer_env, evaluator_env) = run.summary, run.log.entries("open")
    assert len({run.process.pid, trainer_env[1], evaluator_env[1]}) == 3
    assert sum(entry[1] == trainer_env[1] for entry in run.log.entries("step")) == 400
    assert (summary["env_steps"], summary["replay_steps"], summary["dropped_steps"]) == (400, 400, 0)
    assert (summary["status"], summary["episodes"]) == ("done", 8)
    assert summary["eval_return"] == 50 * summary["updates"] > 0
    run.log.assert_stopped_safely()

    log = (run.root_dir / "train.log").read_text()
    for words in ["of 200 Hz", "p99 lateness", "policy lag", "time left", "[unroller] the motor is", "Done."]:
        assert words in run.output
        assert words in log
    assert "\x1b" not in run.output

    events = EventAccumulator(str(run.root_dir), {"histograms": 0}).Reload()
    assert events.Scalars("return/mean")[-1].value == pytest.approx(summary["mean_return"])
    assert set(events.Tags()["scalars"]) >= {
        *(f"{name}/{figure}" for name in ("return", "length") for figure in ("mean", "min", "max", "best")),
        *(
            f"{name}/{process}"
            for name in ("memory_mb", "gpu_memory_mb")
            for process in ("trainer", "unroller_0")
        ),
        *("train/count", "timing/rate_hz", "timing/policy_lag", "eval_return/mean"),
    }
    assert sum(event.histogram_value.num for event in events.Histograms("timing/lateness_us")) == 400


def test_the_time_left_leaves_out_a_slow_start(runs):
    run = runs.train(num_env_steps=200_000, env={"fault": "slow@reset", "episode": 10**6})
    summary = runs.root_dir / "summary.json"
    run.wait_for(lambda: summary.exists() and run.summary["seconds_left"], "an estimate")
    assert run.summary["seconds_left"] == pytest.approx(200_000 / 200, rel=0.5)


def test_sync_mode_steps_once_per_update_in_the_trainers_process(runs):
    run = runs.train(async_unroll=False, unroll_step_interval=0, num_env_steps=40).finish()
    assert run.log.pids() == {run.process.pid}
    assert set(np.diff(run.log.actions()[12:])) == {1}


def test_iterations_end_a_run_and_weights_go_out_at_their_period(runs):
    settings = {"unroll_length": 2, "num_updates_per_train_iter": 3, "unroll_parameter_update_period": 5}
    run = runs.train(async_unroll=False, num_iterations=20, initial_collect_steps=0, **settings).finish()
    assert (run.summary["iterations"], run.summary["updates"]) == (20, 60)
    assert set(run.log.actions()) == {0, 15, 30, 45}


def test_a_ceiling_on_updates_does_not_slow_the_env(runs):
    run = runs.train(num_env_steps=200, max_updates_per_env_step=0.1).finish()
    assert 0 < run.summary["updates"] <= 20


def test_a_python_conf_with_its_own_env_and_alfs_flags(runs):
    conf = runs.folder / "bandit_conf.py"
    conf.write_text(PYTHON_CONF)
    runs.command("--gin_file", str(conf), "--gin_param", "create_environment.env_kwargs={'pay': 3}").finish()
    [root_dir] = (runs.folder / "runs").iterdir()
    assert '"mean_return": 3.0' in (root_dir / "summary.json").read_text()
    assert (root_dir / "conf_001" / "bandit_conf.py").read_text() == PYTHON_CONF


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("TrainerConfig.unrol_length = 1", "run0.gin:10: "),
        ("create_environment.env_name = 'Pendulm-v1'", "run0.gin:10: Environment `Pendulm` doesn't exist"),
        ("TrainerConfig.replay_buffer_length = 1e13", "bytes"),
    ],
)
def test_what_cannot_work_is_refused_before_any_step(runs, line, words):
    run = runs.train(line).finish(2)
    assert words in run.output
    assert "Traceback" not in run.output
    assert run.steps == 0
    assert not run.root_dir.exists()


@pytest.mark.parametrize(
    ("flags", "code", "words"),
    [
        (["--help"], 0, "--conf_param"),
        ([], 2, "--conf is required"),
        (["--confs=x"], 2, "Did you mean"),
        (["--conf=x", "X.y=1"], 2, "is not a flag"),
    ],
)
def test_flags(runs, flags, code, words):
    assert words in runs.command(*flags).finish(code).output


def test_a_terminal_gets_a_live_display_and_may_go_away(runs):
    screen, terminal = pty.openpty()
    command = [sys.executable, "-m", "alf_async.train", "--conf=sac_pendulum", f"--root_dir={runs.root_dir}"]
    command += ["--conf_param=TrainerConfig.num_env_steps=300"]
    process = subprocess.Popen(command, stdout=terminal, stderr=terminal, env={**os.environ, "TERM": "xterm"})
    os.close(terminal)
    shown = b""
    while b"time left" not in shown:
        shown += os.read(screen, 4096)
    os.close(screen)
    assert process.wait(60) == 0
    assert b"\x1b[" in shown
    assert '"status": "done"' in (runs.root_dir / "summary.json").read_text()


def test_evaluation_on_the_same_env_opens_no_other(runs):
    settings = {"evaluate": True, "eval_on_same_env": True, "eval_interval": 50, "num_eval_episodes": 2}
    run = runs.train(
        async_unroll=False, unroll_step_interval=0, num_env_steps=100, env={"episode": 20}, **settings
    )
    summary = run.finish().summary
    assert (len(run.log.entries("open")), summary["env_steps"], summary["episodes"]) == (1, 100, 3)
    assert summary["eval_return"] == 20 * run.log.actions()[60]


def test_by_default_evaluation_takes_at_most_a_fifth_of_the_same_envs_steps(runs):
    settings = {"evaluate": True, "eval_on_same_env": True, "num_eval_episodes": 5, "env": {"episode": 100}}
    settings |= {"initial_collect_steps": 10**6, "save_experience": False}  # These make it quick.
    run = runs.train(async_unroll=False, unroll_step_interval=0, num_env_steps=3300, **settings).finish()
    assert run.output.count("Greedy return") == 1  # By iterations alone, a second would end at step 3,200.


def test_enter_pauses_the_plant_while_the_learner_goes_on(runs):
    keyboard, terminal = pty.openpty()
    run = runs.train(terminal=terminal).wait_for_steps(50)
    os.write(keyboard, b"\n")
    run.wait_for(lambda: "Paused" in run.output and run.summary["status"] == "paused", "the pause")
    events, updates = run.log.events(), run.summary["updates"]
    os.write(keyboard, b"x\n")
    run.wait_for(lambda: run.summary["updates"] > updates + 100, "more updates")
    assert (run.log.events(), events[-1]) == (events, "safe_stop")
    os.write(keyboard, b"r\n")
    run.wait_for_steps(run.steps + 10).signal(signal.SIGTERM).finish(143)
    assert run.summary["dropped_steps"] == 0
    os.close(keyboard)
    os.close(terminal)


def test_weights_are_sent_no_more_often_than_the_plant_steps(runs):
    run = runs.train(unroll_step_interval=0.05, initial_collect_steps=2, num_env_steps=30).finish()
    versions = stored_rows(run.root_dir)["policy_version"]
    assert run.summary["updates"] > 100
    assert 10 < versions.max() <= 30 + run.summary["seconds"] / 0.2 + 2
    assert len(set(run.log.actions())) > 10
