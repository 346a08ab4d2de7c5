"""Checks what an env returns and copies it into rows.

Writing straight into an array would hide faults: shapes broadcast, integers wrap and None becomes NaN.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from alf_async.core.errors import UnrollerError
from alf_async.core.layout import Layout, Rows
from alf_async.core.nest import Path, leaves_with_paths, path_name, pick
from alf_async.core.safeguards import InfoLimit
from alf_async.core.spaces import FROM_GYM, Array, Space, bounds, space_nest
from alf_async.core.steps import StepType

RESET_RESULT = ("observation", "info")
STEP_RESULT = ("observation", "reward", "terminated", "truncated", "info")

_OLD_API = f". If it follows the old `gym` package: {FROM_GYM}"
_LARGEST_REWARD = float(np.finfo(np.float32).max)
_REPLACE_THEM = (
    " If the sensor may give that, wrap the env in alf_async.config.wrappers.FiniteObservations; in a conf, "
    "create_environment.wrappers = [@FiniteObservations]."
)
SMALL = 64  # up to this many elements, plain Python checks values faster than NumPy


class BadValue(UnrollerError):
    """An env or a policy gave a value that does not fit. The message names it, and the tick adds the step."""


def as_numbers(name: str, value: Any, shape: tuple[int, ...]) -> Array:
    """Returns `value` as a numeric array of `shape`. One element fits any shape that holds one."""
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise BadValue(f"{name} is not an array of numbers: {error}") from None
    if array.dtype.kind not in "biuf":
        raise BadValue(f"{name} is not numeric: {value!r:.200}")
    if array.shape == shape:
        return array
    if array.size == 1 == math.prod(shape):
        return array.reshape(shape)
    raise BadValue(f"{name} has shape {array.shape} instead of {shape}")


def is_finite(array: Array) -> bool:
    if array.size <= SMALL and math.isfinite(sum(array.ravel().tolist())):
        return True
    return bool(np.isfinite(array).all())


def _culprit(value: Array, is_bad: Array) -> str:
    if value.size == 1:
        return str(value.item())
    first, count = np.argwhere(is_bad)[0].tolist(), np.count_nonzero(is_bad)
    others = f", and {count - 1:,} more of its {value.size:,} are at fault" * bool(count > 1)
    return f"element {first} is {value[tuple(first)]}{others}"


def leaf_writer(name: str, space: Space, target: Array) -> Callable[[Any], None]:
    """Returns a function that checks a value of a leaf space, or a batch, and copies it into `target`.

    A Box's bounds are not checked: sensors overshoot, and learning is none the worse.
    """
    shape, dtype = target.shape, target.dtype
    is_float, is_choice = dtype.kind == "f", not isinstance(space, spaces.Box)
    low, high = bounds(space)
    single_range = range(low.item(), high.item() + 1) if is_choice and target.size == 1 else ()

    def write(value: Any) -> None:
        if type(value) is not np.ndarray or value.shape != shape or value.dtype.kind not in "biuf":
            value = as_numbers(name, value, shape)
        if value.dtype == dtype:
            target[...] = value
        else:
            with np.errstate(all="ignore"):
                target[...] = value
            if not is_float and (target != value).any():
                raise BadValue(
                    f"{name} does not fit its space's dtype {dtype}: {_culprit(value, target != value)}"
                )
        if is_float and not is_finite(target):
            fix = _REPLACE_THEM * name.startswith("observation")
            raise BadValue(f"{name} is not finite: {_culprit(value, ~np.isfinite(target))}.{fix}")
        if is_choice and not (single_range and target.item() in single_range):  # noqa: SIM102
            if (target < low).any() or (target > high).any():
                is_outside = (target < low) | (target > high)
                raise BadValue(f"{name} is outside its space {space!s:.200}: {_culprit(value, is_outside)}")

    return write


class RowWriter:
    """Writes the results of one env into one of the rows."""

    def __init__(self, layout: Layout, rows: Rows, index: int) -> None:
        self._index = index
        self._step_type, self._reward, self._discount = rows["step_type"], rows["reward"], rows["discount"]
        self._observation_writers: list[tuple[Path, Callable[[Any], None]]] = []
        for path, space in leaves_with_paths(space_nest(layout.observation_space)):
            name = path_name("observation", path)
            self._observation_writers.append((path, leaf_writer(name, space, rows[name][index, ...])))
        self._info = {key: column[index, ...] for key, column in layout.view(rows, "env_info").items()}
        self._limits = layout.info_limits

    def write_reset(self, observation: Any, info: Any) -> None:
        self._write(StepType.FIRST, observation, 0.0, 1.0, info)

    def write_step(self, observation: Any, reward: Any, terminated: Any, truncated: Any, info: Any) -> None:
        if type(reward) is not float or not abs(reward) <= _LARGEST_REWARD:
            reward = as_reward("reward", reward)
        if type(terminated) is not bool:
            terminated = as_flag("terminated", terminated)
        if type(truncated) is not bool:
            truncated = as_flag("truncated", truncated)
        step_type = StepType.LAST if terminated or truncated else StepType.MID
        self._write(step_type, observation, reward, 0.0 if terminated else 1.0, info)

    def _write(self, step_type: int, observation: Any, reward: float, discount: float, info: Any) -> None:
        for path, write in self._observation_writers:
            write(pick_leaf("observation", observation, path) if path else observation)
        for key, target in self._info.items():
            write_info(
                key, info.get(key) if isinstance(info, Mapping) else None, target, self._limits.get(key)
            )
        index = self._index
        self._step_type[index], self._reward[index], self._discount[index] = step_type, reward, discount


def write_info(key: str, value: Any, target: Array, limit: InfoLimit | None) -> None:
    """Of an array that has a limit and no stated shape, the worst element is kept."""
    if limit and not target.shape and np.size(value) > 1:
        value = limit.worst_of(as_numbers(f"info[{key!r}]", value, np.shape(value)))
    target[...] = np.nan if value is None else as_numbers(f"info[{key!r}]", value, target.shape)


def pick_leaf(root: str, nest: Any, path: Path) -> Any:
    try:
        return pick(nest, path)
    except (LookupError, TypeError):
        raise BadValue(f"{path_name(root, path)} is missing from {nest!r:.200}") from None


def as_reward(name: str, value: Any) -> float:
    reward = float(value if isinstance(value, float) else as_numbers(name, value, ()))
    if not abs(reward) <= _LARGEST_REWARD:
        raise BadValue(f"{name} is not finite in float32: {reward}")
    return reward


def as_flag(name: str, value: Any) -> bool:
    number = value or 0 if value is None or type(value) is bool else as_numbers(name, value, ()).item()
    if math.isnan(number):
        raise BadValue(f"{name} is NaN instead of True or False")
    return bool(number)


def unpack(result: Any, call: str, fields: tuple[str, ...]) -> Any:
    """Checks that `reset` or `step` returned what gymnasium's API has it return."""
    if not isinstance(result, tuple | list) or len(result) != len(fields):
        raise BadValue(
            f"{call} returned {result!r:.200} instead of gymnasium's ({', '.join(fields)}){_OLD_API}"
        )
    return result
