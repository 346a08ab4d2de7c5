"""Records a controller, or a person, as a run that has no learner."""

import dataclasses
import logging
import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from alf_async.algorithms.algorithm import OffPolicyAlgorithm, Task
from alf_async.config.trainer_config import (
    CameraSettings,
    Evaluating,
    Gathering,
    HeadStart,
    Learning,
    TrainerConfig,
)
from alf_async.core.folders import from_start
from alf_async.core.layout import Rows, join_rows
from alf_async.core.nest import Nest
from alf_async.core.shell import conf_param
from alf_async.core.steps import AlgStep, StepType, TimeStep
from alf_async.core.transitions import NO_ROW, PredecessorFinder
from alf_async.runs.episodes import RecordedRun, grouped, with_idle
from alf_async.runs.experience import StoredExperience
from alf_async.runs.folder import read_summary
from alf_async.training.disk import ExperienceStore
from alf_async.training.ending import REFUSED, Ending
from alf_async.training.from_conf import load_run_conf
from alf_async.training.launch import Launch
from alf_async.training.monitor import Figures
from alf_async.training.observer import Observer
from alf_async.training.session import Session
from alf_async.training.terminal.signals import Signals
from alf_async.unroll.options import Inference
from alf_async.unroll.plant.base_actions import CalmBase
from alf_async.unroll.policy.policy import Policy
from alf_async.unroll.spec import UnrollSpec

_FREE_RUNNING_STEPS = 64  # This many are gathered at a time.

_logger = logging.getLogger("alf_async")


class _NoPolicy(Policy):
    traceable = True

    def rollout_step(self, time_step: TimeStep, state: Nest) -> AlgStep:
        return AlgStep(())


class _NoAlgorithm(OffPolicyAlgorithm):
    learns = False

    def __init__(self, task: Task) -> None:
        super().__init__()
        self.policy = _NoPolicy()

    def make_optimizers(self) -> dict[str, torch.optim.Optimizer]:
        return {}


def without_learning(config: TrainerConfig) -> TrainerConfig:
    """Whatever the conf says of learning is put aside, so that one conf serves to collect and to train."""
    groups = (Gathering, Learning, CameraSettings, HeadStart, Evaluating)
    changes = {field.name: field.default for group in groups for field in dataclasses.fields(group)}
    changes |= {"async_unroll": config.async_unroll, "max_unroll_length": _FREE_RUNNING_STEPS}
    changes |= {"algorithm_ctor": _NoAlgorithm, "data_transformer_ctor": None, "num_iterations": 0}
    changes |= {"initial_collect_steps": 10**18, "replay_buffer_length": 4, "device": "cpu"}
    changes |= {"compile_updates": False, "save_experience": False, "residual_scale": 0}
    return dataclasses.replace(config, **changes)  # type: ignore[arg-type]


