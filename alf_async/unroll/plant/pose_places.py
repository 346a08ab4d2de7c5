"""A `hold_action` that is no function, but names the place of the pose in the observation."""

import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from alf_async.core.errors import ConfError
from alf_async.core.nest import Nest, Path, leaves_with_paths, map_with_path, path_name, pick
from alf_async.core.spaces import Array, Space, space_nest
from alf_async.unroll.plant.actions import checked_safe_action
from alf_async.unroll.plant.writer import BadValue, pick_leaf

_PLACE = re.compile(
    r"(?P<entry>.*?)(\[((?P<slice>(-?\d+)?:(-?\d+)?(:-?[1-9]\d*)?)|(?P<list>-?\d+(,-?\d+)*))\])?"
)
_POSITION_WORDS = ("qpos", "joint_pos", "pos", "joint", "state", "")
_UNKNOWN = "<its place, or 0 for a speed>"
_UNKNOWN_CHOICE = "<its place, or the choice that changes nothing>"


class PosePlace(NamedTuple):
    """Where the observation has the pose for one leaf of the action."""

    path: Path  # the path of a leaf of the observation
    elements: Array  # indices into that leaf when it is flattened, in the shape of the action's leaf

    def take(self, observation: Nest) -> Any:
        """Picks the pose out of one env's observation, in NumPy or in torch."""
        return (
            pick(observation, self.path)
            .reshape(-1)[self.elements.ravel().tolist()]
            .reshape(self.elements.shape)
        )


def pose_places(
    setting: Nest, observation_space: Space, action_space: Space
) -> dict[Path, PosePlace | Array]:
    """Returns the place for each leaf of the action, or the constant that the setting gives instead."""
    entries = {
        path_name("observation", path): (path, leaf)
        for path, leaf in leaves_with_paths(space_nest(observation_space))
    }
    leaves = dict(leaves_with_paths(space_nest(action_space)))
    try:
        if isinstance(setting, str) and len(leaves) > 1:
            raise BadValue(f"hold_action names one place, and the action has {len(leaves)} parts")
        given = {
            path: setting if isinstance(setting, str) else pick_leaf("hold_action", setting, path)
            for path in leaves
        }
        return {
            path: _place(value, entries, leaves[path])
            if isinstance(value, str)
            else np.array(checked_safe_action(value, leaves[path], "hold_action"), leaves[path].dtype)
            for path, value in given.items()
        }
    except BadValue as error:
        raise ConfError(
            f"{error}. Give a function of the observation, or where that has the positions, as in "
            f"{likely_places(observation_space, action_space)!r}.",
            setting="hold_action",
        ) from None


def _place(text: str, entries: Mapping[str, tuple[Path, Space]], wanted: Space) -> PosePlace:
    name, bracket, rest = text.strip().partition("[")
    match = _PLACE.fullmatch(name.strip() + bracket + rest.replace(" ", ""))
    if not match or match["entry"] not in entries:
        raise BadValue(f"hold_action is {text!r}, and the observation has the entries {[*entries]!r:.300}")
    path, leaf = entries[match["entry"]]
    elements = np.arange(math.prod(leaf.shape or ()))
    try:
        if match["slice"]:
            elements = elements[slice(*(int(each) if each else None for each in match["slice"].split(":")))]
        elif match["list"]:
            elements = elements[[*map(int, match["list"].split(","))]]
        return PosePlace(path, elements.reshape(wanted.shape or ()))
    except (IndexError, ValueError):
        raise BadValue(
            f"hold_action is {text!r}, of an entry with the shape {leaf.shape}, which does not give the "
            f"{math.prod(wanted.shape or ())} values that the action needs"
        ) from None


def place_with_same_bounds(observation_space: Space, box: spaces.Box) -> str | None:
    """Returns the place of the first consecutive readings that have exactly this action's bounds."""
    size, wanted = box.low.size, np.stack([box.low.ravel(), box.high.ravel()])
    for name, leaf in _readings(observation_space, size).items():
        runs = np.lib.stride_tricks.sliding_window_view(
            np.stack([leaf.low.ravel(), leaf.high.ravel()]), size, 1
        )
        for start in np.flatnonzero(np.isclose(runs, wanted[:, None]).all((0, 2)))[:1]:
            return _spelt(name, leaf, start, size)
    return None


def likely_places(observation_space: Space, action_space: Space) -> Nest:
    """Guesses the setting of `hold_action`, for a message. Positions usually come first in an entry.

    Among several Boxes only a name tells which readings are whose, and a wrong guess would throw a joint.
    """
    boxes = [leaf for _, leaf in leaves_with_paths(space_nest(action_space)) if isinstance(leaf, spaces.Box)]
    seen = list(leaves_with_paths(space_nest(observation_space)))

    def guess(path: Path, box: Any) -> Any:
        if not isinstance(box, spaces.Box):  # a stop sends a constant, so a guess could open a gripper
            own = (each for each, leaf in seen if path and each[-1:] == path[-1:] and leaf == box)
            return next((path_name("observation", each) for each in own), _UNKNOWN_CHOICE)
        if not box.low.size:
            return 0
        readings = _readings(observation_space, box.low.size)
        words = [f"/{key}".lower() for key in path[-1:]]
        words += _POSITION_WORDS if len(boxes) == 1 else ()
        name = next((name for word in words for name in readings if word in name.lower()), None)
        first = _spelt(name, readings[name], 0, box.low.size) if name else _UNKNOWN
        return first if path else place_with_same_bounds(observation_space, box) or first

    return map_with_path(guess, space_nest(action_space))


def _readings(observation_space: Space, least_size: int) -> dict[str, spaces.Box]:
    """Returns the vectors among the observation's entries, leaving out pictures and choices."""
    return {
        path_name("observation", path): leaf
        for path, leaf in leaves_with_paths(space_nest(observation_space))
        if isinstance(leaf, spaces.Box) and len(leaf.shape) <= 1 and leaf.low.size >= least_size > 0
    }


def _spelt(name: str, leaf: spaces.Box, start: int, size: int) -> str:
    return name if size == leaf.low.size else f"{name}[{start}:{start + size}]"
