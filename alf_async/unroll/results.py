"""What a trainer gets from its unrollers: the results of a gather, and how well the clock is being held."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple, overload

import numpy as np

from alf_async.core.layout import Layout, Rows
from alf_async.core.nest import map_nest
from alf_async.core.steps import AlgStep, StepType, UnrollResult

_WINDOW_ROWS = 4096


class UnrollResults(Sequence[UnrollResult]):
    """A sequence of UnrollResult that holds arrays, and builds an object only for a step that is indexed.

    It owns its memory, so it stays valid after later gathers and after `close()`.
    """

    def __init__(self, layout: Layout, rows: Rows) -> None:
        self._layout = layout
        self.rows = rows  # a structured array: rows["observation/arm"] is a column

    @cached_property
    def columns(self) -> UnrollResult:
        """One UnrollResult whose leaves are contiguous arrays [len(self), ...]."""
        layout, rows = self._layout.seen, self._layout.as_seen(self.rows)
        views = UnrollResult(
            layout.time_step(rows),
            AlgStep(layout.view(rows, "action"), (), layout.view(rows, "policy_info")),
            layout.view(rows, "policy_state"),
            *(rows[name] for name in UnrollResult._fields[3:]),
        )
        return map_nest(np.array, views)

    def __len__(self) -> int:
        return len(self.rows)

    @overload
    def __getitem__(self, index: int) -> UnrollResult: ...
    @overload
    def __getitem__(self, index: slice) -> "UnrollResults": ...
    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return UnrollResults(self._layout, self.rows[index])
        return map_nest(lambda column: column[index], self.columns)

    def __repr__(self) -> str:
        return f"UnrollResults({len(self)} rows)"


class TimingStats(NamedTuple):
    """The timing figures of an unroller, in seconds. Those of recent steps are NaN until there are some."""

    # These count from the start.
    env_steps: int
    missed_ticks: int
    dropped_steps: int
    # These describe the present.
    queue_size: int
    queue_capacity: int
    rate_asked: float  # ticks per second; infinite when running free
    # These cover the last 4,096 rows that were gathered, leaving out resets.
    rate: float
    longest_gap: float
    lateness_median: float
    lateness_p99: float
    policy_lag: float  # how many versions behind the newest the acting weights were, on average
    steps_without_action: int = 0  # all steps for which a policy in the background had no action in hand

    def __str__(self) -> str:
        asked = f" of {self.rate_asked:,.4g}" if np.isfinite(self.rate_asked) else ""
        missed = f"{self.missed_ticks:,} missed, " if asked else ""
        without = f"{self.steps_without_action:,} without an action, " if self.steps_without_action else ""
        return (
            f"{self.env_steps:,} steps at {self.rate:,.2f}{asked} Hz, p99 lateness "
            f"{self.lateness_p99 * 1e6:,.0f} us, longest gap {self.longest_gap * 1e3:,.1f} ms, "
            f"{missed}{without}{self.dropped_steps:,} dropped, "
            f"queue {self.queue_size:,}/{self.queue_capacity:,}, policy lag {self.policy_lag:.1f}"
        )


class RecentTiming:
    """Keeps the timing columns of the newest rows."""

    def __init__(self) -> None:
        self._table = np.zeros((4, _WINDOW_ROWS))  # step type, step time, lateness, lag
        self._count = 0

    def add(self, rows: Rows, newest_version: int) -> None:
        rows = rows[-_WINDOW_ROWS:]
        places = np.arange(self._count, self._count + len(rows)) % _WINDOW_ROWS
        lag = newest_version - rows["policy_version"]
        self._table[:, places] = rows["step_type"], rows["step_time"], rows["lateness"], lag
        self._count += len(rows)

    def figures(self) -> tuple[float, float, float, float, float]:
        """Returns the five fields of TimingStats that are about recent rows."""
        _, gaps, lateness, lag = self._table[:, self._table[0] != StepType.FIRST]
        gaps = gaps[gaps > 0]
        rate, longest = (1 / gaps.mean(), gaps.max()) if len(gaps) else (np.nan, np.nan)
        median, p99 = np.percentile(lateness, [50, 99]) if len(lateness) else (np.nan, np.nan)
        return (
            float(rate),
            float(longest),
            float(median),
            float(p99),
            float(lag.mean() if len(lag) else np.nan),
        )
