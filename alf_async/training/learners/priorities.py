"""Proportional prioritised replay (Schaul et al. 2016)."""

import math
from collections.abc import Sequence

import numpy as np

from alf_async.core.layout import Layout, Rows
from alf_async.core.spaces import Array
from alf_async.training.learners.replay import Indices, ReplayBuffer

# A wide, shallow tree needs few NumPy calls: a million leaves have two levels above them.
_FAN_OUT = 16
_MAX_ROOTS = 4096
_SMALLEST_ERROR = 1e-6  # so that every transition can still be drawn
_PRIORITY_RANGE = (1e-20, 1e20)  # float32 holds these and any sum of them


class SumTree:
    """Finds leaves in proportion to their weights, many at a time."""

    def __init__(self, size: int) -> None:
        self._levels: list[Array] = []  # leaves first
        while size > _MAX_ROOTS:
            size = math.ceil(size / _FAN_OUT)
            self._levels.append(np.zeros(size * _FAN_OUT, np.float32))
        self._levels.append(np.zeros(size, np.float32))

    def __getitem__(self, leaves: Indices) -> Array:
        return self._levels[0][leaves]

    def __setitem__(self, nodes: Indices, weights: Array | float) -> None:
        self._levels[0][nodes] = weights
        for children, parents in zip(self._levels, self._levels[1:], strict=False):
            nodes = nodes // _FAN_OUT
            # Summed afresh, since adding differences would let rounding errors pile up.
            parents[nodes] = children.reshape(-1, _FAN_OUT).take(nodes, axis=0).sum(axis=1)

    def find(self, fractions: Array) -> Indices:
        """Finds the leaves where the running sum passes these fractions of the total. None has weight 0."""
        sums = np.append(0, self._levels[-1].cumsum(dtype=np.float64))
        targets = np.minimum(fractions * sums[-1], np.nextafter(sums[-1], 0))
        nodes = sums.searchsorted(targets, side="right") - 1
        targets -= sums[nodes]
        batch = np.arange(len(nodes))
        sums = np.zeros((len(nodes), _FAN_OUT + 1))
        for level in reversed(self._levels[:-1]):
            level.reshape(-1, _FAN_OUT).take(nodes, axis=0).cumsum(axis=1, dtype=np.float64, out=sums[:, 1:])
            targets = np.minimum(targets, np.nextafter(sums[:, -1], 0))
            children = (sums > targets[:, None]).argmax(axis=1) - 1
            targets -= sums[batch, children]
            nodes = nodes * _FAN_OUT + children
        return nodes


class PrioritizedBuffer(ReplayBuffer):
    """Draws each transition in proportion to its last TD error to the power of `alpha`."""

    EXTRA_BYTES_PER_ROW = 5

    def __init__(
        self, layout: Layout, capacity: int, history: int, alpha: float, extras: Sequence[str] = ()
    ) -> None:
        super().__init__(layout, capacity, history, extras)
        self._alpha = alpha
        self._tree = SumTree(capacity)
        self._highest = 1.0  # what a new transition gets, so that it is soon drawn

    def add(self, rows: Rows) -> Indices:
        indices = super().add(rows)
        self._tree[indices] = self._highest
        return indices

    def release(self, indices: Indices) -> None:
        super().release(indices)
        self._tree[indices] = 0.0

    def draw(self, count: int, random: np.random.Generator) -> Indices:
        """Draws one transition from each of `count` equal shares of the total priority."""
        return self._tree.find((np.arange(count) + random.random(count)) / count)

    def importance(self, indices: Indices, beta: float) -> Array:
        """Returns the weights that undo the bias of a draw, scaled so that its largest is 1."""
        priorities = self._tree[indices]
        return (priorities.min() / priorities) ** np.float32(beta)

    def set_errors(self, indices: Indices, td_errors: Array) -> None:
        """Call it before the next `add`, which may overwrite these indices."""
        priorities = (np.abs(td_errors, dtype=np.float64) + _SMALLEST_ERROR) ** self._alpha
        priorities = np.where(np.isfinite(priorities), priorities.clip(*_PRIORITY_RANGE), self._highest)
        self._tree[indices] = priorities
        self._highest = max(self._highest, float(priorities.max()))
