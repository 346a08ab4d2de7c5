"""Finds out what a wrapper makes of an action when it gets nothing else. Its env is cut off meanwhile."""

import contextlib
import time
from collections.abc import Iterator
from copy import deepcopy
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorEnv

from alf_async.core.nest import Nest, leaves, leaves_with_paths, map_nest
from alf_async.core.spaces import Array
from alf_async.plant.route import Changer, replace_method

_STEADY_REPEATS = 64
_LONGEST_SECONDS = 0.5
_MOST_SKIPS = 16  # steps of a wrapper in which it may pass nothing on
_MOST_PASSES = 100  # in one step of a wrapper that waits for an observation, which cannot change here
_TOLERANCE = 1e-6
STATELESS = (
    *(gym.wrappers.ClipAction, gym.wrappers.RescaleAction),
    *(gym.wrappers.vector.ClipAction, gym.wrappers.vector.RescaleAction),
)


class NothingPassedOn(Exception):
    """The wrapper has sent the action some other way, or holds it back."""


class _Enough(BaseException):
    pass


class Tap:
    """Listens on both sides of a wrapper. It can answer in the env's place, with the last observation."""

    def __init__(self, changer: Changer, undo: contextlib.ExitStack) -> None:
        self.wrapper, self.inner, self._convert = changer
        self._wrappers_step, self._real_step, self._real_reset = (
            self.wrapper.step,
            self.inner.step,
            self.inner.reset,
        )
        self._zeros = np.zeros(self.inner.num_envs) if isinstance(self.inner, VectorEnv) else np.float64(0)
        self._result: Any = None, {}  # the observation first, and the info last
        self._last_input = self._last_output = None  # of real steps
        self._caught: list[Nest] | None = None  # while the env is cut off
        self._has_looped = False
        replace_method(self.wrapper, "step", self._note_input, undo)
        replace_method(self.inner, "step", self._step, undo)
        replace_method(self.inner, "reset", self._reset, undo)

    def settled(self, action: Nest, steady_seconds: float) -> tuple[Nest, bool | None]:
        """The wrapper's output, and whether that is the whole action. None if it is steady, but may change.

        A wrapper that does not settle gives its first output, as a single step would.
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
                # At a constant speed, it adds the action up, and has only come to a limit.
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
        """To give what it last gave for another action may mean that it has not heard this one."""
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
        """It may be the plant itself, and hold that env for another purpose."""
        return getattr(self.wrapper, "env", None) is not self.inner

    def _pass_on(self, action: Nest) -> Nest:
        if self._convert:
            return self._convert(deepcopy(action))
        with self.cut_off() as caught:
            for _ in range(1 if self.is_adapter else _MOST_SKIPS):
                try:
                    self._wrappers_step(deepcopy(action))
                except _Enough:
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
            raise _Enough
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
    """In the form in which the wrapper gives it."""
    return np.array(wanted, near.dtype).reshape(near.shape) if isinstance(near, np.ndarray) else near
