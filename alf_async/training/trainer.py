"""The training loop: gather, store, learn, send weights. It is the same for sync and async unrolling."""

import contextlib
import copy
import gc
import logging
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from rich.console import Console

from alf_async.algorithms.algorithm import OnPolicyAlgorithm, Progress
from alf_async.core.layout import Rows
from alf_async.core.transitions import NO_ROW, Linker
from alf_async.storage.events import EventFile
from alf_async.storage.run_folder import RunFolder
from alf_async.training.agent import build_agent, with_defaults
from alf_async.training.display import Display
from alf_async.training.ending import Ending
from alf_async.training.evaluator import Evaluator, SameEnvEvaluator, SeparateEvaluator
from alf_async.training.from_conf import RunConf
from alf_async.training.learners import make_learner
from alf_async.training.monitor import Monitor, fraction_done
from alf_async.training.pauses import Pauses
from alf_async.training.run_state import RunState
from alf_async.training.signals import Signals
from alf_async.unroll.devices import find_device
from alf_async.unroll.unroller import Unroller

_GATHER_SECONDS = 0.1  # the longest wait for rows before the loop looks at its other duties
_STORE_SECONDS = 0.2
_REPORT_SECONDS = 1.0
_OUTRUN_WARNING = (
    "The env runs free and does not wait for the learner, which may get few updates in. For one update per "
    "step, set TrainerConfig.unroll_length = 1; to pace the env, set .unroll_step_interval."
)

_logger = logging.getLogger("alf_async")


class Every:
    """`is_due` is true at most once in `seconds`."""

    def __init__(self, seconds: float) -> None:
        self._seconds, self._next = seconds, time.monotonic() + seconds

    def is_due(self) -> bool:
        if (now := time.monotonic()) < self._next:
            return False
        self._next = now + self._seconds
        return True


