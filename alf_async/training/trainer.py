"""The training loop: gather, learn, send weights. It is the same for sync and async unrolling."""

import gc
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property

from alf_async.algorithms.algorithm import Metrics, Progress
from alf_async.algorithms.optimization import without_denormals
from alf_async.training.ending import Ending
from alf_async.training.monitor import fraction_done
from alf_async.training.observer import Every, LiveRun, Observer

_GATHER_SECONDS = 0.1  # After this long a wait for rows, the loop looks at its other duties.
_STATUS_SECONDS = 0.2
# A paced env's rows are taken this often while there is learning to do. Taking them and sending weights in
# return costs as much as an update or two, however few they are.
_EXCHANGE_SECONDS = 0.1
_SHORT_TICK_SECONDS = 0.001  # An env with its own clock is taken to be this fast.
_OUTRUN_WARNING = (
    "The env runs free and does not wait for the learner, which may get few updates in. For one update per "
    "step, set TrainerConfig.unroll_length = 1; to pace the env, set .unroll_step_interval."
)


class Trainer:
    """Call `start`, `train` and then, whatever happens, `finish`."""

    def __init__(self, run: LiveRun) -> None:
        self._run, config = run, run.config
        self._observers: list[Observer] = []  # Only those that have started are listed.
        # A paced env does not wait, so all its rows are taken as they come, to be safe on disk.
        self._takes_all = config.async_unroll and run.unroller.options.is_real_time
        least_length = 0 if config.async_unroll else 1
        self._rows_per_iteration = max(config.unroll_length or 0, least_length) * run.unroller.num_envs
        self._unspent_rows = 0  # These are gathered, and not yet counted towards an iteration.
        self._version = 0
        self._has_unsent_weights = self._may_send_weights = True
        self._status_time = Every(_STATUS_SECONDS)
        # A failure ends the loop. Once the run is ending, it must not keep the last rows from the others.
        self._attempt: Callable[[], AbstractContextManager[None]] = nullcontext

    def start(self, observers: Sequence[Observer]) -> None:
        self._follow_schedule()
        for observer in observers:
            observer.run = self._run
            observer.on_start()
            self._observers.append(observer)
        self._run.unroller.call_before_closing(self._halt)

    def train(self) -> None:
        """Returns when the run is complete, or is to stop."""
        run = self._run
        gc.freeze()  # A full collection of torch's objects would stall the loop, and slow the exit.
        run.control.listen()
        if run.agent.learns and not (self._takes_all or self._rows_per_iteration):
            logging.getLogger("alf_async").warning(_OUTRUN_WARNING)
        self._pretrain()
        # Asking whether it has finished also looks for a failed unroller, and then stops the other plants.
        while not (run.control.is_stopping or run.unroller.finished or self._iterations_are_done()):
            self._send_weights_if_due()
            self._gather()
            if self._unspent_rows >= self._rows_per_iteration:
                self._unspent_rows -= self._rows_per_iteration
                self._iterate()
            self._attend_to_status()
        self._follow_schedule()

    def finish(self, ending: Ending) -> None:
        """Stops the plant, takes its last rows and ends the observers. `ending` collects what fails."""
        run = self._run
        run.control.stop()
        with ending.attempt():
            run.folder.release_reserve()
        self._attempt = ending.attempt
        with ending.attempt():
            while not run.unroller.finished:
                self._halt()  # Rows are stored as they come, since the env may be slow to close.
                self._take(timeout=_GATHER_SECONDS)
        with ending.attempt():
            run.monitor.update_counters(drained=run.unroller.finished)
        for observer in self._observers:
            with ending.attempt():
                observer.on_end(ending)

    @cached_property
    def _exchange_time(self) -> Every:
        """A short queue is emptied more often, so that it does not fill."""
        unroller = self._run.unroller
        ticks = unroller.stats().queue_capacity / unroller.num_envs
        queue_seconds = ticks * (unroller.options.step_interval or _SHORT_TICK_SECONDS)
        return Every(min(_EXCHANGE_SECONDS, queue_seconds / 4))

    def _pretrain(self) -> None:
        has_pretrained = False
        for _ in self._one_by_one(self._run.learner.pretrain()):
            has_pretrained = True
            self._attend_to_status()
        if has_pretrained and not self._run.control.is_stopping:
            for observer in self._observers:
                observer.on_pretrained()

    def _iterations_are_done(self) -> bool:
        return 0 < self._run.config.num_iterations <= self._run.counters.iterations

    def _can_learn(self) -> bool:
        ceiling, counters = self._run.config.max_updates_per_env_step, self._run.counters
        return self._run.learner.ready and (
            ceiling is None or counters.updates < ceiling * counters.env_steps
        )

    def _gather(self) -> None:
        missing = self._rows_per_iteration - self._unspent_rows
        must_wait = missing > 0 if self._rows_per_iteration else not self._can_learn()
        timeout = _GATHER_SECONDS if must_wait else None
        if self._takes_all:
            if must_wait or self._exchange_time.is_due():
                self._take(timeout=timeout)
        elif not self._rows_per_iteration:
            self._take(most=self._run.config.max_unroll_length * self._run.unroller.num_envs, timeout=timeout)
        elif must_wait:
            self._take(exactly=missing, timeout=timeout)

    def _take(self, exactly: int = 0, most: int = 0, timeout: float | None = None) -> None:
        run = self._run
        if len(rows := run.unroller.gather_unroll_results(exactly, most, timeout=timeout).rows):
            for observer in self._observers:
                with self._attempt():
                    observer.adapt_rows(rows)
            run.monitor.count(rows)
            self._unspent_rows += len(rows)
            self._may_send_weights = True
            for observer in self._observers:
                with self._attempt():
                    observer.on_rows(rows)
            with self._attempt():
                run.learner.add(rows)

    def _iterate(self) -> None:
        run = self._run
        if self._can_learn():
            self._learn()
        elif not self._rows_per_iteration or run.learner.is_on_policy:
            return  # Only a whole unroll of the warm-up counts without learning, as in ALF.
        run.counters.iterations += 1
        if self._may_send_weights or not self._takes_all:  # In between, a schedule has little to follow.
            self._follow_schedule()
        self._has_unsent_weights |= run.counters.iterations % run.config.unroll_parameter_update_period == 0
        self._send_weights_if_due()
        for observer in self._observers:
            observer.on_iteration()

    def _learn(self) -> None:
        run = self._run
        for metrics in self._one_by_one(run.learner.train(self._version)):
            run.counters.updates += 1
            for observer in self._observers:
                observer.on_update(metrics)
            self._attend_to_status(mid_iteration=True)

    def _one_by_one(self, updates: Iterator[Metrics]) -> Iterator[Metrics]:
        """Makes updates until the run is to stop. A signal may abandon one, but nothing in between."""
        while not self._run.control.is_stopping:
            with self._run.control.signals.updating(), without_denormals():
                metrics = next(updates, None)
            if metrics is None:
                return
            yield metrics

    def _follow_schedule(self) -> None:
        counters = self._run.counters
        progress = Progress(counters.env_steps, counters.updates, fraction_done(self._run.config, counters))
        self._run.agent.set_progress(counters.iterations, progress)

    def _send_weights_if_due(self) -> None:
        """Sends at most once for each step, since the policy acts no more often. A pause gets a few too."""
        if self._has_unsent_weights and self._may_send_weights:
            self._version = self._run.unroller.update_parameter(self._run.agent.policy)
            self._run.monitor.note_weights(self._version, self._run.agent)
            self._has_unsent_weights = self._may_send_weights = False

    def _attend_to_status(self, mid_iteration: bool = False) -> None:
        run = self._run
        if run.control.signals.suspend_wanted:
            with run.control.suspending():
                self._take()
                self._halt()
        if self._status_time.is_due():
            self._may_send_weights = True
            if mid_iteration and self._takes_all and self._exchange_time.is_due():
                self._take()
            if run.control.pause_wanted:
                run.monitor.forget_rates()
            run.monitor.update_counters()
            figures = run.monitor.figures()
            for observer in self._observers:
                observer.on_status(figures)
            run.control.announce()

    def _halt(self) -> None:
        for observer in self._observers:
            with self._attempt():
                observer.on_halt()
