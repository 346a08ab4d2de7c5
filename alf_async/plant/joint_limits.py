"""Tells from the spaces alone whether a plant seems to take positions, for which 0 is no calm command."""

import math
import re

import numpy as np
from gymnasium import spaces

from alf_async.core.errors import ConfError
from alf_async.core.joint import own_spaces
from alf_async.core.nest import Path, leaves_with_paths
from alf_async.core.spaces import Space, space_nest
from alf_async.plant.pose_places import likely_places, place_with_same_bounds

# Bounds up to this size are taken for normalised ones, which say nothing of what an action means.
_NORMALISED = 1.5
_NO_BOUND = 1e9
_ANGLES = (math.pi / 2, math.pi, 2 * math.pi, 90, 180, 360)
_TURN = 6.3
_SERVO_COUNTS = 100  # per cent, degrees, an encoder's ticks or a pulse's microseconds
_POSITION_NAME = re.compile(r"(^|[._/])(q?pos|positions?|angles?)$", re.IGNORECASE)


def refuse_joint_limits(observation_space: Space, action_space: Space) -> None:
    """For a run that would take 0 for calm, since nobody has said what is."""
    for seen, acts in own_spaces(observation_space, action_space).values():
        if any(_looks_like_joints(path, leaf, seen) for path, leaf in leaves_with_paths(space_nest(acts))):
            raise ConfError(
                f"The actions look like joint positions: {acts!s:.400}\nA first command near 0 could throw "
                "the joints, so nothing has been moved. Say where the observation has the positions, or give "
                "a function of it. If this is the right place, add:\n"
                f"  {hold_line(observation_space, action_space)}\n"
                "If these actions are forces or speeds, add instead:\n  create_environment.safe_action = 0\n"
                "AsyncUnroller takes both as arguments."
            )


def hold_line(observation_space: Space, action_space: Space) -> str:
    by_agent = {
        agent: likely_places(*own) for agent, own in own_spaces(observation_space, action_space).items()
    }
    first, *others = by_agent.values()
    return (
        f"create_environment.hold_action = {by_agent if any(each != first for each in others) else first!r}"
    )


def _looks_like_joints(path: Path, leaf: Space, observation_space: Space) -> bool:
    if not (isinstance(leaf, spaces.Box) and leaf.low.size):
        return False
    low, high = leaf.low.ravel().astype(np.float64), leaf.high.ravel().astype(np.float64)
    if path and _POSITION_NAME.search(str(path[-1])):
        return True
    if not _NORMALISED < np.abs([low, high]).max() < _NO_BOUND:
        return False
    # A motor pushes as hard one way as the other, while joints end wherever their parts meet.
    differ = len({*zip(low, high, strict=True)}) > 1
    is_uneven = differ and not np.allclose(low, -high)
    is_arm = differ and low.size >= 3 and high.max() <= _TURN  # in radians
    is_angular = np.isclose(high[:, None], _ANGLES, rtol=2e-3).any(1).all()
    is_counted = low.size >= 2 and low.min() >= 0 and high.min() >= _SERVO_COUNTS
    return bool(
        is_uneven or is_arm or is_angular or is_counted or place_with_same_bounds(observation_space, leaf)
    )
