"""An env that takes the place of one that must not move."""

from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
from gymnasium.vector import SyncVectorEnv, VectorEnv

from alf_async.core.agents import STEPS, agent_names, own_spaces
from alf_async.core.nest import Nest
from alf_async.core.spaces import Space
from alf_async.core.steps import StepType
from alf_async.unroll.plant.actions import rest_action
from alf_async.unroll.plant.drivers import SingleEnvDriver, VectorEnvDriver
from alf_async.unroll.plant.holding import has_hold_method, require_fitting_places
from alf_async.unroll.plant.hooks import find_stop_hooks, stop_and_close, stops_every_env
from alf_async.unroll.plant.joint_env import as_one_env
from alf_async.unroll.spec import UnrollSpec

_EPISODE_STEPS = 1000
_OBSERVATIONS = 16  # They are drawn beforehand, so that a step costs next to nothing.


class StandIn(gym.Env[Any, Any]):
    """Gives random observations and rewards at once, whatever the action."""

    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        has_safe_stop: bool = False,
        has_hold: bool = False,
    ) -> None:
        # With these the check can tell how the real env would be stopped.
        self.safe_stop = (lambda: None) if has_safe_stop else None
        self.observation_space, self.action_space = observation_space, action_space
        if has_hold:  # The observations are made up, so the real hold_action could give anything.
            pose = rest_action(None, next(iter(own_spaces(observation_space, action_space).values()))[1])
            self.hold_action = lambda observation: pose
        self._observations = [observation_space.sample() for _ in range(_OBSERVATIONS)]
        for observation in self._observations if agent_names(observation_space) else []:
            for name, values in observation[STEPS].items():  # Every agent is present, and learned from.
                values[:] = {"step_type": StepType.MID, "discount": 1}.get(name, 0)
        self._steps = 0

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Nest, dict[str, Any]]:
        super().reset(seed=seed)
        self._steps = 0
        return self._observations[0], {}

    def step(self, action: Nest) -> tuple[Nest, float, bool, bool, dict[str, Any]]:
        self._steps += 1
        observation = self._observations[self._steps % _OBSERVATIONS]
        return observation, self.np_random.random(), False, self._steps >= _EPISODE_STEPS, {}


def on_stand_in(spec: UnrollSpec) -> UnrollSpec:
    spec = spec.with_env_opener(open_stand_in, spec.options.hold_action)
    return spec.with_options(has_own_clock=False, hold_action=None)


def open_stand_in(hold_action: Nest, env_factory: Callable[[], Any]) -> Any:
    """Opens the env for its spaces, and stops and closes it again without a reset or a step."""
    env = as_one_env(env_factory())
    try:
        driver = VectorEnvDriver(env, 1) if isinstance(env, VectorEnv) else SingleEnvDriver(env)
        has_safe_stop = stops_every_env(env, find_stop_hooks(env))
        require_fitting_places(hold_action, driver.observation_space, driver.action_space)
        has_hold = hold_action is not None or has_hold_method(env)
    finally:
        stop_and_close(env)
    make = partial(StandIn, driver.observation_space, driver.action_space, has_safe_stop, has_hold)
    return SyncVectorEnv([make] * driver.size) if isinstance(env, VectorEnv) else make()
