"""The env fails in each way and at each place."""

import os
import signal

import numpy as np
import psutil
import pytest
from fake_policies import Constant
from fakes import Plant
from unrollers import SyncUnroller

from alf_async import AsyncUnroller, StepType, UnrollerError

pytestmark = pytest.mark.system

LIMITS = {"step_timeout": 1, "reset_timeout": 1, "stop_timeout": 1}


def run_into(fault, log, kind=AsyncUnroller, **options):
    """The error's text, and how many transitions came before it."""
    path, count = log.path, 0
    with (
        pytest.raises(UnrollerError) as caught,
        kind(
            lambda: Plant(path, fault=fault, helper=kind is AsyncUnroller), Constant, **LIMITS | options
        ) as unroller,
    ):
        unroller.update_parameter(Constant())
        count = len(unroller.gather_transitions(20).reward)
    log.assert_no_process_left()
    return str(caught.value), count


@pytest.mark.parametrize(
    ("fault", "words", "transitions"),
    [
        ("raise@reset", ["OSError during env.reset", "too hot", "in misbehave"], 0),
        ("raise@15", ["OSError during env.step", "too hot", "in misbehave"], 14),
        ("exit@15", ["SystemExit during env.step"], 14),
        ("nan@15", ["At step 15, observation is not finite"], 14),
        ("hang@reset", ["Stuck in env.reset", "unroll_reset_timeout", "in misbehave"], 0),
        ("hang@15", ["Stuck in env.step", "unroll_step_timeout", "in misbehave"], 14),
        ("raise@15 hang@safe_stop raise@close", ["env.step", "Stuck in env.safe_stop", "env.close"], 14),
        ("cancel@safe_stop", ["CancelledError during env.safe_stop"], 20),
        ("hang@close", ["Stuck in env.close", "in misbehave"], 20),
    ],
)
def test_a_fault_is_named_and_the_env_is_stopped(log, fault, words, transitions):
    # Both kinds share the watchdog. The spawned one takes the cases that pass through all of it.
    kind = AsyncUnroller if fault == "hang@reset" or " " in fault else SyncUnroller
    message, count = run_into(fault, log, kind)
    assert [word for word in words if word not in message] == []
    assert count == transitions
    log.assert_stopped_safely()


def test_an_env_that_cannot_be_interrupted_is_stopped_from_another_thread(log):
    message, count = run_into("deaf@15", log)
    assert ("Stuck in env.step" in message, "in misbehave" in message, count) == (True, True, 14)
    log.assert_stopped_safely()


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("segfault@open", "SIGSEGV during opening the env"),
        ("segfault@reset", "SIGSEGV during env.reset"),
        ("segfault@close", "SIGSEGV during env.close"),
        ("lock@15", "stuck in env.step, and had to be killed"),
    ],
)
def test_where_no_hook_can_run_the_fault_is_still_named_with_its_stack(log, fault, words):
    message, _ = run_into(fault, log)
    assert words in message
    assert "in misbehave" in message


def test_an_env_that_hangs_as_it_opens(log):
    message, _ = run_into("hang@open", log, SyncUnroller, start_timeout=1)
    assert "Stuck in opening the env" in message
    assert "in misbehave" in message


@pytest.mark.parametrize(("fault", "words"), [("raise@5", "too hot"), ("hang@5", "Stuck in env.step")])
def test_a_workers_fault_comes_back_and_every_env_is_stopped(log, fault, words):
    message, _ = run_into(fault, log, num_envs=2, env_processes=True)
    assert ("Env worker" in message, words in message, "in misbehave" in message) == (True, True, True)
    log.assert_stopped_safely()


def test_one_unroller_that_is_signalled_stops_the_whole_group(log):
    path = log.path
    with AsyncUnroller(lambda: Plant(path), Constant, num_unrollers=2, max_restarts=1) as unroller:
        unroller.update_parameter(Constant(), wait=True)
        os.kill(min(log.pids()), signal.SIGTERM)
        with pytest.raises(UnrollerError, match="stopped by SIGTERM"):
            while True:
                unroller.gather_unroll_results(100)
        log.assert_stopped_safely()


def test_a_finished_unroller_is_not_restarted(log):
    run_into("raise@close", log, max_env_steps=5, max_restarts=2)
    assert log.events().count("open") == 1


def test_a_killed_unrollers_workers_have_stopped_by_the_time_of_the_error(log):
    path = log.path
    with AsyncUnroller(lambda: Plant(path), Constant, env_processes=True) as unroller:
        psutil.Process(*log.pids()).parent().kill()
        with pytest.raises(UnrollerError, match="SIGKILL"):
            unroller.gather_unroll_results(1, timeout=60)
        assert log.events() == ["open", "safe_stop", "close"]


def test_restarts_are_bounded_cut_the_episode_and_keep_the_weights(log):
    path = log.path
    with AsyncUnroller(lambda: Plant(path, fault="segfault@4"), Constant, max_restarts=1, seed=0) as unroller:
        unroller.update_parameter(Constant(7))
        rows = unroller.gather_unroll_results(100).rows
        with pytest.raises(UnrollerError, match="SIGSEGV"):
            unroller.gather_unroll_results(1)
    assert rows["step_type"].tolist() == [StepType.FIRST, 1, 1, 1] * 2
    assert log.actions().tolist() == [7] * 8
    assert len(np.unique(rows["observation"][:, 2])) == 8
    log.assert_no_process_left()
