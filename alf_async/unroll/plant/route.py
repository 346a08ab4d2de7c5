"""The way of a command through an env's wrappers. It passes each of them, once.

An action leaves early, by `act_now`, only if all that the wrappers above do to it is known. Otherwise it goes
through their `step`, and `act_now` is called with what arrives.
"""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from copy import deepcopy
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import gymnasium as gym
from gymnasium.vector import VectorEnv

from alf_async.core.nest import Nest
from alf_async.unroll.plant.hooks import Hook, all_layers, held_envs, own_hook, workers_with, wrapper_chain

# These classes, listed by package, have a `step` that hands the action on as it is. Any other may change it.
_PASSING = {
    "gymnasium": """Wrapper ObservationWrapper RewardWrapper VectorWrapper VectorObservationWrapper
        VectorRewardWrapper Autoreset TimeLimit OrderEnforcing PassiveEnvChecker RecordEpisodeStatistics
        RenderCollection RecordVideo HumanRendering TimeAwareObservation FrameStackObservation
        NormalizeReward VectorizeTransformObservation""".split(),  # noqa: SIM905
    "stable_baselines3": ["Monitor"],
    "alf_async": ["RecordedEnv", "RecordedVectorEnv"],
}
# These `step` methods hand on what the wrapper's method of the given name makes of the action.
_CONVERTING = {gym.ActionWrapper.step: "action", gym.vector.VectorActionWrapper.step: "actions"}


class ChangingWrapper(NamedTuple):
    """A wrapper that may change actions."""

    wrapper: Any
    inner: Any
    convert: Callable[[Nest], Nest] | None  # None if the wrapper changes them in a `step` of its own


class Route:
    """The wrappers above `end`, which is the outermost layer with `act_now`, or else the env itself."""

    def __init__(self, env: Any) -> None:
        self.env, chain = env, _chain(env)
        owners = [depth for depth, layer in enumerate(chain) if own_hook(layer, "act_now")]
        envs = [depth for depth, layer in enumerate(chain) if isinstance(layer, gym.Env | VectorEnv)]
        depth = owners[0] if owners else max(envs, default=0)
        self.end, self.hook = chain[depth], own_hook(chain[depth], "act_now")
        self.changers = _changers(pairwise(chain[: depth + 1]))
        self._between_hooks = _changers(chain[at : at + 2] for at in range(depth, max(owners, default=0)))
        self.act_now: Hook | None = None  # sends an action early, if it may
        # What each wrapper gave for `act_now` is kept under its id, until the next `step`.
        self._converted: dict[int, Nest] = {}

    def connect(self, undo: ExitStack, may_be_early: bool = True) -> list[str]:
        """Puts the route into force. Returns what the user should know of it."""
        notes, unknown = [], [each.wrapper for each in self.changers if not each.convert]
        if self.hook and may_be_early and not unknown:
            self.act_now = self._act_early
            for wrapper, _, _ in self.changers:
                replace_method(wrapper, "step", partial(self._step_as_converted, wrapper, wrapper.step), undo)
        # Where there is an `act_now`, `step` may do nothing but read the sensors.
        sends_itself = self.act_now and _sends_commands(self.end)
        layers = [] if sends_itself else list(all_layers(self.env, until=_sends_commands))
        for layer in (relayed := list(filter(_sends_commands, layers))):
            replace_method(layer, "step", partial(_act_and_step, layer.act_now, layer.step), undo)
        if relayed or (self.hook and unknown):
            notes.append(
                "Actions reach act_now through step, and so a period later, because "
                f"{_name([*unknown, self.end][0])} may change them. A wrapper lets them leave early if it is "
                "an ActionWrapper, ObservationWrapper or RewardWrapper without a step of its own."
            )
        if sends_itself and self._between_hooks:
            notes.append(
                f"{_name(self.end)}.act_now is called, and must itself do what "
                f"{_name(self._between_hooks[0].wrapper)}.step does to an action. Otherwise the act_now "
                "further in gets commands that have bypassed it."
            )
        if any(any(workers_with(layer, "act_now")) for layer in layers):
            notes.append(
                "The act_now of envs in an AsyncVectorEnv is never called, so they get only what their step "
                "sends. Give a factory of one env and set env_processes."
            )
        return notes

    def forget(self) -> None:
        """Drops the converted actions, since the `step` that was to follow `act_now` will not come."""
        self._converted.clear()

    def _act_early(self, action: Nest) -> None:
        for wrapper, _, convert in self.changers:
            action = convert(action)  # type: ignore[misc]
            self._converted[id(wrapper)] = deepcopy(action)
        self.hook(action)  # type: ignore[misc]

    def _step_as_converted(self, wrapper: Any, step: Hook, action: Nest) -> Any:
        """Steps with the action that was converted for `act_now`, if there is one.

        A conversion may keep state or draw random numbers, so it runs only once for each command.
        """
        if id(wrapper) in self._converted:
            return wrapper.env.step(self._converted.pop(id(wrapper)))
        return step(action)


def replace_method(layer: Any, name: str, method: Hook, undo: ExitStack) -> None:
    """Replaces a method on this one object, for whoever holds it. Closing `undo` restores the old one."""
    own = vars(layer)
    undo.callback(*((own.__setitem__, name, own[name]) if name in own else (own.pop, name, None)))
    own[name] = method


def changers_above(env: Any, layer: Any) -> list[ChangingWrapper] | None:
    """Returns the wrappers above `layer` that may change actions, outermost first.

    It returns None if no single chain of wrappers leads to that layer.
    """
    chain = _chain(env)
    depth = next((depth for depth, each in enumerate(chain) if each is layer), None)
    return None if depth is None else _changers(pairwise(chain[: depth + 1]))


def _chain(env: Any) -> list[Any]:
    """Returns the chain of wrappers, and follows it into an adapter that holds one env under any name."""
    chain = wrapper_chain(env)
    while not isinstance(chain[-1], VectorEnv) and len(held := held_envs(chain[-1])) == 1:
        more = wrapper_chain(held[0])
        if {*map(id, more)} & {*map(id, chain)} or not isinstance(more[-1], gym.Env):
            break
        chain += more
    ends = [depth for depth, layer in enumerate(chain) if getattr(type(layer), "ends_route", False)]
    return chain[: ends[0] + 1] if ends else chain


def _changers(pairs: Iterable[Any]) -> list[ChangingWrapper]:
    changers = []
    for wrapper, inner in pairs:
        step: Any = getattr(wrapper.step, "__func__", None)
        known = _PASSING.get(step.__module__.partition(".")[0], []) if step else []
        if step in _CONVERTING and wrapper.step.__self__ is wrapper:
            changers.append(ChangingWrapper(wrapper, inner, getattr(wrapper, _CONVERTING[step])))
        elif not (known and step.__qualname__.partition(".")[0] in known) and wrapper.step != inner.step:
            changers.append(ChangingWrapper(wrapper, inner, None))
    return changers


def _sends_commands(layer: Any) -> bool:
    """Whether the layer has an `act_now` that reaches the motors.

    That of a WallClock only holds a command, which it later gives to its env's `step`.
    """
    return bool(own_hook(layer, "act_now")) and not getattr(type(layer), "acts_through_step", False)


def _act_and_step(act_now: Hook, step: Hook, action: Nest) -> Any:
    act_now(deepcopy(action))
    return step(action)


def _name(layer: Any) -> str:
    return type(layer).__name__
