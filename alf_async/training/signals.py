"""What the train command does about signals. It imports nothing heavy, so that it can be set up first."""

import contextlib
import os
import signal
import sys
from collections.abc import Callable, Iterator

from alf_async.realtime.watchdog import restore_signals_in_forks

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_UPDATE_PATIENCE_SECONDS = 10


class UpdateAbandoned(BaseException):
    """Breaks out of an update that is holding up a stop."""


class Signals:
    """Handlers only set flags, so that a signal never lands in the middle of a step or a write.

    The first stop signal stops the plant at once, and the run after the update under way. A second one
    hurries: it cuts short everything but `safe_stop()` and saving.
    """

    def __init__(self) -> None:
        self.received: signal.Signals | None = None
        self.suspend_wanted = False
        # Given whether to hurry. Until it is set nothing is open, and a signal simply ends the process.
        self.on_stop: Callable[[bool], None] | None = None
        self._in_update = False

    def install(self) -> None:
        # What the caller has us ignore, as nohup does, stays ignored.
        numbers = [
            each
            for each in _STOP_SIGNALS
            if each != signal.SIGHUP or signal.getsignal(each) != signal.SIG_IGN
        ]
        for number in numbers:
            signal.signal(number, self._stop)
        restore_signals_in_forks([*numbers, signal.SIGTSTP])

    def defer_suspension(self) -> None:
        """From now on Ctrl-Z only sets `suspend_wanted`."""
        signal.signal(signal.SIGTSTP, lambda *_: setattr(self, "suspend_wanted", True))

    def suspend(self) -> None:
        """Returns when the process is continued."""
        self.suspend_wanted = False
        os.kill(os.getpid(), signal.SIGSTOP)

    @contextlib.contextmanager
    def updating(self) -> Iterator[None]:
        self._in_update = True
        try:
            yield
        finally:
            self._in_update = False

    def _stop(self, number: int, _: object) -> None:
        again, self.received = self.received is not None, self.received or signal.Signals(number)
        if self.on_stop is None:
            with contextlib.suppress(OSError):
                os.write(sys.stderr.fileno(), f"Stopped by {self.received.name}.\n".encode())
            os._exit(128 + number)
        self.on_stop(again)
        if again:
            self._abandon_update()
        elif self._in_update:
            signal.signal(signal.SIGALRM, self._abandon_update)
            signal.alarm(_UPDATE_PATIENCE_SECONDS)

    def _abandon_update(self, *_: object) -> None:
        if self._in_update:
            self._in_update = False
            raise UpdateAbandoned
