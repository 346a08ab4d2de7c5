"""What all figures share, and how the report writes numbers and names. Draw inside `house_style()`."""

import contextlib
import io
import warnings
from collections.abc import Iterator
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, FuncFormatter, LogLocator, NullLocator

# These are Okabe and Ito's colours, which stay apart for the colour-blind.
BLUE, ORANGE, GREEN, RED, PINK, SKY = "#0072b2", "#e69f00", "#009e73", "#d55e00", "#cc79a7", "#56b4e9"
DARK, GREY, PALE = "#222222", "#8a8a8a", "#dddddd"
COLORS = (BLUE, ORANGE, GREEN, RED, PINK, SKY, DARK)  # These are for curves that need only be told apart.

_WIDTH_INCHES = 10.5
_LOG_MARGIN = 0.15  # decades
_STYLE = {
    "text.parse_math": False,  # A $ in a user's label is a dollar sign.
    "svg.fonttype": "none",  # Text stays text, and the browser finds the glyphs for it.
    "svg.hashsalt": "alf_async",
    "font.sans-serif": ["DejaVu Sans", "Verdana", "Arial"],
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "figure.constrained_layout.wspace": 0.06,
    "grid.color": "#ececec",
    "legend.frameon": False,
    "legend.columnspacing": 1.4,
    "legend.handlelength": 1.6,
    "lines.linewidth": 1.6,
}


def short_time(seconds: float) -> str:
    scale, unit = (1e6, "µs") if seconds < 0.9995e-3 else (1e3, "ms") if seconds < 0.9995 else (1, "s")
    return f"{number(seconds * scale, 3)} {unit}"


def number(value: float | None, digits: int = 4) -> str:
    """Writes a value to `digits` significant digits, but never rounds away any before the point."""
    if value is None:
        return "-"
    return f"{value:,.0f}" if 10 ** (digits - 1) <= abs(value) < 1e15 else f"{value:.{digits}g}"


def percent(share: float) -> str:
    return "under 0.01%" if 0 < share < 1e-4 else f"{number(100 * share, 3)}%"


def counted(count: float, noun: str) -> str:
    return f"{count:,.0f} {noun}{'s' * (count != 1)}"


def printable(text: str) -> str:
    """Spells out control characters, and the bytes of a file's name that were not text."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


@contextlib.contextmanager
def house_style() -> Iterator[None]:
    """Applies the report's style, whatever the user's matplotlibrc says."""
    with matplotlib.style.context(_STYLE, after_reset=True), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        yield


def panels(height: float, rows: int = 1, columns: int = 1, **options: Any) -> tuple[Figure, Any]:
    figure = Figure(figsize=(_WIDTH_INCHES, height), layout="constrained")
    return figure, figure.subplots(rows, columns, **options)


def steps_axis(axes: Any, steps: float) -> None:
    axes.set(xlabel="Env steps", xlim=(-0.01 * max(steps, 1), 1.01 * max(steps, 1)))
    axes.locator_params(axis="x", integer=True, nbins=7)
    axes.xaxis.set_major_formatter(EngFormatter(sep=" ") if steps >= 1e5 else "{x:,.0f}")


def log_axis(axis: Any, is_time: bool = True) -> None:
    """Makes an axis logarithmic, once its data is drawn. It reaches to powers of ten, so it has labels."""
    low, high = np.log10(axis.get_data_interval())
    limits = 10 ** (np.floor(low + 1e-3) - _LOG_MARGIN), 10 ** (np.ceil(high - 1e-3) + _LOG_MARGIN)
    axis.axes.set(**{f"{axis.axis_name}scale": "log", f"{axis.axis_name}lim": limits})
    axis.set_major_locator(LogLocator(numticks=7))
    axis.set_major_formatter(FuncFormatter(lambda value, _: (short_time if is_time else number)(value)))
    axis.set_minor_locator(NullLocator())


def time_unit(seconds: float) -> tuple[float, str]:
    """Chooses a unit for a run of this length, and returns the seconds in it and the axis label."""
    size, unit = (1, "s") if seconds < 600 else (60, "min") if seconds < 18_000 else (3600, "h")
    return size, f"Wall time ({unit})"


def legend_above(figure: Figure) -> None:
    """Puts one legend for all panels above them, where it can hide no data."""
    handles = {each.get_label(): each for axes in figure.axes for each in axes.get_legend_handles_labels()[0]}
    if handles:
        figure.legend(handles=[*handles.values()], loc="outside upper right", ncols=len(handles))


def as_svg(figure: Figure) -> str:
    """Returns the figure as an element for the page. Matplotlib escapes the text in it."""
    file = io.StringIO()
    figure.savefig(file, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
    return "<svg" + file.getvalue().partition("<svg")[2]


def as_png(figure: Figure) -> bytes:
    file = io.BytesIO()
    figure.savefig(file, format="png", dpi=150)
    return file.getvalue()
