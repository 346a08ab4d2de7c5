"""Small plots of medians, with the range of the runs as error bars."""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from compare.contenders import NAMES
from compare.figures import Spread, number

_COLOURS = {contender: f"C{index}" for index, contender in enumerate(NAMES)}


@contextlib.contextmanager
def panels(path: Path, rows: int, columns: int, height: float) -> Iterator[list[Any]]:
    """Saves the figure afterwards. `height` is in inches."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, height), layout="constrained")
    axes = list(figure.subplots(rows, columns, squeeze=False).flat)
    for panel in axes:
        panel.spines[["top", "right"]].set_visible(False)
    yield axes
    figure.savefig(path, dpi=90, metadata={"Software": None})


def curve(panel: Any, contender: str, points: Mapping[float, Spread]) -> None:
    if known := {x: spread for x, spread in points.items() if math.isfinite(spread.most)}:
        style = {"label": NAMES[contender], "color": _COLOURS[contender], "marker": "o", "markersize": 4}
        panel.errorbar(list(known), *_medians_and_errors(list(known.values())), capsize=2, **style)


def bars(panel: Any, spreads: Mapping[str, Spread], title: str, unit: str) -> None:
    """One for each contender that has a figure."""
    known = {contender: spread for contender, spread in spreads.items() if math.isfinite(spread.most)}
    medians, errors = _medians_and_errors(list(known.values()))
    names, colours = [NAMES[each] for each in known], [_COLOURS[each] for each in known]
    if known:
        drawn = panel.barh(names, medians, xerr=errors, color=colours, capsize=2)
        panel.bar_label(drawn, [number(median) for median in medians], padding=3)
    panel.set(title=title, xlabel=unit)
    panel.margins(x=0.25)
    panel.invert_yaxis()


def _medians_and_errors(spreads: Sequence[Spread]) -> tuple[list[float], list[list[float]]]:
    below, above = (
        [each.median - each.least for each in spreads],
        [each.most - each.median for each in spreads],
    )
    return [each.median for each in spreads], [below, above]
