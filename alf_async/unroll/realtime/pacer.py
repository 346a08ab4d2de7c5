"""Holds a fixed rate."""

import time

# No wait goes longer than this without looking for new weights, a pause or a stop.
POLL_SECONDS = 0.01
# A core that idles for longer than about 0.2 ms is put into a deep sleep, or lent to another virtual machine,
# and may come back milliseconds late. Naps are shorter than that, and still leave the core to other programs.
_NAP_SECONDS = 0.0001
_HALF_LIFE_SECONDS = 60  # a late wake-up counts for half as much after this long


class Clock:
    """The real monotonic clock. Tests pass a fake one."""

    now = staticmethod(time.monotonic)
    sleep = staticmethod(time.sleep)

    def spin_until(self, deadline: float) -> float:
        while (now := time.monotonic()) < deadline:
            pass
        return now


class Pacer:
    """Waits for deadlines that lie on a grid, so errors do not add up. An `interval` of 0 runs free.

    A late tick goes at once. Deadlines that would follow it within half an interval are skipped and counted,
    so there is never a burst to catch up.
    """

    def __init__(self, interval: float, spin: float, clock: Clock, adapts: bool = False) -> None:
        """Sleeps overshoot, so the last `spin` seconds of a wait are spun.

        If it `adapts`, it naps before that, for as long as the wake-ups that it has measured call for.
        """
        self._adapts, self._worst_overshoot, self._worst_at = adapts, 0.0, 0.0
        self._interval, self._spin, self._clock = interval, min(spin, POLL_SECONDS), clock
        self.lateness = 0.0  # how late the last tick was, in seconds
        self.missed = 0  # deadlines skipped because of the last tick
        self._origin, self._ticks = clock.now(), 0
        self._stopped_at: float | None = None

    @property
    def deadline(self) -> float:
        return self._origin + self._ticks * self._interval

    def wait(self) -> float | None:
        """Returns the time once the next tick is due. Until then, it returns None after a short sleep."""
        clock = self._clock
        if not self._interval:
            return clock.now()
        deadline = self.deadline
        if (slack := deadline - self._spin - (now := clock.now())) > 1e-6:
            self._sleep(now, slack)
            return None
        now = clock.spin_until(deadline)
        self.lateness = now - deadline
        self.missed = int(self.lateness / self._interval + 0.5)
        self._ticks += 1 + self.missed
        return now

    def _sleep(self, now: float, slack: float) -> None:
        worst = self._worst_overshoot * 0.5 ** ((now - self._worst_at) / _HALF_LIFE_SECONDS)
        napping = max(2 * worst - self._spin, 0)
        seconds = min(max(slack - napping, _NAP_SECONDS), slack, POLL_SECONDS)
        self._clock.sleep(seconds)
        # Napping is no cure for a nap that overshoots, and a process that was frozen says nothing of sleeps.
        overshoot = min(self._clock.now() - now - seconds, POLL_SECONDS)
        if self._adapts and overshoot > worst and seconds > _NAP_SECONDS:
            self._worst_overshoot, self._worst_at = overshoot, now

    def stop_clock(self, new_grid: bool = False) -> None:
        """The time from now until `start_clock` makes no tick late. A new grid begins with the next tick."""
        self._stopped_at = now = self._clock.now()
        if new_grid:
            self._origin, self._ticks = now, 0

    def start_clock(self, lead: float = 0.0) -> None:
        """Leaves at least half of `lead` until the next tick. The grid moves only if it has to."""
        if self._stopped_at is not None:
            overrun = self._clock.now() - max(self._stopped_at, self.deadline)
            self._origin += overrun + lead if overrun > -lead / 2 else 0
            self._stopped_at = None


class PeriodCounter(Pacer):
    """The pacer of an env that waits for its own clock. It never waits, and counts periods without a tick."""

    _last: float | None = None
    _behind = 0.0  # in periods. Where in its period a tick begins may vary by up to one, with none missed

    def wait(self) -> float:
        now, self.missed = self._clock.now(), 0
        if self._last is not None:
            self._behind = max(self._behind + (now - self._last) / self._interval - 1, 0)
            self.missed = int(self._behind + 0.05)
            self._behind -= self.missed
        self._last = now
        return now

    def stop_clock(self, new_grid: bool = False) -> None:
        self._last, self._behind = None, 0.0
