"""Starts waiting runs as shares come free, and passes a stop on to those that are running."""

import signal
import time
from collections import deque
from collections.abc import Sequence

from alf_async.runs.requests import Inbox
from alf_async.tools.sweep.display import SweepDisplay, tally
from alf_async.tools.sweep.shares import Share
from alf_async.tools.sweep.trial_run import TrialRun
from alf_async.training.terminal.signals import Signals

_POLL_SECONDS = 0.2


class Scheduler:
    def __init__(
        self, runs: Sequence[TrialRun], shares: Sequence[Share], signals: Signals, inbox: Inbox
    ) -> None:
        self._runs, self._signals, self._inbox = runs, signals, inbox
        self._is_asked_to_stop = False  # by the control command
        self._waiting = deque(run for run in runs if run.state == "waiting")
        self._free = deque(shares)
        self._running: dict[TrialRun, Share] = {}

    def run(self, display: SweepDisplay) -> None:
        """Returns when all runs have ended or, once it is cut short, when those that were running have."""
        self._signals.on_stop = self._stop_all
        try:
            self._hear_requests()
            while self._running or self._may_start():
                while self._may_start():
                    self._start(self._waiting.popleft(), display)
                if self._is_stopping:
                    self._stop_all(hurry=False)  # for a run that was being started when the signal came
                    display.announce_stop()
                display.refresh()
                time.sleep(_POLL_SECONDS)
                self._collect(display)
                self._hear_requests()
        finally:
            display.hide()

    @property
    def _is_stopping(self) -> bool:
        return self._is_asked_to_stop or self._signals.received is not None

    @property
    def is_cut_short(self) -> bool:
        """After a halt no run starts at all: those with other settings may well drive the same plant."""
        return self._is_stopping or any(run.halt for run in self._runs)

    def _may_start(self) -> bool:
        return bool(self._waiting and self._free) and not self.is_cut_short

    def _hear_requests(self) -> None:
        for request in self._inbox.take_new():
            if request.word == "stop":
                self._is_asked_to_stop = True
                continue
            status = [f"The sweep is {'ending' if self.is_cut_short else 'running'}. {tally(self._runs)}"]
            status += [f"Running: {run.folder}" for run in self._running]
            refusal = [f"For a {request.word}, name the folder of a run."] * (request.word != "status")
            request.answer(not refusal, "\n".join([*refusal, *status]))

    def _start(self, run: TrialRun, display: SweepDisplay) -> None:
        run.start(self._free[0])
        if run.state == "running":
            self._running[run] = self._free.popleft()
        display.announce(run)

    def _collect(self, display: SweepDisplay) -> None:
        for run in list(self._running):
            run.poll()
            if run.state != "running":
                self._free.append(self._running.pop(run))
                display.announce(run)

    def _stop_all(self, hurry: bool) -> None:
        """Runs as the signal comes, so that the plants stop even if the terminal has blocked the loop."""
        for run in list(self._running):
            run.ask_to_stop(self._signals.received or signal.SIGTERM, hurry)
