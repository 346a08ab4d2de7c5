"""One launch of a run, from the conf to the exit code."""

import contextlib
import importlib
import logging
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Console

from alf_async.core.errors import AlfError, ConfError
from alf_async.core.seeds import seed_global_generators
from alf_async.realtime.child_main import end_descendants
from alf_async.recording.wrappers import open_recorded
from alf_async.storage.run_folder import RunFolder, new_root_dir, open_holding, read_summary
from alf_async.training.compiling import compiled_updates
from alf_async.training.conf_checks import located
from alf_async.training.core_split import CoreSplit
from alf_async.training.display import ConsoleLog, closing_summary, closing_warnings
from alf_async.training.ending import DONE, REFUSED, Ending
from alf_async.training.evaluator import Evaluator, SameEnvEvaluator, SeparateEvaluator
from alf_async.training.from_conf import RunConf, load_run_conf
from alf_async.training.recording import recording_in_training
from alf_async.training.run_state import RunState
from alf_async.training.signals import Signals
from alf_async.training.trainer import Trainer
from alf_async.unroll.async_unroller import AsyncUnroller
from alf_async.unroll.lifetime import ask_all_to_stop
from alf_async.unroll.sync_unroller import SyncUnroller
from alf_async.unroll.unroller import Unroller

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


class _OverlappingUnroller(AsyncUnroller):
    """The first optimizer takes a second to import torch's compiler. That is done while the child starts."""

    def _finish_start(self) -> None:
        importlib.import_module("torch._dynamo")
        super()._finish_start()


class Launch:
    def __init__(self, run_conf: RunConf, folder: RunFolder, signals: Signals, console: Console) -> None:
        self._run_conf, self._folder, self._signals, self._console = run_conf, folder, signals, console
        self._state: RunState | None = None
        self._trainer: Trainer | None = None
        self._unrollers: list[Unroller] = []  # training's, then any evaluator's
        self._helpers = contextlib.ExitStack()
        self._ending = Ending(signals)

    def run(self) -> int:
        self._signals.on_stuck_update = self._end_without_the_learner
        with self._ending.attempt():
            self._state = RunState(self._folder.path, self._run_conf.trainer)
            if self._is_complete(self._state):
                return DONE
            self._trainer = self._start(self._state)
            self._trainer.run()
        return self._end()

    def _end(self) -> int:
        ask_all_to_stop(hurry=False)
        self._helpers.close()
        figures = self._trainer.finish(self._ending) if self._trainer else None
        for unroller in self._unrollers:
            with self._ending.attempt():
                unroller.close()
        if not self._run_conf.trainer.async_unroll:
            end_descendants()  # those that the env started in this process
        return self._report(figures)

    def _end_without_the_learner(self) -> None:
        _logger.warning("The update is stuck in native code, so the last checkpoint stays as it is.")
        self._ending.learner_is_stuck = True
        self._end()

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
        if config.evaluate and not config.eval_on_same_env and self._run_conf.is_real_time:
            _logger.warning(
                "Evaluation opens a second env and steps it unpaced, also during a pause. If there is "
                "only one plant, stop now and set TrainerConfig.eval_on_same_env = True."
            )
        cores = CoreSplit(config)
        # Each launch has seeds of its own, so a resumed run does not meet its first episodes again.
        seed, evaluation_seed = np.random.SeedSequence([counters.seed, counters.env_steps]).generate_state(2)
        arguments = self._run_conf.unroller_arguments(counters.env_steps)
        arguments["env_factory"] = partial(open_holding, self._folder.env_lock, arguments["env_factory"])
        recording = recording_in_training(self._run_conf, self._folder.path, counters.episodes)
        self._folder.wait_for_old_envs(config.unroll_step_timeout + 2 * config.unroll_stop_timeout)
        seed_global_generators(counters.seed)
        cores.limit_threads()

        self._signals.on_stop = ask_all_to_stop
        kind = _OverlappingUnroller if config.async_unroll else SyncUnroller
        arguments.update(seed=int(seed), cores=cores.unrollers)
        training = arguments.copy()  # an evaluator's env is not recorded
        if recording:
            training["env_factory"] = partial(open_recorded, recording, arguments["env_factory"])
        if config.unroll_nodes and not config.unroll_ray_address:  # a local Ray stays on the learner's cores
            cores.confine_learner(self._run_conf.is_real_time)
        unroller = kind(**training)
        self._unrollers.append(unroller)
        cores.confine_learner(self._run_conf.is_real_time)
        evaluator: Evaluator | None = None
        if config.eval_on_same_env:
            evaluator = SameEnvEvaluator(unroller, config.num_eval_episodes)
        elif config.evaluate and not self._signals.received:
            arguments["seed"] = int(evaluation_seed)
            evaluator = SeparateEvaluator(arguments, config.num_eval_episodes, cores.learner)
            self._unrollers.append(evaluator.unroller)
        trainer = Trainer(
            self._run_conf, self._folder, state, unroller, evaluator, self._signals, self._console
        )
        if updates := compiled_updates(config, trainer.agent.algorithm, self._run_conf.is_real_time):
            trainer.update_listeners.append(updates.advance)
            self._helpers.callback(updates.close)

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
        failures, received = self._ending.failures, self._signals.received
        if figures is None and self._state and not self._ending.was_refused:
            self._record_failed_start(self._state)
        for failure in failures:
            if isinstance(failure, AlfError):  # these say it all
                _logger.error("%s", located(failure) if isinstance(failure, ConfError) else failure)
            else:
                _logger.error("The trainer failed.", exc_info=failure)
        headline = f"Stopped by {received.name}." if received else "The run failed." if failures else "Done."
        if figures:
            if (received or failures) and figures["env_steps"]:
                headline += f" To resume, use --root_dir {self._folder.path}"
            _logger.info("%s\n%s\n  Folder   %s", headline, closing_summary(figures), self._folder.path)
            for warning in [] if received or failures else closing_warnings(figures):
                _logger.warning("%s", warning)
        elif received:
            _logger.info("%s", headline)
        return self._ending.exit_code

    def _record_failed_start(self, state: RunState) -> None:
        names = ("env_steps", "updates", "mean_return", "missed_ticks", "dropped_steps")
        summary = {"replay_steps": 0, **read_summary(self._folder.path), **self._ending.status}
        with contextlib.suppress(AlfError):
            self._folder.begin()
            self._folder.write_summary(summary | {name: getattr(state.counters, name) for name in names})
