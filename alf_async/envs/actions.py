"""The gate between a policy and an env: no action that is not finite, or not in the space, gets through."""

import logging
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces

from alf_async.core.errors import ConfError
from alf_async.core.layout import Layout, Rows
from alf_async.core.nest import Nest, Path, leaves_with_paths, map_nest, path_name, pick
from alf_async.core.spaces import Array, Space, bounds, space_nest
from alf_async.envs.writer import BadValue, as_numbers, is_finite, leaf_writer, pick_leaf


def action_writers(layout: Layout, rows: Rows) -> list[Callable[[Any], None]]:
    """For each leaf of the action space, a function that puts a batch of actions into `rows`.

    A Box action is clipped to its bounds. Anything else that is not in the space raises BadValue.
    """
    writers = []
    for path, space in leaves_with_paths(space_nest(layout.action_space)):
        name = path_name("action", path)
        writers.append(_action_writer(f"the policy's {name}", space, rows[name]))
    return writers


def _action_writer(name: str, space: Space, target: Array) -> Callable[[Any], None]:
    write_checked = leaf_writer(name, space, target)
    shape, is_box = target.shape, isinstance(space, spaces.Box)
    # In full, since broadcasting at each step would cost more than the clipping.
    low, high = (np.broadcast_to(bound, shape).copy() for bound in bounds(space))

    def write(value: Any) -> None:
        if type(value) is not np.ndarray or value.shape != shape or value.dtype.kind not in "biuf":
            unbatched = len(target) == 1 and np.shape(value) == shape[1:]
            value = as_numbers(name, np.asarray(value)[None] if unbatched else value, shape)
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


def action_reader(layout: Layout, rows: Rows, index: int) -> Callable[[], Nest]:
    """A function that gives one env its action. It is a copy, since envs keep actions and change them."""
    readers = map_nest(
        # Some envs use a Discrete action as a dict key, so it must be a plain integer.
        lambda space, column: getattr(
            column[index, ...], "item" if isinstance(space, spaces.Discrete) else "copy"
        ),
        space_nest(layout.action_space),
        layout.view(rows, "action"),
    )
    return readers if callable(readers) else lambda: map_nest(lambda read: read(), readers)


class ChangeLimiter:
    """Keeps each Box action within `limits` of the one executed before it.

    An episode's first action starts from the safe action, or else from the point of the space nearest to 0.
    """

    def __init__(self, layout: Layout, rows: Rows, limits: Nest, safe_action: Nest | None) -> None:
        if safe_action is not None:
            safe_action = checked_safe_action(safe_action, layout.action_space)
        self._boxes = []
        for path, space in leaves_with_paths(space_nest(layout.action_space)):
            if isinstance(space, spaces.Box):
                rest = np.clip(0, space.low, space.high) if safe_action is None else pick(safe_action, path)
                columns = rows[path_name("action", path)], rows[path_name("prev_action", path)]
                self._boxes.append((*columns, _checked_limit(limits, path, space), rest, space))
        if not self._boxes:
            raise ConfError(f"max_action_change needs Box actions, and the env's are {layout.action_space}.")

    def limit(self, first_steps: list[int]) -> None:
        for action, before, limit, rest, space in self._boxes:
            start = before.astype(np.float64)
            start[first_steps] = rest
            action[...] = action.clip(start - limit, start + limit).clip(space.low, space.high)


def _checked_limit(limits: Nest, path: Path, space: spaces.Box) -> Array:
    name = path_name("max_action_change", path)
    try:
        value = limits if np.isscalar(limits) else pick_leaf("max_action_change", limits, path)
        limit = as_numbers(name, np.full(space.shape, value) if np.isscalar(value) else value, space.shape)
        limit = limit if space.dtype.kind == "f" else np.floor(limit)
        if not (limit > 0).all():
            raise BadValue(f"{name} is {value!r}, which lets no action change")
    except BadValue as error:
        raise ConfError(f"{error}. Give a positive number, or one for each element of the action.") from None
    return limit


class Takeover:
    """Puts the action that a person executed in place of the policy's, and flags the step."""

    KEY = "intervene_action"  # in `info`, as in HIL-SERL

    def __init__(self, layout: Layout, rows: Rows, index: int) -> None:
        self._flags, self._index, self._name = rows["intervened"], index, f"info[{self.KEY!r}]"
        self._writers = [
            (
                path,
                leaf_writer(path_name(self._name, path), space, rows[path_name("action", path)][index, ...]),
            )
            for path, space in leaves_with_paths(space_nest(layout.action_space))
        ]
        self._boxes = [
            (rows[path_name("action", path)][index, ...], space)
            for path, space in leaves_with_paths(space_nest(layout.action_space))
            if isinstance(space, spaces.Box)
        ]
        self._has_warned = False

    def note(self, info: Any) -> None:
        action = info.get(self.KEY) if isinstance(info, dict) else None
        self._flags[self._index] = action is not None
        if action is not None:
            for path, write in self._writers:
                write(pick_leaf(self._name, action, path))
            for target, space in self._boxes:
                if not self._has_warned and not space.contains(target):
                    self._has_warned = True
                    logging.getLogger("alf_async").warning(
                        "%s is %s, outside %s, and is stored clipped. Give it in the units of the outermost "
                        "wrapper's actions.",
                        *(self._name, target.tolist(), space),
                    )
                target.clip(space.low, space.high, out=target)


def checked_safe_action(action: Nest, action_space: Space) -> Nest:
    """The conf's safe action in the form that the env takes. A single number fills a whole Box."""
    layout = Layout(spaces.Dict(), action_space)
    rows = layout.empty(1)
    try:
        for path, space in leaves_with_paths(space_nest(action_space)):
            name, target = path_name("safe_action", path), rows[path_name("action", path)][0, ...]
            value = pick_leaf("safe_action", action, path)
            leaf_writer(name, space, target)(np.full(target.shape, value) if np.isscalar(value) else value)
            if isinstance(space, spaces.Box) and not space.contains(target):
                raise BadValue(f"{name} is outside its space {space}: {value!r}")
    except BadValue as error:
        raise ConfError(f"{error}. Give an action that the env accepts.") from None
    return action_reader(layout, rows, 0)()
