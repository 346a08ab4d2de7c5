"""Keeps up a run's safeguards while its policy is played: their counts, the floor, the way back and marks."""

import logging
from typing import Any

import numpy as np

from alf_async.core.errors import ConfError
from alf_async.core.layout import Rows
from alf_async.core.marks import MARK_OF_WORD
from alf_async.runs.counters import Counters
from alf_async.runs.requests import Asking
from alf_async.tools.trained_run import TrainedRun
from alf_async.training.agent.agent import Agent
from alf_async.training.agent.rollback import Past
from alf_async.training.observers.floor import FloorKeeper
from alf_async.training.observers.marks import MarkDesk, own_classifier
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
        self._marks = MarkDesk(
            unroller, config, self._counters, own_classifier(config, unroller, run.root_dir)
        )
        if agent and agent.residual and config.residual_floor and np.any(unroller.options.residual_scale):
            self._floor = FloorKeeper(agent, config, unroller, state, gives_turns=False)

    def add(self, rows: Rows) -> None:
        """It puts any marks into the rows."""
        self._marks.adapt(rows)
        self._counters.note_episodes(rows)
        self._marks.settle()
        self._tally.add(rows)
        if self._floor:
            self._floor.add(rows)

    def serve(self, request: Asking) -> None:
        if request.word in MARK_OF_WORD:
            self._marks.requests.append(request)
            self._marks.hear()
            return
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

    def counts(self) -> dict[str, str]:
        counts = safeguard_counts(vars(self._counters) | {"has_fallback": self._unroller.layout.has_fallback})
        if self._counters.has_marks and (rate := self._counters.success_rate) is not None:
            counts[f"success in the last {len(self._counters.recent_ends)}"] = f"{rate:.0%}"
        return counts

    def conclude(self) -> None:
        if counts := self.counts():
            say("In all, " + ", ".join(f"{label}: {count}" for label, count in counts.items()))
