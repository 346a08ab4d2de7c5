"""The protocol by which anything but learning takes part in a run."""

import time
from dataclasses import dataclass

import torch

from alf_async.algorithms.algorithm import Metrics
from alf_async.config.trainer_config import TrainerConfig
from alf_async.core.layout import Rows
from alf_async.runs.counters import Counters
from alf_async.runs.folder import RunFolder
from alf_async.training.agent.agent import Agent
from alf_async.training.control import Control
from alf_async.training.ending import Ending
from alf_async.training.learners.learner import Learner
from alf_async.training.monitor import Figures, Monitor
from alf_async.training.run_state import RunState
from alf_async.training.session import Session
from alf_async.unroll.group import UnrollerGroup
from alf_async.unroll.spec import UnrollSpec


@dataclass(frozen=True)
class LiveRun:
    """The parts of a run that is under way, which are all that an observer may use."""

    config: TrainerConfig  # The algorithm's defaults are filled in.
    session: Session
    counters: Counters
    monitor: Monitor
    agent: Agent
    learner: Learner
    device: torch.device
    unroller: UnrollerGroup
    folder: RunFolder
    state: RunState

    @property
    def control(self) -> Control:
        return self.session.control


class Observer:
    """Override what you need. Each method is called between updates, and an exception ends the run safely."""

    run: LiveRun  # It is set before `on_start`.

    def adapt_spec(self, spec: UnrollSpec) -> UnrollSpec:
        """May wrap the env or change options, before the env is opened."""
        return spec

    def on_start(self) -> None:
        """The env is open and the learner restored. Nothing has moved, so a ConfError refuses the run."""

    def on_pretrained(self) -> None:
        """Pretraining is complete, and the plant moves once this has returned."""

    def adapt_rows(self, rows: Rows) -> None:
        """May change new rows, before they are counted, stored or learned from."""

    def on_rows(self, rows: Rows) -> None:
        """Gets every row once, when it has been counted. It must not change them."""

    def on_mark(self, row: Rows) -> None:
        """Gets the scalars of an episode's last row, when that is given a mark or loses it."""

    def on_update(self, metrics: Metrics) -> None:
        """Is called after each gradient step."""

    def on_iteration(self) -> None:
        """Is called after each round of gathering and learning."""

    def on_status(self, figures: Figures) -> None:
        """Gets the figures of summary.json about five times a second, also during a pause."""

    def on_halt(self) -> None:
        """The process may freeze or end next: after Ctrl-Z, and again and again while the plant stops."""

    def on_end(self, ending: Ending) -> None:
        """Is called after the last row, however the run ends, provided that `on_start` has returned."""


class Every:
    """`is_due` is true at most once in `seconds`."""

    def __init__(self, seconds: float) -> None:
        self._seconds, self._next = seconds, time.monotonic() + seconds

    def is_due(self) -> bool:
        if (now := time.monotonic()) < self._next:
            return False
        self._next = now + self._seconds
        return True
