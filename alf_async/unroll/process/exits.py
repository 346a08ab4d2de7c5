"""Keeps an env or a library from ending the process unheard, by a signal handler of its own or C's `exit`."""

import atexit
import ctypes
import functools
import logging
import os
import signal
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any

_RECLAIM_SECONDS = 0.5

_logger = logging.getLogger("alf_async")
set_handler = signal.signal  # the original, which `forbid_defaults` replaces


class _SignalClaims:
    """The signal handlers that this process has claimed, and puts back whenever an env replaces them."""

    def __init__(self) -> None:
        self._handlers: dict[int, Callable[[int, Any], object]] = {}
        self._harmless: dict[int, Any] = {}  # handlers that an env may replace with its own
        self._wakeup: int | None = None
        self._due = 0.0
        os.register_at_fork(after_in_child=self._give_up)

    def claim(
        self, numbers: Iterable[int], handler: Callable[[int, Any], object], wakeup: int | None = None
    ) -> None:
        for number in numbers:
            set_handler(number, handler)
            self._handlers[number] = handler
        if wakeup is not None:
            signal.set_wakeup_fd(wakeup)
            self._wakeup = wakeup

    def forbid_defaults(self) -> None:
        """Keeps an env from restoring default handlers.

        By default a stop signal, an alarm or a broken pipe ends the process, and the plant runs on.
        """
        self._harmless = {signal.SIGALRM: lambda *_: _tell_of_alarm(), signal.SIGPIPE: signal.SIG_IGN}
        set_handler(signal.SIGALRM, self._harmless[signal.SIGALRM])
        signal.signal = self._set_unless_default

    def _set_unless_default(self, signalnum: int, handler: Any) -> Any:
        if handler is signal.SIG_DFL:
            if signalnum in self._handlers:
                _tell_of_handler(signalnum)
            handler = (self._harmless | self._handlers).get(signalnum, handler)
        return set_handler(signalnum, handler)

    def reclaim(self, at_once: bool = False) -> None:
        """Sets every claimed handler again, since Python does not see one that native code has set."""
        if not (at_once or time.monotonic() > self._due):
            return
        self._due = time.monotonic() + _RECLAIM_SECONDS
        if threading.current_thread() is threading.main_thread():
            for number, handler in self._handlers.items():
                if set_handler(number, handler) is not handler:
                    _tell_of_handler(number)
            if self._wakeup is not None:
                signal.set_wakeup_fd(self._wakeup)

    def _give_up(self) -> None:
        """Drops the claims in a process that an env forks, which would otherwise ignore `terminate()`."""
        for number in self._handlers:
            set_handler(number, signal.SIG_DFL)
        if self._wakeup is not None:
            signal.set_wakeup_fd(-1)
        self._handlers, self._harmless, self._wakeup = {}, {}, None


@functools.cache
def _tell_of_handler(number: int) -> None:
    _logger.warning(
        "The env, or a module of the conf, set a handler for %s. It is not called, since that signal ends "
        "the run in order. Put its work into the env's safe_stop() or close().",
        signal.Signals(number).name,
    )


@functools.cache
def _tell_of_alarm() -> None:
    _logger.warning("An alarm (SIGALRM) went off for which the env has set no handler. It is ignored.")


CLAIMS = _SignalClaims()


class ExitTrap:
    """Calls `on_exit` when native code calls C's `exit`, until it is removed. Nothing can catch `_exit`."""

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
