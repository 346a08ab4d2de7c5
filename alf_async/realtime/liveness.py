"""Sees the death of a process as it begins. Freeing its memory or dumping core can then take seconds."""

import contextlib
import os

import psutil

from alf_async.realtime.descriptors import Descriptor

# Among the flags in /proc/PID/stat: exiting, dumping core, and killed by a signal.
_DYING = 0x4 | 0x200 | 0x400


class DeathWatch:
    def __init__(self, pid: int) -> None:
        self._pid, self._stat = pid, None
        with contextlib.suppress(OSError):  # there is no /proc on macOS
            self._stat = Descriptor(os.open(f"/proc/{pid}/stat", os.O_RDONLY))

    def is_dying(self) -> bool:
        """Or dead."""
        try:
            if self._stat is None:
                return bool(psutil.Process(self._pid).status() == psutil.STATUS_ZOMBIE)
            return bool(int(os.pread(self._stat.fileno(), 256, 0).rpartition(b")")[2].split()[6]) & _DYING)
        except (ProcessLookupError, psutil.NoSuchProcess):
            return True
