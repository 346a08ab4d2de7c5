"""Groups the runs that differ only in their seed, and gives their mean curves as a figure and as CSV."""

import csv
import functools
import io
import math
import textwrap
from collections import Counter
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from alf_async.config.settings_text import differing
from alf_async.core.spaces import Array
from alf_async.runs.ranking import ReturnName, credited, ranking_figure
from alf_async.tools.report import drawing
from alf_async.tools.report.drawing import counted, printable
from alf_async.tools.report.run import ReportedRun

Axis = Literal["env_steps", "seconds"]
AXES: tuple[Axis, ...] = ("env_steps", "seconds")
INTERVAL = "95% confidence interval of the mean (Student's t)"

_POINTS = 200
_LABEL_COLUMNS, _LABEL_LINES = 110, 3
_LINE_INCHES = 0.22
_NEARLY_ALL = 0.9  # This share of a curve's length counts as all of it.


class Estimate(NamedTuple):
    """The number of runs, their mean and its margin at each point of a curve.

    The margin is half the confidence interval's width, and NaN where there is only one run.
    """

    runs: Array
    mean: Array
    margin: Array


@dataclass(frozen=True)
class SeedGroup:
    """Runs whose confs differ only in their seed."""

    label: str
    runs: list[ReportedRun]

    def final(self, figure: ReturnName) -> tuple[float, float] | None:
        """Returns the mean and the margin of a final return, over the runs that count and have it."""
        known = (
            run.mean_return if figure == "mean_return" else run.summary_number(figure)
            for run in _runs_that_count(self.runs)
        )
        if not (returns := [value for value in known if value is not None]):
            return None
        final = estimate(np.array(returns)[:, None])
        return float(final.mean[0]), float(final.margin[0])

    def curve(self, axis: Axis) -> tuple[Array, Estimate]:
        """Returns places along `axis`, and the estimate of the return at each.

        A run counts from its first episode's end to its last step, and is never extended beyond.
        """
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
    """Averages `table` over its runs. It is [runs, points], with NaN where a run has no value."""
    runs = np.count_nonzero(~np.isnan(table), axis=0)
    mean = np.nansum(table, axis=0) / runs
    variance = np.nansum((table - mean) ** 2, axis=0) / np.maximum(runs - 1, 1)
    factors = np.array([_student_t(count - 1) for count in runs.tolist()])
    return Estimate(runs, mean, factors * np.sqrt(variance / runs))


@functools.cache
def _student_t(degrees: int) -> float:
    """Returns the 97.5th percentile of Student's t distribution.

    With t = sqrt(degrees) tan(a), the density of a is proportional to cos(a)^(degrees - 1).
    """
    if not degrees:
        return math.nan
    angles = np.linspace(0, np.pi / 2, 20_001)
    areas = np.cumsum(np.cos((angles[1:] + angles[:-1]) / 2) ** (degrees - 1))
    return math.sqrt(degrees) * math.tan(np.interp(0.95 * areas[-1], areas, angles[1:]))


def group_runs(runs: list[ReportedRun]) -> list[SeedGroup]:
    """Returns the groups with the best first, as a sweep ranks them.

    A run that saved no conf is a group of its own if it has a curve. After a failed start it is in none.
    """
    alike: dict[object, list[ReportedRun]] = {}
    for run in runs:
        if run.conf:
            alike.setdefault(frozenset(run.settings.items()), []).append(run)
        elif len(run.curve.steps):
            alike[run] = [run]
    known = [members[0] for members in alike.values() if members[0].conf]
    groups = [SeedGroup(printable(_label(members[0], known)), members) for members in alike.values()]
    figure = ranked_by(groups)
    return sorted(groups, key=lambda group: -_score(group, figure))


def _score(group: SeedGroup, figure: ReturnName) -> float:
    """Returns what the group's policies earned by themselves, as far as their summaries tell."""
    runs = _runs_that_count(group.runs)
    if not all("credited" in run.summary for run in runs):
        return (group.final(figure) or [-math.inf])[0]
    scores = [score for run in runs if isinstance(score := credited(run.summary).get(figure), int | float)]
    return sum(scores) / len(scores) if scores else -math.inf


def ranked_by(groups: list[SeedGroup]) -> ReturnName:
    return ranking_figure(
        run.summary for run in _runs_that_count([run for group in groups for run in group.runs])
    )


def _runs_that_count(runs: list[ReportedRun]) -> list[ReportedRun]:
    """Returns the runs that are done, or all if none is. A run cut short would drag its group down."""
    return [run for run in runs if run.status == "done"] or runs


