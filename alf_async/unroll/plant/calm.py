"""The calm command, which keeps a plant as it is. Whatever has no action to send takes this one.

Without a `hold_action` it is the safe action, or else the action nearest to 0. With one, an element that
follows the plant is a position, and its calm command is the last one, since holding the measured pose would
let an arm sag. An element for which `hold_action` has only ever given one value, such as the speed of a
wheel, is calm at that value.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from alf_async.core.agents import ABSENT, agent_column, agent_names
from alf_async.core.layout import Layout, Rows
from alf_async.core.nest import Nest, Path, leaves_with_paths, map_with_path, path_name, pick
from alf_async.core.spaces import Array, Space, space_nest
from alf_async.core.steps import StepType
from alf_async.unroll.plant.actions import rest_action
from alf_async.unroll.realtime.memory import SharedBlock


class CalmLeaf(NamedTuple):
    """One leaf of the action space. The arrays are [envs, ...]."""

    path: Path
    space: Space
    pose: Array  # what `hold_action` gives for the newest observation
    follows: Array  # whether each element of the pose follows the plant
    start: Array  # what the next command is a change from: the last one, or the pose if there is none
    command: Array


_ARRAYS = CalmLeaf._fields[2:]


class Calm:
    """The calm commands of one unroller's envs. They are in shared memory, since env workers write them."""

    def __init__(self, layout: Layout, size: int, safe_action: Nest | None = None) -> None:
        self._spaces = space_nest(layout.action_space)
        columns = [
            (path_name(array, path), bool if array == "follows" else spec.dtype, spec.shape)
            for array in _ARRAYS
            for path, spec in leaves_with_paths(layout.specs["action"])
        ]
        # The first column keeps the record from being empty, which NumPy cannot read from a buffer.
        self._dtype = np.dtype([("unused", bool), *columns], align=True)
        self._block = SharedBlock(size * self._dtype.itemsize)
        rest = rest_action(safe_action, layout.action_space)
        for leaf in self.leaves():
            leaf.pose[...] = leaf.start[...] = leaf.command[...] = pick(rest, leaf.path)

    def leaves(self, envs: slice = slice(None)) -> list[CalmLeaf]:
        record = np.frombuffer(self._block.memory, self._dtype)[envs]
        return [
            CalmLeaf(path, space, *(record[path_name(array, path)] for array in _ARRAYS))
            for path, space in leaves_with_paths(self._spaces)
        ]

    def commands(self, envs: slice) -> Nest:
        """Returns views that always show the present calm commands of these envs."""
        by_path = {leaf.path: leaf.command for leaf in self.leaves(envs)}
        return map_with_path(lambda path, _: by_path[path], self._spaces)


class CalmKeeper:
    """Keeps the calm commands of some envs up to date, beside the calls to those envs."""

    def __init__(
        self,
        layout: Layout,
        rows: Rows,
        leaves: list[CalmLeaf],
        pose_readers: Sequence[Callable[[], None]],
        was_commanded: Callable[[str], bool] | None,
    ) -> None:
        """`was_commanded(agent)` says whether the last step took a command for that agent."""
        self._step_type, self._pose_readers = rows["step_type"], pose_readers
        self._leaves = [(leaf, rows[path_name("action", leaf.path)]) for leaf in leaves]
        self._was_commanded = was_commanded

    def note_command(self) -> None:
        """Takes note of the actions in the rows, which are about to be sent."""
        for leaf, action in self._leaves:
            leaf.start[...] = action
            np.copyto(leaf.command, action, where=leaf.follows)

    def note_result(self) -> None:
        """Takes note of the step or reset that is in the rows, with any action that a person executed."""
        for read_pose in self._pose_readers:
            read_pose()
        is_first = self._step_type == StepType.FIRST
        for leaf, action in self._leaves:
            leaf.start[...] = action
            is_fresh = ... if self._was_commanded and not self._was_commanded(str(leaf.path[0])) else is_first
            leaf.start[is_fresh] = leaf.pose[is_fresh]
            leaf.command[...] = np.where(leaf.follows, leaf.start, leaf.pose)

    @property
    def has_only_positions(self) -> bool:
        """Whether all elements are positions. The last command is then calm, and a stop sends nothing."""
        return all(leaf.follows.all() for leaf, _ in self._leaves)


def constant_bits(leaves: list[CalmLeaf]) -> int:
    """Returns a bit for each of the action's first 64 elements, which is set if that is no position."""
    follows = np.concatenate([leaf.follows.any(0).ravel() for leaf in leaves])
    return int.from_bytes(np.packbits(~follows[:64], bitorder="little").tobytes(), "little")


def constants_of(bits: int, action_space: Space) -> dict[Path, Array]:
    """Returns a mask for each leaf. An element without a bit counts as a position, which is safer."""
    flags = (bool(bits >> place & 1) for place in itertools.count())
    return {
        path: np.fromiter(flags, bool, math.prod(leaf.shape)).reshape(leaf.shape)
        for path, leaf in leaves_with_paths(space_nest(action_space))
    }


def idle_agent_writer(layout: Layout, rows: Rows, calm: Calm) -> Callable[[], None] | None:
    """Returns a function that gives the calm command to each agent that is between its episodes.

    The env may still ask for such an agent's action. An env of one agent gets None.
    """
    if not (agents := agent_names(layout.observation_space)):
        return None
    step_types = agent_column(rows, "step_type")
    columns = [
        (rows[path_name("action", leaf.path)], step_types[:, agents.index(str(leaf.path[0]))], leaf.command)
        for leaf in calm.leaves()
    ]

    def write() -> None:
        for action, step_type, command in columns:
            is_idle = (step_type == ABSENT) | (step_type == StepType.LAST)
            action[is_idle] = command[is_idle]

    return write
