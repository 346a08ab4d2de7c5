"""Finds the optional methods of an env under its wrappers, which do not pass them on."""

from collections.abc import Callable, Iterator
from typing import Any

import gymnasium as gym

from alf_async.core.errors import ConfError
from alf_async.core.nest import Nest


def _layers(env: Any) -> Iterator[Any]:
    """From the outermost wrapper to the env itself."""
    seen = set()
    while env is not None and id(env) not in seen:
        seen.add(id(env))
        yield env
        env = getattr(env, "env", None)


def find_safe_stop(env: Any) -> Callable[[], object] | None:
    return next(
        (layer.safe_stop for layer in _layers(env) if callable(getattr(layer, "safe_stop", None))), None
    )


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