def _label(run: ReportedRun, all_groups: list[ReportedRun]) -> str:
    """Names a run's group by its conf, if there are several, and by what sets it apart within that conf.

    `all_groups` has one run of each group.
    """
    if run.conf is None:
        return run.name
    peers = [other for other in all_groups if other.conf and other.conf.name == run.conf.name]
    names = differing(*(peer.settings for peer in peers))
    parameters = Counter(name.rpartition(".")[2] for name in names)
    parts = [run.conf.name] if len(peers) < len(all_groups) or not names else []
    for name in names:
        parameter = name.rpartition(".")[2]
        parts.append(
            f"{parameter if parameters[parameter] == 1 else name}={run.settings.get(name, 'default')}"
        )
    return ", ".join(parts)


def comparison(groups: list[SeedGroup]) -> Figure:
    """Draws each group's curve over steps and over time. The best get a colour each, and the rest grey."""
    legend = _legend(groups)
    lines = sum(str(entry.get_label()).count("\n") + 1 for entry in legend)
    figure, (by_steps, by_time) = drawing.panels(3.8 + _LINE_INCHES * lines, columns=2, sharey=True)
    runs = [run for group in groups for run in group.runs]
    size, time_label = drawing.time_unit(max((run.seconds for run in runs), default=0))
    for rank, group in reversed(list(enumerate(groups))):
        color = drawing.COLORS[rank] if rank < len(drawing.COLORS) else None
        for axes, axis, scale in zip((by_steps, by_time), AXES, (1, size), strict=True):
            places, curve = group.curve(axis)
            _draw(axes, places / scale, curve, color)
    drawing.steps_axis(by_steps, max((run.steps for run in runs), default=0))
    by_steps.set_ylabel("Return (mean of the last 10 episodes)")
    by_time.set(xlabel=time_label, xlim=(0, None))
    # An interval from two or three seeds can be many times as wide as all that they did.
    returns = np.concatenate([[], *(run.curve.values for run in runs)])
    if len(returns) and (spread := np.ptp(returns)):
        by_steps.set_ylim(returns.min() - 0.1 * spread, returns.max() + 0.1 * spread)
    title = f"Lines: mean over seeds, dotted where some have no data. Bands: {INTERVAL}."
    figure.suptitle(title if len(returns) else "No episode has ended.", fontsize=10, color="#555555")
    if legend:
        figure.legend(handles=legend, loc="outside lower left")
    return figure


def _draw(axes: Any, places: Array, curve: Estimate, color: str | None) -> None:
    style = {"color": color} if color else {"color": "#c4c4c4", "linewidth": 1}
    is_whole = curve.runs == curve.runs.max(initial=0)
    if is_whole.any() and np.ptp(places[is_whole]) >= _NEARLY_ALL * np.ptp(places):
        # Seeds start and end moments apart, and the mean of the few in between would be a spike.
        curve = curve._replace(mean=np.where(is_whole, curve.mean, np.nan))
    # The dotted line reaches one point into the solid one, so that the two join.
    is_near_a_gap = ~(is_whole & np.roll(is_whole, 1) & np.roll(is_whole, -1))
    axes.plot(places, np.where(is_near_a_gap, curve.mean, np.nan), linestyle=":", **style)
    axes.plot(places, np.where(is_whole, curve.mean, np.nan), marker="o" * int(is_whole.sum() == 1), **style)
    if color:
        low, high = curve.mean - curve.margin, curve.mean + curve.margin
        axes.fill_between(places, low, high, color=color, alpha=0.15, linewidth=0)


def _legend(groups: list[SeedGroup]) -> list[Line2D]:
    """Makes the legend. Entries start with a number, since matplotlib hides one that starts with `_`."""
    entries = []
    for rank, (group, color) in enumerate(zip(groups, drawing.COLORS, strict=False), 1):
        label = textwrap.fill(group.label, _LABEL_COLUMNS, max_lines=_LABEL_LINES, placeholder=" ...")
        entries.append(
            Line2D([], [], color=color, label=f"{rank}. {label} ({counted(len(group.runs), 'run')})")
        )
    if rest := groups[len(drawing.COLORS) :]:
        entries.append(Line2D([], [], color="#c4c4c4", label=f"{counted(len(rest), 'more group')}"))
    return entries


def as_csv(groups: list[SeedGroup]) -> str:
    file = io.StringIO()
    writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(["group", "label", "axis", "x", "runs", "mean_return", "ci95_low", "ci95_high"])
    for rank, group in enumerate(groups, 1):
        for axis in AXES:
            places, (runs, mean, margin) = group.curve(axis)
            columns = [column.tolist() for column in (places, runs, mean, mean - margin, mean + margin)]
            for values in zip(*columns, strict=True):
                cells = ["" if math.isnan(value) else value for value in values]
                writer.writerow([rank, _no_formula(group.label), axis, *cells])
    return file.getvalue()


def _no_formula(text: str) -> str:
    """Puts an apostrophe before a cell that starts like a formula, which a spreadsheet would run."""
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
