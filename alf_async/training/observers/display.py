"""Shows a run's progress in the terminal."""

import logging
import time

from rich.console import Console, Group, RenderableType
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from alf_async.training.ending import Ending
from alf_async.training.monitor import Figures
from alf_async.training.observer import Every, Observer
from alf_async.training.terminal.console import LiveTable, has_keyboard
from alf_async.training.wording import pretraining_fraction, status_cells, status_line

_LINE_SECONDS = 10
_TABLE_WIDTH = 74

_logger = logging.getLogger("alf_async")


class Display(Observer):
    """A terminal gets a live table. The log, and any other output, gets a plain line now and then."""

    def __init__(self, console: Console) -> None:
        self._console, self._time = console, Every(1.0)
        self._live, self._next_line, self._typed_lines = LiveTable(console), 0.0, 0

    def on_status(self, figures: Figures) -> None:
        before, self._typed_lines = self._typed_lines, self.run.control.typed_lines
        self._live.take_back_echo(self._typed_lines - before)
        if not self._time.is_due():
            return
        is_paused = self.run.control.state == "paused"
        if time.monotonic() >= self._next_line:
            self._next_line = time.monotonic() + _LINE_SECONDS
            _logger.info("%s", status_line(figures, is_paused), extra={"is_progress": True})
        if self._console.is_terminal:
            self._live.show(self._table(figures, is_paused, self._console.width))

    def on_halt(self) -> None:
        self._live.hide()

    def on_end(self, ending: Ending) -> None:
        self._live.hide()

    def _table(self, figures: Figures, is_paused: bool, width: int) -> RenderableType:
        cells = list(status_cells(figures, is_paused).items())
        is_wide = width >= _TABLE_WIDTH
        table = Table.grid(padding=(0, 2))
        for _ in range(1 + is_wide):
            table.add_column(style="dim")
            table.add_column(min_width=22 if is_wide else None, overflow="fold")
        height = (len(cells) + 1) // 2 if is_wide else len(cells)
        for row in range(height):
            table.add_row(*(text for cell in cells[row::height] for text in cell))
        title = Text(str(self.run.folder.path), "bold")
        if is_paused:
            title = Text.assemble(("PAUSED: r and Enter resumes  ", "yellow"), title)
        elif has_keyboard():
            title = Text.assemble(title, ("  Enter pauses, Ctrl-C stops", "dim"))
        parts: list[RenderableType] = [title, table]
        if fraction := pretraining_fraction(figures) or figures["fraction"]:
            bar = ProgressBar(total=1, completed=fraction, width=min(width, _TABLE_WIDTH))
            parts += [bar, Text()]
        # The last line is empty, so that what is typed has room and does not wrap.
        return Group(*parts, Text())
