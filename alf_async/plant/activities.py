"""The calls to an env, each with its time limit."""

from typing import NamedTuple

from alf_async.realtime.watchdog import Activity

# A process judges its own env's time, so whoever watches that process allows this much more.
GRACE_SECONDS = 5.0


class EnvActivities(NamedTuple):
    open: Activity
    reset: Activity
    step: Activity
    act_now: Activity
    safe_stop: Activity
    close: Activity

    def with_grace(self) -> "EnvActivities":
        return EnvActivities(*(each._replace(limit=each.limit + GRACE_SECONDS) for each in self))

    @property
    def last_resort(self) -> float:
        """Seconds after which a process that is stuck with the interpreter lock held ends itself."""
        return max(activity.limit for activity in self) + GRACE_SECONDS
