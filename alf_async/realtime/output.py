"""What a child prints."""

import logging
import os
import re
import sys
import tempfile

from alf_async.realtime.descriptors import Descriptor

_logger = logging.getLogger("alf_async.child")
_STACK_DUMP = re.compile(r"^Current thread 0x.*(\n  .*)+", re.MULTILINE)


class CapturedOutput:
    """An unnamed file for a child's stdout and stderr. A pipe or terminal could block, and stall a tick."""

    def __init__(self, name: str) -> None:
        self._name = name
        with tempfile.TemporaryFile("a+b") as file:
            self.descriptor = Descriptor(os.dup(file.fileno()))
        self._relayed = 0  # bytes

    def relay(self, to_the_end: bool = False) -> None:
        """Passes new lines to the log, or to stderr in a program that logs nothing at INFO."""
        size = os.fstat(self.descriptor.fileno()).st_size
        if size == self._relayed:
            return
        data = os.pread(self.descriptor.fileno(), size - self._relayed, self._relayed)
        if not to_the_end:
            data = data[: max(data.rfind(b"\n"), data.rfind(b"\r")) + 1]
        self._relayed += len(data)
        lines = [f"[{self._name}] {line}" for line in data.decode(errors="replace").splitlines() if line]
        if lines and _logger.isEnabledFor(logging.INFO):
            _logger.info("%s", "\n".join(lines))
        elif lines:
            print(*lines, sep="\n", file=sys.stderr)

    def stack_dump(self) -> str:
        """The stack that faulthandler wrote as the child died, if it did."""
        start = max(os.fstat(self.descriptor.fileno()).st_size - 65536, 0)
        found = _STACK_DUMP.search(os.pread(self.descriptor.fileno(), 65536, start).decode(errors="replace"))
        return "\n".join(found[0].splitlines()[:13]) if found else ""

    def close(self) -> None:
        self.relay(to_the_end=True)
        del self.descriptor
