"""Prints to the terminal, and reads what is typed there. A terminal that has gone must not end the run."""

import contextlib
import logging
import os
import select
import time

from rich.console import Console, RenderableType
from rich.control import Control
from rich.live import Live
from rich.text import Text

from alf_async.training.terminal.process import own_stream, ration_others_output
from alf_async.unroll.process.output import keyboard, log_to

_STDIN, _STDERR = 0, 2


def _is_foreground(descriptor: int) -> bool | None:
    """Gives None if the descriptor is not our terminal."""
    with contextlib.suppress(OSError):
        return os.tcgetpgrp(descriptor) == os.getpgrp()
    return None


def has_keyboard() -> bool:
    """There is none in the background, where reading the terminal would freeze this process."""
    return bool(_is_foreground(_STDIN))


def is_in_background() -> bool:
    return _is_foreground(_STDERR) is False


def typed_lines(timeout: float) -> list[bytes]:
    """Whole lines need no change of the terminal's mode, which a kill would leave behind."""
    with contextlib.suppress(OSError):
        is_typed = has_keyboard() and select.select([_STDIN], [], [], timeout)[0]
        if is_typed and keyboard.acquire(timeout=timeout):
            try:  # Meanwhile Ctrl-Z and `bg` may have come, or the env's prompt may have taken the line.
                if has_keyboard() and select.select([_STDIN], [], [], 0)[0]:
                    return os.read(_STDIN, 4096).splitlines()
            finally:
                keyboard.release()
    if not has_keyboard():
        time.sleep(timeout)
    return []


def log_to_console() -> Console:
    log_to(handler := ConsoleLog())
    ration_others_output()
    return handler.console


class ConsoleLog(logging.Handler):
    """Prints above the live table."""

    def __init__(self) -> None:
        super().__init__()
        self.console = Console(file=own_stream("stderr"), highlight=False, soft_wrap=True)
        self.console.on_broken_pipe = lambda: None  # type: ignore[method-assign]

    def emit(self, record: logging.LogRecord) -> None:
        if getattr(record, "is_progress", False) and self.console.is_terminal:
            return
        style = "red" if record.levelno >= logging.ERROR else "yellow" * (record.levelno >= logging.WARNING)
        prefix = "Warning: " if record.levelno == logging.WARNING else ""
        with contextlib.suppress(OSError):
            self.console.print(Text(prefix + self.format(record), style))


def say(text: str) -> None:
    with contextlib.suppress(OSError):
        print(text, file=own_stream("stdout"), flush=True)


class LiveTable:
    """Is redrawn in place, below the log, while this process has the terminal."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._live: Live | None = None

    def show(self, table: RenderableType) -> None:
        if self._console.is_terminal and not is_in_background():
            self._live = self._live or Live(console=self._console, auto_refresh=False, transient=True)
            with contextlib.suppress(OSError):
                self._live.update(table)
                self._live.start()
                self._live.refresh()

    def hide(self) -> None:
        live, self._live = self._live, None  # A stopped one would remember its height, and erase as much.
        if live:
            with contextlib.suppress(OSError):
                live.stop()

    def take_back_echo(self, lines: int) -> None:
        """Typed lines moved the cursor down, and the table is redrawn from where the cursor is."""
        if lines and self._live:
            with contextlib.suppress(OSError):
                self._console.control(Control.move(y=-lines))
