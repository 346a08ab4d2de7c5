"""Which cores a process runs on. Where the system has no affinity, as on macOS, nothing is confined."""

import contextlib
import os
from collections.abc import Iterable

import psutil

from alf_async.core.errors import ConfError
from alf_async.realtime.cgroups import cpu_quota


def usable_cores() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def core_budget() -> int:
    """How many threads can be busy all the time, which under a CPU quota is fewer than there are cores."""
    return max(int(min(len(usable_cores()), cpu_quota())), 1)


def confine_to(cores: Iterable[int]) -> None:
    """Moves every thread of this process; threads started later inherit it."""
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
