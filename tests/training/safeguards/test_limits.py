"""Stated limits: what counts as a violation, and when the plant is stopped."""

import signal
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from commands import report_page
from fake_policies import Constant
from training.safeguards.ledge import Ledge, motor, train, was_stopped
from unrollers import SyncUnroller

from alf_async import AsyncUnroller, ConfError, UnrollerError


@pytest.mark.parametrize("is_vector", [False, True])
@pytest.mark.parametrize(
    ("value", "limit", "is_violation"),
    [
        *(
            (value, (-1, 2), False)
            for value in (-1, 2, 0.5, np.float32(1), True, [0, 2, -1], np.ones((2, 2)))
        ),
        *((value, (-1, 2), True) for value in (-1.01, 2.01, None, np.nan, [0, 3, 0], [0, -3], [0, np.nan])),
        (np.float32([0.1, -0.1]), (-0.1, 0.1), False),
        (np.inf, (0, None), True),
        (np.inf, (0, np.inf), True),
        (-1e30, (None, 0), False),
        ([1, 5], ([0, 0], [1, 5]), False),
        ([5, 1], (0, [1, 5]), True),
    ],
)
def test_what_is_a_violation(value, limit, is_violation, is_vector):
    env = partial(Ledge, info=lambda _: {} if value is None else {"current": np.asarray(value)})
    factory = partial(gym.vector.SyncVectorEnv, [env]) if is_vector else env
    with SyncUnroller(factory, Constant, info_limits={"current": limit}) as unroller:
        unroller.update_parameter(Constant())
        assert unroller.gather_unroll_results(3).rows["violated"].tolist() == [False, *[is_violation] * 2]


@pytest.mark.parametrize("limit", [3, (1, 0), (0, 1, 2), ("0", "1"), (np.nan, 1), ([0, 0], [1, 1, 1]), "01"])
def test_what_is_no_range_is_refused(limit):
    with pytest.raises(ConfError, match=r"info_limits has .* for 'current'. Give \(low, high\)"):
        SyncUnroller(Ledge, Constant, info_limits={"current": limit})


def test_a_most_without_limits_is_refused():
    with pytest.raises(ConfError, match=r"max_violations.* needs info_limits"):
        SyncUnroller(Ledge, Constant, max_violations=1)


@pytest.mark.parametrize("options", [{}, {"env_processes": True}, {"max_restarts": 3}, {"max_env_steps": 7}])
def test_no_command_follows_the_last_violation_even_if_nobody_gathers(tmp_path, options):
    limits = {"info_limits": {"place": (0, 0.7)}, "max_violations": 3}
    with AsyncUnroller(
        partial(Ledge, log := str(tmp_path / "motor")), Constant, **limits, **options
    ) as unroller:
        unroller.update_parameter(Constant(0.5))
        assert len(unroller.gather_unroll_results(100).rows) == 8
        with pytest.raises(UnrollerError, match="have had 3 violations"):
            unroller.gather_unroll_results(1)
    assert len(motor(log)[0]) == 7 and was_stopped(log)


def test_the_violations_of_all_unrollers_count_together():
    options = {"info_limits": {"place": (0, 0)}, "max_violations": 3, "max_env_steps": 4}
    with AsyncUnroller(Ledge, Constant, num_unrollers=2, **options) as unroller:
        unroller.update_parameter(Constant())
        with pytest.raises(UnrollerError, match="have had 3 violations"):
            while not unroller.finished:
                unroller.gather_unroll_results(timeout=1)


def test_they_are_counted_by_key_and_hold_for_the_whole_run(runs):
    limits = {"info_limits": {"place": (0, 0.85), "heat": (None, 60)}}
    first = train(runs, num_env_steps=10, max_violations=20, **limits).finish()
    assert first.summary["violations"] == {"place": 4, "heat": 10}
    assert "info['place'] has left its limits of 0.0 to 0.85, at 0.9" in first.output
    assert first.output.count("info['heat'] is missing") == 1 and "violations of place: 4" in first.output
    assert "<dt>Violations of heat</dt><dd>10</dd>" in report_page(runs.root_dir, runs.folder)

    second = train(runs, num_env_steps=100, max_violations=20, **limits).finish(1)
    assert second.summary["violations"] == {"place": 6, "heat": 15} and second.summary["status"] == "failed"
    assert len(motor(second.motor)[0]) == 5 and was_stopped(second.motor)
    third = train(runs, num_env_steps=100, max_violations=20, **limits).finish(2)
    assert "raise TrainerConfig.max_violations" in third.output and not third.motor.exists()
    train(runs, num_env_steps=20, max_violations=20, info_limits={"place": (0, 0.85)}).finish()


def test_a_kill_forgets_no_violation_that_was_stored(runs):
    settings = {"info_limits": {"place": (0, 0)}, "async_unroll": True, "unroll_step_interval": 0.005}
    first = train(runs, **settings)
    first.wait_for(
        lambda: (runs.root_dir / "summary.json").exists() and first.summary["env_steps"] > 100, "steps"
    )
    first.signal(signal.SIGKILL).finish(-signal.SIGKILL)
    summary = train(runs, **settings, num_iterations=first.summary["iterations"] + 1).finish().summary
    assert summary["violations"]["place"] == summary["env_steps"] > 100
