"""One env's actions in the form that it takes: the policy's, the safe one, and a person's."""

import logging
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
from gymnasium import spaces

from alf_async.core.agents import for_each_agent
from alf_async.core.errors import ConfError
from alf_async.core.layout import Layout, Rows
from alf_async.core.nest import Nest, Path, leaves_with_paths, map_nest, path_name, pick
from alf_async.core.spaces import Space, bounds, space_nest
from alf_async.unroll.plant.writer import BadValue, as_flag, leaf_writer, pick_leaf

# gym-hil gives the executed action at every step, whoever chose it, so only its flag tells of a person.
_FLAG = "is_intervention"
_FLAGGED_ACTIONS = ("teleop_action", "action_intervention")  # the second is its earlier releases' name
_SENT = "sent_action"  # The env gives it if its driver has changed the action, as by a limit of its own.


def row_reader(
    layout: Layout, rows: Rows, index: int, group: str = "action", within: Path = ()
) -> Callable[[], Nest]:
    """Returns a function that reads one env's action or observation, or its part at the path `within`."""
    space = layout.observation_space if group == "observation" else layout.action_space
    return nest_reader(pick(space_nest(space), within), pick(layout.view(rows, group), within), index)


def nest_reader(leaf_spaces: Nest, columns: Nest, index: int) -> Callable[[], Nest]:
    """Returns a function that reads one entry of each column, as a copy that may be kept and changed."""
    readers = map_nest(
        # Some envs use a Discrete action as a dict key, so it must be a plain integer.
        lambda space, column: getattr(
            column[index, ...], "item" if isinstance(space, spaces.Discrete) else "copy"
        ),
        leaf_spaces,
        columns,
    )
    return readers if callable(readers) else lambda: map_nest(lambda read: read(), readers)


def batch_reader(leaf_spaces: Nest, columns: Nest) -> Callable[[], Nest]:
    """Returns a function that reads copies of the whole columns, for a VectorEnv."""
    return partial(map_nest, np.array, map_nest(lambda _, column: column, leaf_spaces, columns))


def persons_action(info: Any) -> Any:
    """Returns the action that `info` says a person executed in place of the policy's, or None."""
    if not isinstance(info, Mapping):
        return None
    if Takeover.KEY in info and info[Takeover.KEY] is not None:
        return info[Takeover.KEY]
    if _FLAG not in info or not as_flag(f"info[{_FLAG!r}]", info[_FLAG]):
        return None
    for key in _FLAGGED_ACTIONS:
        if key in info and info[key] is not None:
            return info[key]
    raise BadValue(
        f"info[{_FLAG!r}] says that a person took over, but not what they did, so the step cannot be stored "
        f"as it happened. Give the executed action as info[{_FLAGGED_ACTIONS[0]!r}]"
    )


def executed_action(info: Any) -> Any:
    """Returns the action that `info` says was executed in place of the policy's, by anyone, or None."""
    if (action := persons_action(info)) is not None or not isinstance(info, Mapping):
        return action
    return info.get(_SENT)


class Takeover:
    """Puts the action that was executed in place of the policy's, and flags the step if it was a person's."""

    KEY = "intervene_action"  # the key in `info`, as HIL-SERL names it
    KEYS = (KEY, _FLAG, *_FLAGGED_ACTIONS, _SENT)  # all keys that may tell of another action

    def __init__(self, layout: Layout, rows: Rows, index: int) -> None:
        self._flags, self._index, self._name = rows["intervened"], index, "the takeover's action"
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
        action = executed_action(info)
        self._flags[self._index] = action is not None and persons_action(info) is not None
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


def rest_action(safe_action: Nest | None, space: Space) -> Nest:
    """Returns the checked safe action, or without one the action nearest to 0."""
    if safe_action is None:
        safe_action = map_nest(lambda leaf: np.clip(0, *bounds(leaf)), space_nest(space, "action"))
    return checked_safe_action(safe_action, space)


def checked_safe_action(action: Nest, action_space: Space, setting: str = "safe_action") -> Nest:
    """Returns the conf's safe action in the form that the env takes. A single number fills a whole Box."""
    layout, action = Layout(spaces.Dict(), action_space), for_each_agent(action, action_space)
    rows = layout.empty(1)
    try:
        for path, space in leaves_with_paths(space_nest(action_space)):
            name, target = path_name(setting, path), rows[path_name("action", path)][0, ...]
            value = pick_leaf(setting, action, path)
            leaf_writer(name, space, target)(np.full(target.shape, value) if np.isscalar(value) else value)
            if isinstance(space, spaces.Box) and not space.contains(target):
                raise BadValue(f"{name} is outside its space {space}: {value!r}")
    except BadValue as error:
        raise ConfError(f"{error}. Give an action that the env accepts.", setting=setting) from None
    return row_reader(layout, rows, 0)()
