"""How much memory there is, and blocks of it that processes share."""

import mmap
import os
import tempfile
from typing import Any

import psutil

from alf_async.core.errors import ConfError
from alf_async.unroll.realtime.descriptors import Descriptor
from alf_async.unroll.realtime.machine import memory_left


def available_memory() -> int:
    """Returns the bytes that can still be allocated, within any limit of a container or a service."""
    return int(min(psutil.virtual_memory().available, memory_left()))


def describe_bytes(count: int) -> str:
    unit, size = next(pair for pair in [("GB", 1e9), ("MB", 1e6), ("kB", 0)] if count >= pair[1])
    return f"{count:,} bytes ({count / max(size, 1e3):,.1f} {unit})"


def require_memory(count: int, what: str, fix: str, setting: str | None = None) -> None:
    if count > (available := available_memory()):
        need = f"{what} needs {describe_bytes(count)} of memory"
        raise ConfError(f"{need}, and {describe_bytes(available)} are free. {fix}", setting=setting)


def unnamed_file() -> Descriptor:
    """Opens a file without a name. It is in memory where possible, so that no full disk stops a write."""
    if hasattr(os, "memfd_create"):
        return Descriptor(os.memfd_create("alf_async"))
    with tempfile.TemporaryFile() as file:
        return Descriptor(os.dup(file.fileno()))


class SharedBlock:
    """Zeroed shared memory that a Channel can carry to another process.

    It has no name, so /dev/shm does not limit it and the kernel frees it however its users end.
    """

    def __init__(self, size: int) -> None:
        descriptor = unnamed_file()
        os.ftruncate(descriptor.fileno(), max(size, 1))
        self.__setstate__((descriptor, size))

    def __getstate__(self) -> tuple[Descriptor, int]:
        return self._descriptor, len(self.memory)

    def __setstate__(self, state: tuple[Any, int]) -> None:
        self._descriptor, size = state
        # Touching every page now keeps page faults out of the ticks.
        flags = mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0)
        # Never closed by hand: the mapping ends with the last array that points into it.
        self.memory = memoryview(mmap.mmap(self._descriptor.fileno(), max(size, 1), flags))[:size]
