"""Stopping, pausing and resuming a live run, whoever asks: a signal, a key, a command or an observer."""

import contextlib
import logging
import os
import threading
from collections.abc import Iterator

from alf_async.plant.outcome import Outcome, describe
from alf_async.realtime.signal_claims import CLAIMS
from alf_async.training.signals import Signals
from alf_async.training.terminal import has_keyboard, typed_lines
from alf_async.unroll.group import UnrollerGroup

_KEYBOARD_SECONDS = 0.5
_MESSAGES = {"pausing": "Pausing as soon as the env's call returns.", "running": "Resumed."}

_logger = logging.getLogger("alf_async")


class Control:
    """Any thread may call `stop`, `pause` and `resume`. They reach the plant at once, even mid-update."""

    def __init__(self, unroller: UnrollerGroup, signals: Signals) -> None:
        self._unroller, self.signals = unroller, signals
        self.pause_wanted = False
        self.has_paused = False  # ever
        self.typed_lines = 0  # since the start; each has moved the terminal's cursor down
        self.interrupted_by: str | None = None
        self._stop_wanted, self._announced = False, "running"

    def stop(self) -> None:
        """The run ends as if it were complete."""
        self._stop_wanted = True
        self._unroller.ask_to_stop()

    def interrupt(self, cause: str) -> None:
        """The run ends as stopped, and so without its last evaluation."""
        self.interrupted_by = cause
        self.stop()

    def pause(self) -> None:
        self.pause_wanted = self.has_paused = True
        self._unroller.ask_to_pause(True)

    def resume(self) -> None:
        self.pause_wanted = False
        self._unroller.ask_to_pause(False)

    @property
    def is_stopping(self) -> bool:
        return self._stop_wanted or self.signals.received is not None

    @property
    def may_have_moved(self) -> bool:
        return self._unroller.may_have_moved

    @property
    def state(self) -> str:
        return "running" if not self.pause_wanted else "paused" if self._unroller.is_paused else "pausing"

    def listen(self) -> None:
        """For Ctrl-Z and the keyboard, from now until `stop`."""
        self.signals.defer_suspension(lambda: self._unroller.ask_to_pause(True))
        if os.isatty(0):
            while typed_lines(0):  # typed before the run began, and so not meant for it
                pass
            threading.Thread(target=self._hear_keys, name="alf_async keyboard", daemon=True).start()

    def _hear_keys(self) -> None:
        """Any line pauses, but only `r` resumes: a stray key must not move a robot."""
        while not self.is_stopping:
            if lines := typed_lines(_KEYBOARD_SECONDS):
                self.typed_lines += len(lines)
                (self.resume if lines[-1].strip().lower() == b"r" else self.pause)()

    def announce(self) -> None:
        CLAIMS.reclaim()
        if (state := self.state) != self._announced:
            self._announced = state
            how = "r and Enter" if has_keyboard() else "A resume"
            _logger.info(
                "%s", _MESSAGES.get(state) or f"{self._at_rest('Paused')} {how} starts a new episode."
            )

    def _at_rest(self, how: str) -> str:
        outcomes = self._unroller.outcomes()
        return (
            f"{how} and stopped safely."
            if {*outcomes} == {Outcome.STOPPED}
            else f"{how}. {describe(outcomes)}"
        )

    @contextlib.contextmanager
    def suspending(self) -> Iterator[None]:
        """For Ctrl-Z: stops the plant, lets the caller store all there is, and then freezes this process."""
        self.has_paused = True
        self._unroller.pause()
        yield
        _logger.info("%s `fg` starts a new episode.", self._at_rest("Suspended"))
        had_keyboard = has_keyboard()
        self.signals.suspend()
        if had_keyboard and not has_keyboard():  # `bg`: no key could stop the plant from there
            self.pause_wanted, self._announced = True, "paused"
            _logger.info("Learning on, with the env paused. After `fg`, r and Enter resumes.")
        self._unroller.ask_to_pause(self.pause_wanted)
