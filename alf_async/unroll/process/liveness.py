"""Whether a process is dying or frozen."""

import contextlib
import ctypes
import os
import signal

import psutil

from alf_async.unroll.realtime.descriptors import Descriptor

# Among the flags in /proc/PID/stat: exiting, dumping core, and killed by a signal.
_DYING = 0x4 | 0x200 | 0x400
_PR_SET_PDEATHSIG = 1


def thaw(pid: int) -> bool:
    """Continues the process if a signal has frozen it, and says whether one had."""
    with contextlib.suppress(psutil.Error):
        if (process := psutil.Process(pid)).status() == psutil.STATUS_STOPPED:
            process.resume()
            return True
    return False


def thaw_when_orphaned() -> None:
    """Has Linux continue this process when its parent dies, since nobody else then would."""
    with contextlib.suppress(AttributeError):  # there is no prctl on macOS
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGCONT))


class DeathWatch:
    """Sees the death of a process as it begins. Freeing its memory or dumping core can then take seconds."""

    def __init__(self, pid: int) -> None:
        self._pid, self._stat = pid, None
        with contextlib.suppress(OSError):  # there is no /proc on macOS
            self._stat = Descriptor(os.open(f"/proc/{pid}/stat", os.O_RDONLY))

    def is_dying(self) -> bool:
        """Whether the process is dying or dead."""
        try:
            if self._stat is None:
                return bool(psutil.Process(self._pid).status() == psutil.STATUS_ZOMBIE)
            return bool(int(os.pread(self._stat.fileno(), 256, 0).rpartition(b")")[2].split()[6]) & _DYING)
        except (ProcessLookupError, psutil.NoSuchProcess):
            return True
