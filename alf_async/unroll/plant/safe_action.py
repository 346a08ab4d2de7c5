"""Gets the safe action to the motors whole, past wrappers that smooth it, delay it or refuse it.

Each wrapper that may change actions settles on a command for the next, and the env gets the last one.
Wrappers that only count are left out.
"""

import contextlib
import functools
import logging
import time
from collections.abc import Callable, Iterator
from copy import deepcopy
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import iterate

from alf_async.core.nest import Nest, leaves, leaves_with_paths, map_nest
from alf_async.core.spaces import Array
from alf_async.unroll.plant.hooks import autoreset_mode, batch_members, workers_with
from alf_async.unroll.plant.joint_env import JointEnv
from alf_async.unroll.plant.route import ChangingWrapper, Route, replace_method

_STEADY_REPEATS = 64
_LONGEST_SECONDS = 0.5
_MOST_SKIPS = 16  # a wrapper may pass nothing on for this many steps
_MOST_PASSES = 100  # a wrapper that steps its env more often than this in one step is waiting in vain
_TOLERANCE = 1e-6
_STATELESS = (
    *(gym.wrappers.ClipAction, gym.wrappers.RescaleAction),
    *(gym.wrappers.vector.ClipAction, gym.wrappers.vector.RescaleAction),
)
# How long a wrapper's output must be steady. The motors do not wait for that: they get what is steady at
# once, and another command only if it then changes, as behind a wrapper that goes by the clock.
AT_ONCE, WITH_PATIENCE = 0.0, 0.25
_SENT = object()  # stands for an action of which nothing is left to send


class NothingPassedOn(Exception):
    """The wrapper has sent the action some other way, or holds it back."""


class _WrapperLoops(BaseException):
    """Breaks out of a wrapper that keeps stepping its env, in wait for an observation that cannot change."""


class WrapperProbe:
    """Finds out what a wrapper makes of an action, without moving the plant.

    It intercepts the calls on both sides of the wrapper, and can answer in the env's place with the last
    observation.
    """

    def __init__(self, changer: ChangingWrapper, undo: contextlib.ExitStack) -> None:
        self.wrapper, self.inner, self._convert = changer
        self._wrappers_step, self._real_step, self._real_reset = (
            self.wrapper.step,
            self.inner.step,
            self.inner.reset,
        )
        self._zeros = np.zeros(self.inner.num_envs) if isinstance(self.inner, VectorEnv) else np.float64(0)
        self._result: Any = None, {}  # the observation first, and the info last
        # These are the actions into and out of the wrapper at the last real step.
        self._last_input = self._last_output = None
        self._caught: list[Nest] | None = None  # what the wrapper passes on while the env is cut off
        self._has_looped = False
        replace_method(self.wrapper, "step", self._note_input, undo)
        replace_method(self.inner, "step", self._step, undo)
        replace_method(self.inner, "reset", self._reset, undo)

    def settled(self, action: Nest, steady_seconds: float) -> tuple[Nest, bool | None]:
        """Repeats `action` until the wrapper's output is steady. Returns that, and whether it is whole.

        The second value is None if the output is steady for now, but may still change. A wrapper that does
        not settle gives its first output, as a single step would.
        """
        self._has_looped = False
        if not steady_seconds:  # a later look would find the safe action in their place
            self._before_the_stop = self._last_input, self._last_output
        first = deepcopy(output := self._pass_on(action))
        values, began = numbers(output), time.monotonic()
        change, changed_at, steady, is_ramp = np.zeros_like(values), began, 0, False
        while not _is_same(output, action):
            now = time.monotonic()
            if steady >= _STEADY_REPEATS and now >= changed_at + steady_seconds:
                # A wrapper whose output rose at a constant speed adds actions up, and has only hit a limit.
                return (first, False) if is_ramp else (output, self._judge(action, output, steady_seconds))
            try:
                if now > began + _LONGEST_SECONDS:
                    raise TimeoutError
                output = self._pass_on(action)
            except Exception:  # it may also count steps, and refuse more than an episode's
                return first, changed_at == began and self._judge(action, first, _LONGEST_SECONDS)
            before, last_change, values = values, change, numbers(output)
            change = values - before
            is_ramp |= bool(
                (np.isclose(change, last_change, 1e-4, 0) & (abs(change) > 10 * _TOLERANCE)).any()
            )
            steady, changed_at = (steady + 1, changed_at) if (abs(change) <= 1e-9).all() else (0, now)
        return map_nest(_exactly, output, action), True

    def _judge(self, action: Nest, output: Nest, steady_seconds: float) -> bool | None:
        """Says whether a steady output is the whole action, or None if it is too early to tell.

        A wrapper that repeats what it last gave for another action may not have taken this one.
        """
        last_input, last_output = self._before_the_stop
        is_unchanged = _is_same(output, last_output) and not _is_same(action, last_input)
        return not (is_unchanged or self._has_looped) if steady_seconds else None

    @contextlib.contextmanager
    def cut_off(self) -> Iterator[list[Nest]]:
        self._caught = caught = list[Nest]()
        try:
            yield caught
        finally:
            self._caught = None

    @property
    def is_adapter(self) -> bool:
        """Whether this is an adapter, which may be the plant itself and hold its env for another purpose."""
        return getattr(self.wrapper, "env", None) is not self.inner

    def _pass_on(self, action: Nest) -> Nest:
        if self._convert:
            return self._convert(deepcopy(action))
        with self.cut_off() as caught:
            for _ in range(1 if self.is_adapter else _MOST_SKIPS):
                try:
                    self._wrappers_step(deepcopy(action))
                except _WrapperLoops:
                    self._has_looped = True
                except Exception:
                    if not caught:
                        raise
                if caught:
                    return caught[-1]
        raise NothingPassedOn

    def _note_input(self, action: Nest, *more: Any, **options: Any) -> Any:
        self._last_input = deepcopy(action)
        return self._wrappers_step(action, *more, **options)

    def _step(self, action: Nest, *more: Any, **options: Any) -> Any:
        if self._caught is None:
            self._last_output = deepcopy(action)
            self._result = self._real_step(action, *more, **options)
            return self._result
        self._caught.append(deepcopy(action))
        if len(self._caught) > _MOST_PASSES:
            raise _WrapperLoops
        observation, info = self._reset()
        return observation, self._zeros * 0, self._zeros > 0, self._zeros > 0, info

    def _reset(self, *arguments: Any, **options: Any) -> Any:
        if self._caught is None:
            self._result = self._real_reset(*arguments, **options)
            return self._result
        return deepcopy(self._result[0]), dict(self._result[-1])


def numbers(action: Nest) -> Array:
    try:
        return np.concatenate([np.asarray(leaf, np.float64).ravel() for leaf in leaves(action)])
    except (TypeError, ValueError):  # the env takes commands that are no numbers
        return np.zeros(0)


def _is_same(one: Nest, other: Nest) -> bool:
    values, target = numbers(one), numbers(other)
    paths = ({path for path, _ in leaves_with_paths(nest)} for nest in (one, other))
    if values.shape != target.shape or not len(values) or next(paths) != next(paths):
        return False
    return bool((abs(values - target) <= _TOLERANCE * (1 + 10 * abs(target))).all())


def _exactly(near: Any, wanted: Any) -> Any:
    """Returns `wanted` in the dtype and shape of `near`, which the wrapper gave and which is close to it."""
    return np.array(wanted, near.dtype).reshape(near.shape) if isinstance(near, np.ndarray) else near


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
