"""Hears native code call C's `exit`, which would end this process with that code and without a word."""

import atexit
import ctypes
import os
from collections.abc import Callable


class ExitTrap:
    """Calls `on_exit` at such a call, until it is removed. Nothing can hear `_exit`."""

    def __init__(self, on_exit: Callable[[], None]) -> None:
        self._on_exit: Callable[[], None] | None = on_exit
        self._pid, self._libc = os.getpid(), ctypes.CDLL(None)
        self._handler = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(self._hear)
        self._libc["__cxa_atexit"](self._handler, None, self._handler)  # the last one is its key
        atexit.register(self.remove)  # C's handlers run after Python has shut down

    def remove(self) -> None:
        self._on_exit = None
        self._libc["__cxa_finalize"](self._handler)  # runs it and forgets it
        atexit.unregister(self.remove)

    def _hear(self, _: object) -> None:
        if self._on_exit and os.getpid() == self._pid:
            self._on_exit()
