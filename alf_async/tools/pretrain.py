"""Pretrains a run's policy without its plant, into a folder from which `train` goes on."""

import contextlib
import importlib
import logging
from collections.abc import Sequence

import gymnasium as gym
from gymnasium.envs.registration import load_env_creator

from alf_async.algorithms.algorithm import Progress
from alf_async.algorithms.optimization import without_denormals
from alf_async.config.environment import EnvironmentConfig
from alf_async.core.description import PlantDescription
from alf_async.core.errors import ConfError
from alf_async.core.folders import from_start
from alf_async.core.seeds import seed_global_generators
from alf_async.core.shell import shell_line
from alf_async.core.spaces import in_order_of
from alf_async.runs.episodes import RecordedRun
from alf_async.runs.folder import RunFolder
from alf_async.training.conf_checks import with_place
from alf_async.training.core_split import CoreSplit
from alf_async.training.from_conf import RunConf, load_run_conf
from alf_async.training.launch import restore_learner
from alf_async.training.learners.learner import Learner
from alf_async.training.learners.prior_data import open_recordings
from alf_async.training.observer import Every
from alf_async.training.observers.changes import unroll_settings
from alf_async.training.run_state import RunState
from alf_async.training.session import Session
from alf_async.training.terminal.signals import Signals
from alf_async.unroll.build import bare_layout
from alf_async.unroll.plant.holding import has_hold_method

_LINE_SECONDS = 10

_logger = logging.getLogger("alf_async")


def pretrain(conf: str, overrides: Sequence[str], root_dir: str, signals: Signals) -> int:
    """Does the work of the pretrain command, and returns its exit code."""
    with Session(signals) as session:
        run_conf = load_run_conf(conf, overrides)
        if not run_conf.trainer.pretrain_updates:
            raise ConfError("Set TrainerConfig.prior_data, and TrainerConfig.pretrain_updates to 2000 or so.")
        session.run(Pretraining(session, signals, run_conf, session.take_folder(from_start(root_dir))))
    return session.exit_code


class Pretraining:
    """The session's work for `pretrain`."""

    def __init__(self, session: Session, signals: Signals, run_conf: RunConf, folder: RunFolder) -> None:
        self._ending, self._signals, self._run_conf, self._folder = session.ending, signals, run_conf, folder
        self._begun: tuple[RunState, Learner] | None = None

    def drive(self) -> None:
        run_conf, folder, config = self._run_conf, self._folder, self._run_conf.trainer
        state = RunState(folder.path, config)
        if state.counters.env_steps:
            raise ConfError(f"The run in {folder.path} has moved its plant. Pretrain in a new root_dir.")
        state.add_to(run_conf)
        plant, has_hold = _plant_without_opening(run_conf)
        options = run_conf.options()
        layout = bare_layout(options, plant.observation_space, plant.action_space, has_hold)
        seed_global_generators(state.counters.seed)
        CoreSplit(config).limit_threads(is_real_time=False)
        _, agent, learner, device = restore_learner(run_conf, state, layout, options, options.num_envs)
        agent.set_progress(0, Progress(env_steps=0, updates=0, fraction=0.0))

        self._signals.on_stop = lambda hurry: None  # From here on, a signal lets it save first.
        folder.begin(state.bytes_for_a_last_save(layout))
        run_conf.conf.save(folder.path)
        self._begun = state, learner
        _logger.info("Pretraining %s in %s, on %s.", run_conf.conf.name, folder.path, device)
        lines, checkpoints = Every(_LINE_SECONDS), Every(config.checkpoint_interval)
        with without_denormals():
            for _ in learner.pretrain():
                if self._signals.received:
                    return
                if lines.is_due():
                    done = f"{learner.figures()['pretrained']:,} of {config.pretrain_updates:,}"
                    _logger.info("pretraining %s updates", done, extra={"is_progress": True})
                if checkpoints.is_due():
                    state.save()

    def finish(self) -> None:
        if self._begun and self._ending.learner_can_be_saved:
            self._folder.release_reserve()
            self._begun[0].save()
            self._begun[0].checkpoints.wait()

    def report(self) -> None:
        ending = self._ending
        ending.log_failures("Pretraining", word_conf_error=with_place)
        if not self._begun:
            return
        figures = (
            dict.fromkeys(("env_steps", "updates", "episodes", "replay_steps"), 0) | self._begun[1].figures()
        )
        self._folder.write_summary(
            ending.status | figures | {"unroll_settings": unroll_settings(self._run_conf)}
        )
        if ending.interruption:
            _logger.info("Stopped by %s. The same command goes on from here.", ending.interruption)
        elif not ending.failures:
            folder = shell_line("--root_dir", self._folder.path)
            _logger.info(
                "Done. To try it, use play with %s. With the same conf, train goes on from it.", folder
            )


def _plant_without_opening(run_conf: RunConf) -> tuple[PlantDescription, bool]:
    """Returns the spaces, and whether the plant has a hold_action."""
    environment = run_conf.environment
    has_hold = environment.unroll.hold_action is not None
    if (env := environment.open_unconnected()) is not None:
        plant, has_hold = PlantDescription.of(env), has_hold or has_hold_method(env)
    else:
        plant, has_hold = _recorded_plant(run_conf), has_hold or _class_has_hold(environment)
    if stored := run_conf.stored_plant:
        seen = in_order_of(stored.observation_space, plant.observation_space)
        plant = PlantDescription(seen, in_order_of(stored.action_space, plant.action_space))
    return plant, has_hold


def _recorded_plant(run_conf: RunConf) -> PlantDescription:
    for recording in open_recordings(run_conf.trainer).values():
        if isinstance(recording, RecordedRun):
            return PlantDescription.of(recording.layout)
        if plant := getattr(recording, "plant", None):
            return plant
    if run_conf.stored_plant:
        return run_conf.stored_plant
    raise ConfError(
        "This prior_data does not say what the env's spaces are. Give the env_factory a parameter `connect`, "
        "with which False builds the env and leaves the plant alone. Or pretrain with the train command.",
        setting="TrainerConfig.prior_data",
    )


def _class_has_hold(environment: EnvironmentConfig) -> bool:
    makers = [environment.env_factory, *environment.wrappers]
    module, _, name = (environment.env_name or "").rpartition(":")
    with contextlib.suppress(ImportError, gym.error.Error):  # The env need not be installed on this machine.
        if module:
            importlib.import_module(module)
        entry_point = gym.spec(name).entry_point
        makers.append(load_env_creator(entry_point) if isinstance(entry_point, str) else entry_point)
    return any(callable(getattr(maker, "hold_action", None)) for maker in makers)
