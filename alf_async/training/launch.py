"""One launch of a run, from the conf to the exit code: it builds the parts, and says how it ended."""

import contextlib
import logging
from collections.abc import Callable, Sequence

import numpy as np
import torch
from rich.console import Console

from alf_async.core.errors import AlfError, ConfError
from alf_async.core.folders import from_start
from alf_async.core.imports import without_collecting
from alf_async.core.seeds import seed_global_generators
from alf_async.core.shell import shell_line
from alf_async.runs.dead_runs import LIVE_STATES
from alf_async.runs.folder import RunFolder, new_root_dir, open_holding, read_summary
from alf_async.training.conf_checks import with_place
from alf_async.training.control import Control
from alf_async.training.core_split import CoreSplit
from alf_async.training.ending import DONE, REFUSED, Ending
from alf_async.training.from_conf import RunConf, load_run_conf
from alf_async.training.learners.choosing import make_learner, require_a_fit_device
from alf_async.training.monitor import Monitor
from alf_async.training.observer import Observer, Run
from alf_async.training.observers.cameras import CameraWatch
from alf_async.training.observers.changes import SettingChanges, unroll_settings
from alf_async.training.observers.compiling import UpdateCompiler
from alf_async.training.observers.display import Display
from alf_async.training.observers.evaluation import SameEnvEvaluator, SeparateEvaluator
from alf_async.training.observers.events import EventWriter
from alf_async.training.observers.idle_settings import IdleSettings
from alf_async.training.observers.levels import LevelGrants
from alf_async.training.observers.recording import EpisodeRecording
from alf_async.training.observers.remote import RemoteControl
from alf_async.training.observers.self_play import SelfPlay
from alf_async.training.observers.storing import CheckpointSaver, ExperienceSaver, SummaryWriter
from alf_async.training.policy_conf import policy_conf
from alf_async.training.run_state import RunState
from alf_async.training.terminal.console import log_to_console
from alf_async.training.terminal.signals import Signals
from alf_async.training.trainer import Trainer
from alf_async.training.wording import closing_summary, closing_warnings, pace
from alf_async.unroll.group import UnrollerGroup
from alf_async.unroll.inference.slow_base import base_for_stored_rows
from alf_async.unroll.lifetime import ask_all_to_stop
from alf_async.unroll.plant.actions import rest_action
from alf_async.unroll.policy.devices import find_device
from alf_async.unroll.process.child_main import end_descendants
from alf_async.unroll.spec import UnrollSpec
from alf_async.unroll.start import start_async, start_sync

_logger = logging.getLogger("alf_async")


def launch(
    conf: str,
    overrides: Sequence[str],
    root_dir: str | None,
    signals: Signals,
    observers: Sequence[Observer] = (),
) -> int:
    console = log_to_console()
    try:
        run_conf = load_run_conf(conf, overrides)
        folder = RunFolder(from_start(root_dir) if root_dir else new_root_dir(run_conf.conf.name))
    except ConfError as error:
        _logger.error("%s", error)
        return REFUSED
    with contextlib.closing(folder):
        observers = [*observers, IdleSettings()]
        return Launch(run_conf, folder, signals, console, observers).run()


def _made_observer(make: Callable[[], object]) -> Observer:
    if not isinstance(observer := make(), Observer):
        raise ConfError(
            f"TrainerConfig.observers made {observer!r:.100}. Give subclasses of alf_async.Observer.",
            setting="TrainerConfig.observers",
        )
    return observer


