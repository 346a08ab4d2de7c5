"""Finds out what one wrapper passes on for an action, while the env is cut off."""

import contextlib
import time
from collections.abc import Iterator
from copy import deepcopy
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv

from alf_async.core.nest import Nest, leaves, leaves_with_paths, map_nest
from alf_async.core.spaces import Array
from alf_async.unroll.plant.route import ChangingWrapper, replace_method

_STEADY_REPEATS = 64
_LONGEST_SECONDS = 0.5
_MOST_SKIPS = 16  # a wrapper may pass nothing on for this many steps
_MOST_PASSES = 100  # a wrapper that steps its env more often than this in one step is waiting in vain
_TOLERANCE = 1e-6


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
