"""How much memory there is, and blocks of it that processes share."""

import mmap
import os
import tempfile
from pathlib import Path
from typing import Any

import psutil

from alf_async.core.errors import ConfError
from alf_async.realtime.descriptors import Descriptor

# Files of cgroup v2, then v1: the limit, the usage, and the line of memory.stat that counts page cache.
_CGROUP_FILES = [
    ("memory.max", "memory.current", "inactive_file"),
    ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes", "total_inactive_file"),
]


def available_memory(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """Bytes that can still be allocated, within a container's limit if there is one."""
    available: int = psutil.virtual_memory().available
    for limit_file, usage_file, cache_line in _CGROUP_FILES:
        try:
            limit, usage = int((cgroup / limit_file).read_text()), int((cgroup / usage_file).read_text())
            stats = dict(
                map(str.split, (cgroup / usage_file).with_name("memory.stat").read_text().splitlines())
            )
        except (OSError, ValueError):  # no such cgroup, or its limit is "max"
            continue
        available = min(available, limit - usage + int(stats.get(cache_line, 0)))
    return available


def describe_bytes(count: int) -> str:
    unit, size = next(pair for pair in [("GB", 1e9), ("MB", 1e6), ("kB", 0)] if count >= pair[1])
    return f"{count:,} bytes ({count / max(size, 1e3):,.1f} {unit})"


def require_memory(count: int, what: str, fix: str, setting: str | None = None) -> None:
    if count > (available := available_memory()):
        need = f"{what} needs {describe_bytes(count)} of memory"
        raise ConfError(f"{need}, and {describe_bytes(available)} are free. {fix}", setting=setting)


def unnamed_file() -> Descriptor:
    """In memory where the system can do that, so that no full disk stops a write."""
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
