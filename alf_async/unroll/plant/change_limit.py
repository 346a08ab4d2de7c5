"""The limit on how much an action may change in one step."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces

from alf_async.core.agents import for_each_agent
from alf_async.core.errors import ConfError
from alf_async.core.layout import Rows
from alf_async.core.nest import Nest, Path, leaves_with_paths, map_with_path, path_name
from alf_async.core.spaces import NO_BOUND, Array, Space, space_nest
from alf_async.unroll.plant.calm import Calm
from alf_async.unroll.plant.writer import BadValue, as_numbers, pick_leaf

# Shares of a Box's range. The default limit goes with the root of the interval, so that a random walk covers
# as much ground in a second at any rate.
_USUAL_SHARE, _USUAL_INTERVAL = 0.02, 0.02
_LARGEST_DEFAULT_SHARE = 0.04
_LEAD_SHARE = 0.03
_SLACK = 4 / 3  # A command is drawn back once it is this many times its lead from the pose.

Limits = dict[Path, Array]  # for each Box of the action, in its shape and units


def default_share(step_interval: float) -> float:
    """Returns the limit, as a share of the range, for a plant with a `hold_action` and no limit set."""
    ratio = step_interval / _USUAL_INTERVAL or 1
    return min(_USUAL_SHARE * math.sqrt(ratio), _LARGEST_DEFAULT_SHARE)


def change_limits(action_space: Space, setting: Nest | None, share: float | None = None) -> Limits:
    """Returns the limits from `max_action_change`, or else from a `share` of each range, or else none."""
    leaves = leaves_with_paths(space_nest(action_space))
    boxes = {path: leaf for path, leaf in leaves if isinstance(leaf, spaces.Box)}
    if setting is None:
        return {path: _default_limit(box, share) for path, box in boxes.items()} if share else {}
    if not boxes:
        raise ConfError(
            f"max_action_change needs Box actions, and the env's are {action_space}.",
            setting="max_action_change",
        )
    setting = for_each_agent(setting, action_space)
    return {path: _checked_limit(setting, path, box) for path, box in boxes.items()}


def as_setting(limits: Limits, action_space: Space) -> Nest | None:
    """Returns the limits as plain values, which a checkpoint can hold and `change_limits` takes."""

    def plain(path: Path, _: Space) -> object:
        values = np.unique(limits.get(path, 0))
        return values.item() if len(values) == 1 else limits[path].tolist()

    return map_with_path(plain, space_nest(action_space)) if limits else None


def range_of(box: spaces.Box) -> Array:
    return box.high.astype(np.float64) - box.low


def leash_of(box: spaces.Box, limit: Array) -> Array:
    """Returns [2, ...]: how far from the pose a policy may lead the command, and how far that may stay."""
    lead = np.maximum(limit, _LEAD_SHARE * np.where(range_of(box) < NO_BOUND, range_of(box), 0))
    leash = np.array([lead, _SLACK * lead])
    return leash if box.dtype.kind == "f" else np.ceil(leash)


def leashed(start: Any, pose: Any, lead: Any, most: Any) -> tuple[Any, Any]:
    """Returns the lowest and the highest command after `start`. All are arrays or, in an export, tensors.

    Between `lead` and `most` a command stands still, or it would copy each tremor of a joint that is blocked.
    """
    return start.clip(pose - most, pose - lead), start.clip(pose + lead, pose + most)


class ChangeLimiter:
    """Keeps each Box action within its limit of the one executed before it, or else of the calm command.

    A policy that takes steps is also kept on a leash, or it would wind its command up against an obstacle
    until the motor stalls. If a joint is forced away, the leash draws the command after it, within the limit.
    """

    def __init__(self, rows: Rows, limits: Limits, calm: Calm, has_leash: bool) -> None:
        self._boxes = [
            (
                rows[path_name("action", leaf.path)],
                leaf,
                limit,
                leash_of(leaf.space, limit) if has_leash else None,
            )
            for leaf in calm.leaves()
            if isinstance(leaf.space, spaces.Box) and (limit := limits.get(leaf.path)) is not None
        ]

    def limit(self) -> None:
        for action, leaf, limit, leash in self._boxes:
            start = leaf.start.astype(np.float64)
            low, high = start - limit, start + limit
            if leash is not None:
                lowest, highest = leashed(
                    start, leaf.pose, *(np.where(leaf.follows, each, np.inf) for each in leash)
                )
                low, high = lowest.clip(low, high), highest.clip(low, high)
            action[...] = action.clip(low, high)


def _default_limit(box: spaces.Box, share: float) -> Array:
    if not (range_of(box) < NO_BOUND).all():
        raise ConfError(
            f"With a hold_action, commands change by a small share of their range, and {box} has no bounds. "
            "Bound it, or set max_action_change (TrainerConfig.unroll_max_action_change in a conf).",
            setting="hold_action",
        )
    limit = np.where(range_of(box) > 0, share * range_of(box), 1)
    return limit if box.dtype.kind == "f" else np.maximum(np.floor(limit), 1)


def _checked_limit(limits: Nest, path: Path, space: spaces.Box) -> Array:
    name = path_name("max_action_change", path)
    try:
        value = limits if np.isscalar(limits) else pick_leaf("max_action_change", limits, path)
        limit = as_numbers(name, np.full(space.shape, value) if np.isscalar(value) else value, space.shape)
        limit = limit if space.dtype.kind == "f" else np.floor(limit)
        if not (limit > 0).all():
            raise BadValue(f"{name} is {value!r}, which lets no action change")
    except BadValue as error:
        fix = "Give a positive number, or one for each element of the action."
        raise ConfError(f"{error}. {fix}", setting="max_action_change") from None
    return np.asarray(limit, np.float64)
