"""The run's side of `python -m alf_async.control`."""

import contextlib
import logging
import threading

from alf_async.plant.outcome import describe
from alf_async.storage.requests import Request, open_requests
from alf_async.training.ending import Ending
from alf_async.training.monitor import Figures
from alf_async.training.observer import Observer
from alf_async.training.wording import status_line

_LOOK_SECONDS = 0.1


class RemoteControl(Observer):
    """A thread hears the requests, so that a long update holds up only a checkpoint."""

    def on_start(self) -> None:
        self._figures = self.run.monitor.figures()
        self._heard: set[Request] = set()
        self._waiting: list[Request] = []  # for the plant to pause or resume
        self._checkpoints: list[Request] = []
        self._ended = threading.Event()
        self._listen()  # a pause or stop that came during the start is obeyed before anything moves
        self._thread = threading.Thread(target=self._keep_listening, name="alf_async control", daemon=True)
        self._thread.start()

    def on_status(self, figures: Figures) -> None:
        self._figures = figures
        while self._checkpoints:
            state = self.run.state
            path = state.save()
            state.checkpoints.wait()
            self._checkpoints.pop(0).answer(True, f"Saved {path}.")

    def on_end(self, ending: Ending) -> None:
        self._ended.set()
        self._thread.join()

    def _keep_listening(self) -> None:
        while not self._ended.wait(_LOOK_SECONDS):
            self._listen()

    def _listen(self) -> None:
        with contextlib.suppress(OSError):  # the run's own writes say what is wrong with the folder
            requests = open_requests(self.run.folder.path)
            for request in requests:
                if request not in self._heard:
                    self._obey(request)
            self._heard = set(requests)
        self._waiting = [request for request in self._waiting if not self._is_settled(request)]

    def _obey(self, request: Request) -> None:
        control, word = self.run.control, request.word
        if word == "status":
            request.answer(True, self._status())
            return
        logging.getLogger("alf_async").info("Asked from outside: %s.", word)
        if word == "checkpoint":
            self._checkpoints.append(request)
        elif word == "stop":
            control.interrupt("the control command")
        else:
            (control.pause if word == "pause" else control.resume)()
            self._waiting.append(request)

    def _is_settled(self, request: Request) -> bool:
        control, wants_pause = self.run.control, request.word == "pause"
        if control.is_stopping or control.pause_wanted != wants_pause:
            reason = "the run is ending" if control.is_stopping else "a later request has undone it"
            request.answer(False, f"No {request.word}, since {reason}.\n{self._status()}")
        elif self.run.unroller.is_paused if wants_pause else self._is_moving():
            request.answer(True, self._status())
        else:
            return False
        return True

    def _is_moving(self) -> bool:
        return not (self.run.unroller.is_paused or self.run.unroller.is_starting)

    def _status(self) -> str:
        control = self.run.control
        state = "ending" if control.is_stopping else control.state
        if state == "running" and self.run.unroller.is_starting:
            state = "waiting for an unroller to start"
        plant = "" if state == "running" else f" {describe(self.run.unroller.outcomes())}"
        return f"The run is {state}.{plant}\n{status_line(self._figures, state == 'paused')}"
