"""Keeps up a run's safeguards while its policy is played: their counts, the floor and the way back."""

import logging
from typing import Any

import numpy as np

from alf_async.core.errors import ConfError
from alf_async.core.layout import Rows
from alf_async.runs.counters import Counters
from alf_async.runs.requests import Request
from alf_async.tools.trained_run import TrainedRun
from alf_async.training.agent.agent import Agent
from alf_async.training.agent.rollback import Past
from alf_async.training.observers.floor import FloorKeeper
from alf_async.training.observers.safeguards import SafeguardTally
from alf_async.training.terminal.console import say
from alf_async.training.wording import safeguard_counts
from alf_async.unroll.group import UnrollerGroup


class PlayGuard:
    """The floor goes by what the base earned in training, and gives it the plant only upon a suspicion."""

    def __init__(self, run: TrainedRun, weights: Any, unroller: UnrollerGroup) -> None:
        self._agent = agent = weights if isinstance(weights, Agent) else None  # A match has none.
        self._run, self._unroller, self._counters = run, unroller, Counters(seed=0)
        self._tally = SafeguardTally(unroller.layout, unroller.options, self._counters)
        self._floor: FloorKeeper | None = None
        self._past = agent and Past(agent, unroller, run.root_dir, run.base_fingerprint)
        config, state = run.run_conf.trainer, run.saved.checkpoint["counters"].get("floor", {})
        if agent and agent.residual and config.residual_floor and np.any(unroller.options.residual_scale):
            self._floor = FloorKeeper(agent, config, unroller, state, gives_turns=False)

    def add(self, rows: Rows) -> None:
        self._tally.add(rows)
        if self._floor:
            self._floor.add(rows)

    def serve(self, request: Request) -> None:
        if request.word != "rollback" or not (self._agent and self._past):
            verb = "save" if request.word == "checkpoint" else "roll back"
            request.answer(False, f"A player has the folder, and it has nothing to {verb}.")
            return
        try:
            news = self._past.go_back(request.argument, self._run.env_steps)
        except ConfError as error:
            request.answer(False, f"No rollback. {error}")
            return
        if self._agent.residual:
            self._agent.residual.after_loading()
        if self._floor:
            self._floor.forget_correction()
        self._unroller.update_parameter(self._agent)
        logging.getLogger("alf_async").warning("%s", news)
        request.answer(True, news)

    def conclude(self) -> None:
        counts = safeguard_counts(vars(self._counters) | {"has_fallback": self._unroller.layout.has_fallback})
        if counts:
            say("In all, " + ", ".join(f"{label}: {count}" for label, count in counts.items()))
