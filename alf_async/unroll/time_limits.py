"""Which option limits the time of which activity."""

import math

from alf_async.unroll.options import UnrollOptions, option_name
from alf_async.unroll.plant.plant import EnvActivities
from alf_async.unroll.realtime.watchdog import Activity

# A stop waits this long for the policy, and for an env that is opening or resetting, which may be waiting for
# a person. A step gets its whole time limit, so that it is not lost.
STOP_PATIENCE_SECONDS = 2.0


def activity(options: UnrollOptions, name: bytes, option: str, stopping: float = math.inf) -> Activity:
    return Activity(name, getattr(options, option), option_name(option), stopping)


def interruptible(options: UnrollOptions, name: bytes, option: str) -> Activity:
    """Returns an activity that is interrupted if a real-time plant has to be stopped or paused."""
    return activity(options, name, option, STOP_PATIENCE_SECONDS)._replace(gives_way=options.is_real_time)


def env_activities(options: UnrollOptions) -> EnvActivities:
    return EnvActivities(
        open=activity(options, b"opening the env", "start_timeout", STOP_PATIENCE_SECONDS),
        reset=interruptible(options, b"env.reset", "reset_timeout"),
        step=activity(options, b"env.step", "step_timeout"),
        act_now=activity(options, b"env.act_now", "step_timeout"),
        safe_stop=activity(options, b"env.safe_stop", "stop_timeout")._replace(hurried=options.stop_timeout),
        close=activity(options, b"env.close", "stop_timeout"),
    )
