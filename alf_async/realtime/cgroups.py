"""The limits that Docker, Kubernetes, Slurm or systemd set on this process. Each level may have its own."""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path

_MOUNT, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# Files of cgroup v2, then v1: the limit, the usage, and the line of memory.stat that counts page cache.
_MEMORY_FILES = [
    ("memory.max", "memory.current", "inactive_file"),
    ("memory.high", "memory.current", "inactive_file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
]
# Together they hold a quota and its period.
_CPU_FILES = [["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]]


def memory_left(mount: Path = _MOUNT, membership: Path = _MEMBERSHIP) -> float:
    """In bytes, under the tightest limit."""
    left = math.inf
    for folder in _levels("memory", mount, membership):
        for limit_file, usage_file, cache_line in _MEMORY_FILES:
            with contextlib.suppress(OSError, ValueError):  # no such file, or its limit is "max"
                limit, usage = (int((folder / name).read_text()) for name in (limit_file, usage_file))
                stats = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                left = min(left, max(limit - usage + int(stats.get(cache_line, 0)), 0))
    return left


def cpu_quota(mount: Path = _MOUNT, membership: Path = _MEMBERSHIP) -> float:
    """In cores. Once it is spent, all the group's processes stall for the rest of the period."""
    cores = math.inf
    for folder in _levels("cpu", mount, membership):
        for names in _CPU_FILES:
            with contextlib.suppress(OSError, ValueError):
                quota, period = map(int, " ".join((folder / name).read_text() for name in names).split())
                cores = min(cores, quota / period if quota > 0 else math.inf)
    return cores


def _levels(controller: str, mount: Path, membership: Path) -> Iterator[Path]:
    """From this process's own group up to the top. A container may see only the top."""
    with contextlib.suppress(OSError):
        for line in membership.read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                path = Path(group.lstrip("/"))
                yield from (mount / controllers / level for level in [path, *path.parents])
