"""Gives the control command a run's progress, and saves the checkpoints that it asks for."""

from alf_async.runs.requests import Request
from alf_async.training.ending import Ending
from alf_async.training.monitor import Figures
from alf_async.training.observer import Observer
from alf_async.training.wording import status_line


class RemoteControl(Observer):
    def on_start(self) -> None:
        self._figures = self.run.monitor.figures()
        self._checkpoints: list[Request] = []
        self.run.session.hear_requests("The run", self._progress, self._checkpoints.append)

    def on_status(self, figures: Figures) -> None:
        self._figures = figures
        while self._checkpoints:
            state = self.run.state
            path = state.save()
            state.checkpoints.wait()
            self._checkpoints.pop(0).answer(True, f"Saved {path}.")

    def on_end(self, ending: Ending) -> None:
        self.run.session.stop_hearing_requests()  # A later stop would be missing from summary.json.

    def _progress(self) -> str:
        return status_line(self._figures, self.run.control.state == "paused")