class Launch:
    def __init__(
        self,
        run_conf: RunConf,
        folder: RunFolder,
        signals: Signals,
        console: Console,
        extra: Sequence[Observer],
    ) -> None:
        self._run_conf, self._folder, self._signals, self._console = run_conf, folder, signals, console
        self._extra_observers, self._ending = extra, Ending(signals)
        self._summary = SummaryWriter(unroll_settings(run_conf))
        self._state: RunState | None = None
        self._unroller: UnrollerGroup | None = None
        self._run: Run | None = None
        self._trainer: Trainer | None = None
        self._is_resumed = False

    def run(self) -> int:
        self._signals.on_stuck_update = self._end_without_the_learner
        with self._ending.attempt():
            self._state = state = RunState(self._folder.path, self._run_conf.trainer)
            if self._is_complete(state):
                return DONE
            self._train(state)
        return self._end()

    def _is_complete(self, state: RunState) -> bool:
        config, counters = self._run_conf.trainer, state.counters
        goals = {"num_env_steps": counters.env_steps, "num_iterations": counters.iterations}
        for setting, done in goals.items():
            if 0 < getattr(config, setting) <= done:
                path = self._folder.path
                self._conclude_a_killed_run(state)
                _logger.info("The run in %s is complete. To go on, raise TrainerConfig.%s.", path, setting)
                return True
        return False

    def _conclude_a_killed_run(self, state: RunState) -> None:
        """It had taken all its steps, and died before it could say so."""
        summary = read_summary(self._folder.path)
        if state.tell_of_lost_learning() or summary.get("status") not in ("dead", *LIVE_STATES):
            return
        totals = {name: getattr(state.counters, name) for name in ("env_steps", "updates", "mean_return")}
        self._folder.write_summary(summary | totals | {"status": "done", "cause": None})

    def _train(self, state: RunState) -> None:
        config, counters = self._run_conf.trainer, state.counters
        self._is_resumed = counters.env_steps > 0
        # Each launch has seeds of its own, so a resumed run does not meet its first episodes again.
        seeds = np.random.SeedSequence([counters.seed, counters.env_steps]).generate_state(2).tolist()
        cores = CoreSplit(config)
        state.add_to(self._run_conf)
        spec = self._run_conf.spec(counters.env_steps).with_options(seed=seeds[0], cores=cores.unrollers)
        spec = spec.with_options(explores=spec.options.base_policy is None)
        spec = spec.with_env_opener(open_holding, self._folder.env_lock)
        observers = self._observers(spec, seeds[1], cores.learner, counters.episodes)
        for observer in observers:
            spec = observer.adapt_spec(spec)
        self._folder.wait_for_old_envs(spec.options.step_timeout + 2 * spec.options.stop_timeout)
        seed_global_generators(counters.seed)
        unroller = self._open_unroller(spec, cores)
        self._run = run = self._build_run(state, unroller)
        self._ending.control = run.control
        self._trainer = trainer = Trainer(run)
        trainer.start(observers)
        learns = run.agent.learns
        doing = "Training" if learns else "Collecting"
        _logger.info(
            "%s %s in %s: %s, %s, %s.",
            f"Resuming at step {counters.env_steps:,}:" if self._is_resumed else doing,
            self._run_conf.conf.name,
            self._folder.path,
            "async" if config.async_unroll else "sync",
            pace(spec.options),
            f"learning on {run.device}" if learns else "learning nothing",
        )
        if unroller.fallback_reason:
            _logger.info("The policy acts through torch, not NumPy: %s", unroller.fallback_reason)
        trainer.train()

    def _observers(self, spec: UnrollSpec, seed: int, cores: list[int], episodes: int) -> list[Observer]:
        """In the order of their calls. Experience is first, so that no other's failure costs a row."""
        config, events = self._run_conf.trainer, EventWriter()
        observers: list[Observer] = [ExperienceSaver()] if config.save_experience else []
        observers += [Display(self._console), CameraWatch(), UpdateCompiler()]
        observers += [SelfPlay(config)] if config.self_play_pool else []
        if config.eval_on_same_env:
            observers.append(SameEnvEvaluator(events.write_evaluation))
        elif config.evaluate:
            observers.append(SeparateEvaluator(events.write_evaluation, spec, seed, cores))
        observers += [*map(_made_observer, config.observers), *self._extra_observers]
        if interval := config.record_interval:
            before = episodes // (spec.options.num_unrollers * spec.options.num_envs)
            folder = self._folder.path / "episodes"
            observers.append(
                EpisodeRecording(config, folder=folder, interval=interval, episodes_before=before)
            )
        return [
            *observers,
            SettingChanges(self._run_conf),
            CheckpointSaver(self._run_conf.conf, self._ending),
            *([] if spec.options.level_seeds is None else [LevelGrants(self._folder.path)]),
            events,
            RemoteControl(),
            self._summary,
        ]

    def _open_unroller(self, spec: UnrollSpec, cores: CoreSplit) -> UnrollerGroup:
        options = spec.options
        cores.limit_threads(options.is_real_time)
        self._signals.on_stop = ask_all_to_stop
        if options.nodes and not options.ray_address:  # a local Ray stays on the learner's cores
            cores.confine_learner(options.is_real_time)
        self._unroller = unroller = (start_async if self._run_conf.trainer.async_unroll else start_sync)(spec)
        self._ending.outcomes = unroller.outcomes
        # A process's first optimizer takes a second to import torch's compiler. The built-in algorithms are
        # known to need one, so that is done while the child starts.
        if getattr(self._run_conf.trainer.algorithm_ctor, "__module__", "").startswith(
            "alf_async.algorithms"
        ):
            with without_collecting():
                torch.optim.SGD([torch.zeros(1)])
        unroller.wait_until_open()
        cores.confine_learner(options.is_real_time)
        return unroller

    def _build_run(self, state: RunState, unroller: UnrollerGroup) -> Run:
        """Builds the learner and restores it, without a write to the folder."""
        config, counters, layout = self._run_conf.trainer, state.counters, unroller.layout
        device = find_device(config.device, "TrainerConfig.device")
        torch.manual_seed(counters.seed % 2**64)
        envs_per_unroller = unroller.num_envs // config.unroll.num_unrollers
        agent = self._run_conf.build_agent(layout, envs_per_unroller)
        config = agent.with_defaults(config)
        require_a_fit_device(agent, config, layout, device)
        agent.to(device)
        base = base_for_stored_rows(unroller.options)
        learner = make_learner(agent, config, layout, unroller.num_envs, device, counters.seed, base)
        state.restore(agent, learner, layout, unroller.options)
        if not counters.updates:
            agent.start_around(rest_action(unroller.options.safe_action, layout.action_space))
        state.policy_conf = policy_conf(self._run_conf)
        state.refill_replay()
        control, monitor = Control(unroller, self._signals), Monitor(config, counters, unroller, learner)
        return Run(
            config, control, counters, monitor, agent, learner, device, unroller, {}, self._folder, state
        )

    def _end_without_the_learner(self) -> int:
        _logger.warning("The update is stuck in native code, so the last checkpoint stays as it is.")
        self._ending.learner_is_stuck = True
        return self._end()

    def _end(self) -> int:
        if self._ending.failures:
            if self._unroller:
                self._unroller.abort()
            ask_all_to_stop(hurry=False)
        if self._trainer:
            self._trainer.finish(self._ending)
        for unroller in filter(None, [self._unroller, *(self._run.helpers.values() if self._run else [])]):
            with self._ending.attempt():
                unroller.close()
        if not self._run_conf.trainer.async_unroll:
            end_descendants()  # those that the env started in this process
        self._report()
        return self._ending.exit_code

    def _report(self) -> None:
        failures, received = self._ending.failures, self._ending.interruption
        figures = self._summary.final_figures
        if figures is None and self._state and not self._ending.was_refused:
            self._record_failed_start(self._state)
        for failure in failures:
            if isinstance(failure, AlfError):  # these say it all
                _logger.error("%s", with_place(failure) if isinstance(failure, ConfError) else failure)
            else:
                _logger.error("The trainer failed.", exc_info=failure)
        headline = f"Stopped by {received}." if received else "The run failed." if failures else "Done."
        if figures:
            if (received or failures) and (figures["env_steps"] or figures.get("pretrained")):
                headline += f" To resume, use {shell_line('--root_dir', self._folder.path)}"
            lines = closing_summary(
                figures, self._ending.outcomes(), self._run_conf.is_real_time, self._is_resumed
            )
            _logger.info("%s\n%s\n  Folder   %s", headline, lines, self._folder.path)
            for warning in [] if received or failures else closing_warnings(figures):
                _logger.warning("%s", warning)
        elif received:
            _logger.info("%s", headline)

    def _record_failed_start(self, state: RunState) -> None:
        names = ("env_steps", "updates", "mean_return", "missed_ticks", "dropped_steps")
        summary = {"replay_steps": 0, **read_summary(self._folder.path), **self._ending.status}
        with contextlib.suppress(AlfError):
            self._folder.begin()
            self._folder.write_summary(summary | {name: getattr(state.counters, name) for name in names})
