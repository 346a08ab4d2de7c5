"""Makes tables of how hard each motor worked, from summary.json."""

import contextlib
from collections.abc import Iterator
from typing import Any

from alf_async.tools.report.drawing import counted, number, percent, printable

_SPANS = {
    "whole_run": ("Motors in the whole run", "These are the commands that the env got in {}."),
    "recent": ("Motors at the end", "These are the policy's last {}, with their exploration."),
    "greedy": ("Motors in the last evaluation", "These are {} of the greedy policy."),
}
_SHARES = {"at_limit": "At a limit", "at_change_limit": "At the limit on change"}
_LEGEND = (
    " A reversal is a command that turns back, by however little, or a choice that changes. Travel is the "
    "sum of the changes, and it and the size are in the action's units."
)


def motor_tables(summary: dict[str, Any]) -> Iterator[tuple[str, str, list[list[str]]]]:
    """Yields a title, a text and a table for each span of the run whose figures are there and whole."""
    for span, (title, text) in _SPANS.items():
        with contextlib.suppress(ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
            figures = summary["motors"][span]
            legend = _LEGEND if span == "whole_run" else ""
            yield title, text.format(counted(figures["steps"], "step")) + legend, _table(figures)


def _table(figures: dict[str, Any]) -> list[list[str]]:
    unit, length = ("second", figures["seconds"]) if figures["seconds"] else ("step", figures["steps"])
    entries = figures["entries"]
    shares = [key for key in _SHARES if any(key in each for each in entries.values())]
    table = [
        ["Command", f"Reversals a {unit}", f"Travel a {unit}", "Mean size", *map(_SHARES.__getitem__, shares)]
    ]
    for name, each in entries.items():
        rates = [each[key] / length if key in each else None for key in ("reversals", "travel")]
        cells = [number(value, 3) for value in (*rates, each.get("mean_size"))]
        table.append(
            [printable(name), *cells, *(percent(each[key]) if key in each else "-" for key in shares)]
        )
    return table
