"""What a process of ours prints, logs and asks, whatever an env does to its streams or to `logging`."""

import builtins
import fcntl
import getpass
import logging
import math
import mmap
import os
import re
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from alf_async.unroll.realtime.memory import unnamed_file

_logger = logging.getLogger("alf_async")
_KEPT_BYTES = 65536
_MOST_READ_BYTES = 4_000_000
_LINE_BYTES = 2000
_MARK = "\x1f"  # invisible; it begins each line of our own log, which no flood may push out
_MARKED_LINE = re.compile(f"{_MARK}.*".encode())
_WARNING = re.compile(r"\] (WARNING|ERROR) |Warning: ")
_STACK_DUMP = re.compile(r"^Current thread 0x.*(\n  .*)+", re.MULTILINE)
_BURST_BYTES = 32_000
_BYTES_PER_SECOND = 200  # 17 MB a day
_NOTE_SECONDS = 60

outlets: list[logging.Handler] = []  # the handlers that log records finally reach

ADVICE = "To wait for a person, watch a button, a pedal or a file."
_FUTILE_TRIES, _FUTILE_SECONDS = 200, 0.1  # prompts that fail this often in this time are a loop
keyboard = threading.Lock()  # held by whoever is reading what is typed


# A child's output


class _MarkingFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        mark = _MARK * (record.name == _logger.name)
        return "\n".join(mark + line for line in super().format(record).split("\n"))


def marked_log() -> logging.Handler:
    """Returns the handler for a child's log, which marks our own lines so that no flood pushes them out."""
    handler = logging.StreamHandler()
    handler.setFormatter(_MarkingFormatter("%(levelname)s %(message)s"))
    return handler


