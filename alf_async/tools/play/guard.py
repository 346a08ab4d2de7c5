"""Keeps up a run's safeguards while its policy is played: their counts, the floor and the way back."""

import logging
from typing import Any

import numpy as np

from alf_async.core.errors import ConfError
from alf_async.core.layout import Rows
from alf_async.runs.counters import Counters
from alf_async.runs.requests import Request
from alf_async.tools.trained_run import TrainedRun
from alf_async.training.agent.agent import UNNAMED, Agent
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
        is_corrected = run.run_conf.trainer.residual_floor and np.any(unroller.options.residual_scale)
        if agent and agent.residual and is_corrected:
            gamma, state = (
                agent.members[UNNAMED].algorithm.gamma,
                run.saved.checkpoint["counters"].get("floor", {}),
            )
            self._floor = FloorKeeper(agent.residual, gamma, state, gives_turns=False)

    def add(self, rows: Rows) -> None:
        self._tally.add(rows)
        if self._floor and self._agent and self._agent.residual:
            before = float(self._agent.residual.ceiling)
            self._floor.add(rows)
            if self._agent.residual.ceiling != before:
                self._unroller.update_parameter(self._agent)

    def serve(self, request: Request) -> None:
        run, agent = self._run, self._agent
        if request.word != "rollback" or not agent:
            verb = "save" if request.word == "checkpoint" else "roll back"
            request.answer(False, f"A player has the folder, and it has nothing to {verb}.")
            return
        try:
            news = Past(agent, self._unroller, run.root_dir, run.saved.base_fingerprint).go_back(
                request.argument, run.env_steps
            )
        except ConfError as error:
            request.answer(False, f"No rollback. {error}")
            return
        if residual := agent.residual:
            residual.follow_scale()
            residual.is_bases_turn.fill_(False)
        if self._floor:
            self._floor.forget_correction()
        self._unroller.update_parameter(agent)
        logging.getLogger("alf_async").warning("%s", news)
        request.answer(True, news)

    def conclude(self) -> None:
        counts = safeguard_counts(vars(self._counters) | {"has_fallback": self._unroller.layout.has_fallback})
        if counts:
            say("In all, " + ", ".join(f"{label}: {count}" for label, count in counts.items()))
