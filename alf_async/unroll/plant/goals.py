"""Finds how an env with Gymnasium's goal interface judges a goal, for a learner in another process."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import cloudpickle
import gymnasium as gym

from alf_async.core.spaces import Space
from alf_async.unroll.plant.detached import detach
from alf_async.unroll.plant.hooks import Hook, all_layers, own_hook

ACHIEVED, DESIRED = "achieved_goal", "desired_goal"


class GoalRules(NamedTuple):
    """Detached copies of the env's methods. Without a `compute_reward`, `obstacle` says why there is none."""

    compute_reward: Callable[..., Any] | None = None
    compute_terminated: Callable[..., Any] | None = None
    reward_changes: Sequence[Callable[[Any], Any]] = ()  # those of the RewardWrappers, innermost first
    is_stacked: bool = False  # A wrapper gives the latest few goals, oldest first.
    obstacle: str = ""


def has_goals(space: Space | None) -> bool:
    return isinstance(space, gym.spaces.Dict) and {ACHIEVED, DESIRED} <= space.keys()


def pack_goal_rules(env: Any) -> bytes:
    """Returns the pickled GoalRules, or no bytes for an env without goals. It calls nothing of the env."""
    layers = list(all_layers(env))
    if not any(has_goals(getattr(layer, "observation_space", None)) for layer in layers):
        return b""
    try:
        return bytes(cloudpickle.dumps(_goal_rules(layers)))
    except Exception as error:  # The run can do without, and the learner says so.
        obstacle = f"the env's compute_reward cannot be copied. {type(error).__name__}: {error}"
        return bytes(cloudpickle.dumps(GoalRules(obstacle=obstacle)))


def _method(layer: Any, name: str) -> Hook | None:
    """gymnasium-robotics' GoalEnv has abstract methods, which a subclass may leave as they are."""
    method = own_hook(layer, name)
    return None if getattr(method, "__isabstractmethod__", False) else method


def _goal_rules(layers: list[Any]) -> GoalRules:
    depth = next((at for at, layer in enumerate(layers) if _method(layer, "compute_reward")), None)
    if depth is None:
        return GoalRules(
            obstacle="the env has goals, but no compute_reward(achieved_goal, desired_goal, info) within "
            "reach. Give it that method and, in place of an AsyncVectorEnv, set env_processes."
        )
    above = layers[:depth]
    terminations = (_method(layer, "compute_terminated") for layer in layers)
    changes = [layer.reward for layer in reversed(above) if isinstance(layer, gym.RewardWrapper)]
    methods = detach([layers[depth].compute_reward, next(filter(None, terminations), None), changes])
    is_stacked = any(isinstance(layer, gym.wrappers.FrameStackObservation) for layer in above)
    return GoalRules(*methods)._replace(is_stacked=is_stacked)