class CapturedOutput:
    """An unnamed file for a child's stdout and stderr. A pipe or terminal could block, and stall a tick."""

    def __init__(self, name: str) -> None:
        self._name = name
        self.descriptor = unnamed_file()
        fcntl.fcntl(self.descriptor, fcntl.F_SETFL, os.O_APPEND)
        self._relayed = self._freed = 0  # bytes
        self._allowance, self._last_words = LogAllowance(), b""

    def relay(self, to_the_end: bool = False) -> None:
        """Passes new lines to the log, or to stderr in a program that logs nothing at INFO."""
        size = os.fstat(self.descriptor.fileno()).st_size
        if size == self._relayed and not to_the_end:
            return
        start = max(self._relayed, size - _MOST_READ_BYTES)
        self._allowance.count(0, start - self._relayed)
        data = os.pread(self.descriptor.fileno(), size - start, start)
        if not to_the_end and len(data) - (whole := _whole_lines(data)) < _LINE_BYTES:
            data = data[:whole]
        self._relayed = start + len(data)
        self._free_what_is_relayed()
        parts = [*self._allowed(data), self._last_words * to_the_end]
        parts.insert(2, (self._allowance.note(to_the_end) or "").encode())
        text = b"\n".join(parts).decode(errors="replace").replace(_MARK, "")
        lines = [f"[{self._name}] {line}" for line in text.splitlines() if line]
        if lines and _logger.isEnabledFor(logging.INFO):
            text = "\n".join(lines)
            _logger.log(logging.WARNING if _WARNING.search(text) else logging.INFO, "%s", text)
        elif lines:
            print(*lines, sep="\n", file=sys.stderr)

    def _allowed(self, data: bytes) -> tuple[bytes, bytes]:
        """Returns the lines that fit the allowance, and the lines of our own log among the rest."""
        room = self._allowance.available()
        end = len(data) if len(data) <= room else _whole_lines(data[:room])
        ours = b"\n".join(_MARKED_LINE.findall(data, end))
        self._allowance.count(end, max(len(data) - end - len(ours), 0))
        if data:  # what came just before a crash may say why
            self._last_words = _MARKED_LINE.sub(b"", data[max(end, len(data) - _LINE_BYTES) :])
        return data[:end], ours

    def _free_what_is_relayed(self) -> None:
        end = (self._relayed // _KEPT_BYTES - 1) * _KEPT_BYTES
        if end > self._freed and hasattr(mmap, "MADV_REMOVE"):
            with mmap.mmap(self.descriptor.fileno(), end - self._freed, offset=self._freed) as old:
                old.madvise(mmap.MADV_REMOVE)
            self._freed = end

    def stack_dump(self) -> str:
        """Returns the stack that faulthandler wrote as the child died, or an empty string."""
        start = max(os.fstat(self.descriptor.fileno()).st_size - _KEPT_BYTES, 0)
        found = _STACK_DUMP.search(
            os.pread(self.descriptor.fileno(), _KEPT_BYTES, start).decode(errors="replace")
        )
        return "\n".join(found[0].splitlines()[:13]) if found else ""

    def close(self) -> None:
        self.relay(to_the_end=True)
        del self.descriptor


def _whole_lines(data: bytes) -> int:
    return max(data.rfind(b"\n"), data.rfind(b"\r")) + 1


# The log


class LogAllowance:
    """Limits how much of an env's or a library's output gets into the log."""

    def __init__(self) -> None:
        self._left, self._filled_at = float(_BURST_BYTES), time.monotonic()
        self._left_out, self._noted_at = 0, -math.inf

    def available(self) -> int:
        before, self._filled_at = self._filled_at, time.monotonic()
        self._left = min(self._left + (self._filled_at - before) * _BYTES_PER_SECOND, _BURST_BYTES)
        return int(self._left)

    def count(self, shown: int, left_out: int) -> None:
        self._left, self._left_out = self._left - shown, self._left_out + left_out

    def note(self, is_last: bool = False) -> str | None:
        """Returns a line on how much output was left out, if one is due."""
        if not self._left_out or (not is_last and time.monotonic() < self._noted_at + _NOTE_SECONDS):
            return None
        left_out, self._left_out, self._noted_at = self._left_out, 0, time.monotonic()
        return f"({left_out:,} bytes of output are left out, so as not to flood the log.)"


class _ToOutlets(logging.Handler):
    """Passes log records on to the outlets. Those of other loggers have to fit an allowance."""

    def __init__(self) -> None:
        super().__init__()
        self._allowance = LogAllowance()

    def emit(self, record: logging.LogRecord) -> None:
        try:
            size = 0 if record.name == _logger.name else len(self.format(record))
        except Exception:  # a faulty call of logging must not raise in the env
            return self.handleError(record)
        fits = size <= self._allowance.available()
        self._allowance.count(size * fits, size * (not fits))
        if note := self._allowance.note():
            _pass_on(_logger.makeRecord(_logger.name, logging.INFO, "", 0, note, (), None))
        return _pass_on(record) if fits else None


def _pass_on(record: logging.LogRecord) -> None:
    for outlet in list(outlets):
        if record.levelno >= outlet.level:
            outlet.handle(record)


def log_to(outlet: logging.Handler) -> None:
    outlets[:] = [outlet]
    logging.basicConfig(level=logging.INFO, handlers=[_ToOutlets()], format="%(message)s", force=True)
    logging.captureWarnings(True)


def shield_our_logger() -> None:
    """Shields this package's logger, so that `dictConfig`, `disable` and the like affect only the others."""
    vars(_logger).update(isEnabledFor=lambda level: level >= logging.INFO, handle=_pass_on)


# Prompts


class NoInput(BaseException):
    """Code keeps asking for input that cannot come. It is no Exception, so that a retry loop lets it out."""


def watch_prompts() -> None:
    """Wraps `input` and `getpass`, so that a prompt without a standard input is reported with its place."""
    builtins.input, getpass.getpass = _watched(builtins.input), _watched(getpass.getpass)


def _watched(ask: Callable[..., str]) -> Callable[..., str]:
    failed_at = deque[float](maxlen=_FUTILE_TRIES)

    def watched(*arguments: Any, **keywords: Any) -> str:
        try:
            with keyboard:
                return ask(*arguments, **keywords)
        except (EOFError, OSError):  # nohup leaves a standard input that cannot be read
            caller = sys._getframe(1)
            place = f"{caller.f_code.co_filename}:{caller.f_lineno}"
            message = f"{place} asks for input, but this process has no standard input. {ADVICE}"
            if not failed_at:
                logging.getLogger("alf_async").warning("%s", message)
            failed_at.append(time.monotonic())
            if len(failed_at) == _FUTILE_TRIES and failed_at[-1] - failed_at[0] < _FUTILE_SECONDS:
                raise NoInput(message) from None
            raise

    return watched
