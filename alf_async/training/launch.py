"""One launch of a run, from the conf to the exit code."""

import contextlib
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Console

from alf_async.core.errors import AlfError, ConfError, StoppedEarly
from alf_async.storage.run_folder import RunFolder, new_root_dir, read_summary
from alf_async.training.core_split import CoreSplit
from alf_async.training.display import ConsoleLog, closing_summary
from alf_async.training.evaluator import Evaluator, SameEnvEvaluator, SeparateEvaluator
from alf_async.training.from_conf import RunConf, load_run_conf
from alf_async.training.run_state import RunState
from alf_async.training.signals import Signals, UpdateAbandoned
from alf_async.training.trainer import Trainer, describe_ending
from alf_async.unroll.async_unroller import AsyncUnroller
from alf_async.unroll.sync_unroller import SyncUnroller
from alf_async.unroll.unroller import open_unrollers

DONE, FAILED, REFUSED = 0, 1, 2

_logger = logging.getLogger("alf_async")


def launch(conf: str, overrides: Sequence[str], root_dir: str | None, signals: Signals) -> int:
    console = log_to_console()
    try:
        run_conf = load_run_conf(conf, overrides)
        folder = RunFolder(Path(root_dir).expanduser() if root_dir else new_root_dir(run_conf.conf.name))
    except ConfError as error:
        _logger.error("%s", error)
        return REFUSED
    with contextlib.closing(folder):
        return Launch(run_conf, folder, signals, console).run()


def log_to_console() -> Console:
    handler = ConsoleLog()
    logging.basicConfig(level=logging.INFO, handlers=[handler], format="%(message)s", force=True)
    logging.captureWarnings(True)
    return handler.console


class Launch:
    def __init__(self, run_conf: RunConf, folder: RunFolder, signals: Signals, console: Console) -> None:
        self._run_conf, self._folder, self._signals, self._console = run_conf, folder, signals, console
        self._state: RunState | None = None
        self._trainer: Trainer | None = None
        self._failures: list[BaseException] = []

    def run(self) -> int:
        try:
            self._state = RunState(self._folder.path, self._run_conf.trainer)
            if self._is_complete(self._state):
                return DONE
            self._trainer = self._start(self._state)
            self._trainer.run()
        except BaseException as error:
            if not (self._signals.received and isinstance(error, UpdateAbandoned | StoppedEarly)):
                self._failures.append(error)
        ask_all_to_stop(hurry=False)
        figures = self._trainer.finish(self._failures) if self._trainer else None
        for unroller in open_unrollers.copy():
            try:
                unroller.close()
            except AlfError as error:
                self._failures.append(error)
        return self._report(figures)

    def _is_complete(self, state: RunState) -> bool:
        config, counters = self._run_conf.trainer, state.counters
        goals = {"num_env_steps": counters.env_steps, "num_iterations": counters.iterations}
        for setting, done in goals.items():
            if 0 < getattr(config, setting) <= done:
                path = self._folder.path
                _logger.info("The run in %s is complete. To go on, raise TrainerConfig.%s.", path, setting)
                return True
        return False

    def _start(self, state: RunState) -> Trainer:
        config, counters = self._run_conf.trainer, state.counters
        cores = CoreSplit(config)
        # Each launch has seeds of its own, so a resumed run does not meet its first episodes again.
        seed, evaluation_seed = np.random.SeedSequence([counters.seed, counters.env_steps]).generate_state(2)
        arguments = self._run_conf.unroller_arguments(counters.env_steps)
        cores.limit_learner(self._run_conf.is_real_time)

        self._signals.on_stop = ask_all_to_stop
        kind = AsyncUnroller if config.async_unroll else SyncUnroller
        arguments.update(seed=int(seed), cores=cores.unrollers)
        unroller = kind(**arguments)
        evaluator: Evaluator | None = None
        if config.eval_on_same_env:
            evaluator = SameEnvEvaluator(unroller, config.num_eval_episodes)
        elif config.evaluate and not self._signals.received:
            arguments["seed"] = int(evaluation_seed)
            evaluator = SeparateEvaluator(arguments, config.num_eval_episodes, cores.learner)
        trainer = Trainer(
            self._run_conf, self._folder, state, unroller, evaluator, self._signals, self._console
        )

        interval = config.unroll_step_interval
        _logger.info(
            "%s %s in %s: %s, %s, learning on %s.",
            f"Resuming at step {counters.env_steps:,}:" if counters.env_steps else "Training",
            self._run_conf.conf.name,
            self._folder.path,
            "async" if config.async_unroll else "sync",
            f"{1 / interval:,.6g} Hz" if interval else "unpaced",
            trainer.device,
        )
        if unroller.fallback_reason:
            _logger.info("The policy acts through torch, not NumPy: %s", unroller.fallback_reason)
        return trainer

    def _report(self, figures: dict[str, Any] | None) -> int:
        failures, received = self._failures, self._signals.received
        refused = bool(failures) and isinstance(failures[0], ConfError)
        if figures is None and self._state and not refused:
            self._record_failed_start(self._state)
        for failure in failures:
            # Our own errors say it all. Any other is a bug, in an algorithm or here, and needs its traceback.
            explained = isinstance(failure, AlfError)
            _logger.error(
                "%s", failure if explained else "The trainer failed.", exc_info=None if explained else failure
            )
        ending = f"Stopped by {received.name}" if received else "The run failed" if failures else "Done"
        if figures:
            advice = f" To resume, use --root_dir {self._folder.path}" if received or failures else ""
            _logger.info(
                "%s.%s\n%s\n  Folder   %s", ending, advice, closing_summary(figures), self._folder.path
            )
        elif received:
            _logger.info("%s.", ending)
        return 128 + received if received else REFUSED if refused else FAILED if failures else DONE

    def _record_failed_start(self, state: RunState) -> None:
        counters = state.counters
        status, cause = describe_ending(self._signals, self._failures)
        names = ("env_steps", "updates", "mean_return", "missed_ticks", "dropped_steps")
        summary = {"replay_steps": 0, **read_summary(self._folder.path), "status": status, "cause": cause}
        with contextlib.suppress(AlfError):
            self._folder.begin()
            self._folder.write_summary(summary | {name: getattr(counters, name) for name in names})


def ask_all_to_stop(hurry: bool) -> None:
    for unroller in open_unrollers:
        unroller.ask_to_stop(hurry)
