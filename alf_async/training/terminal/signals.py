"""Handles a command's signals. It imports nothing heavy, so that it can be set up first."""

import contextlib
import math
import os
import select
import signal
import threading
import time
from collections.abc import Callable, Iterator

from alf_async.unroll.process.exits import CLAIMS
from alf_async.unroll.realtime.descriptors import Descriptor, wait_readable

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_ABANDON = signal.SIGRTMAX - 1 if hasattr(signal, "SIGRTMAX") else signal.SIGUSR1
_UPDATE_PATIENCE_SECONDS = 10
_UNWIND_SECONDS = 2


class UpdateAbandoned(BaseException):
    """Breaks out of an update that is holding up a stop."""


class Signals:
    """The first stop signal stops the plant at once, and the run after the update under way.

    A second one hurries: it cuts short everything but `safe_stop()` and saving. Both only set flags, so they
    never land in the middle of a step or a write. A thread hears them, because Python runs no handler while
    the main thread is in native code, such as a wedged CUDA call.
    """

    def __init__(self) -> None:
        self.received: signal.Signals | None = None
        self.suspend_wanted = False
        # It is told whether to hurry. Until it is set nothing is open, and a signal simply ends the process.
        self.on_stop: Callable[[bool], None] | None = None
        # This ends the run from the thread, if an update cannot be broken out of. It may give the exit code.
        self.on_stuck_update: Callable[[], int | None] = lambda: None
        self._on_suspend: Callable[[], None] = lambda: None
        self._in_update = False
        self._run_owner = threading.Lock()  # It is free only while the main thread is in an update.
        self._run_owner.acquire()

    def install(self) -> None:
        under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
        numbers = [each for each in _STOP_SIGNALS if not (each == signal.SIGHUP and under_nohup)]
        reader, writer = os.pipe()
        os.set_blocking(reader, False)
        os.set_blocking(writer, False)
        CLAIMS.claim(numbers, self._note, wakeup=writer)
        CLAIMS.forbid_defaults()
        threading.Thread(target=self._listen, args=[Descriptor(reader)], daemon=True).start()

    def defer_suspension(self, on_suspend: Callable[[], None]) -> None:
        """From now on Ctrl-Z only calls `on_suspend`, from the thread, and sets `suspend_wanted`."""
        self._on_suspend = on_suspend
        CLAIMS.claim([signal.SIGTSTP], lambda *_: None)  # Only with a handler does it reach the thread.
        signal.signal(_ABANDON, self._abandon_update)

    def suspend(self) -> None:
        """Returns when the process is continued."""
        self.suspend_wanted = False
        os.kill(os.getpid(), signal.SIGSTOP)

    @contextlib.contextmanager
    def updating(self) -> Iterator[None]:
        self._run_owner.release()
        try:
            self._in_update = True
            yield
        finally:
            self._in_update = False
            self._run_owner.acquire()

    def _note(self, number: int, _: object = None) -> None:
        self.received = self.received or signal.Signals(number)
        if self.on_stop is None:
            with contextlib.suppress(OSError):
                if select.select([], [2], [], 1)[1]:
                    os.write(2, f"Stopped by {self.received.name}.\n".encode())
            os._exit(128 + number)
        self.on_stop(False)

    def _listen(self, wakeups: Descriptor) -> None:
        heard, give_up_at = 0, math.inf
        while True:
            wait_readable([wakeups], give_up_at - time.monotonic())
            if time.monotonic() >= give_up_at:
                give_up_at = math.inf
                self._break_out_of_update()
                continue
            with contextlib.suppress(BlockingIOError):
                numbers = os.read(wakeups.fileno(), 64)
                if signal.SIGTSTP in numbers:
                    self._on_suspend()
                    self.suspend_wanted = True
                for number in filter(_STOP_SIGNALS.__contains__, numbers):
                    heard += 1
                    self._note(number)
                    give_up_at = time.monotonic() + (_UPDATE_PATIENCE_SECONDS if heard == 1 else 0)
                    if heard > 1 and self.on_stop:
                        self.on_stop(True)

    def _break_out_of_update(self) -> None:
        if self._in_update and self.received:
            signal.pthread_kill(threading.main_thread().ident or 0, _ABANDON)
            time.sleep(_UNWIND_SECONDS)
            if self._run_owner.acquire(blocking=False):
                code = None
                try:
                    code = self.on_stuck_update()
                finally:
                    os._exit(code or 128 + self.received)

    def _abandon_update(self, *_: object) -> None:
        if self._in_update and self.received:
            self._in_update = False
            raise UpdateAbandoned
