"""Pausing a live run with Enter or Ctrl-Z."""

import logging
import os
import threading
from collections.abc import Callable

from alf_async.training.display import Display
from alf_async.training.signals import Signals
from alf_async.training.terminal import has_keyboard, typed_lines
from alf_async.unroll.unroller import Unroller

_KEYBOARD_SECONDS = 0.5

_logger = logging.getLogger("alf_async")


class Pauses:
    """Keys are heard in threads, so that the plant stops at once, however long the update under way."""

    def __init__(self, unroller: Unroller, display: Display, signals: Signals) -> None:
        self._unroller, self._display, self._signals = unroller, display, signals
        self.wanted = False
        self.has_paused = False  # ever
        self._announced = "running"
        self._echoed_lines: list[int] = []
        self._finished = False

    def start(self) -> None:
        self._signals.defer_suspension(lambda: self._unroller.ask_to_pause(True))
        if os.isatty(0):
            while typed_lines(0):  # typed before the run began, and so not meant for it
                pass
            threading.Thread(target=self._listen, name="alf_async keyboard", daemon=True).start()

    def finish(self) -> None:
        self._finished = True

    def _listen(self) -> None:
        """Any line pauses, but only `r` resumes: a stray key must not move a robot."""
        while not self._finished:
            if lines := typed_lines(_KEYBOARD_SECONDS):
                self._echoed_lines.append(len(lines))
                self.wanted = lines[-1].strip().lower() != b"r"
                self.has_paused |= self.wanted
                self._unroller.ask_to_pause(self.wanted)

    def announce(self) -> None:
        while self._echoed_lines:
            self._display.take_back_echo(self._echoed_lines.pop())
        state = "running" if not self.wanted else "paused" if self._unroller.is_paused else "pausing"
        if state != self._announced:
            self._announced = state
            messages = {
                "pausing": "Pausing as soon as the env's call returns.",
                "paused": "Paused and stopped safely. r and Enter starts a new episode.",
                "running": "Resumed.",
            }
            _logger.info("%s", messages[state])

    @property
    def state(self) -> str:
        return "paused" if self._announced == "paused" else "running"

    def suspend(self, store: Callable[[], None]) -> None:
        """Ctrl-Z: the plant is stopped, and everything is on disk, before this process freezes."""
        self.has_paused = True
        self._unroller.pause()
        store()
        self._display.hide()
        _logger.info("Suspended and stopped safely. `fg` starts a new episode.")
        had_keyboard = has_keyboard()
        self._signals.suspend()
        if had_keyboard and not has_keyboard():  # `bg`: no key could stop the plant from there
            self.wanted, self._announced = True, "paused"
            _logger.info("Learning on, with the env paused. After `fg`, r and Enter resumes.")
        self._unroller.ask_to_pause(self.wanted)
