"""Sums up a run's stored rows in one pass, a piece at a time. Observations are never read.

`RowScan` makes the pass. `Stretches` and `Durations` hold its sums, whose size does not grow with the run.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from alf_async.core.layout import Rows, join_rows
from alf_async.core.spaces import Array
from alf_async.core.steps import StepType
from alf_async.core.transitions import continues
from alf_async.runs.counters import RECENT_EPISODES

_STRETCHES = 400  # That is about one for each two pixels of a figure.
_SHORTEST, _DECADES, _PER_DECADE = 1e-7, 11, 100  # Neighbouring edges are 2.3% apart.
_EDGES = _SHORTEST * np.logspace(0, _DECADES, _DECADES * _PER_DECADE + 1)
_BUCKETS_PER_BAR = 10
TIMES = ("env_step_time", "policy_time", "lateness", "step_time", "observation_age")

_PIECE_ROWS = 32_768  # A piece of this size stays in the processor's cache while its columns are taken.
_KEY = np.dtype([("sequence", "i8"), ("episode_length", "i8"), ("source", "i4"), ("step_type", "i4")])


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
        """Adds values at `steps`, which must ascend. Without `values`, each step counts as 1."""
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
        """Returns a quantile in seconds, which is too high by at most one bucket's width."""
        return min(float(self.edges[1 + self.counts.cumsum().searchsorted(share * len(self))]), self.worst)

    def bars(self) -> tuple[Array, Array]:
        """Returns counts and edges, few enough to draw, from the first bar that has values to the last."""
        width = _BUCKETS_PER_BAR if self.edges is _EDGES else 1
        counts, edges = self.counts.reshape(-1, width).sum(axis=1), self.edges[::width]
        first, last = np.flatnonzero(counts)[[0, -1]]
        return counts[first : last + 1], edges[first : last + 2]