class Trainer:
    def __init__(
        self,
        run_conf: RunConf,
        folder: RunFolder,
        state: RunState,
        unroller: Unroller,
        evaluator: Evaluator | None,
        signals: Signals,
        console: Console,
    ) -> None:
        """Builds the learner and restores it. All that can refuse the run comes before the first write."""
        self._folder, self._state, self._signals = folder, state, signals
        self._unroller, self._evaluator = unroller, evaluator
        self._counters = counters = state.counters
        config, layout = run_conf.trainer, unroller.layout

        self.device = find_device(config.device, "TrainerConfig.device")
        torch.manual_seed(counters.seed % 2**64)
        envs_per_unroller = unroller.num_envs // config.num_unrollers
        self.agent = build_agent(config, layout.observation_space, layout.action_space, envs_per_unroller)
        self.agent.to(self.device)
        self._config = config = with_defaults(config, self.agent.algorithm)
        self._learner = make_learner(
            self.agent, config, layout, unroller.num_envs, self.device, counters.seed
        )
        state.restore(self.agent, self._learner, layout)
        self._experience = state.experience_writer(layout)
        state.refill_replay()

        folder.begin(state.bytes_for_a_last_save(layout))
        run_conf.conf.save(folder.path)
        events = EventFile(folder.path, counters.env_steps)
        self._monitor = Monitor(config, counters, unroller, events, self.device)
        self._display = Display(console, str(folder.path))

        # A paced env does not wait, so all its rows are taken as they come, to be safe on disk.
        self._takes_all = config.async_unroll and run_conf.is_real_time
        least_length = 0 if config.async_unroll else 1
        self._rows_per_iteration = max(config.unroll_length or 0, least_length) * unroller.num_envs
        self._unspent_rows = 0  # gathered, and not yet counted towards an iteration
        self._linker = Linker()
        self._version = 0
        self._has_unsent_weights = self._may_send_weights = False
        self.pauses = Pauses(unroller, self._display, signals)
        self._evaluate_at = counters.iterations + config.eval_interval
        self.row_listeners: list[Callable[[Rows], None]] = []
        self.update_listeners: list[Callable[[float], None]] = []  # given the share of the run that is done
        if isinstance(evaluator, SameEnvEvaluator):
            self.row_listeners.append(evaluator.watch)
        self._at_launch = copy.copy(counters)
        self._origin = time.monotonic() - counters.seconds
        self._storing, self._reporting = Every(_STORE_SECONDS), Every(_REPORT_SECONDS)
        self._checkpointing = Every(config.checkpoint_interval)

    def run(self) -> None:
        """Trains until the run is complete or a signal comes. Call `finish` afterwards, whatever happens."""
        self._follow_schedule()
        if not self._state.has_checkpoint:
            self._state.save()
        self._write_summary(self._monitor.figures(), status="running")
        gc.freeze()  # a full collection of torch's objects would stall the loop, and slow the exit
        self.pauses.start()
        if not (self._takes_all or self._rows_per_iteration):
            _logger.warning(_OUTRUN_WARNING)
        if not self._signals.received:
            self._send_weights()
        while not (self._signals.received or self._unroller.finished or self._iterations_are_done()):
            self._gather()
            if self._unspent_rows >= self._rows_per_iteration:
                self._unspent_rows -= self._rows_per_iteration
                self._iterate()
            self._send_weights_if_due()
            self._attend_to_duties()
        self._stop_and_drain()
        if isinstance(self._evaluator, SeparateEvaluator) and not self._signals.received:
            self._evaluate_at_the_end(self._evaluator)
        elif self._evaluator:
            self._poll_evaluator(self._evaluator, timeout=0)

    def _iterations_are_done(self) -> bool:
        return 0 < self._config.num_iterations <= self._counters.iterations

    def _can_learn(self) -> bool:
        ceiling, counters = self._config.max_updates_per_env_step, self._counters
        return self._learner.ready and (ceiling is None or counters.updates < ceiling * counters.env_steps)

    def _gather(self) -> None:
        missing = self._rows_per_iteration - self._unspent_rows
        must_wait = missing > 0 if self._rows_per_iteration else not self._can_learn()
        timeout = _GATHER_SECONDS if must_wait else None
        if self._takes_all:
            self._take(timeout=timeout)
        elif not self._rows_per_iteration:
            self._take(most=self._config.max_unroll_length * self._unroller.num_envs, timeout=timeout)
        elif must_wait:
            self._take(exactly=missing, timeout=timeout)

    def _take(self, exactly: int = 0, most: int = 0, timeout: float | None = None) -> None:
        rows = self._unroller.gather_unroll_results(exactly, most, timeout=timeout).rows
        if not len(rows):
            return
        counters = self._counters
        if self._experience:
            self._experience.add(rows, counters.transitions)
        counters.transitions += int(np.count_nonzero(self._linker.link(rows) != NO_ROW))
        counters.episodes += counters.note_episodes(rows)
        self._unspent_rows += len(rows)
        self._may_send_weights = True
        self._monitor.add(rows)
        for listener in self.row_listeners:
            listener(rows)
        self._learner.add(rows)

    def _iterate(self) -> None:
        config, counters = self._config, self._counters
        if self._can_learn():
            self._learn()
        elif not self._rows_per_iteration or isinstance(self.agent.algorithm, OnPolicyAlgorithm):
            return  # only a whole unroll of the warm-up counts without learning, as in ALF
        counters.iterations += 1
        self._follow_schedule()
        self._has_unsent_weights |= counters.iterations % config.unroll_parameter_update_period == 0
        self._send_weights_if_due()
        if config.summary_interval and counters.iterations % config.summary_interval == 0:
            self._write_events(self._monitor.figures())
        if self._evaluator and self._evaluator.is_busy:  # the interval counts from an evaluation's end
            self._evaluate_at = counters.iterations + config.eval_interval
        elif self._evaluator and counters.iterations >= self._evaluate_at:
            self._evaluate_at = counters.iterations + config.eval_interval
            self._evaluator.start(self.agent, counters.env_steps)

    def _learn(self) -> None:
        updates = self._learner.train(self._version)
        while not self._signals.received:
            with self._signals.updating():
                metrics = next(updates, None)
            if metrics is None:
                return
            self._monitor.metrics = metrics
            self._counters.updates += 1
            for listener in self.update_listeners:
                listener(self.agent.progress.fraction)
            self._attend_to_duties(mid_iteration=True)

    def _follow_schedule(self) -> None:
        counters = self._counters
        progress = Progress(counters.env_steps, counters.updates, fraction_done(self._config, counters))
        self.agent.set_progress(counters.iterations, progress)

    def _send_weights(self) -> None:
        self._version = self._unroller.update_parameter(self.agent.policy)
        self._has_unsent_weights = self._may_send_weights = False

    def _send_weights_if_due(self) -> None:
        """Once for each step that has come, since the policy acts no more often. A pause gets a few too."""
        if self._has_unsent_weights and self._may_send_weights:
            self._send_weights()

    def _attend_to_duties(self, mid_iteration: bool = False) -> None:
        if self._signals.suspend_wanted:
            self.pauses.suspend(self._store)
        if not self._storing.is_due():
            return
        self._may_send_weights = True
        self.pauses.announce()
        self._store(take=mid_iteration and self._takes_all)
        if self._evaluator:
            self._poll_evaluator(self._evaluator, timeout=0)
        self._update_counters()
        if self._reporting.is_due():
            if self.pauses.wanted:
                self._monitor.forget_rates()
            figures = self._monitor.figures()
            self._write_summary(figures, status=self.pauses.state)
            self._display.show(figures, self.pauses.state == "paused")
            if not self._config.summary_interval:
                self._write_events(figures)
        if not self._state.checkpoints.is_busy() and self._checkpointing.is_due():
            self._state.save()

    def _store(self, take: bool = True) -> None:
        if take:
            self._take()
        if self._experience:
            self._experience.flush()

    def _poll_evaluator(self, evaluator: Evaluator, timeout: float) -> None:
        if evaluation := evaluator.poll(timeout):
            self._counters.eval_return = mean = statistics.fmean(evaluation.returns)
            self._monitor.write_evaluation(evaluation)
            steps, episodes = f"{evaluation.env_steps:,}", len(evaluation.returns)
            _logger.info("Greedy return at step %s: %.1f over %d episodes", steps, mean, episodes)

    def _evaluate_at_the_end(self, evaluator: Evaluator) -> None:
        self._state.save()  # evaluation may be long, and whoever kills it must lose nothing
        _logger.info("Evaluating the final policy.")
        evaluator.start(self.agent, self._counters.env_steps)
        while evaluator.is_busy and not self._signals.received:
            self._poll_evaluator(evaluator, _GATHER_SECONDS)

    def _update_counters(self, drained: bool = False) -> None:
        counters, before, timing = self._counters, self._at_launch, self._unroller.stats()
        # Once the queue is empty for good, a step that failed is known to be lost too.
        lost = (
            timing.env_steps - (counters.transitions - before.transitions)
            if drained
            else timing.dropped_steps
        )
        counters.dropped_steps = before.dropped_steps + lost
        counters.missed_ticks = before.missed_ticks + timing.missed_ticks
        counters.seconds = time.monotonic() - self._origin

    def _write_summary(self, figures: dict[str, Any], **status: str | None) -> None:
        figures["replay_steps"] = self._learner.replay_steps
        self._folder.write_summary({"status": None, "cause": None, **status, **figures})

    def _write_events(self, figures: dict[str, Any]) -> None:
        helpers: dict[str, Unroller] = {"unroller": self._unroller}
        if isinstance(self._evaluator, SeparateEvaluator):
            helpers["evaluator"] = self._evaluator.unroller
        self._monitor.write_events(figures, helpers)

    def _stop_and_drain(self, store: bool = True) -> None:
        self._unroller.ask_to_stop()
        try:
            while not self._unroller.finished:  # storing as it goes, since the env may be slow to close
                self._take(timeout=_GATHER_SECONDS)
                if store:
                    self._store(take=False)
        finally:
            self._update_counters(drained=self._unroller.finished)

    def finish(self, ending: Ending) -> dict[str, Any]:
        """Stops the plant, saves all there is, and returns the summary. `ending` collects what fails."""
        self._unroller.ask_to_stop()
        self.pauses.finish()
        self._display.hide()
        steps: list[Callable[[], object]] = [self._folder.release_reserve, self._stop_and_drain]
        if self._experience:
            # If the disk failed while draining, the rest of the rows can still be counted, and tried again.
            steps += [lambda: self._stop_and_drain(store=False), self._experience.close]
        steps.append(self._state.checkpoints.wait)
        if ending.learner_can_be_saved:
            steps += [self._state.save, self._state.checkpoints.wait]
        else:
            self._monitor.metrics = {}
        for step in steps:
            with ending.attempt():
                step()
        figures = self._monitor.figures(whole_launch=True)
        with ending.attempt(), contextlib.closing(self._monitor):
            self._write_events(figures)
        with ending.attempt():
            self._write_summary(figures, **ending.status)
        return figures
