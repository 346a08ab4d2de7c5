"""The built-in env wrappers as configurables, for `create_environment.wrappers`."""

from typing import Any

import gymnasium as gym

from alf_async.config.decorator import configurable
from alf_async.core.validation import PositiveFloat
from alf_async.envs import delay, finite, wall_clock

__all__ = ["ActionDelay", "FiniteObservations", "WallClock"]


@configurable
class WallClock(wall_clock.WallClock):
    """The simulator takes a step every `dt` seconds, whether or not it is asked to."""

    def __init__(
        self, env: gym.Env[Any, Any], dt: PositiveFloat | None = None, rest_action: Any = None
    ) -> None:
        super().__init__(env, dt, rest_action)


@configurable
class ActionDelay(delay.ActionDelay):
    """Each action takes effect `steps` steps late."""

    def __init__(self, env: gym.Env[Any, Any], steps: delay.Delay = 1, rest_action: Any = None) -> None:
        super().__init__(env, steps, rest_action)


@configurable
class FiniteObservations(finite.FiniteObservations):
    """Replaces readings that are infinite, beyond `limit` or NaN."""

    def __init__(
        self, env: gym.Env[Any, Any], limit: PositiveFloat | None = None, nan: float | None = None
    ) -> None:
        super().__init__(env, limit, nan)
