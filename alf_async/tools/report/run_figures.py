"""Draws the figures of one run, and the lineage of a population.

Each function needs its data to be there, which page.py checks.
"""

import itertools
import math
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from alf_async.core.spaces import Array
from alf_async.runs.lineage import Lineage
from alf_async.tools.report.drawing import (
    BLUE,
    COLORS,
    DARK,
    GREEN,
    GREY,
    ORANGE,
    PALE,
    PINK,
    RED,
    SKY,
    legend_above,
    log_axis,
    panels,
    printable,
    short_time,
    steps_axis,
    time_unit,
)
from alf_async.tools.report.history import (
    EVALUATION,
    LATENESS_P99,
    POLICY_LAG,
    POLICY_RETURN,
    QUEUE_FILL,
    REWARD,
    SPEED,
)
from alf_async.tools.report.run import ReportedRun
from alf_async.tools.report.scan import Series, Stretches

TIME_NAMES = {
    "env_step_time": "env.step",
    "policy_time": "Policy",
    "step_time": "Step to step",
    "observation_age": "Observation age",
    "reset": "env.reset",
}
_EVALUATION_STYLE: dict[str, Any] = {
    "color": ORANGE,
    "marker": "D",
    "markersize": 4,
    "linestyle": "",
    "label": "Greedy evaluation",
}
_MOST_SETTINGS = 4  # A lineage shows this many of the settings that were searched.
_LEAST_SECONDS = 1e-7  # A log axis has no 0.
_LABEL_GAP = 0.05  # Labels are at least this share of an axis's length apart.


def learning_curve(run: ReportedRun) -> Figure:
    figure, axes = panels(3.1)
    episodes, evaluations = run.rows.returns, _thinned(run, run.history[EVALUATION])
    if len(episodes.steps):
        axes.vlines(episodes.steps, episodes.lows, episodes.highs, color=SKY, alpha=0.35)
        extremes = np.tile(episodes.steps, 2), np.append(episodes.lows, episodes.highs)
        axes.plot(
            *extremes, ".", color=SKY, markersize=6 if len(episodes.steps) < 100 else 2, label="Episodes"
        )
    if len(run.curve.steps):
        _line(axes, *run.curve, color=BLUE, label="Mean of the last 10")
    if len(evaluations.steps):
        axes.plot(evaluations.steps, evaluations.means, **_EVALUATION_STYLE)
    axes.set_ylabel("Return (reward per episode)")
    _add_step_and_time_axes(run, axes)
    legend_above(figure)
    return figure


def reward_curve(run: ReportedRun) -> Figure:
    figure, axes = panels(3.1)
    rewards = _thinned(run, run.history[REWARD])
    _line(axes, rewards.steps, rewards.means, color=BLUE)
    axes.set_ylabel("Reward per step")
    _add_step_and_time_axes(run, axes)
    legend_above(figure)
    return figure


def policy_curves(run: ReportedRun) -> Figure:
    figure, axes = panels(3.1)
    tags = [tag for tag in run.history.extra_tags if tag.startswith(POLICY_RETURN)]
    for tag, color in zip(tags, itertools.cycle([BLUE, ORANGE, GREEN, PINK, SKY, RED, DARK, GREY])):
        curve, name = _thinned(run, run.history[tag]), printable(tag.removeprefix(POLICY_RETURN))
        _line(axes, curve.steps, curve.means, color=color, label=f"{name:.24}")
        if f"eval_{tag}" in run.history.extra_tags:
            axes.plot(*run.history[f"eval_{tag}"], **_EVALUATION_STYLE | {"color": color, "label": None})
    axes.set_ylabel("Return of an agent")
    _add_step_and_time_axes(run, axes)
    legend_above(figure)
    return figure


def info_curves(run: ReportedRun, key: str) -> Figure:
    """Draws one key of the env's `info`, at the ends of episodes and over all steps."""
    figure, both = panels(2.6, columns=2)
    for axes, kind, where in zip(
        both, ("episode_end", "step_mean"), ("at an episode's end", "over steps"), strict=True
    ):
        for prefix, style in [("", {"color": BLUE, "label": "Training"}), ("eval_", _EVALUATION_STYLE)]:
            if (tag := f"{prefix}info/{key}/{kind}") in run.history.extra_tags:
                curve = _thinned(run, run.history[tag])
                _line(axes, curve.steps, curve.means, **style)
        axes.set_ylabel(f"{printable(key):.24}\n{where}")
        steps_axis(axes, run.steps)
    legend_above(figure)
    return figure


def timeline(run: ReportedRun) -> Figure:
    figure, (top, lanes) = panels(3.9, rows=2, sharex=True, height_ratios=[2, 1])
    if run.rate_asked and run.has_deadlines:
        _draw_lateness(run, top, 1 / run.rate_asked)
    else:
        speed = _thinned(run, run.history[SPEED])
        _line(top, speed.steps, speed.means, color=BLUE)
        top.set(ylabel="Speed (env steps/s)", ylim=(0, 1.08 * speed.means.max(initial=1)))
    _draw_marks(run, lanes)
    _add_step_and_time_axes(run, top)
    top.set_xlabel("")
    steps_axis(lanes, run.steps)
    legend_above(figure)
    return figure


