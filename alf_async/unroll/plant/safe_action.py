"""Gets the safe action to the motors whole, past wrappers that smooth it, delay it or refuse it.

Each wrapper that may change actions settles on a command for the next, and the env gets the last one.
Wrappers that only count are left out.
"""

import contextlib
import functools
import logging
from collections.abc import Callable
from copy import deepcopy
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import iterate

from alf_async.core.nest import Nest
from alf_async.core.spaces import Array
from alf_async.unroll.plant.hooks import autoreset_mode, batch_members, workers_with
from alf_async.unroll.plant.joint_env import JointEnv
from alf_async.unroll.plant.route import Route
from alf_async.unroll.plant.wrapper_probe import NothingPassedOn, WrapperProbe, numbers

_STATELESS = (
    *(gym.wrappers.ClipAction, gym.wrappers.RescaleAction),
    *(gym.wrappers.vector.ClipAction, gym.wrappers.vector.RescaleAction),
)
# How long a wrapper's output must be steady. The motors do not wait for that: they get what is steady at
# once, and another command only if it then changes, as behind a wrapper that goes by the clock.
AT_ONCE, WITH_PATIENCE = 0.0, 0.25
_SENT = object()  # stands for an action of which nothing is left to send


class SafeCommand(NamedTuple):
    """The safe action on its way through the wrappers, and whether all of it is still there."""

    action: Nest
    is_whole: bool | None = True  # None until it has been looked at with patience


class _NeedsReset(Exception):
    """The env takes no step before a reset."""


class SafeActionSender:
    """Sends the safe action, or the calm command, along one route to the motors."""

    def __init__(self, route: Route, undo: contextlib.ExitStack, may_reset: bool) -> None:
        """`may_reset` is False for a command that holds a position, which after a reset would be a jump."""
        self._route, self._may_reset = route, may_reset
        self._stages = [
            each.convert if type(each.wrapper) in _STATELESS else WrapperProbe(each, undo)
            for each in route.changers
        ]
        members = [] if route.hook else batch_members(route.end)
        self._members = [SafeActionSender(Route(member), undo, may_reset) for member in members]
        self._hides_wrappers = any(workers_with(route.end, "env"))

    def calls(
        self, given: Callable[[float], SafeCommand], ended: Array | None
    ) -> list[Callable[[float], bool]]:
        """Returns a call for each env that can be called by itself. Make it AT_ONCE and then WITH_PATIENCE.

        Each returns False if the action may not have been whole. `ended` has a flag for each env that is
        between two episodes, and is None before the first reset.
        """

        @functools.cache
        def command(patience: float) -> SafeCommand:
            if patience and command(AT_ONCE).is_whole is not None:
                return command(AT_ONCE)
            return self._converted(given(patience), patience, ended is None or bool(ended.any()))

        def send(patience: float) -> bool:
            action, is_whole = command(patience)
            if not (patience and np.allclose(numbers(action), numbers(command(AT_ONCE).action))):
                try:
                    self._send(action, ended)
                except _NeedsReset:
                    return False
            left_out = _agents_left_out(self._route.end, action)
            if left_out and not patience:
                logging.getLogger("alf_async").warning(
                    "The safe_action did not reach %s, which env.agents does not list. The env must itself "
                    "bring an agent to rest when it leaves, and at a reset.",
                    ", ".join(left_out),
                )
            return is_whole is not False and not (self._hides_wrappers or left_out)

        def share(index: int, patience: float) -> SafeCommand:
            batch, is_whole = command(patience)
            space = self._route.end.action_space
            return SafeCommand(batch if batch is _SENT else list(iterate(space, batch))[index], is_whole)

        shares = [
            member.calls(functools.partial(share, index), None if ended is None else ended[index : index + 1])
            for index, member in enumerate(self._members)
        ]
        if shares and ended is not None and not self._may_reset and _resets_at_once(self._route.end):
            # Such an env has a new pose already, from which the last command would be a jump.
            shares = [[lambda _: False] if is_new else own for own, is_new in zip(shares, ended, strict=True)]
        return [call for calls in shares for call in calls] or [send]

    def _converted(self, command: SafeCommand, patience: float, is_between_episodes: bool) -> SafeCommand:
        action, verdicts = command.action, [command.is_whole]
        for stage in self._stages:
            if action is _SENT or not isinstance(stage, WrapperProbe):
                action = action if action is _SENT else stage(deepcopy(action))  # type: ignore[operator,misc]
                continue
            action, is_whole = _through(stage, action, patience, is_between_episodes, self._may_reset)
            verdicts.append(is_whole)
            if is_whole is False:
                logging.getLogger("alf_async").warning(
                    "%s does not settle on a new command for the safe_action, which may therefore not arrive "
                    "whole. Give the env a safe_stop().",
                    type(stage.wrapper).__name__,
                )
        return SafeCommand(action, False if False in verdicts else None if None in verdicts else True)

    def _send(self, action: Nest, ended: Array | None) -> None:
        end = self._route.end
        if action is _SENT:
            pass
        elif self._route.hook:
            self._route.hook(deepcopy(action))
        elif isinstance(end, VectorEnv):
            if not self._may_reset and ended is not None and ended.any():
                raise _NeedsReset
            _step_batch(end, action, ended)
        # rtgym drops the action of a step that ends the episode.
        elif ended is None or ended.any() or any(end.step(deepcopy(action))[2:4]):
            _step_between_episodes(end, action, self._may_reset)


