"""Reads a run's TensorBoard events, over all its launches. All their times are by the trainer's clock."""

import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from alf_async.runs.events import event_paths, read_events
from alf_async.tools.report.scan import Durations, Series

RETURN, EVALUATION = "return/mean", "eval_return/mean"
MISSED, DROPPED = "timing/missed_ticks", "timing/dropped_steps"
RATE_ASKED, SPEED, LATENESS_P99 = "timing/rate_asked_hz", "timing/steps_per_second", "timing/lateness_p99_us"
POLICY_LAG, QUEUE_FILL = "timing/policy_lag", "timing/queue_fill"
REWARD = "reward/step_mean"

POLICY_RETURN = "policy_return/"  # The policy's name follows it.

# Tags with these beginnings are named after the user's keys and policies, so they cannot be listed here.
_EXTRA_PREFIXES = ("info/", "eval_info/", POLICY_RETURN, f"eval_{POLICY_RETURN}")
_TAGS = {REWARD, RETURN, EVALUATION, MISSED, DROPPED, RATE_ASKED, SPEED, LATENESS_P99, POLICY_LAG, QUEUE_FILL}
_HISTOGRAM = "timing/lateness_us"
_HISTOGRAM_EDGES = 1e-6 * 2.0 ** np.arange(-1, 40)
_MOST_POINTS = 20_000


class _Point(NamedTuple):
    step: int
    seconds: float  # the time spent in launches so far
    values: dict[str, float]


class History:
    """The curves in a run's events, by tag.

    A run with more than 20,000 events is sampled evenly, but every evaluation is kept.
    """

    def __init__(self, root_dir: Path) -> None:
        self.launches: list[int] = []  # the step at which each launch began
        self.lateness = Durations(_HISTOGRAM_EDGES, np.zeros(len(_HISTOGRAM_EDGES) - 1))
        self.unreadable: list[Path] = []
        self._points: list[_Point] = []
        self._evaluations: list[_Point] = []
        paths = [path for path in event_paths(root_dir) if path.is_file()]
        spacing = sum(path.stat().st_size for path in paths) // _MOST_POINTS
        for path in paths:
            try:
                self._read_launch(path, spacing)
            except OSError:
                self.unreadable.append(path)
        self.extra_tags = sorted(
            {tag for point in (*self._points, *self._evaluations) for tag in point.values} - _TAGS
        )
        self._series = {
            tag: _series(self._evaluations if tag.startswith("eval_") else self._points, tag)
            for tag in (*_TAGS, *self.extra_tags)
        }

    def _read_launch(self, path: Path, spacing: int) -> None:
        origin = None
        for event in read_events(path, spacing, always=EVALUATION.encode()):
            if event.HasField("session_log"):
                origin = event.wall_time - self._begin_launch(event.step - 1)
            elif origin is not None:
                point = _Point(event.step, event.wall_time - origin, self._values(event))
                (self._evaluations if EVALUATION in point.values else self._points).append(point)

    def _begin_launch(self, step: int) -> float:
        """Notes a launch at `step`, and returns the seconds that the run had spent by then.

        As TensorBoard does, it forgets what a killed launch wrote beyond that step.
        """
        for points in (self._points, self._evaluations):
            while points and points[-1].step > step:
                points.pop()
        last = self._points[-1] if self._points else _Point(0, 0.0, {})
        # Steps that were stored after a killed launch's last event are taken to have gone at its mean speed.
        seconds = last.seconds * (step / last.step if last.step else 1)
        self.launches = [*(earlier for earlier in self.launches if earlier <= step), step]
        self._points.append(_Point(step, seconds, {}))
        return seconds

    def _values(self, event: Any) -> dict[str, float]:
        values = {}
        for value in event.summary.value:
            if (tag := value.tag) in _TAGS or tag.startswith(_EXTRA_PREFIXES):
                values[tag] = value.simple_value
            elif tag == _HISTOGRAM:
                histogram, lateness = value.histo, self.lateness
                counts = histogram.bucket[: len(lateness.counts)]
                lateness.counts[: len(counts)] += counts
                lateness.worst = max(lateness.worst, histogram.max * 1e-6)
                lateness.sum += histogram.sum * 1e-6
        return values

    def __getitem__(self, tag: str) -> Series:
        return self._series[tag]

    def last(self, tag: str) -> float | None:
        values = self[tag].values
        return float(values[-1]) if len(values) else None

    def increases(self, counter: str) -> Series:
        steps, totals = self[counter]
        gains = np.diff(totals, prepend=0)
        return Series(steps, gains).where(gains > 0)

    def dropped_by(self, transitions: int) -> int:
        """Returns how many steps had been dropped when the trainer had received this many transitions."""
        steps, dropped = self[DROPPED]
        return int(dropped[steps - dropped <= transitions].max(initial=0))

    @property
    def wall_time(self) -> Series:
        """The seconds that the run had spent by each step. The time between launches is left out."""
        table = np.array([(0, 0), *((point.step, point.seconds) for point in self._points)], float)
        return Series(*np.maximum.accumulate(table).T)  # The system's clock may have been set back.


def _series(points: list[_Point], tag: str) -> Series:
    pairs = [(step, values[tag]) for step, _, values in points if math.isfinite(values.get(tag, math.nan))]
    steps, values = np.array(pairs, float).reshape(-1, 2).T
    return Series(np.maximum.accumulate(steps), values)
