"""Each way in which the train command can end, and what it leaves."""

import os
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
from fakes import is_running, wait_until
from run_files import newest_checkpoint, stored_steps


def assert_nothing_lost(run):
    assert run.summary["env_steps"] == run.steps == stored_steps(run.root_dir)
    assert newest_checkpoint(run.root_dir)["counters"]["transitions"] == run.steps
    run.log.assert_stopped_safely()


@pytest.mark.parametrize(
    ("number", "is_async"),
    [(signal.SIGINT, True), (signal.SIGTERM, True), (signal.SIGHUP, True), (signal.SIGINT, False)],
)
def test_a_signal_stops_safely_and_loses_nothing(runs, number, is_async):
    run = runs.train(async_unroll=is_async, env={"helper": True}).wait_for_steps(60)
    run.process.send_signal(signal.SIGSTOP)  # so that the unroller is first to hear, if it is signalled too
    run.process.send_signal(number)
    if number == signal.SIGTERM:  # as a service manager does
        os.kill(run.log.entries("open")[0][1], number)
        run.wait_for(lambda: "close" in run.log.events(), "the unroller stops")
    run.signal(signal.SIGCONT).finish(128 + number)
    assert "Traceback" not in run.output
    assert (run.summary["status"], run.summary["cause"]) == ("stopped", number.name)
    assert_nothing_lost(run)


@pytest.mark.cold
@pytest.mark.parametrize("moment", ["importing", "spawning", "opening"])
def test_ctrl_c_during_start_up(runs, moment):
    run = runs.train(env={"fault": "hang@open"})
    trainer = psutil.Process(run.process.pid)
    conditions = {
        "importing": lambda: any("libtorch" in each.path for each in trainer.memory_maps()),
        "spawning": lambda: len(trainer.children()) >= 2,
        "opening": lambda: "fault" in run.log.events(),
    }
    run.wait_for(conditions[moment], moment)
    children = trainer.children()
    run.signal(signal.SIGINT).finish(130)
    assert "Stopped by SIGINT" in run.output
    assert "Traceback" not in run.output
    wait_until(lambda: not any(is_running(child.pid) for child in children), "its processes end")


def test_a_second_ctrl_c_cuts_short_a_stuck_update_and_a_stuck_close(runs):
    run = runs.train("CountingAlgorithm.fault = 'hang'", env={"fault": "hang@close"}, unroll_stop_timeout=600)
    run.wait_for(lambda: "hanging" in run.output, "the update hangs").signal(signal.SIGINT)
    run.wait_for(lambda: "close" in run.log.events(), "the plant stops, though the learner is stuck")
    run.signal(signal.SIGINT).finish(130)
    assert "Traceback" not in run.output
    assert_nothing_lost(run)


def test_signals_stop_a_run_whose_learner_is_stuck_in_native_code(runs):
    run = runs.train("CountingAlgorithm.fault = 'deaf'")
    run.wait_for(lambda: "hanging" in run.output, "the update hangs").signal(signal.SIGTSTP)
    run.wait_for(lambda: "safe_stop" in run.log.events(), "Ctrl-Z pauses the plant").signal(signal.SIGTERM)
    run.wait_for(lambda: "close" in run.log.events(), "the plant stops")
    run.signal(signal.SIGTERM).finish(143)
    assert run.summary["env_steps"] == run.steps == stored_steps(run.root_dir)
    run.log.assert_stopped_safely()


@pytest.mark.parametrize("is_async", [True, False])
def test_ctrl_z_stops_the_plant_before_it_freezes_the_trainer(runs, is_async):
    run = runs.train(async_unroll=is_async, num_env_steps=10**6).wait_for_steps(30).signal(signal.SIGTSTP)
    wait_until(lambda: psutil.Process(run.process.pid).status() == psutil.STATUS_STOPPED, "it is suspended")
    time.sleep(0.1)
    events = run.log.events()
    assert events[-1] == "safe_stop"
    run.signal(signal.SIGCONT).wait_for_steps(run.steps + 10).signal(signal.SIGTERM).finish(143)
    assert run.log.events()[len(events)] == "reset"
    assert_nothing_lost(run)


def test_a_frozen_trainer_does_not_freeze_control_and_its_drops_are_counted(runs):
    run = runs.train(unroll_queue_size=20).wait_for_steps(30)
    run.signal(signal.SIGSTOP).wait_for_steps(run.steps + 100)
    run.signal(signal.SIGCONT).wait_for_steps(run.steps + 50).signal(signal.SIGTERM).finish(143)
    summary = run.summary
    assert summary["dropped_steps"] >= 79
    assert summary["replay_steps"] + summary["dropped_steps"] == summary["env_steps"] == run.steps


