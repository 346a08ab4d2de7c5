"""Draws a population's scores and settings, and who took whose weights."""

import math

from matplotlib.figure import Figure

from alf_async.runs.lineage import Lineage
from alf_async.tools.report import drawing
from alf_async.tools.report.drawing import printable

_MOST_SETTINGS = 4


def lineage_figure(lineage: Lineage, last_step: int) -> Figure:
    members, rounds = list(lineage.first_settings), lineage.rounds
    steps = [each.env_steps for each in rounds]
    histories = {name: [lineage.setting(name, count) for count in range(len(rounds) + 1)] for name in members}
    keys = list(lineage.first_settings[members[0]])[:_MOST_SETTINGS]
    figure, panels = drawing.panels(3.2 + 1.9 * len(keys), 1 + len(keys), sharex=True, squeeze=False)
    by_score, *by_setting = panels[:, 0]
    colors = {name: drawing.COLORS[index % len(drawing.COLORS)] for index, name in enumerate(members)}
    for name, color in colors.items():
        scores = [math.nan if each.scores[name] is None else each.scores[name] for each in rounds]
        label = printable(name) if len(members) <= len(drawing.COLORS) else None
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
            drawing.log_axis(axes.yaxis, is_time=False)
        axes.set_ylabel(printable(key.rpartition(".")[2]))
    drawing.steps_axis(panels[-1, 0], edges[-1])
    if len(members) <= len(drawing.COLORS):
        figure.legend(loc="outside lower left", ncols=2)
    return figure
