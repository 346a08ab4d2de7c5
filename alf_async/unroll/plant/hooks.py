"""Finds the optional methods of an env under its wrappers, which do not pass them on."""

import contextlib
import inspect
import logging
from collections.abc import Callable, Iterator
from typing import Any

from gymnasium import Env
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

Hook = Callable[..., object]


def wrapper_chain(env: Any) -> list[Any]:
    """Lists the layers from the outermost wrapper to the env itself. Each is the `env` of the one before."""
    chain = [env]
    while (inner := _wrapped(chain[-1])) is not None and id(inner) not in map(id, chain):
        chain.append(inner)
    return chain


def batch_members(env: Any) -> list[Any]:
    """Returns the envs of a SyncVectorEnv, which can be called one by one. Any other env has none."""
    return list(env.envs) if getattr(type(env), "step", None) is SyncVectorEnv.step else []


def autoreset_mode(env: Any) -> AutoresetMode:
    return AutoresetMode(env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))


def all_layers(env: Any, until: Callable[[Any], object] = lambda layer: False) -> Iterator[Any]:
    """Yields the env and all that it holds, outside in, without looking inside a layer that meets `until`."""
    seen, pending = set(), [env]
    while pending:
        if id(layer := pending.pop()) not in seen:
            seen.add(id(layer))
            yield layer
            pending += [] if until(layer) else reversed(held_envs(layer))


def _wrapped(layer: Any) -> Any:
    """Returns the layer's own `env`, or None. One that `__getattr__` forwards would skip a layer."""
    is_own = "env" in getattr(layer, "__dict__", ()) or hasattr(type(layer), "env")
    return getattr(layer, "env", None) if is_own else None


def held_envs(layer: Any) -> list[Any]:
    """Returns the envs that a layer holds directly.

    Adapters and batches keep their envs under any name, alone or in a list, tuple or dict.
    """
    held = {id(inner): inner} if (inner := _wrapped(layer)) is not None else {}
    for value in list(getattr(layer, "__dict__", {}).values()):
        parts = value.values() if type(value) is dict else value if type(value) in (list, tuple) else [value]
        if _is_env(next(iter(parts), None)):  # a long list of something else costs no time
            held |= {id(part): part for part in parts if _is_env(part)}
    return list(held.values())


def _is_env(value: Any) -> bool:
    return hasattr(type(value), "step") and hasattr(type(value), "reset")


def own_hook(layer: Any, name: str) -> Hook | None:
    """Returns the layer's method `name`, or None if it has none or only forwards one from further in."""
    hook: Hook | None = getattr(layer, name, None)
    if not callable(hook):
        return None
    if getattr(hook, "__self__", None) is layer:
        return hook
    inner = [getattr(each, name, None) for each in all_layers(layer) if each is not layer]
    is_forwarded = hook in inner or inspect.getattr_static(layer, name, None) is None
    return None if is_forwarded and any(map(callable, inner)) else hook


def find_stop_hooks(env: Any) -> list[Hook]:
    """Returns every `safe_stop`, outside in, so that the device's own is called last."""
    hooks: list[Hook] = []
    for layer in all_layers(env):
        hooks += filter(None, [own_hook(layer, "safe_stop"), _workers_stop_hook(layer)])
    return hooks


def stops_every_env(env: Any, hooks: list[Hook]) -> bool:
    """Whether its `hooks` leave no env of a batch or an adapter without a stop."""
    chain = wrapper_chain(env)
    if any(own_hook(layer, "safe_stop") for layer in chain):
        return True
    members = [each for each in held_envs(chain[-1]) if isinstance(each, Env)]
    return all(map(find_stop_hooks, members)) if members else bool(hooks)


def workers_with(layer: Any, name: str) -> tuple[bool, ...]:
    """Says whether each worker of an AsyncVectorEnv has that method. Calling one that it lacks kills it."""
    return layer.call("has_wrapper_attr", name) if isinstance(layer, AsyncVectorEnv) else ()


def _workers_stop_hook(layer: Any) -> Hook | None:
    if not any(has_hook := workers_with(layer, "safe_stop")):
        return None
    logging.getLogger("alf_async").warning(
        "An AsyncVectorEnv passes on only the outermost safe_stop, and only if all its envs have one and "
        "none has failed. For hardware, give a factory of one env and set env_processes."
    )
    return (lambda: layer.call("safe_stop")) if all(has_hook) else None


def stop_and_close(env: Any) -> None:
    """Stops and closes an env that no plant will take charge of. Each call is made, even if one fails."""
    with contextlib.ExitStack() as calls:  # in reverse
        calls.callback(getattr(env, "close", lambda: None))
        for hook in reversed(find_stop_hooks(env)):
            calls.callback(hook)