@dataclasses.dataclass
class Collector(Observer):
    """Stores the rows, or with a condition only the whole episodes that meet it."""

    num_episodes: int | None = None  # This many are to be kept, with those that the folder has.
    success_key: str | None = None
    min_return: float | None = None

    def __post_init__(self) -> None:
        self._is_choosy = self.success_key is not None or self.min_return is not None
        # Each source's episode waits here until its end shows whether it is kept.
        self._waiting: defaultdict[int, list[Rows]] = defaultdict(list)
        self._discarded: dict[int, list[Rows]] = {}  # each source's last, for which a mark may yet come
        self._finder, self.kept = PredecessorFinder(), 0
        self._has_guidance = self._has_warned = False

    def count_kept(self, folder: Path) -> None:
        """Counts the episodes and steps that are on the disk."""
        self._transitions, self._steps, self.kept = StoredExperience(folder).count_transitions(), 0, 0
        if self._transitions:
            episodes = RecordedRun(folder).episodes()
            self._steps, self.kept = int(episodes["steps"].sum()), int(episodes["whole"].sum())

    @property
    def is_complete(self) -> bool:
        return self.kept >= (self.num_episodes or math.inf)

    def adapt_spec(self, spec: UnrollSpec) -> UnrollSpec:
        options = spec.options
        self._has_guidance = self._has_base = options.base_policy is not None
        if not self._has_guidance:
            spec = spec.with_options(base_policy=CalmBase(), **vars(Inference()))
        if self.success_key:
            spec = spec.with_options(info_keys={**options.info_shapes, self.success_key: ()})
        if (
            self.num_episodes
            and not (self._is_choosy or self.is_complete)
            and options.num_envs == options.num_unrollers == 1
        ):
            # With this, no reset follows the last episode.
            spec = spec.with_options(max_episodes=self.num_episodes - self.kept)
        return dataclasses.replace(spec, policy_factory=_NoPolicy)

    def on_start(self) -> None:
        if not self._has_guidance:
            unroller = self.run.unroller
            sent = "the action nearest to 0" if unroller.options.safe_action is None else "its safe_action"
            fate = "is held where it stands" if unroller.layout.has_hold else f"is sent {sent}"
            _logger.warning(
                "There is no base_policy, so while no person takes over the env %s. Those steps are kept, "
                "but not imitated.",
                fate,
            )
        self._writer = ExperienceStore(self.run, self.run.state.experience)

    def on_rows(self, rows: Rows) -> None:
        self._has_guidance |= bool(rows["intervened"].any())
        ends = np.flatnonzero(rows["step_type"] == StepType.LAST) + 1
        for part in np.split(rows, ends):
            if len(part) and not self.is_complete:
                self._take(part)
        if self.is_complete:
            self.run.control.stop()

    def _take(self, rows: Rows) -> None:
        """Only the last of the rows may end an episode."""
        if not self._is_choosy:
            self._store(rows)
        for source, places in grouped(rows["source"]) if self._is_choosy else ():
            own = rows.take(places)
            if len(firsts := np.flatnonzero(own["step_type"] == StepType.FIRST)):
                own, self._waiting[source] = own[firsts[-1] :], []  # What came before was cut short.
            self._waiting[source].append(own)
        if (last := rows[-1])["step_type"] == StepType.LAST:
            episode, is_kept = self._waiting.pop(int(last["source"]), []), self._is_good(last)
            if is_kept and episode:
                self._store(join_rows(episode))
            self._discarded[int(last["source"])] = [] if is_kept else episode
            self.kept += is_kept
            verdict = f"kept, which makes {self.kept:,}" if is_kept else "discarded"
            length = f"{last['episode_length']:,}"
            _logger.info("Return %.6g in %s steps: %s.", last["episode_return"], length, verdict)

    def on_mark(self, row: Rows) -> None:
        """A success that is marked in a pause, or just after the episode's end, is kept after all."""
        for held in (self._waiting, self._discarded):
            episode = held.get(source := row["source"].item())
            if episode and row["mark"].item() > 0 and episode[-1]["time"][-1] == row["time"].item():
                last = (rows := join_rows(held.pop(source)))[-1:]
                for name in ("mark", "reward", "episode_return", "discount"):
                    last[name] = row[name]
                last["step_type"] = StepType.LAST
                if self._is_good(last[0]) and not self.is_complete:
                    self._store(rows)
                    self._writer.flush()
                    self.kept += 1
                    _logger.info("That episode is kept after all, which makes %s.", f"{self.kept:,}")
                if self.is_complete:
                    self.run.control.stop()

    def _is_good(self, last: Any) -> bool:
        success = (last["mark"] or last[f"env_info/{self.success_key}"]) if self.success_key else 1
        if np.isnan(success) and not self._has_warned:
            self._has_warned = True
            _logger.warning(
                "This episode has no mark, and its last `info` has no %r, so it counts as a failure. If the "
                "env uses another key, stop now and give --success_key.",
                self.success_key,
            )
        return bool(success > 0 and (self.min_return is None or last["episode_return"] >= self.min_return))

    def _store(self, rows: Rows) -> None:
        self._writer.add(with_idle(rows, not self._has_base), self._transitions)
        self._transitions += int(np.count_nonzero(self._finder.find(rows) != NO_ROW))

    def on_status(self, figures: Figures) -> None:
        waiting = sum(len(rows) for episode in self._waiting.values() for rows in episode)
        self._writer.flush_and_check(figures, waiting)

    def on_halt(self) -> None:
        self._writer.flush()

    def on_end(self, ending: Ending) -> None:
        self._writer.close()
        if self._finder.count and not self._has_guidance:
            _logger.warning(
                "Nobody took over. When someone does, the env must return info['intervene_action'], or "
                "info['is_intervention'] with info['teleop_action']."
            )

    def describe(self, folder: Path) -> str:
        self.count_kept(folder)
        if not self._steps:
            return f"Nothing is kept in {folder}."
        return (
            f"{folder} holds {self._steps:,} steps, with {self.kept:,} whole episodes. To learn from "
            f"them: {conf_param('TrainerConfig.prior_data', str(folder))}"
        )


def collect(
    conf: str, overrides: Sequence[str], root_dir: str, collector: Collector, signals: Signals
) -> int:
    """Does the work of the collect command, and returns its exit code."""
    with Session(signals) as session:
        run_conf = load_run_conf(conf, overrides, without_learning)
        folder = session.take_folder(from_start(root_dir))
        collector.count_kept(folder.path)
        if collector.num_episodes:
            run_conf.trainer = dataclasses.replace(run_conf.trainer, num_env_steps=0)
        if not (collector.is_complete and read_summary(folder.path).get("is_collection")):
            session.run(Launch(session, run_conf, folder, [collector]))
    if session.exit_code != REFUSED:
        _logger.info("%s", collector.describe(folder.path))
    return session.exit_code