def _resets_at_once(env: Any) -> bool:
    return autoreset_mode(env) == AutoresetMode.SAME_STEP


def _agents_left_out(env: Any, safe_action: Nest) -> list[str]:
    last_commands = env.last_commands if isinstance(env, JointEnv) and safe_action is not _SENT else {}
    return [
        str(agent)
        for agent, command in last_commands.items()
        if not np.array_equal(numbers(command), numbers(safe_action[str(agent)]))
    ]


def _through(
    probe: WrapperProbe, action: Nest, patience: float, is_between_episodes: bool, may_reset: bool
) -> tuple[Nest, bool | None]:
    """Returns what one wrapper passes on for the action, and whether that is whole.

    A wrapper may refuse a step because its episode is over, or because a device of its own has failed.
    """
    try:
        try:
            return probe.settled(action, patience)
        except NothingPassedOn:
            raise
        except Exception:
            if not is_between_episodes:
                raise
        with probe.cut_off():
            probe.wrapper.reset()
        return probe.settled(action, patience)
    except NothingPassedOn:
        return _SENT, probe.is_adapter
    except Exception:
        # Scaling and filtering leave a zero as it is.
        if probe.wrapper.action_space == probe.inner.action_space and not numbers(action).any():
            return action, True
        if not is_between_episodes:
            raise
    if not may_reset:
        return _SENT, False
    probe.wrapper.reset()
    return probe.settled(action, patience)


def _step_between_episodes(env: Any, action: Nest, may_reset: bool) -> None:
    """Steps an env whose episode has ended. A reset may move the plant, so only a refusal leads to one."""
    try:
        env.step(deepcopy(action))
    except Exception:
        if not may_reset:
            raise _NeedsReset from None
        env.reset()
        env.step(deepcopy(action))


def _step_batch(env: VectorEnv[Any, Any, Any], action: Nest, ended: Array | None) -> None:
    """Steps a VectorEnv, after any reset that it needs.

    Trying first could kill an AsyncVectorEnv's worker.
    """
    mode = autoreset_mode(env)
    if ended is None:
        env.reset()
    elif ended.any() and mode == AutoresetMode.DISABLED:
        env.reset(options={"reset_mask": ended})
    elif ended.any() and mode == AutoresetMode.NEXT_STEP:
        env.step(deepcopy(action))  # in which an env that has ended only resets
    env.step(deepcopy(action))