def _draw_lateness(run: ReportedRun, axes: Any, interval: float) -> None:
    ticks, p99 = run.rows.over_steps["lateness"], _thinned(run, run.history[LATENESS_P99])
    if len(ticks.steps):
        axes.plot(ticks.steps, ticks.highs.clip(_LEAST_SECONDS), ".", color=SKY, markersize=4, label="Worst")
        axes.plot(ticks.steps, ticks.means.clip(_LEAST_SECONDS), ".", color=BLUE, markersize=3, label="Mean")
    if len(p99.steps):
        seconds = (p99.highs * 1e-6).clip(_LEAST_SECONDS)
        _line(axes, p99.steps, seconds, color=DARK, linewidth=1, label="p99 of recent ticks")
    axes.axhline(interval / 2, color=RED, linestyle="--", linewidth=1, label=_missed_from(interval))
    axes.set_ylabel("Lateness (log scale)")
    log_axis(axes.yaxis)


def _draw_marks(run: ReportedRun, axes: Any) -> None:
    rows = run.rows
    lanes = {
        f"Missed ticks: {run.missed_ticks:,}": (rows.missed.steps, RED),
        f"Dropped steps: {run.dropped_steps:,}": (rows.drops.steps, PINK),
        f"Resets: {rows.resets.total:,.0f}" if rows.spans else "Resets: unknown": (rows.resets.steps, GREY),
        f"Resumes: {len(run.resumes):,}": (np.array(run.resumes), GREEN),
    }
    for name, rare, color in [("Pauses", rows.pauses, ORANGE), ("Unroller restarts", rows.restarts, DARK)]:
        if rare.total:
            lanes[f"{name}: {rare.total:,.0f}"] = (rare.steps, color)
    for lane, (steps, color) in enumerate(lanes.values()):
        axes.vlines(steps, lane - 0.35, lane + 0.35, color=color)
    axes.set_yticks(range(len(lanes)), list(lanes))
    axes.set_ylim(len(lanes) - 0.5, -0.5)
    axes.figure.set_figheight(axes.figure.get_figheight() + 0.5 * (len(lanes) - 4))


def lateness_distribution(run: ReportedRun, interval: float) -> Figure:
    figure, (left, right) = panels(2.9, columns=2)
    counts, edges = run.lateness.bars()
    left.stairs(counts.clip(0.5), edges, baseline=0.5, fill=True, color=SKY)  # A log axis has no 0.
    left.set_ylabel("Ticks (count, log scale)")
    later = counts[::-1].cumsum()[::-1] / counts.sum()
    _line(right, edges[:-1], 100 * later, color=BLUE)
    right.set_ylabel("Ticks at least this late (%)")
    p99 = max(run.lateness.quantile(0.99), _LEAST_SECONDS)
    for axes in (left, right):
        axes.axvline(p99, color=DARK, linewidth=1, label=f"p99: {short_time(p99)}")
        axes.axvline(interval / 2, color=RED, linestyle="--", linewidth=1, label=_missed_from(interval))
        axes.set_xlabel("Lateness (log scale)")
        log_axis(axes.xaxis)
        log_axis(axes.yaxis, is_time=False)
    left.set_ylim(bottom=0.5)
    legend_above(figure)
    return figure


def tick_time(run: ReportedRun) -> Figure:
    figure, (left, right) = panels(2.9, columns=2)
    times = {label: each for name, label in TIME_NAMES.items() if (each := run.rows.durations[name])}
    table = np.array([[each.quantile(0.5), each.quantile(0.99), each.worst] for each in times.values()])
    table = table.clip(_LEAST_SECONDS)
    left.hlines(list(times), table[:, 0], table[:, 2], color=PALE, linewidth=3)
    for seconds, marker, label in zip(table.T, "o|x", ["Median", "p99", "Worst"], strict=True):
        left.plot(seconds, list(times), marker, color=DARK, markersize=7, label=label)
    if run.rate_asked:
        left.axvline(1 / run.rate_asked, color=RED, linestyle=":", label="A tick")
    left.set(xlabel="Duration (log scale)", ylim=(len(times) - 0.5, -0.5))
    log_axis(left.xaxis)
    _draw_shares(run, right)
    legend_above(figure)
    return figure


def _draw_shares(run: ReportedRun, axes: Any) -> None:
    periods, env, policy = (
        run.rows.over_steps[name] for name in ("step_time", "env_step_time", "policy_time")
    )
    if len(periods.steps) and len(policy.steps):
        work = np.array([np.interp(periods.steps, each.steps, each.means) for each in (env, policy)])
        shares = 100 * work / np.maximum(periods.means, work.sum(axis=0))
        labels = ["env.step", "Policy", "Waiting and the rest"]
        axes.stackplot(
            periods.steps, *shares, 100 - shares.sum(axis=0), colors=[BLUE, ORANGE, PALE], labels=labels
        )
    axes.set(ylabel="Share of a step's time (%)", ylim=(0, 100))
    steps_axis(axes, run.steps)


