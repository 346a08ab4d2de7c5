"""What a child prints."""

import fcntl
import logging
import mmap
import os
import re
import sys

from alf_async.realtime.memory import unnamed_file

_logger = logging.getLogger("alf_async.child")
_KEPT_BYTES = 65536
_WARNING = re.compile(r"\] (WARNING|ERROR) |Warning: ")
_STACK_DUMP = re.compile(r"^Current thread 0x.*(\n  .*)+", re.MULTILINE)


class CapturedOutput:
    """An unnamed file for a child's stdout and stderr. A pipe or terminal could block, and stall a tick."""

    def __init__(self, name: str) -> None:
        self._name = name
        self.descriptor = unnamed_file()
        fcntl.fcntl(self.descriptor, fcntl.F_SETFL, os.O_APPEND)
        self._relayed = self._freed = 0  # bytes

    def relay(self, to_the_end: bool = False) -> None:
        """Passes new lines to the log, or to stderr in a program that logs nothing at INFO."""
        size = os.fstat(self.descriptor.fileno()).st_size
        if size == self._relayed:
            return
        data = os.pread(self.descriptor.fileno(), size - self._relayed, self._relayed)
        if not to_the_end:
            data = data[: max(data.rfind(b"\n"), data.rfind(b"\r")) + 1]
        self._relayed += len(data)
        self._free_what_is_relayed()
        lines = [f"[{self._name}] {line}" for line in data.decode(errors="replace").splitlines() if line]
        if lines and _logger.isEnabledFor(logging.INFO):
            text = "\n".join(lines)
            _logger.log(logging.WARNING if _WARNING.search(text) else logging.INFO, "%s", text)
        elif lines:
            print(*lines, sep="\n", file=sys.stderr)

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
