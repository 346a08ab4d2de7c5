"""Stops, pauses and resumes a session's plant, for code, the keyboard, Ctrl-Z and the control command."""

import contextlib
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator

from alf_async.runs.requests import Asking, Inbox, Request
from alf_async.training.terminal.console import has_keyboard, typed_lines
from alf_async.training.terminal.signals import Signals
from alf_async.unroll.group import UnrollerGroup
from alf_async.unroll.plant.outcome import Outcome, describe
from alf_async.unroll.process.exits import CLAIMS

_KEYBOARD_SECONDS = 0.5
_LOOK_SECONDS = 0.1
_MESSAGES = {"pausing": "Pausing as soon as the env's call returns.", "running": "Resumed."}

# `s` might be typed for a stop, and so pauses as any other line does.
_MARK_KEYS = {b"y": "success", b"n": "failure", b"u": "unmark"}

_logger = logging.getLogger("alf_async")


def _log_answer(is_done: bool, text: str) -> None:
    _logger.log(logging.INFO if is_done else logging.WARNING, "%s", text)


class Control:
    """Any thread may call `stop`, `pause` and `resume`. They reach the plant at once, even mid-update."""

    def __init__(self, unroller: UnrollerGroup, signals: Signals) -> None:
        self._unroller, self.signals = unroller, signals
        self.pause_wanted = False
        self.has_paused = False  # It stays true after a resume.
        self.typed_lines = 0  # Each of them has moved the terminal's cursor down.
        self.interrupted_by: str | None = None
        self.on_request: Callable[[Asking], None] = lambda request: None  # It gets the typed marks.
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
        """Obeys Ctrl-Z and the keyboard, from now until `stop`."""
        self.signals.defer_suspension(lambda: self._unroller.ask_to_pause(True))
        if os.isatty(0):
            while typed_lines(0):  # These were typed before the run began, and so are not meant for it.
                pass
            threading.Thread(target=self._hear_keys, name="alf_async keyboard", daemon=True).start()

    def _hear_keys(self) -> None:
        """Any line but a mark's pauses, and only `r` resumes: a stray key must not move a robot."""
        while not self.is_stopping:
            if lines := typed_lines(_KEYBOARD_SECONDS):
                self.typed_lines += len(lines)
                keys = [line.strip().lower() for line in lines]
                for key in filter(_MARK_KEYS.__contains__, keys):
                    self.on_request(Asking(_MARK_KEYS[key], "{}", _log_answer, time.monotonic()))
                if others := [key for key in keys if key not in _MARK_KEYS]:
                    (self.resume if others[-1] == b"r" else self.pause)()

    def announce(self) -> None:
        """Logs a pause or a resume, and takes back any signal that an env has claimed. Call it often."""
        CLAIMS.reclaim()
        if (state := self.state) != self._announced:
            self._announced = state
            how = "r and Enter" if has_keyboard() else "A resume"
            _logger.info(
                "%s", _MESSAGES.get(state) or f"{self._at_rest('Paused')} {how} starts a new episode."
            )

    @property
    def phase(self) -> str:
        """It is the `state`, or else `starting` or `ending`."""
        state = "ending" if self.is_stopping else self.state
        return "starting" if state == "running" and self._unroller.is_starting else state

    def status(self) -> str:
        """Completes the sentence "The run is", and says what has become of a plant that is not running."""
        state = self.phase.replace("starting", "waiting for an unroller to start")
        return f"{state}." if state == "running" else f"{state}. {describe(self._unroller.outcomes())}"

    def has_reached(self, paused: bool) -> bool:
        """Says whether the plant has come to its pause or, if that is not asked, whether it is moving."""
        is_paused = self._unroller.is_paused
        return is_paused if paused else not (is_paused or self._unroller.is_starting)

    def _at_rest(self, how: str) -> str:
        outcomes = self._unroller.outcomes()
        return (
            f"{how} and stopped safely."
            if {*outcomes} == {Outcome.STOPPED}
            else f"{how}. {describe(outcomes)}"
        )

    @contextlib.contextmanager
    def suspending(self) -> Iterator[None]:
        """Stops the plant after Ctrl-Z, lets the caller store all there is, and freezes this process."""
        self.has_paused = True
        self._unroller.pause()
        yield
        _logger.info("%s `fg` starts a new episode.", self._at_rest("Suspended"))
        had_keyboard = has_keyboard()
        self.signals.suspend()
        if had_keyboard and not has_keyboard():  # After `bg`, no key could stop the plant.
            self.pause_wanted, self._announced = True, "paused"
            _logger.info("Learning on, with the env paused. After `fg`, r and Enter resumes.")
        self._unroller.ask_to_pause(self.pause_wanted)


class RequestListener:
    """Hears the control command from a thread, so that a long update holds up only `on_request`."""

    def __init__(
        self,
        inbox: Inbox,
        control: Control,
        subject: str,
        progress: Callable[[], str],
        on_request: Callable[[Asking], None],
    ) -> None:
        """A status begins with `subject`, such as "The run", and ends with the line from `progress`.

        `on_request` gets those for a checkpoint, a rollback or a mark, and must answer them.
        """
        self._inbox, self._control = inbox, control
        self._subject, self._progress, self._on_request = subject, progress, on_request
        control.on_request = on_request
        self._waiting: list[Request] = []  # These are answered when the plant has paused or resumed.
        self._ended = threading.Event()
        self._listen()  # A pause or stop that came during the start is obeyed before anything moves.
        self._thread = threading.Thread(target=self._keep_listening, name="alf_async control", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._ended.set()
        self._thread.join()

    def _keep_listening(self) -> None:
        while not self._ended.wait(_LOOK_SECONDS):
            self._listen()

    def _listen(self) -> None:
        for request in self._inbox.take_new():
            self._obey(request)
        self._waiting = [request for request in self._waiting if not self._is_settled(request)]

    def _obey(self, request: Request) -> None:
        control, word = self._control, request.word
        if word == "status":
            request.answer(True, self._status())
            return
        _logger.info("Asked from outside: %s.", word)
        if word == "stop":
            control.interrupt("the control command")
        elif word in ("pause", "resume"):
            (control.pause if word == "pause" else control.resume)()
            self._waiting.append(request)
        elif argument := request.argument:  # Without it, whoever asked has gone.
            self._on_request(Asking(word, argument, request.answer, time.monotonic()))

    def _is_settled(self, request: Request) -> bool:
        control, wants_pause = self._control, request.word == "pause"
        if control.is_stopping or control.pause_wanted != wants_pause:
            reason = "the run is ending" if control.is_stopping else "a later request has undone it"
            request.answer(False, f"No {request.word}, since {reason}.\n{self._status()}")
        elif control.has_reached(paused=wants_pause):
            request.answer(True, self._status())
        else:
            return False
        return True

    def _status(self) -> str:
        return f"{self._subject} is {self._control.status()}\n{self._progress()}"
