"""Decides which rows form a transition, for replay, n-step returns, V-trace, frame stacks and counters."""

import copy
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from alf_async.core.layout import Layout, Rows, join_rows
from alf_async.core.nest import Nest, map_nest
from alf_async.core.spaces import Array
from alf_async.core.steps import StepType

NO_ROW = -1


def continues(earlier: Rows, later: Rows) -> NDArray[np.bool_]:
    """Returns True where one `env.step` led from the row in `earlier` to the row in `later`."""
    return (
        (earlier["source"] == later["source"])
        & (earlier["sequence"] + 1 == later["sequence"])
        & (earlier["step_type"] != StepType.LAST)
        & (later["step_type"] != StepType.FIRST)
    )


class PredecessorFinder:
    """Finds each row's predecessor in a stream that mixes sources. Rows are numbered from 0 as they come."""

    _KEY = np.dtype([(name, np.int64) for name in ("source", "sequence", "step_type", "number")])

    def __init__(self) -> None:
        self.count = 0
        self._newest = np.zeros(0, self._KEY)  # the newest row of each source

    @property
    def open_ends(self) -> NDArray[np.int64]:
        """The numbers of the rows that a later row may still continue."""
        return self._newest["number"]

    def find(self, rows: Rows) -> NDArray[np.int64]:
        """Returns the number of the row that each of `rows` continues, or NO_ROW."""
        if not len(rows):
            return np.zeros(0, np.int64)
        keys = np.empty(len(rows), self._KEY)
        for name in ("source", "sequence", "step_type"):
            keys[name] = rows[name]
        keys["number"] = np.arange(self.count, self.count + len(rows))
        keys = join_rows([self._newest, keys])
        keys = keys.take(keys["source"].argsort(kind="stable"))
        earlier, later = keys[:-1], keys[1:]
        linked = continues(earlier, later)
        predecessors = np.full(len(rows), NO_ROW)
        predecessors[later["number"][linked] - self.count] = earlier["number"][linked]
        self._newest = keys.compress(np.append(earlier["source"] != later["source"], True))
        self.count += len(rows)
        return predecessors


class Transitions(NamedTuple):
    """Env steps in gymnasium's terms. Each field has one entry per step."""

    observation: Nest
    action: Nest
    reward: Array
    next_observation: Nest  # at an episode's end, its true final observation
    terminated: Array
    truncated: Array


class TransitionPairer:
    """Pairs each row with its predecessor, which may have come in an earlier call."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._finder = PredecessorFinder()
        self._kept = layout.empty()
        self._kept_numbers = np.zeros(0, np.int64)

    def pair(self, rows: Rows) -> tuple[Rows, Rows]:
        """Returns the rows before and after each transition that `rows` completes."""
        numbers = np.append(self._kept_numbers, self._finder.count + np.arange(len(rows)))
        pool = join_rows([self._kept, rows])
        predecessors = self._finder.find(rows)
        linked = predecessors != NO_ROW
        self._kept_numbers = np.sort(self._finder.open_ends)
        self._kept = pool.take(numbers.searchsorted(self._kept_numbers))
        return pool.take(numbers.searchsorted(predecessors[linked])), rows.compress(linked)

    def counter(self) -> Callable[[Rows], int]:
        """Returns a function that counts the transitions in the rows to come, without using them up."""
        finder = copy.copy(self._finder)
        return lambda rows: int((finder.find(rows) != NO_ROW).sum())

    def transitions(self, rows: Rows) -> Transitions:
        before, after = map(self._layout.as_seen, self.pair(rows))
        view = self._layout.seen.view
        terminated = after["discount"] == 0
        return Transitions(
            observation=map_nest(np.array, view(before, "observation")),
            action=map_nest(np.array, view(after, "prev_action")),
            reward=np.array(after["reward"]),
            next_observation=map_nest(np.array, view(after, "observation")),
            terminated=terminated,
            truncated=(after["step_type"] == StepType.LAST) & ~terminated,
        )
