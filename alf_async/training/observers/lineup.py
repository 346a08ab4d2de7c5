"""Decides which observers a run has, and in which order they are called."""

from collections.abc import Callable, Sequence
from pathlib import Path

from alf_async.core.errors import ConfError
from alf_async.runs.counters import Counters
from alf_async.training.from_conf import RunConf
from alf_async.training.observer import Observer
from alf_async.training.observers.cameras import CameraWatch
from alf_async.training.observers.changes import SettingChanges
from alf_async.training.observers.compiling import UpdateCompiler
from alf_async.training.observers.display import Display
from alf_async.training.observers.evaluation import SameEnvEvaluator, SeparateEvaluator
from alf_async.training.observers.events import EventWriter
from alf_async.training.observers.floor import FloorWatch
from alf_async.training.observers.levels import LevelGrants
from alf_async.training.observers.marks import Marking
from alf_async.training.observers.motors import MotorWatch
from alf_async.training.observers.progress import ProgressKeeper
from alf_async.training.observers.recording import EpisodeRecording
from alf_async.training.observers.remote import RemoteControl
from alf_async.training.observers.safeguards import SafeguardWatch
from alf_async.training.observers.self_play import SelfPlay
from alf_async.training.observers.storing import CheckpointSaver, ExperienceSaver
from alf_async.training.observers.upsets import UpsetWatch
from alf_async.training.session import Session
from alf_async.unroll.spec import UnrollSpec


def line_up_observers(
    session: Session,
    run_conf: RunConf,
    root_dir: Path,
    spec: UnrollSpec,
    extra: Sequence[Observer],
    *,
    evaluation_seed: int,
    learner_cores: list[int],
    counters: Counters,
) -> list[Observer]:
    """Experience is stored first, so that no other observer's failure costs a row."""
    config, events = run_conf.trainer, EventWriter()
    observers: list[Observer] = [ExperienceSaver()] if config.save_experience else []
    observers += [
        Display(session.console),
        CameraWatch(),
        MotorWatch(),
        UpdateCompiler(),
        SafeguardWatch(counters),
        UpsetWatch(),
    ]
    keeper = ProgressKeeper()
    floor = FloorWatch(keeper.on_rollback)
    observers += [keeper, floor]  # The keeper ends before the last evaluation and the last checkpoint.
    observers += [SelfPlay(config)] if config.self_play_pool else []
    if config.eval_on_same_env:
        observers.append(SameEnvEvaluator(events.write_evaluation))
    elif config.evaluate:
        observers.append(SeparateEvaluator(events.write_evaluation, spec, evaluation_seed, learner_cores))
    observers += [*map(_made_observer, config.observers), *extra]
    if interval := config.record_interval:
        of_each_env = counters.episodes // (spec.options.num_unrollers * spec.options.num_envs)
        folder = root_dir / "episodes"
        observers.append(
            EpisodeRecording(config, folder=folder, interval=interval, episodes_before=of_each_env)
        )
    return [
        *observers,
        marking := Marking(extra),
        SettingChanges(run_conf),
        CheckpointSaver(run_conf.conf, session.ending),
        *([] if spec.options.level_seeds is None else [LevelGrants(root_dir)]),
        events,
        RemoteControl([keeper.on_rollback, floor.on_rollback], marking),
    ]


def _made_observer(make: Callable[[], object]) -> Observer:
    if not isinstance(observer := make(), Observer):
        raise ConfError(
            f"TrainerConfig.observers made {observer!r:.100}. Give subclasses of alf_async.Observer.",
            setting="TrainerConfig.observers",
        )
    return observer
