"""Starts waiting runs as shares come free, and passes a stop on to those that are running."""

import signal
import time
from collections import deque
from collections.abc import Sequence

from alf_async.sweeping.display import SweepDisplay
from alf_async.sweeping.run import Run
from alf_async.sweeping.shares import Share
from alf_async.training.signals import Signals

_POLL_SECONDS = 0.2


class Scheduler:
    def __init__(self, runs: Sequence[Run], shares: Sequence[Share], signals: Signals) -> None:
        self._signals = signals
        self._waiting = deque(run for run in runs if run.state == "waiting")
        self._free = deque(shares)
        self._running: dict[Run, Share] = {}

    def run(self, display: SweepDisplay) -> None:
        """Returns when all runs have ended, or after a signal when those that were running have."""
        self._signals.on_stop = self._stop_all
        try:
            while self._running or self._may_start():
                while self._may_start():
                    self._start(self._waiting.popleft(), display)
                if self._signals.received:
                    self._stop_all(hurry=False)  # for a run that was being started when the signal came
                    display.announce_stop()
                display.refresh()
                time.sleep(_POLL_SECONDS)
                self._collect(display)
        finally:
            display.hide()

    def _may_start(self) -> bool:
        return bool(self._waiting and self._free) and not self._signals.received

    def _start(self, run: Run, display: SweepDisplay) -> None:
        run.start(self._free[0])
        if run.state == "running":
            self._running[run] = self._free.popleft()
        display.announce(run)

    def _collect(self, display: SweepDisplay) -> None:
        for run in list(self._running):
            run.poll()
            if run.state != "running":
                share = self._running.pop(run)
                if not run.holds_plant:  # or the next run would be its second driver
                    self._free.append(share)
                display.announce(run)

    def _stop_all(self, hurry: bool) -> None:
        """Runs as the signal comes, so that the plants stop even if the terminal has blocked the loop."""
        for run in list(self._running):
            run.ask_to_stop(self._signals.received or signal.SIGTERM, hurry)
