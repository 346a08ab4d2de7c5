import numpy as np
import pytest
from fakes import FakeClock
from hypothesis import given
from hypothesis import strategies as st

from alf_async.realtime.pacer import POLL_SECONDS, Pacer


def run(interval, work, clock=None):
    """The time of each tick, counted from the first, and the ticks missed."""
    clock = clock or FakeClock()
    pacer, start = Pacer(interval, 0.001, clock), clock.now()
    times, missed = [], 0
    for seconds in work:
        times.append(pacer.wait(lambda: True) - start)
        missed += pacer.missed
        clock.time += seconds
    return np.array(times), missed


def test_ticks_fall_exactly_on_their_deadlines_and_do_not_drift():
    times, missed = run(0.001, [0.0003] * 100_000, FakeClock(oversleep=0.0001))
    np.testing.assert_allclose(times, np.arange(100_000) * 0.001, rtol=0, atol=1e-10)
    assert missed == 0


def test_an_overrun_skips_deadlines_and_returns_to_the_grid():
    times, missed = run(0.01, [0, 0.033, 0, 0, 0])
    np.testing.assert_allclose(times, [0, 0.01, 0.043, 0.05, 0.06], atol=1e-10)
    assert missed == 2


@given(st.lists(st.floats(0, 0.05), min_size=2, max_size=50))
def test_there_is_never_a_burst_and_every_deadline_is_used_or_counted(work):
    times, missed = run(0.01, work)
    assert np.diff(times).min() >= 0.005 - 1e-9
    assert len(times) - 1 + missed == pytest.approx(times[-1] / 0.01, abs=0.5 + 1e-6)


@pytest.mark.parametrize(
    ("step", "reset", "next_tick", "missed"),
    [(0.001, 0.002, 0.01, 0), (0.001, 0.5, 0.501, 0), (0.03, 0.5, 0.53, 2)],
    ids=["quick reset keeps the grid", "slow reset is no miss", "an overrun before it still is"],
)
def test_excused_time_is_off_the_clock(step, reset, next_tick, missed):
    clock = FakeClock()
    pacer = Pacer(0.01, 0.001, clock)
    start = pacer.wait(lambda: True)
    clock.time += step + reset
    pacer.excuse(start + step)
    assert pacer.wait(lambda: True) - start == pytest.approx(next_tick)
    assert pacer.missed == missed


def test_a_long_wait_keeps_looking_for_jobs_and_can_be_taken_up_again():
    clock = FakeClock()
    pacer = Pacer(60, 0.001, clock)
    start = pacer.wait(lambda: True)
    assert pacer.wait(lambda: clock.now() < start + 1) is None
    assert clock.now() - start <= 1 + POLL_SECONDS + 1e-9
    assert pacer.wait(lambda: True) == start + 60


def test_interval_zero_never_waits():
    times, missed = run(0, [0.25, 0, 0.25, 0])
    assert (times.tolist(), missed) == ([0, 0.25, 0.25, 0.5], 0)
