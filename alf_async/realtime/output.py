"""What a child prints."""

import fcntl
import logging
import mmap
import os
import re
import sys

from alf_async.realtime.logs import Allowance
from alf_async.realtime.memory import unnamed_file

_logger = logging.getLogger("alf_async")
_KEPT_BYTES = 65536
_MOST_READ_BYTES = 4_000_000
_LINE_BYTES = 2000
_MARK = "\x1f"  # invisible; it begins each line of our own log, which no flood may push out
_MARKED_LINE = re.compile(f"{_MARK}.*".encode())
_WARNING = re.compile(r"\] (WARNING|ERROR) |Warning: ")
_STACK_DUMP = re.compile(r"^Current thread 0x.*(\n  .*)+", re.MULTILINE)


class _Marking(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        mark = _MARK * (record.name == _logger.name)
        return "\n".join(mark + line for line in super().format(record).split("\n"))


def marked_log() -> logging.Handler:
    """For the child."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Marking("%(levelname)s %(message)s"))
    return handler


class CapturedOutput:
    """An unnamed file for a child's stdout and stderr. A pipe or terminal could block, and stall a tick."""

    def __init__(self, name: str) -> None:
        self._name = name
        self.descriptor = unnamed_file()
        fcntl.fcntl(self.descriptor, fcntl.F_SETFL, os.O_APPEND)
        self._relayed = self._freed = 0  # bytes
        self._allowance, self._last_words = Allowance(), b""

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
        """The lines that fit the allowance, and our own among the rest."""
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
        """The stack that faulthandler wrote as the child died, if it did."""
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
