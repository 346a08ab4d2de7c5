"""Shows a run to the control and watch commands, saves the checkpoints that they ask for, and rolls back."""

import logging
from collections.abc import Callable, Sequence

from alf_async.algorithms.algorithm import Metrics
from alf_async.core.errors import ConfError
from alf_async.core.layout import Rows
from alf_async.core.marks import MARK_OF_WORD
from alf_async.runs.requests import Asking
from alf_async.training.agent.rollback import Past
from alf_async.training.ending import Ending
from alf_async.training.monitor import Figures
from alf_async.training.observer import Observer
from alf_async.training.observers.marks import Marking
from alf_async.training.wording import status_line


class RemoteControl(Observer):
    def __init__(self, on_rollback: Sequence[Callable[[], None]], marking: Marking) -> None:
        """`on_rollback` tells those that have judged the policy so far."""
        self._on_rollback, self._marking = on_rollback, marking

    def on_start(self) -> None:
        run = self.run
        self._figures, self._is_learning = run.monitor.figures(), False
        self._past = Past(run.agent, run.unroller, run.folder.path, run.state.base_fingerprint)
        self._requests: list[Asking] = []
        self._feed = run.session.hear_requests("The run", self._progress, self._take)

    def _take(self, request: Asking) -> None:
        (self._marking.desk.requests if request.word in MARK_OF_WORD else self._requests).append(request)

    def on_rows(self, rows: Rows) -> None:
        self._feed.show(rows)

    def on_update(self, metrics: Metrics) -> None:
        self._is_learning = True

    def on_iteration(self) -> None:
        self._is_learning = False
        self._serve()

    def on_status(self, figures: Figures) -> None:
        self._figures = figures
        if self.run.control.may_have_moved and self.run.agent.learns:
            self._past.remember_if_due(self.run.counters.env_steps)
        self._serve()

    def on_end(self, ending: Ending) -> None:
        self.run.session.stop_hearing_requests()  # A later stop would be missing from summary.json.

    def _serve(self) -> None:
        """A rollback waits for an iteration's end, or the rest of it would go on from the wrong weights."""
        while self._requests and not (self._requests[0].word == "rollback" and self._is_learning):
            request = self._requests.pop(0)
            try:
                request.answer(True, self._roll_back(request) if request.word == "rollback" else self._save())
            except ConfError as error:
                request.answer(False, f"No {request.word}. {error}")

    def _save(self) -> str:
        state = self.run.state
        return f"Saved {state.checkpoints.keep(state.save())}."

    def _roll_back(self, request: Asking) -> str:
        run, counters = self.run, self.run.counters
        if not (run.agent.learns and run.control.may_have_moved):
            raise ConfError("No learned policy drives the plant" + (" yet." if run.agent.learns else "."))
        news = self._past.go_back(request.argument, counters.env_steps)
        counters.own_episodes, counters.rollbacks = [], counters.rollbacks + 1
        for member in run.agent.members.values():
            member.stages.go_on_from_loaded_weights()
            member.set_progress(counters.iterations, member.stages.progress)
        for tell in self._on_rollback:
            tell()
        # The trainer sends weights only after learning, and a plant that is resumed would not wait for that.
        run.unroller.update_parameter(run.agent.policy)
        run.state.save()  # A kill must not undo it.
        run.state.checkpoints.wait()
        logging.getLogger("alf_async").warning("%s", news)
        if run.config.eval_on_same_env:
            news += " An evaluation that is under way ends first, unless you pause."
        return news + " It acts from the next episode on." * run.unroller.options.swap_between_episodes

    def _progress(self) -> str:
        return status_line(self._figures, self.run.control.state == "paused")