def lag_and_queue(run: ReportedRun) -> Figure:
    figure, (left, right) = panels(2.9, columns=2)
    lag, fill = _thinned(run, run.history[POLICY_LAG]), _thinned(run, run.history[QUEUE_FILL])
    _line(left, lag.steps, lag.means, color=BLUE)
    _line(right, fill.steps, 100 * fill.highs, color=BLUE)
    if len(drops := run.rows.drops.steps):  # The queue may fill and empty between two samples.
        across = right.get_xaxis_transform()
        right.vlines(drops, 0, 1, transform=across, color=PINK, zorder=1, label="Dropped steps")
    for axes, label, highest in [
        (left, "Policy lag (weight versions)", lag.means.max(initial=1)),
        (right, "Queue fill (% of capacity)", 100 * fill.highs.max(initial=0.01)),
    ]:
        axes.set(ylabel=label, ylim=(-0.03 * highest, 1.08 * highest))
        steps_axis(axes, run.steps)
        _mark_resumes(run, axes)
    legend_above(figure)
    return figure


def lineage_figure(lineage: Lineage, last_step: int) -> Figure:
    """Draws a population's scores and settings, and who took whose weights."""
    members, rounds = list(lineage.first_settings), lineage.rounds
    steps = [each.env_steps for each in rounds]
    histories = {name: [lineage.setting(name, count) for count in range(len(rounds) + 1)] for name in members}
    keys = list(lineage.first_settings[members[0]])[:_MOST_SETTINGS]
    figure, grid = panels(3.2 + 1.9 * len(keys), 1 + len(keys), sharex=True, squeeze=False)
    by_score, *by_setting = grid[:, 0]
    colors = {name: COLORS[index % len(COLORS)] for index, name in enumerate(members)}
    for name, color in colors.items():
        scores = [math.nan if each.scores[name] is None else each.scores[name] for each in rounds]
        label = printable(name) if len(members) <= len(COLORS) else None
        by_score.plot(steps, scores, marker="o", color=color, label=label)
    for each in rounds:
        for name, parent in each.parents.items():
            if (low := each.scores[name]) is not None and (high := each.scores[parent]) is not None:
                arrow = {"arrowstyle": "-|>", "color": colors[parent], "connectionstyle": "arc3,rad=-0.15"}
                by_score.annotate("", (each.env_steps, low), (each.env_steps, high), arrowprops=arrow)
    by_score.set_ylabel(printable(lineage.info_key or "Return"))
    edges = [0, *steps, max([last_step, *steps])]
    for axes, key in zip(by_setting, keys, strict=True):
        texts = {name: [setting.get(key, "") for setting in history] for name, history in histories.items()}
        try:
            numbers = {name: [float(text) for text in own] for name, own in texts.items()}
        except ValueError:
            numbers = {}
        for name, values in (numbers or texts).items():
            axes.step(edges, [*values, values[-1]], where="post", color=colors[name])
        every = [value for values in numbers.values() for value in values]
        if every and 0 < 10 * min(every) <= max(every):
            log_axis(axes.yaxis, is_time=False)
        axes.set_ylabel(printable(key.rpartition(".")[2]))
    steps_axis(grid[-1, 0], edges[-1])
    if len(members) <= len(COLORS):
        figure.legend(loc="outside lower left", ncols=2)
    return figure


def _missed_from(interval: float) -> str:
    return f"Missed if over {short_time(interval / 2)}"


def _thinned(run: ReportedRun, series: Series) -> Stretches:
    stretches = Stretches(run.steps)
    stretches.add(*series)
    return stretches


def _line(axes: Any, x: Array, y: Array, **style: Any) -> None:
    axes.plot(x, y, **{"marker": "o" if len(x) == 1 else "", **style})


def _mark_resumes(run: ReportedRun, axes: Any) -> None:
    for step in run.resumes:
        axes.axvline(step, color=GREEN, linestyle=":", linewidth=1.2, label="Resume")


def _add_step_and_time_axes(run: ReportedRun, axes: Any) -> None:
    """Puts env steps below the axes, resumes across them, and wall time above them.

    The wall time is that at which the trainer had those steps.
    """
    steps_axis(axes, run.steps)
    _mark_resumes(run, axes)
    if not run.seconds:
        return
    size, label = time_unit(run.seconds)
    places: dict[float, str] = {}
    for time in MaxNLocator(7, steps=[1, 2, 5, 10]).tick_values(0, run.seconds / size):
        place = float(np.interp(time * size, run.wall_time.values, run.wall_time.steps))
        # A pause takes no steps, so several times may fall on one place.
        has_room = place > max(places, default=-np.inf) + _LABEL_GAP * run.steps
        if time * size <= run.seconds and has_room:
            places[place] = f"{time:g}"
    above = axes.secondary_xaxis("top")
    above.set_xticks(list(places), list(places.values()))
    above.set_xlabel(label)
