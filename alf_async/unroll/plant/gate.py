"""The gate between a policy and the plant: no action that is not finite, or not allowed, gets through."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from alf_async.core.layout import Layout, Rows
from alf_async.core.nest import Nest, leaves_with_paths, path_name
from alf_async.core.spaces import Array, Space, bounds, space_nest
from alf_async.unroll.plant.actions import row_reader
from alf_async.unroll.plant.calm import Calm, idle_agent_writer
from alf_async.unroll.plant.change_limit import ChangeLimiter
from alf_async.unroll.plant.writer import SMALL, BadValue, as_numbers, is_finite, leaf_writer, pick_leaf

ActionFilter = Callable[[Nest, Nest], Nest]


class ActionGate:
    """The only writer of a policy's actions into the rows, from which the plant takes its commands."""

    def __init__(
        self,
        layout: Layout,
        rows: Rows,
        calm: Calm,
        limiter: ChangeLimiter | None = None,
        action_filter: ActionFilter | None = None,
        stops_idle_agents: bool = False,
        fallbacks: Sequence[Callable[[], None]] = (),
    ) -> None:
        """With `stops_idle_agents`, an agent that has ended gets the safe action, which no limit delays.

        The `fallbacks` may replace an action, and come first, so that theirs pass every limit too.
        """
        self._writers = batch_writers("the policy's action", layout, rows, "action")
        self._observation = layout.view(rows, "observation")
        rules = [idle_agent_writer(layout, rows, calm), limiter.limit if limiter else None]
        self._rules = [*fallbacks, *filter(None, reversed(rules) if stops_idle_agents else rules)]
        if action_filter:
            self._rules += [_filter_of_one_env(action_filter, layout, rows, at) for at in range(len(rows))]

    def admit(self, actions: Sequence[Any]) -> None:
        """Writes the actions into the rows, and limits them. It takes a batch for each leaf of the space.

        A Box action is clipped to its bounds. Anything else that is not in the space raises BadValue.
        """
        try:
            for write, action in zip(self._writers, actions, strict=True):
                write(action)
        except BadValue as error:
            raise BadValue(f"{error}{self._wild_reading()}") from None
        for rule in self._rules:
            rule()

    def _wild_reading(self) -> str:
        for path, values in leaves_with_paths(self._observation):
            sizes = np.abs(values.reshape(len(values), -1), dtype=np.float64)
            if values.dtype.kind == "f" and sizes.max(initial=0) > 1e8:
                element = f"{path_name('observation', path)}[{sizes.max(0).argmax()}]"
                advice = "If that is a glitch, resume; FiniteObservations can limit it."
                return f". It was given {sizes.max():g} in {element}. {advice}"
        return ""


def _filter_of_one_env(
    action_filter: ActionFilter, layout: Layout, rows: Rows, index: int
) -> Callable[[], None]:
    read_observation, read_action = (
        row_reader(layout, rows, index, group) for group in ("observation", "action")
    )
    write = nest_writer("action_filter's action", layout, rows[index : index + 1], "action")
    return lambda: write(action_filter(read_observation(), read_action()))


def batch_writers(name: str, layout: Layout, rows: Rows, group: str) -> list[Callable[[Any], None]]:
    """Returns a function for each leaf of the action, which checks a batch and writes it into `group`.

    A Box's values are clipped to its bounds.
    """
    return [
        _action_writer(path_name(name, path), space, rows[path_name(group, path)])
        for path, space in leaves_with_paths(space_nest(layout.action_space))
    ]


def nest_writer(name: str, layout: Layout, row: Rows, group: str) -> Callable[[Nest], None]:
    """Returns a function that checks one env's action, clips it and writes it into `group` of the row."""
    paths = [path for path, _ in leaves_with_paths(layout.specs["action"])]
    writers = list(zip(paths, batch_writers(name, layout, row, group), strict=True))

    def write_nest(action: Nest) -> None:
        for path, write in writers:
            write(pick_leaf(name, action, path))

    return write_nest


def _action_writer(name: str, space: Space, target: Array) -> Callable[[Any], None]:
    write_checked = leaf_writer(name, space, target)
    shape, dtype, is_box = target.shape, target.dtype, isinstance(space, spaces.Box)
    # The bounds get the full shape now, since broadcasting at each step would cost more than the clipping.
    low, high = (np.broadcast_to(bound, shape).copy() for bound in bounds(space))
    # Any value between these is allowed in every element.
    surely_low, surely_high = (
        np.nan_to_num([low.max(), high.min()]).tolist() if 0 < target.size <= SMALL else (1, 0)
    )

    def write(value: Any) -> None:
        if (
            type(value) is np.ndarray
            and value.dtype == dtype
            and value.shape == shape
            and surely_low <= surely_high
        ):
            for element in value.ravel().tolist():
                if not surely_low <= element <= surely_high:
                    break
            else:
                target[...] = value
                return
        if type(value) is not np.ndarray or value.shape != shape or value.dtype.kind not in "biuf":
            unbatched = len(target) == 1 and np.ndim(value) < len(shape)
            value = as_numbers(name, value, shape[1:])[None] if unbatched else as_numbers(name, value, shape)
        if not is_box:
            write_checked(value)
        elif not is_finite(value):  # before clipping, which would turn infinity into full throttle
            raise BadValue(f"{name} is not finite: {value!r:.200}")
        elif value.dtype == target.dtype:
            target[...] = np.minimum(np.maximum(value, low), high)
        else:
            value = value.clip(low, high)
            write_checked(value if target.dtype.kind == "f" else value.round())

    return write
