"""Summaries of any number of values, in a fixed amount of memory."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from alf_async.core.spaces import Array

_STRETCHES = 400  # about one for each two pixels of a figure
_SHORTEST, _DECADES, _PER_DECADE = 1e-7, 11, 100  # neighbouring edges are 2.3% apart
_EDGES = _SHORTEST * np.logspace(0, _DECADES, _DECADES * _PER_DECADE + 1)
_BUCKETS_PER_BAR = 10


class Series(NamedTuple):
    steps: Array  # env steps, ascending
    values: Array

    def where(self, mask: Array) -> "Series":
        return Series(self.steps[mask], self.values[mask])


class Stretches:
    """Cuts a run into equal stretches of env steps, and keeps the count, sum and extremes of each."""

    def __init__(self, total_steps: int) -> None:
        # The last stretch has no end, since a run in progress grows while it is read.
        self._starts = np.linspace(0, total_steps, _STRETCHES, endpoint=False)
        self._counts, self._step_sums, self._sums = np.zeros((3, _STRETCHES))
        self._lows, self._highs = np.full(_STRETCHES, np.inf), np.full(_STRETCHES, -np.inf)

    def add(self, steps: Array, values: Array | None = None) -> None:
        """`steps` ascend. Without `values`, each counts 1."""
        values = np.ones(len(steps)) if values is None else values
        firsts = steps.searchsorted(np.ceil(self._starts).astype(steps.dtype))
        counts = np.diff(firsts, append=len(steps))
        used = counts > 0
        firsts = firsts[used]
        self._counts += counts
        self._step_sums[used] += np.add.reduceat(steps, firsts)
        self._sums[used] += np.add.reduceat(values, firsts, dtype=np.float64)
        self._lows[used] = np.minimum(self._lows[used], np.minimum.reduceat(values, firsts))
        self._highs[used] = np.maximum(self._highs[used], np.maximum.reduceat(values, firsts))

    @property
    def total(self) -> float:
        return float(self._sums.sum())

    # The arrays below have an entry for each stretch that has values.

    @property
    def steps(self) -> Array:
        return self._mean(self._step_sums)

    @property
    def means(self) -> Array:
        return self._mean(self._sums)

    @property
    def lows(self) -> Array:
        return self._lows[self._counts > 0]

    @property
    def highs(self) -> Array:
        return self._highs[self._counts > 0]

    def _mean(self, sums: Array) -> Array:
        return sums[self._counts > 0] / self._counts[self._counts > 0]


@dataclass
class Durations:
    """A histogram of seconds, with buckets of equal width on a log scale."""

    edges: Array = field(default_factory=lambda: _EDGES)
    counts: Array = field(default_factory=lambda: np.zeros(len(_EDGES) - 1))
    worst: float = 0.0
    sum: float = 0.0

    def add(self, seconds: Array) -> None:
        if len(seconds):
            buckets = np.log10(seconds.clip(_SHORTEST, _EDGES[-2]) / _SHORTEST) * _PER_DECADE
            self.counts += np.bincount(buckets.astype(np.intp), minlength=len(self.counts))
            self.worst = max(self.worst, float(seconds.max()))
            self.sum += float(seconds.sum(dtype=np.float64))

    def __len__(self) -> int:
        return int(self.counts.sum())

    @property
    def mean(self) -> float:
        return self.sum / len(self)

    def quantile(self, share: float) -> float:
        """At most one bucket's width too high."""
        return min(float(self.edges[1 + self.counts.cumsum().searchsorted(share * len(self))]), self.worst)

    def bars(self) -> tuple[Array, Array]:
        """Counts and edges, few enough to draw, from the first bar that has values to the last."""
        width = _BUCKETS_PER_BAR if self.edges is _EDGES else 1
        counts, edges = self.counts.reshape(-1, width).sum(axis=1), self.edges[::width]
        first, last = np.flatnonzero(counts)[[0, -1]]
        return counts[first : last + 1], edges[first : last + 2]
