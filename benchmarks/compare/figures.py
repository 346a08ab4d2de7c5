"""From times to the figures of one run, and from the runs to a median and its range."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

Figures: TypeAlias = dict[str, float | None]  # None stands for a goal that was not reached in time

LATE_INTERVALS = 1.5


def spanning(times: np.ndarray, start: float, end: float) -> np.ndarray:
    """The times in a window and one on either side, so that a gap across its edge is not left out."""
    return times[max(times.searchsorted(start) - 1, 0) : times.searchsorted(end) + 1]


def rate(times: np.ndarray) -> float:
    return float((len(times) - 1) / (times[-1] - times[0]))


def late_percent(periods: np.ndarray, interval: float) -> float:
    return float(100 * np.mean(periods > LATE_INTERVALS * interval))


def steadiness(times: np.ndarray, interval: float) -> Figures:
    periods = np.diff(times)
    median, p99 = np.percentile(abs(periods - interval), [50, 99]).tolist()
    return {
        "steps_per_second": rate(times),
        "median_error_us": 1e6 * median,
        "p99_error_us": 1e6 * p99,
        "late_percent": late_percent(periods, interval),
        "longest_period_ms": 1e3 * float(periods.max()),
    }


def time_of_mean_return(episodes: np.ndarray, goal: float, count: int) -> float | None:
    """When the last `count` episodes first averaged `goal`. A row is an end and a return, in any order."""
    if len(episodes) < count:
        return None
    ends, returns = episodes[episodes[:, 0].argsort()].T
    reached = np.flatnonzero(np.convolve(returns, np.ones(count), "valid") >= goal * count)
    return float(ends[reached[0] + count - 1]) if len(reached) else None


class Spread(NamedTuple):
    """Of one figure over the runs. It is NaN if there is none, and so is whatever is computed from it."""

    median: float
    least: float
    most: float

    @classmethod
    def of(cls, values: Sequence[float | None]) -> "Spread":
        numbers = [math.inf if value is None else value for value in values] or [math.nan]
        return cls(statistics.median(numbers), min(numbers), max(numbers))

    def __str__(self) -> str:
        median, least, most = map(number, self)
        return median if least == most else f"{median} ({least} to {most})"


def number(value: float) -> str:
    """Three significant digits, or all those before the point."""
    if not math.isfinite(value):
        return "not reached" if math.isinf(value) else ""
    return f"{value:,.0f}" if abs(value) >= 99.95 else f"{float(f'{value:.3g}'):g}"
