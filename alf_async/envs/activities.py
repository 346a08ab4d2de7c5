"""The calls to an env, each with its time limit."""

from typing import NamedTuple

from alf_async.realtime.watchdog import Activity

# A stop waits this long for an env that is opening or resetting, which may be waiting for a person. It
# waits for a step as long as ever, so as not to lose it.
_STOP_PATIENCE_SECONDS = 2.0


class EnvActivities(NamedTuple):
    open: Activity
    reset: Activity
    step: Activity
    act_now: Activity
    safe_stop: Activity
    close: Activity

    @classmethod
    def with_limits(cls, start: float, reset: float, step: float, stop: float) -> "EnvActivities":
        patience = _STOP_PATIENCE_SECONDS
        return cls(
            open=Activity(b"opening the env", start, "start_timeout", stopping=patience),
            reset=Activity(b"env.reset", reset, "reset_timeout", stopping=patience),
            step=Activity(b"env.step", step, "step_timeout"),
            act_now=Activity(b"env.act_now", step, "step_timeout"),
            safe_stop=Activity(b"env.safe_stop", stop, "stop_timeout", hurried=stop),
            close=Activity(b"env.close", stop, "stop_timeout"),
        )

    @property
    def longest(self) -> float:
        return max(activity.limit for activity in self)
