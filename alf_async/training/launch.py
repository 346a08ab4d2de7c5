"""One launch of a run: it restores the learner, trains it on a session's plant, and sums the run up."""

import contextlib
import logging
from collections.abc import Sequence

import numpy as np
import torch

from alf_async.config.trainer_config import TrainerConfig
from alf_async.core.errors import AlfError
from alf_async.core.folders import from_start
from alf_async.core.imports import without_collecting
from alf_async.core.layout import Layout
from alf_async.core.seeds import seed_global_generators
from alf_async.core.shell import shell_line
from alf_async.runs.dead_runs import LIVE_STATES
from alf_async.runs.folder import RunFolder, new_root_dir, read_summary
from alf_async.training.agent.agent import Agent
from alf_async.training.conf_checks import with_place
from alf_async.training.core_split import CoreSplit
from alf_async.training.from_conf import RunConf, load_run_conf
from alf_async.training.learners.learner import Learner, make_learner, require_a_fit_device
from alf_async.training.monitor import Monitor
from alf_async.training.observer import LiveRun, Observer
from alf_async.training.observers.changes import unroll_settings
from alf_async.training.observers.idle_settings import IdleSettings
from alf_async.training.observers.lineup import line_up_observers
from alf_async.training.observers.storing import SummaryWriter
from alf_async.training.policy_conf import policy_conf
from alf_async.training.requirements import has_built_in_algorithm
from alf_async.training.run_state import RunState
from alf_async.training.session import Session
from alf_async.training.terminal.signals import Signals
from alf_async.training.trainer import Trainer
from alf_async.training.wording import closing_summary, closing_warnings, pace
from alf_async.unroll.group import UnrollerGroup
from alf_async.unroll.inference.slow_base import base_for_stored_rows
from alf_async.unroll.options import UnrollOptions
from alf_async.unroll.plant.actions import rest_action
from alf_async.unroll.policy.devices import find_device, place

_logger = logging.getLogger("alf_async")


def launch(
    conf: str,
    overrides: Sequence[str],
    root_dir: str | None,
    signals: Signals,
    observers: Sequence[Observer] = (),
) -> int:
    """Does the work of the train command, and returns its exit code."""
    with Session(signals) as session:
        run_conf = load_run_conf(conf, overrides)
        folder = session.take_folder(from_start(root_dir) if root_dir else new_root_dir(run_conf.conf.name))
        session.run(Launch(session, run_conf, folder, [*observers, IdleSettings()]))
    return session.exit_code


def restore_learner(
    run_conf: RunConf, state: RunState, layout: Layout, options: UnrollOptions, envs_per_unroller: int
) -> tuple[TrainerConfig, Agent, Learner, torch.device]:
    """Builds the learner and restores it, without a write to the folder. The config has its defaults."""
    config, counters = run_conf.trainer, state.counters
    device = find_device(config.device, "TrainerConfig.device")
    torch.manual_seed(counters.seed % 2**64)
    if config.random_seed is not None and not config.async_unroll:
        torch.backends.cudnn.deterministic = True  # Such a run is meant to repeat exactly.
    agent = run_conf.build_agent(layout, envs_per_unroller)
    config = agent.with_defaults(config)
    require_a_fit_device(agent, config, layout, device)
    place(agent, device)
    sources, base = envs_per_unroller * options.num_unrollers, base_for_stored_rows(options)
    learner = make_learner(agent, config, layout, sources, device, counters.seed, base)
    state.restore(agent, learner, layout, options)
    if not counters.updates:
        agent.start_around(rest_action(options.safe_action, layout.action_space))
    state.policy_conf = policy_conf(run_conf)
    state.refill_replay()
    return config, agent, learner, device


class Launch:
    """The session's work for `train`, and with an extra observer for `collect` and `check`."""

    def __init__(
        self, session: Session, run_conf: RunConf, folder: RunFolder, extra_observers: Sequence[Observer]
    ) -> None:
        self._session, self._run_conf, self._folder = session, run_conf, folder
        self._extra_observers, self._ending = extra_observers, session.ending
        self._summary = SummaryWriter(unroll_settings(run_conf))
        self._state: RunState | None = None
        self._trainer: Trainer | None = None
        self._is_resumed = False

    def drive(self) -> None:
        self._state = state = RunState(self._folder.path, self._run_conf.trainer)
        if not self._is_complete(state):
            self._train(state)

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
        """Marks a run as done that had taken all its steps, and died before it could say so."""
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
        observers = line_up_observers(
            self._session,
            self._run_conf,
            self._folder.path,
            spec,
            self._extra_observers,
            evaluation_seed=seeds[1],
            learner_cores=cores.learner,
            counters=counters,
        )
        observers.append(self._summary)
        for observer in observers:
            spec = observer.adapt_spec(spec)
        seed_global_generators(counters.seed)
        unroller = self._session.open_plant(spec, config.async_unroll, cores, self._import_for_optimizers)
        run = self._build_run(state, unroller)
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

    def _import_for_optimizers(self) -> None:
        """A process's first optimizer takes a second to import torch's compiler.

        The built-in algorithms are known to need one, so the time in which the unroller starts is used.
        """
        if has_built_in_algorithm(self._run_conf.trainer):
            with without_collecting():
                torch.optim.SGD([torch.zeros(1)])

    def _build_run(self, state: RunState, unroller: UnrollerGroup) -> LiveRun:
        counters, layout, options = state.counters, unroller.layout, unroller.options
        envs = unroller.num_envs // options.num_unrollers
        config, agent, learner, device = restore_learner(self._run_conf, state, layout, options, envs)
        monitor = Monitor(config, counters, unroller, learner)
        return LiveRun(
            config, self._session, counters, monitor, agent, learner, device, unroller, self._folder, state
        )

    def finish(self) -> None:
        if self._trainer:
            self._trainer.finish(self._ending)

    def report(self) -> None:
        failures, interruption = self._ending.failures, self._ending.interruption
        figures = self._summary.final_figures
        if (failures or interruption) and figures is None and self._state and not self._ending.was_refused:
            self._record_failed_start(self._state)
        self._ending.log_failures("The trainer", word_conf_error=with_place)
        headline = (
            f"Stopped by {interruption}." if interruption else "The run failed." if failures else "Done."
        )
        if figures:
            if (interruption or failures) and (figures["env_steps"] or figures.get("pretrained")):
                headline += f" To resume, use {shell_line('--root_dir', self._folder.path)}"
            lines = closing_summary(
                figures, self._ending.outcomes(), self._run_conf.is_real_time, self._is_resumed
            )
            _logger.info("%s\n%s\n  Folder   %s", headline, lines, self._folder.path)
            for warning in [] if interruption or failures else closing_warnings(figures):
                _logger.warning("%s", warning)
        elif interruption:
            _logger.info("%s", headline)

    def _record_failed_start(self, state: RunState) -> None:
        names = ("env_steps", "updates", "mean_return", "missed_ticks", "dropped_steps")
        with contextlib.suppress(AlfError):
            summary = {"replay_steps": 0, **read_summary(self._folder.path), **self._ending.status}
            self._folder.begin()
            self._folder.write_summary(summary | {name: getattr(state.counters, name) for name in names})
