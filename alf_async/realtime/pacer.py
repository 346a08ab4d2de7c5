"""Holds a fixed rate."""

import time

# No wait goes longer than this without looking for new weights, a pause or a stop.
POLL_SECONDS = 0.01


class Clock:
    """The real monotonic clock. Tests pass a fake one."""

    now = staticmethod(time.monotonic)
    sleep = staticmethod(time.sleep)

    def spin_until(self, deadline: float) -> float:
        while (now := time.monotonic()) < deadline:
            pass
        return now


class Pacer:
    """Deadlines lie on a grid, `interval` seconds apart, so errors do not add up. 0 runs free.

    A late tick goes at once. Deadlines that would follow it within half an interval are skipped and counted,
    so there is never a burst to catch up.
    """

    def __init__(self, interval: float, spin: float, clock: Clock) -> None:
        """Sleeps overshoot, so the last `spin` seconds of a wait are spun."""
        self._interval, self._spin, self._clock = interval, min(spin, POLL_SECONDS), clock
        self.lateness = 0.0  # of the last tick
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
        if (slack := deadline - self._spin - clock.now()) > 1e-6:
            clock.sleep(min(slack, POLL_SECONDS))
            return None
        now = clock.spin_until(deadline)
        self.lateness = now - deadline
        self.missed = int(self.lateness / self._interval + 0.5)
        self._ticks += 1 + self.missed
        return now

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
    """For an env that waits for its own clock. It paces nothing, and counts the periods that had no tick."""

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
