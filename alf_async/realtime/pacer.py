"""Holds a fixed rate."""

import time
from collections.abc import Callable

# No wait goes longer than this without looking for jobs.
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
        self.restart()

    def restart(self, lead: float = 0.0) -> None:
        """Makes the next tick due in `lead` seconds."""
        self._origin, self._ticks = self._clock.now() + lead, 0

    @property
    def deadline(self) -> float:
        return self._origin + self._ticks * self._interval

    def wait(self, should_go_on: Callable[[], bool]) -> float | None:
        """Returns the time when the next tick is due, or None as soon as `should_go_on()` is false."""
        clock = self._clock
        if not self._interval:
            return clock.now() if should_go_on() else None
        deadline = self.deadline
        while True:
            if not should_go_on():
                return None
            slack = deadline - self._spin - clock.now()
            if slack <= 1e-6:
                break
            clock.sleep(min(slack, POLL_SECONDS))
        now = clock.spin_until(deadline)
        self.lateness = now - deadline
        self.missed = int(self.lateness / self._interval + 0.5)
        self._ticks += 1 + self.missed
        return now

    def excuse(self, since: float, lead: float = 0.0) -> None:
        """Takes the time from `since` until now off the clock, and leaves at least half of `lead` to wait.

        The grid moves only if it has to.
        """
        overrun = self._clock.now() - max(since, self.deadline)
        if overrun > -lead / 2:
            self._origin += overrun + lead