def test_an_error_in_the_learner_shows_its_traceback(runs):
    run = runs.train("CountingAlgorithm.fault = 'raise'").finish(1)
    assert "ZeroDivisionError: a bug in the loss" in run.output
    assert run.summary["status"] == "failed"
    assert_nothing_lost(run)


def test_non_finite_weights_reach_neither_the_env_nor_a_checkpoint(runs):
    run = runs.train("CountingAlgorithm.fault = 'nan'", "CountingAlgorithm.at = 300", checkpoint_interval=0.1)
    assert "not finite" in run.finish(1).output
    assert np.isfinite(run.log.actions()).all()
    assert 0 < newest_checkpoint(run.root_dir)["agent"]["algorithm.policy.count"] < 300
    assert run.summary["replay_steps"] == run.steps
    run.log.assert_stopped_safely()


@pytest.mark.parametrize(("fault", "steps"), [("raise@open", 0), ("segfault@30", 30)])
def test_a_failed_env_fails_the_run_and_its_steps_are_kept(runs, fault, steps):
    run = runs.train(env={"fault": fault}).finish(1)
    summary = run.summary
    assert (summary["status"], summary["env_steps"], summary["replay_steps"]) == (
        "failed",
        steps,
        max(steps - 1, 0),
    )
    assert "in misbehave" in (run.root_dir / "train.log").read_text()


def test_a_sync_env_that_cannot_be_interrupted_is_still_stopped(runs):
    run = runs.train(env={"fault": "deaf@30"}, async_unroll=False, unroll_step_timeout=1).finish(1)
    assert "Stuck in env.step" in run.output
    run.log.assert_stopped_safely()


def with_small_disk(folder, size, afterwards=":"):
    """A command prefix under which `folder` is a file system of that size."""
    if subprocess.run(["unshare", "-rm", "mount", "-t", "tmpfs", "none", folder], check=False).returncode:
        pytest.skip("this user cannot make a mount namespace")
    script = f'mount -t tmpfs -o size={size} none {folder} && "$@"; code=$?; {afterwards}; exit $code'
    return ["unshare", "-rm", "sh", "-c", script, "sh"]


def test_a_queue_larger_than_dev_shm(runs):
    prefix = with_small_disk("/dev/shm", "64m", afterwards="echo left: $(ls /dev/shm).")
    assert (
        "left: ." in runs.train(num_env_steps=20, unroll_queue_size=1_500_000, prefix=prefix).finish().output
    )


@pytest.mark.parametrize("is_sudden", [True, False])
def test_a_full_disk_stops_the_run_with_everything_readable(runs, is_sudden):
    runs.root_dir.mkdir()
    size, weights = ("24m", 350_000) if is_sudden else ("3500k", 1)
    prefix = with_small_disk(runs.root_dir, size, afterwards=f"cp -r {runs.root_dir} {runs.folder}/copy")
    settings = {"unroll_step_interval": 0.002, "prefix": prefix}  # Replay is larger than the disk.
    settings |= {} if is_sudden else {"unroll_step_interval": 0, "unroll_queue_size": 100}
    run = runs.train(f"CountingAlgorithm.size = {weights}", **settings)
    if is_sudden:  # another program takes all that is left
        run.wait_for_steps(50)
        run.signal(signal.SIGSTOP)  # or the write may still be going when the run frees its reserve
        with pytest.raises(OSError, match="No space"):
            Path(f"/proc/{run.process.pid}/root{runs.root_dir}/other").write_bytes(bytes(24 * 2**20))
        run.signal(signal.SIGCONT)
    run.finish(1)
    assert "has room for about" in run.output
    assert "The disk is nearly full" in run.output or (is_sudden and "The disk is full" in run.output)
    assert is_sudden or "cannot be written" not in run.output
    assert "Traceback" not in run.output
    run.root_dir = runs.folder / "copy"
    assert run.summary["status"] == "failed"
    assert_nothing_lost(run)


def test_a_disk_without_room_for_a_safe_stop_is_refused(runs):
    runs.root_dir.mkdir()
    run = runs.train(prefix=with_small_disk(runs.root_dir, "400k")).finish(2)
    assert "bytes" in run.output and "Free some space" in run.output
    assert run.steps == 0
