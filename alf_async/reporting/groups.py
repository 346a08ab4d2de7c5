"""Runs that differ only in their seed, and their mean learning curve."""

import functools
import math
from collections import Counter
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from alf_async.core.spaces import Array
from alf_async.reporting.run import Run
from alf_async.reporting.words import printable
from alf_async.training.ranking import ReturnName, credited, ranking_figure

Axis = Literal["env_steps", "seconds"]
AXES: tuple[Axis, ...] = ("env_steps", "seconds")
INTERVAL = "95% confidence interval of the mean (Student's t)"

_POINTS = 200


class Estimate(NamedTuple):
    """Arrays of one length. The margin is half the interval's width, and NaN where there is one run."""

    runs: Array
    mean: Array
    margin: Array


@dataclass(frozen=True)
class Group:
    label: str
    runs: list[Run]

    def final(self, figure: ReturnName) -> tuple[float, float] | None:
        """The mean and the margin, of the runs that count and have that figure."""
        known = (
            run.mean_return if figure == "mean_return" else run.figure(figure) for run in _counted(self.runs)
        )
        if not (returns := [value for value in known if value is not None]):
            return None
        final = estimate(np.array(returns)[:, None])
        return float(final.mean[0]), float(final.margin[0])

    def curve(self, axis: Axis) -> tuple[Array, Estimate]:
        """A run counts from its first episode's end to its last step, and is never extended beyond."""
        curves = [
            (run.curve.steps if axis == "env_steps" else run.seconds_at(run.curve.steps), run.curve.values)
            for run in self.runs
            if len(run.curve.steps) and (axis == "env_steps" or run.seconds)
        ]
        starts, ends = ([places[index] for places, _ in curves] for index in (0, -1))
        even = np.linspace(min(starts), max(ends), _POINTS).tolist() if curves else []
        grid = np.unique([*even, *starts, *ends])
        table = np.array([np.interp(grid, *curve, left=np.nan, right=np.nan) for curve in curves], ndmin=2)
        has_runs = ~np.isnan(table).all(axis=0)
        return grid[has_runs], estimate(table[:, has_runs])


def estimate(table: Array) -> Estimate:
    """`table` is [runs, points], with NaN where a run has no value."""
    runs = np.count_nonzero(~np.isnan(table), axis=0)
    mean = np.nansum(table, axis=0) / runs
    variance = np.nansum((table - mean) ** 2, axis=0) / np.maximum(runs - 1, 1)
    factors = np.array([_student_t(count - 1) for count in runs.tolist()])
    return Estimate(runs, mean, factors * np.sqrt(variance / runs))


@functools.cache
def _student_t(degrees: int) -> float:
    """Its 97.5th percentile. With t = sqrt(degrees) tan(a), the density of a is cos(a)^(degrees - 1)."""
    if not degrees:
        return math.nan
    angles = np.linspace(0, np.pi / 2, 20_001)
    areas = np.cumsum(np.cos((angles[1:] + angles[:-1]) / 2) ** (degrees - 1))
    return math.sqrt(degrees) * math.tan(np.interp(0.95 * areas[-1], areas, angles[1:]))


def group_runs(runs: list[Run]) -> list[Group]:
    """The best first, as in a sweep. Runs that saved no conf, as after a failed start, are in no group."""
    alike: dict[object, list[Run]] = {}
    for run in runs:
        if run.conf:
            alike.setdefault(frozenset(run.settings.items()), []).append(run)
        elif len(run.curve.steps):
            alike[run] = [run]
    known = [members[0] for members in alike.values() if members[0].conf]
    groups = [Group(printable(_label(members[0], known)), members) for members in alike.values()]
    figure = ranked_by(groups)
    return sorted(groups, key=lambda group: -_score(group, figure))


def _score(group: Group, figure: ReturnName) -> float:
    """What its policies earned by themselves, as far as their summaries tell."""
    runs = _counted(group.runs)
    if not all("credited" in run.summary for run in runs):
        return (group.final(figure) or [-math.inf])[0]
    scores = [score for run in runs if isinstance(score := credited(run.summary).get(figure), int | float)]
    return sum(scores) / len(scores) if scores else -math.inf


def ranked_by(groups: list[Group]) -> ReturnName:
    return ranking_figure(run.summary for run in _counted([run for group in groups for run in group.runs]))


def _counted(runs: list[Run]) -> list[Run]:
    """Those that are done, if any is: one that was cut short would drag its setting down."""
    return [run for run in runs if run.status == "done"] or runs


def _label(run: Run, all_groups: list[Run]) -> str:
    """The conf's name where there are several, and then what differs between the groups of that conf."""
    if run.conf is None:
        return run.name
    peers = [other for other in all_groups if other.conf and other.conf.name == run.conf.name]
    names = sorted({name for peer in peers for name in peer.settings})
    differing = [name for name in names if len({peer.settings.get(name) for peer in peers}) > 1]
    parameters = Counter(name.rpartition(".")[2] for name in differing)
    parts = [run.conf.name] if len(peers) < len(all_groups) or not differing else []
    for name in differing:
        parameter = name.rpartition(".")[2]
        parts.append(
            f"{parameter if parameters[parameter] == 1 else name}={run.settings.get(name, 'default')}"
        )
    return ", ".join(parts)
