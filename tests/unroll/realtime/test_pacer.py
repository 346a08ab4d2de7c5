import numpy as np
import pytest
from fakes import FakeClock
from hypothesis import given
from hypothesis import strategies as st
from internal.unroll import POLL_SECONDS, Pacer, PeriodCounter


def next_tick(pacer):
    while (now := pacer.wait()) is None:
        pass
    return now


def run(interval, work, clock=None):
    """The time of each tick, counted from the first, and the ticks missed."""
    clock = clock or FakeClock()
    pacer, start = Pacer(interval, 0.001, clock), clock.now()
    times, missed = [], 0
    for seconds in work:
        times.append(next_tick(pacer) - start)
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
    ("step", "reset", "due", "missed"),
    [(0.001, 0.002, 0.01, 0), (0.001, 0.5, 0.501, 0), (0.03, 0.5, 0.53, 2)],
    ids=["quick reset keeps the grid", "slow reset is no miss", "an overrun before it still is"],
)
def test_time_with_the_clock_stopped_makes_no_tick_late(step, reset, due, missed):
    clock = FakeClock()
    pacer = Pacer(0.01, 0.001, clock)
    start = next_tick(pacer)
    clock.time += step
    pacer.stop_clock()
    clock.time += reset
    pacer.start_clock()
    assert next_tick(pacer) - start == pytest.approx(due)
    assert pacer.missed == missed


def test_a_long_wait_comes_in_short_sleeps():
    clock = FakeClock()
    pacer = Pacer(60, 0.001, clock)
    start = next_tick(pacer)
    assert pacer.wait() is None
    assert clock.now() - start <= POLL_SECONDS + 1e-9
    assert next_tick(pacer) == start + 60


class DeepSleeper(FakeClock):
    """While it is `noisy`, every tenth sleep of over 0.2 ms ends 2 ms late."""

    noisy, long_sleeps, naps = True, 0, 0

    def sleep(self, seconds):
        is_long = seconds > 0.0002
        self.long_sleeps, self.naps = self.long_sleeps + is_long, self.naps + (not is_long)
        super().sleep(seconds + 0.002 * (self.noisy and is_long and self.long_sleeps % 10 == 0))


@pytest.mark.parametrize(("adapts", "late"), [(False, 100), (True, 1)])
def test_one_late_wake_up_is_enough_to_avoid_the_next(adapts, late):
    pacer = Pacer(0.005, 0.0004, DeepSleeper(), adapts)
    assert sum(next_tick(pacer) and pacer.lateness > 1e-9 for _ in range(1001)) == late


def test_it_sleeps_through_again_once_the_host_is_quiet():
    clock = DeepSleeper()
    pacer, naps = Pacer(0.01, 0.0004, clock, adapts=True), []
    for clock.noisy, ticks in [(True, 100), (False, 21_000), (False, 100)]:
        before = clock.naps
        for _ in range(ticks):
            next_tick(pacer)
        naps.append(clock.naps - before)
    assert naps[0] > 1000 and naps[2] == 0


def test_interval_zero_never_waits():
    times, missed = run(0, [0.25, 0, 0.25, 0])
    assert (times.tolist(), missed) == ([0, 0.25, 0.25, 0.5], 0)


@given(st.lists(st.tuples(st.integers(1, 4), st.floats(0, 0.9)), max_size=50))
def test_an_envs_own_periods_are_counted_wherever_in_one_a_tick_begins(ticks):
    clock, period, missed = FakeClock(), 0, []
    counter = PeriodCounter(0.01, 0, clock)
    counter.wait()
    for periods, phase in ticks:
        period += periods
        clock.time = began = 1000 + (period + phase) * 0.01
        assert counter.wait() == clock.time == began
        missed.append(counter.missed)
    assert missed == [periods - 1 for periods, _ in ticks]
