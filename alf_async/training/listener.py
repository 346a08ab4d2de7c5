"""A moving plant's side of `python -m alf_async.control`, for a trainer and a player alike."""

import logging
import threading
from collections.abc import Callable

from alf_async.plant.outcome import describe
from alf_async.storage.requests import Inbox, Request
from alf_async.training.control import Control
from alf_async.unroll.group import UnrollerGroup

_LOOK_SECONDS = 0.1


class Listener:
    """A thread hears the requests, so that a long update holds up only a checkpoint."""

    def __init__(
        self,
        inbox: Inbox,
        control: Control,
        unroller: UnrollerGroup,
        subject: str,
        progress: Callable[[], str],
        on_checkpoint: Callable[[Request], None],
    ) -> None:
        """A status begins with `subject`, such as "The run", and ends with the line from `progress`."""
        self._inbox, self._control, self._unroller = inbox, control, unroller
        self._subject, self._progress, self._on_checkpoint = subject, progress, on_checkpoint
        self._waiting: list[Request] = []  # for the plant to pause or resume
        self._ended = threading.Event()
        self._listen()  # a pause or stop that came during the start is obeyed before anything moves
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
        logging.getLogger("alf_async").info("Asked from outside: %s.", word)
        if word == "checkpoint":
            self._on_checkpoint(request)
        elif word == "stop":
            control.interrupt("the control command")
        else:
            (control.pause if word == "pause" else control.resume)()
            self._waiting.append(request)

    def _is_settled(self, request: Request) -> bool:
        control, wants_pause = self._control, request.word == "pause"
        if control.is_stopping or control.pause_wanted != wants_pause:
            reason = "the run is ending" if control.is_stopping else "a later request has undone it"
            request.answer(False, f"No {request.word}, since {reason}.\n{self._status()}")
        elif self._unroller.is_paused if wants_pause else self._is_moving():
            request.answer(True, self._status())
        else:
            return False
        return True

    def _is_moving(self) -> bool:
        return not (self._unroller.is_paused or self._unroller.is_starting)

    def _status(self) -> str:
        state = "ending" if self._control.is_stopping else self._control.state
        if state == "running" and self._unroller.is_starting:
            state = "waiting for an unroller to start"
        plant = "" if state == "running" else f" {describe(self._unroller.outcomes())}"
        return f"{self._subject} is {state}.{plant}\n{self._progress()}"
