"""Finds the optional methods of an env under its wrappers, which do not pass them on."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium as gym
from gymnasium.vector import AsyncVectorEnv, VectorEnv

from alf_async.core.errors import ConfError
from alf_async.core.nest import Nest


def _layers(env: Any) -> Iterator[Any]:
    """From the outermost wrapper to the env itself."""
    seen = set()
    while env is not None and id(env) not in seen:
        seen.add(id(env))
        yield env
        env = getattr(env, "env", None)


def find_stop_hooks(env: Any) -> list[Callable[[], object]]:
    """The outermost `safe_stop` or, for a VectorEnv that has none, those of its envs."""
    hooks = [layer.safe_stop for layer in _layers(env) if callable(getattr(layer, "safe_stop", None))]
    if hooks or not isinstance(env, VectorEnv):
        return hooks[:1]
    inner = env.unwrapped
    if not isinstance(inner, AsyncVectorEnv):
        return [hook for each in getattr(inner, "envs", []) for hook in find_stop_hooks(each)]
    has_hook = inner.call("has_wrapper_attr", "safe_stop")  # calling what a worker lacks would kill it
    if any(has_hook):
        logging.getLogger("alf_async").warning(
            "An AsyncVectorEnv passes safe_stop on only if all its envs have one, and none has failed. For "
            "hardware, give a factory of one env and set env_processes."
        )
    return [lambda: inner.call("safe_stop")] if all(has_hook) else []


def stop_and_close(env: Any) -> None:
    """For an env that no plant will take charge of. Each call is made, whatever the others do."""
    with contextlib.ExitStack() as calls:  # in reverse
        calls.callback(getattr(env, "close", lambda: None))
        for hook in reversed(find_stop_hooks(env)):
            calls.callback(hook)


def find_act_now(env: Any) -> Callable[[Nest], object] | None:
    """The outermost `act_now`, behind the ActionWrappers that lie above it."""
    above = []
    for layer in _layers(env):
        if callable(getattr(layer, "act_now", None)):
            break
        above.append(layer)
    else:
        return None
    hook, conversions = layer.act_now, []
    for wrapper in above:
        if isinstance(wrapper, gym.ActionWrapper):
            conversions.append(wrapper.action)
        elif wrapper.action_space != wrapper.env.action_space:
            raise ConfError(
                f"{type(wrapper).__name__} changes the actions, but the env's act_now would bypass it. "
                "Make it a gymnasium.ActionWrapper, or give it an act_now of its own."
            )

    def act_now(action: Nest) -> None:
        for convert in conversions:
            action = convert(action)
        hook(action)

    return act_now
