"""What the terminal shows of a run."""

import contextlib
import logging
import math
import time
from typing import Any

from rich.console import Console, Group, RenderableType
from rich.control import Control
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from alf_async.training.terminal import has_keyboard, is_in_background

_LINE_SECONDS = 10
_TABLE_WIDTH = 74

_logger = logging.getLogger("alf_async")


class ConsoleLog(logging.Handler):
    """Prints above the live display. A terminal that has gone away must not end the run."""

    def __init__(self) -> None:
        super().__init__()
        self.console = Console(stderr=True, highlight=False, soft_wrap=True)
        self.console.on_broken_pipe = lambda: None  # type: ignore[method-assign]

    def emit(self, record: logging.LogRecord) -> None:
        if getattr(record, "is_progress", False) and self.console.is_terminal:
            return
        style = (
            "red"
            if record.levelno >= logging.ERROR
            else "yellow"
            if record.levelno >= logging.WARNING
            else ""
        )
        prefix = "Warning: " if record.levelno == logging.WARNING else ""
        with contextlib.suppress(OSError):
            self.console.print(Text(prefix + self.format(record), style))


class Display:
    """A live table on a terminal. The log, and any other output, gets a plain line now and then."""

    def __init__(self, console: Console, name: str) -> None:
        self._console, self._name = console, name
        self._live: Live | None = None
        self._next_line = 0.0

    def show(self, figures: dict[str, Any], is_paused: bool) -> None:
        if time.monotonic() >= self._next_line:
            self._next_line = time.monotonic() + _LINE_SECONDS
            line = " | ".join(f"{label} {value}" for label, value in _cells(figures, is_paused).items())
            _logger.info("%s", line, extra={"is_progress": True})
        if self._console.is_terminal and not is_in_background():
            self._live = self._live or Live(console=self._console, auto_refresh=False, transient=True)
            with contextlib.suppress(OSError):
                self._live.update(self._table(figures, is_paused, self._console.width))
                self._live.start()
                self._live.refresh()

    def hide(self) -> None:
        live, self._live = self._live, None  # a stopped one would remember its height, and erase as much
        if live:
            with contextlib.suppress(OSError):
                live.stop()

    def take_back_echo(self, lines: int) -> None:
        """Typed lines moved the cursor down, and the table is redrawn from where the cursor is."""
        if self._live:
            with contextlib.suppress(OSError):
                self._console.control(Control.move(y=-lines))

    def _table(self, figures: dict[str, Any], is_paused: bool, width: int) -> RenderableType:
        cells = list(_cells(figures, is_paused).items())
        is_wide = width >= _TABLE_WIDTH
        table = Table.grid(padding=(0, 2))
        for _ in range(1 + is_wide):
            table.add_column(style="dim")
            table.add_column(min_width=22 if is_wide else None, overflow="fold")
        height = (len(cells) + 1) // 2 if is_wide else len(cells)
        for row in range(height):
            table.add_row(*(text for cell in cells[row::height] for text in cell))
        title = Text(self._name, "bold")
        if is_paused:
            title = Text.assemble(("PAUSED: r and Enter resumes  ", "yellow"), title)
        elif has_keyboard():
            title = Text.assemble(title, ("  Enter pauses, Ctrl-C stops", "dim"))
        parts: list[RenderableType] = [title, table]
        if figures["fraction"]:
            bar = ProgressBar(total=1, completed=figures["fraction"], width=min(width, _TABLE_WIDTH))
            parts += [bar, Text()]
        # The last line is empty, so that what is typed has room and does not wrap.
        return Group(*parts, Text())


def _cells(figures: dict[str, Any], is_paused: bool) -> dict[str, str]:
    paced, goal = figures["rate_asked"] is not None, figures["num_env_steps"]
    cells = {
        "steps": f"{figures['env_steps']:,}" + (f" of {goal:,}" if goal else ""),
        "return": _number(figures["mean_return"], ",.1f"),
        "updates/s": _number(figures["updates_per_second"], ",.0f"),
        "policy lag": _number(figures["policy_lag"], ".1f"),
        "time left": duration(figures["seconds_left"]),
        "rate": _rate(figures) if paced else f"{_number(figures['steps_per_second'], ',.0f')} steps/s",
        "p99 lateness": _microseconds(figures["lateness_p99"]),
        "missed ticks": f"{figures['missed_ticks']:,}",
        "dropped": f"{figures['dropped_steps']:,}",
        "queue": f"{figures['queue_size']:,} of {figures['queue_capacity']:,}",
    }
    if is_paused:
        cells["rate"], cells["time left"] = "paused", "-"
    if not paced:
        del cells["p99 lateness"], cells["missed ticks"]
    if figures["eval_return"] is not None:
        cells["greedy return"] = _number(figures["eval_return"], ",.1f")
    return cells


def closing_summary(figures: dict[str, Any]) -> str:
    took, mean_return = duration(figures["seconds"]), _number(figures["mean_return"], ",.1f")
    episodes = figures["episodes"]
    lines = {
        "Steps": f"{figures['env_steps']:,} in {took}, {figures['dropped_steps']:,} dropped",
        "Learning": f"{figures['updates']:,} updates, {figures['replay_steps']:,} steps in replay",
        "Return": f"{mean_return} (mean of the last {min(episodes, 10)} of {episodes:,} episodes)",
    }
    if figures["eval_return"] is not None:
        lines["Greedy"] = f"{figures['eval_return']:,.1f} (last evaluation)"
    if figures["rate_asked"] is not None:
        lines["Clock"] = (
            f"{_rate(figures)}, p99 lateness {_microseconds(figures['lateness_p99'])}, "
            f"missed ticks {figures['missed_ticks']:,}"
        )
    return "\n".join(f"  {label:<9}{text}" for label, text in lines.items())


def closing_warnings(figures: dict[str, Any]) -> list[str]:
    """About a run that went to its end, but cannot have done what was meant."""
    warnings = []
    if not figures["updates"]:
        warnings.append("Nothing was learned: the run ended before TrainerConfig.initial_collect_steps.")
    if figures["missed_ticks"] > 0.01 * figures["env_steps"]:
        warnings.append("Over 1% of the ticks were missed. `python -m alf_async.check` shows why.")
    return warnings


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"


def _rate(figures: dict[str, Any]) -> str:
    asked = figures["rate_asked"]
    digits = max(3 - math.floor(math.log10(asked)), 1)
    return f"{_number(figures['rate'], f',.{digits}f')} of {asked:,.6g} Hz"


def _microseconds(seconds: float | None) -> str:
    return "-" if seconds is None else f"{seconds * 1e6:,.0f} us"


def _number(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)
