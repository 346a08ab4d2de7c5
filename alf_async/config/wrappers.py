"""The built-in env wrappers as configurables, for `create_environment.wrappers`."""

from typing import Any

import gymnasium as gym

from alf_async.config.decorator import configurable
from alf_async.core.validation import PositiveFloat
from alf_async.envs import delay, finite, wall_clock

__all__ = ["ActionDelay", "FiniteObservations", "WallClock"]


@configurable
class WallClock(wall_clock.WallClock):
    """The simulator steps on its own, whether or not it is asked to.

    Args:
        dt: The seconds from one step of the simulator to the next. The default is the env's own `dt`.
        rest_action: The command that holds after a reset and after `safe_stop()`. The default is zero, or
            with a `hold_action` the first and the last command.
    """

    def __init__(
        self, env: gym.Env[Any, Any], dt: PositiveFloat | None = None, rest_action: Any = None
    ) -> None:
        super().__init__(env, dt, rest_action)


@configurable
class ActionDelay(delay.ActionDelay):
    """Each action takes effect late.

    Args:
        steps: The number of steps by which each action is late.
        rest_action: The action that fills the start of an episode. The default is zero, or with a
            `hold_action` the first command.
    """

    def __init__(self, env: gym.Env[Any, Any], steps: delay.Delay = 1, rest_action: Any = None) -> None:
        super().__init__(env, steps, rest_action)


@configurable
class FiniteObservations(finite.FiniteObservations):
    """Replaces readings that are infinite, too large or NaN.

    Args:
        limit: A reading that is infinite or beyond this becomes the nearest bound of its space, or else
            this value. A bounded space needs no limit.
        nan: The value that replaces NaN. The default is the reading before it.
    """

    def __init__(
        self, env: gym.Env[Any, Any], limit: PositiveFloat | None = None, nan: float | None = None
    ) -> None:
        super().__init__(env, limit, nan)