class RowScan:
    """Gathers the returns, the times and the breaks in a run from its rows.

    It places each row by its env step and not by its time, since sources may go by the clocks of different
    hosts.
    """

    def __init__(self, total_steps: int, dropped_by: Callable[[int], int]) -> None:
        """`dropped_by` gives the steps dropped before so many transitions. It fills in for missing rows."""
        self.durations = {name: Durations() for name in (*TIMES, "reset")}
        self.over_steps = {name: Stretches(total_steps) for name in TIMES[:-1]}
        self.returns, self.mean_returns = Stretches(total_steps), Stretches(total_steps)
        self.missed, self.drops, self.resets, self.pauses, self.restarts = (
            Stretches(total_steps) for _ in range(5)
        )
        self.last_mean_return: float | None = None
        self.launches: list[int] = []  # the step at which each launch began
        self.spans: list[tuple[int, int]] = []  # the first and the last env step of each segment
        # These two count for each unroller, under the number of its first source.
        self.ticks_of: Counter[int] = Counter()
        self.missed_of: Counter[int] = Counter()

        self._dropped_by = dropped_by
        self._transitions = self._dropped = 0
        self._newest = np.zeros(0, _KEY)  # the newest row of each source
        self._followers: set[int] = set()  # the sources that are not their unroller's first
        self._recent_returns = np.zeros(0)

    @property
    def steps(self) -> int:
        return self._transitions + self._dropped

    @property
    def envs_per_unroller(self) -> int:
        return max(len(self._newest) // max(len(self._newest) - len(self._followers), 1), 1)

    def covers(self, steps: Array) -> Array:
        covered = np.zeros(len(steps), bool)
        for first, last in self.spans:
            covered |= (first <= steps) & (steps <= last)
        return covered

    def add_segment(self, transitions_before: int, rows: Rows) -> None:
        if not len(rows):
            return
        # Where the files were merely rotated, an unroller that started late may still send its first row.
        is_seen = rows["source"][0] in self._newest["source"]
        is_launch = rows["sequence"][0] == 0 and (is_seen or not transitions_before or not self.spans)
        if is_launch or transitions_before != self._transitions:
            self._newest, self._followers = self._newest[:0], set()
            self._transitions = transitions_before
            self._dropped = max(self._dropped, self._dropped_by(transitions_before))
        first = self.steps
        if is_launch:
            self.launches.append(first)
        for start in range(0, len(rows), _PIECE_ROWS):
            piece = rows[start : start + _PIECE_ROWS]
            keys = np.empty(len(piece), _KEY)
            for name in _KEY.names or ():
                keys[name] = piece[name]
            is_leader = self._find_leaders(piece, keys["source"])
            steps = self._place(keys, is_leader)
            self._add_times(piece, keys, steps, is_leader)
            self._add_episodes(piece, keys, steps)
        self.spans.append((first, self.steps))

    def _find_leaders(self, rows: Rows, source: Array) -> Array:
        """Marks the rows of each unroller's first env.

        An unroller's envs share each tick and record the very same times, so the first stands for all.
        """
        time, duration = rows["time"], rows["env_step_time"]
        is_shared = (
            (source[1:] == source[:-1] + 1) & (time[1:] == time[:-1]) & (duration[1:] == duration[:-1])
        )
        self._followers.update(np.flatnonzero(np.bincount(source[1:][is_shared])).tolist())
        return ~np.isin(source, list(self._followers))

    def _place(self, keys: Rows, is_leader: Array) -> Array:
        """Marks what breaks each source's stream, and returns the run's env steps at each row."""
        earlier, has_earlier = self._predecessors(keys)
        is_first = keys["step_type"] == StepType.FIRST
        is_transition = np.where(has_earlier, continues(earlier, keys), ~is_first)
        advance = np.where(has_earlier, keys["sequence"] - earlier["sequence"], 1)
        # A reset takes a sequence number and is no step. Of those within a gap, only the last leaves a trace.
        has_reset = keys["episode_length"] != earlier["episode_length"] + advance
        lost = np.where(advance > 1, advance - has_reset, 0)
        steps = self.steps + (is_transition + lost).cumsum()
        self._transitions += int(np.count_nonzero(is_transition))
        self._dropped += int(lost.sum())

        was_cut = has_earlier & is_first & (advance == 1) & (earlier["step_type"] != StepType.LAST)
        self.drops.add(steps[lost > 0], lost[lost > 0])
        self.resets.add(steps[is_first])
        self.pauses.add(steps[was_cut & is_leader])
        self.restarts.add(steps[(advance < 1) & is_leader])
        return steps

    def _predecessors(self, keys: Rows) -> tuple[Rows, Array]:
        """Returns for each row the last one before it from its source, and whether there is one."""
        kept, pool = len(self._newest), join_rows([self._newest, keys])
        order = pool["source"].argsort(kind="stable")
        is_followed = np.diff(pool["source"][order]) == 0
        before = np.full(len(pool), -1)
        before[order[1:]] = np.where(is_followed, order[:-1], -1)
        self._newest = pool.take(order[np.append(~is_followed, True)])
        return pool.take(before[kept:]), before[kept:] >= 0

    def _add_times(self, rows: Rows, keys: Rows, steps: Array, is_leader: Array) -> None:
        is_first = keys["step_type"] == StepType.FIRST
        self.durations["reset"].add(rows["env_step_time"][is_first])
        ticks = np.flatnonzero(is_leader & ~is_first)
        tick_steps = steps[ticks]
        for name in TIMES:
            seconds = rows[name][ticks]
            # In the other columns 0 means that no time was taken, as no policy answers an episode's end.
            taken = seconds >= 0 if name in ("lateness", "env_step_time") else seconds > 0
            self.durations[name].add(seconds[taken])
            if name in self.over_steps:
                self.over_steps[name].add(tick_steps[taken], seconds[taken])
        late = np.flatnonzero(is_leader & (rows["missed_ticks"] > 0))
        missed = rows["missed_ticks"][late]
        self.missed.add(steps[late], missed)
        self.ticks_of += _by_source(keys["source"][ticks])
        self.missed_of += _by_source(keys["source"][late], missed)

    def _add_episodes(self, rows: Rows, keys: Rows, steps: Array) -> None:
        ends = np.flatnonzero((keys["step_type"] == StepType.LAST) & ~rows["greedy"])
        if not len(ends):
            return
        returns = np.append(self._recent_returns, rows["episode_return"][ends])
        numbers = np.arange(len(self._recent_returns), len(returns))
        sums = np.convolve(returns, np.ones(RECENT_EPISODES))[numbers]
        self.returns.add(steps[ends], returns[numbers])
        self.mean_returns.add(steps[ends], sums / np.minimum(numbers + 1, RECENT_EPISODES))
        self.last_mean_return = float(returns[-RECENT_EPISODES:].mean())
        self._recent_returns = returns[1 - RECENT_EPISODES :]


def _by_source(source: Array, weights: Array | None = None) -> Counter[int]:
    return Counter(dict(enumerate(np.bincount(source, weights).astype(int).tolist())))
