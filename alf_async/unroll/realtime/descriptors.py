"""Kernel objects for handing things over between processes.

Unlike a lock, none of them can be left held by a killed process. Going through the kernel also orders the
shared memory written before a hand-over, which a flag would not do on ARM.
"""

import os
import select
from collections.abc import Iterable
from typing import Protocol

_LONGEST_POLL_SECONDS = 3600  # the system call takes its milliseconds in 32 bits


class Waitable(Protocol):
    def fileno(self) -> int: ...


def wait_readable(sources: Iterable[Waitable], seconds: float) -> None:
    """Waits up to `seconds` until a source is readable. It may return early, so a caller looks again."""
    poller = select.poll()
    for source in sources:
        poller.register(source.fileno(), select.POLLIN)
    poller.poll(min(max(seconds, 0), _LONGEST_POLL_SECONDS) * 1000)


class Descriptor:
    """Owns a file descriptor.

    A Channel carries these, since a bare number means nothing in another process.
    """

    def __init__(self, number: int) -> None:
        os.set_inheritable(number, False)
        self._file = open(number, "rb", buffering=0)  # noqa: SIM115
        self.fileno = self._file.fileno

    def __del__(self) -> None:
        self._file.close()


class TokenPipe:
    """A queue of 64-bit integers that either process may put to or take from. Neither call blocks."""

    def __init__(self) -> None:
        self._reader, self._writer = map(Descriptor, os.pipe())
        os.set_blocking(self._reader.fileno(), False)
        os.set_blocking(self._writer.fileno(), False)

    def fileno(self) -> int:
        return self._reader.fileno()

    def put(self, token: int) -> None:
        os.write(self._writer.fileno(), token.to_bytes(8))

    def take(self) -> int | None:
        try:
            return int.from_bytes(os.read(self._reader.fileno(), 8))
        except BlockingIOError:
            return None


class EventTally:
    """A count that one process adds to and another takes whole."""

    def __init__(self) -> None:
        self._event = Descriptor(os.eventfd(0, os.EFD_NONBLOCK))

    def fileno(self) -> int:
        return self._event.fileno()

    def add(self, count: int) -> None:
        os.eventfd_write(self._event.fileno(), count)

    def take(self) -> int:
        try:
            return os.eventfd_read(self._event.fileno())
        except BlockingIOError:
            return 0


class PipeTally:
    """Does the job of an EventTally where there is no eventfd, as on macOS."""

    def __init__(self) -> None:
        self._pipe = TokenPipe()

    def fileno(self) -> int:
        return self._pipe.fileno()

    def add(self, count: int) -> None:
        self._pipe.put(count + self.take())  # merging keeps the pipe from filling

    def take(self) -> int:
        return sum(iter(self._pipe.take, None))


def make_tally() -> EventTally | PipeTally:
    return EventTally() if hasattr(os, "eventfd") else PipeTally()
