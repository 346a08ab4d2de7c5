"""What a process may use of the machine, which cores it runs on, and how it is scheduled there."""

import contextlib
import ctypes
import math
import os
import platform
import resource
import struct
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

import psutil

from alf_async.core.errors import ConfError

_MOUNT, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# Files of cgroup v2, then v1: the limit, the usage, and the line of memory.stat that counts page cache.
_MEMORY_FILES = [
    ("memory.max", "memory.current", "inactive_file"),
    ("memory.high", "memory.current", "inactive_file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
]
# Together they hold a quota and its period.
_CPU_FILES = [["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]]
_MCL_CURRENT = 1
_SCHED_SETATTR = {"x86_64": 314, "aarch64": 274}  # system call numbers; older C libraries have no wrapper
_RESET_ON_FORK_FLAG = 1
_SLICE_NANOSECONDS = 100_000
_FAVOURED_NICE = -15


# The limits of a container or a service


def memory_left(mount: Path = _MOUNT, membership: Path = _MEMBERSHIP) -> float:
    """Returns the bytes that are left under the tightest memory limit of this process's cgroups."""
    left = math.inf
    for folder in _levels("memory", mount, membership):
        for limit_file, usage_file, cache_line in _MEMORY_FILES:
            with contextlib.suppress(OSError, ValueError):  # no such file, or its limit is "max"
                limit, usage = (int((folder / name).read_text()) for name in (limit_file, usage_file))
                stats = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                left = min(left, max(limit - usage + int(stats.get(cache_line, 0)), 0))
    return left


def cpu_quota(mount: Path = _MOUNT, membership: Path = _MEMBERSHIP) -> float:
    """Returns the cgroups' CPU quota, in cores.

    Once it is spent, their processes stall until the next period.
    """
    cores = math.inf
    for folder in _levels("cpu", mount, membership):
        for names in _CPU_FILES:
            with contextlib.suppress(OSError, ValueError):
                quota, period = map(int, " ".join((folder / name).read_text() for name in names).split())
                cores = min(cores, quota / period if quota > 0 else math.inf)
    return cores


def _levels(controller: str, mount: Path, membership: Path) -> Iterator[Path]:
    """Yields the cgroups' folders from this process's own up to the top. A container may see only the top."""
    with contextlib.suppress(OSError):
        for line in membership.read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                path = Path(group.lstrip("/"))
                yield from (mount / controllers / level for level in [path, *path.parents])


# Cores


def usable_cores() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def core_budget() -> int:
    """Returns how many threads can be busy all the time. A CPU quota can make that fewer than the cores."""
    return max(int(min(len(usable_cores()), cpu_quota())), 1)


def confine_to(cores: Iterable[int]) -> None:
    """Moves every thread of this process to these cores. Threads that start later inherit them."""
    if not hasattr(os, "sched_setaffinity"):
        return
    cores = sorted(cores)
    try:
        os.sched_setaffinity(0, cores)
    except OSError:
        raise ConfError(
            f"This process cannot run on cores {cores}. Choose among {usable_cores()}.", setting="cores"
        ) from None
    for thread in psutil.Process().threads():
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(thread.id, cores)


# Priorities


def ask_for_prompt_wakeups() -> None:
    """Keeps other programs that land on this core from delaying a tick, as far as ordinary scheduling can.

    Since Linux 6.12, a thread with a short time slice need not wait out another's when it wakes; that takes
    no privilege. A negative nice value helps more, and is taken only where it is allowed.
    """
    number = _SCHED_SETATTR.get(platform.machine())
    if sys.platform != "linux" or not number or os.sched_getscheduler(0) != os.SCHED_OTHER:
        return
    given = os.nice(0)
    for nice in [given] if given else [_FAVOURED_NICE, given]:  # a value that the user chose stays
        # size, policy, flags, nice, priority, runtime (the slice), deadline, period
        fields = (48, os.SCHED_OTHER, _RESET_ON_FORK_FLAG, nice, 0, _SLICE_NANOSECONDS, 0, 0)
        if ctypes.CDLL(None).syscall(number, 0, struct.pack("IIQiIQQQ", *fields), 0) == 0:
            _set_session_nice(nice)
            return


def lower_priority(nice: int) -> None:
    _set_session_nice(os.nice(nice))


def share_parents_oom_score() -> str | None:
    """Takes the parent's OOM score, and returns a warning if it cannot.

    Ray makes its workers the first to be killed when memory runs out.
    """
    try:
        Path("/proc/self/oom_score_adj").write_text(Path(f"/proc/{os.getppid()}/oom_score_adj").read_text())
    except FileNotFoundError:  # this is not Linux
        pass
    except OSError as error:
        return (
            f"If this node runs out of memory, the unroller is killed first ({error.strerror}). Start Ray "
            "there with RAY_worker_oom_score_adjustment=0."
        )
    return None


def _set_session_nice(nice: int) -> None:
    """Sets the nice value of the session, which Linux may weigh as a whole. A spawned child leads its own."""
    with contextlib.suppress(OSError):
        Path("/proc/self/autogroup").write_text(str(nice))


def tune_for_real_time(priority: int | None, lock_memory: bool, watchdog_thread: int) -> str | None:
    """Applies what it may to the calling thread. Returns one warning about all that it may not."""
    if sys.platform != "linux":
        return "Real-time tuning needs Linux, so it is left out." if priority or lock_memory else None
    refused = []  # what, its name in limits.conf and in Docker, and a value that allows it
    if priority and not _use_fifo(priority, watchdog_thread):
        refused.append(("real-time priority", "rtprio", "99"))
    if lock_memory and not _lock_memory():
        refused.append(("locked memory", "memlock", "-1"))
    if not refused:
        return None
    lines = " and ".join(f"`{os.environ.get('USER', 'USER')} - {name} {value}`" for _, name, value in refused)
    flags = " ".join(f"--ulimit {name}={value}" for _, name, value in refused)
    missing = " or ".join(what for what, _, _ in refused)
    return (
        f"Going on without {missing}, for lack of the privilege. To get it, "
        f"add {lines} to /etc/security/limits.conf and log in again; in Docker, pass `{flags}`."
    )


def _use_fifo(priority: int, watchdog_thread: int) -> bool:
    try:
        # The watchdog must outrank an env that spins. Threads and processes started later get no priority.
        for thread, level in [(watchdog_thread, priority + 1), (0, priority)]:
            os.sched_setscheduler(thread, os.SCHED_FIFO | os.SCHED_RESET_ON_FORK, os.sched_param(level))
    except PermissionError:
        return False
    return True


def _lock_memory() -> bool:
    """Locks only what is mapped now, since locking future pages would make allocations fail at the limit."""
    _, ceiling = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (ceiling, ceiling))
    return ctypes.CDLL(None).mlockall(_MCL_CURRENT) == 0
