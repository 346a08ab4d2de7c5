"""What goes into a checkpoint, and how a run resumes from its folder."""

import dataclasses
import logging
import random
import secrets
from pathlib import Path
from typing import Any

import numpy as np
import torch

from alf_async.config.trainer_config import TrainerConfig
from alf_async.core.description import PlantDescription, distinct_intervals, is_same_rate, tell_of_rate
from alf_async.core.errors import ConfError, WeightsError
from alf_async.core.layout import Layout
from alf_async.core.nest import leaves_with_paths, path_name
from alf_async.core.safeguards import read_info_limits
from alf_async.core.spaces import describe_spaces
from alf_async.core.steps import StepType
from alf_async.runs.checkpoints import Checkpoints, encode_spaces
from alf_async.runs.counters import Counters
from alf_async.runs.saved_run import SavedRun
from alf_async.runs.trained_limits import KeptLimits, TrainedLimits
from alf_async.runs.trust import Trust
from alf_async.training.agent.agent import Agent
from alf_async.training.agent.own_parts import own_parts
from alf_async.training.agent.saved_policy import (
    TRAINED_RUNS,
    TrainedBase,
    load_weights,
    policies_of,
    read_trained_runs,
    require_same,
)
from alf_async.training.agent.transfer import Transfer
from alf_async.training.algorithm_defaults import is_learning
from alf_async.training.base_fingerprint import base_fingerprint
from alf_async.training.credit import credited_return
from alf_async.training.from_conf import RunConf
from alf_async.training.learners.learner import Learner
from alf_async.training.learners.outliers import is_wild
from alf_async.training.learners.relabeling import Relabeler
from alf_async.unroll.inference.slow_base import base_for_stored_rows
from alf_async.unroll.options import UnrollOptions

_INIT_FROM = "TrainerConfig.init_from"
_UNWRITTEN_ROWS = 64
_RESUME_FIX = "Use the conf that is saved there, or a new root_dir."
_RESTORE_CHUNK_BYTES = 16_000_000

_logger = logging.getLogger("alf_async")


class RunState:
    """Reads what a folder holds of a run. Nothing is written before `save`."""

    def __init__(self, root_dir: Path, config: TrainerConfig) -> None:
        self._root_dir, self._config = root_dir, config
        self.checkpoints = Checkpoints(root_dir, config.num_checkpoints)
        stored = self.checkpoints.read_newest() or {}
        self._saved = saved = SavedRun(root_dir, checkpoint=stored)
        self.experience = saved.experience
        self.policy_conf: str | None = None  # The checkpoints hold it.
        self._stored_runs = {key: stored.get(key) for key in TRAINED_RUNS.values()}
        self._trained_runs: dict[str, TrainedBase] = {}
        self._has_head_start: bool = stored.get("has_head_start", False)
        self._transfer = transfer = self._read_transfer(stored)
        self.has_checkpoint = bool(saved.checkpoint)
        self._step_intervals = saved.step_intervals_of(self.experience)
        self._plant = self._stored_plant()
        self._stored_terms = stored.get("limits"), stored.get("base_fingerprint")
        # Those of `init_from` hold in every launch, although only the first reads that run.
        kept = stored.get("init_from_limits")
        self._init_from_limits = transfer.limits if transfer else kept and TrainedLimits.read(kept)
        self._learned_for_base = (transfer.run if transfer else saved).base_fingerprint
        self.base_fingerprint: str | None = None
        self._summary = saved.summary
        self.counters = self._recover_counters()

    def _read_transfer(self, stored: dict[str, Any]) -> Transfer | None:
        """Only a new run needs the run that `init_from` names."""
        config, root_dir = self._config, self._root_dir
        if stored and self._saved.is_collection == is_learning(config):
            raise ConfError(
                f"{root_dir} holds a collection. Train in a new root_dir, and name this one as prior_data."
                if is_learning(config)
                else f"{root_dir} holds a run that learns. Collect into a new root_dir."
            )
        self._began_from: Any = stored.get("init_from")
        if config.init_from is None or config.init_from == self._began_from:
            return None
        if stored and (self.experience.paths or stored["counters"]["transitions"]):
            raise ConfError(
                f"{root_dir} holds a run that did not begin from {config.init_from}. Use a new root_dir, or "
                "unset TrainerConfig.init_from to resume that run.",
                setting=_INIT_FROM,
            )
        self._began_from = config.init_from
        self._saved.checkpoint = {}  # If it has one, that never moved the plant.
        return Transfer(config.init_from, Trust(config.unroll.trusted_runs))

    def _stored_plant(self) -> PlantDescription | None:
        if self.has_checkpoint:
            return self._saved.plant
        if self.experience.paths:
            return PlantDescription.of(
                self.experience.layout(), self._step_intervals[self.experience.paths[-1]]
            )
        return None

    def add_to(self, run_conf: RunConf) -> None:
        """Tells the conf what the run's checkpoint and the runs that it draws on add to it."""
        given = self._config.unroll
        self._trained_runs = read_trained_runs(given, self._stored_runs, Trust(given.trusted_runs))
        run_conf.trained_runs = self._trained_runs
        run_conf.stored_plant = plant = self._transfer.plant if self._transfer else self._plant
        if given.base_policy is not None and is_learning(self._config):
            self.base_fingerprint = base_fingerprint(run_conf)
        if self._transfer:
            run_conf.kept_limits.append(self._transfer.run.kept_limits)
        elif self._init_from_limits and plant:
            run_conf.kept_limits.append(
                KeptLimits(self._init_from_limits, self._began_from, plant.action_space, _INIT_FROM)
            )
        if given.max_action_change is None and (limit := run_conf.options().max_action_change) is not None:
            _logger.info("The policy keeps the limit on change that it was trained under, %.200s.", limit)
        # A policy that has learned something goes on giving what it gave, be that positions or steps.
        if self._transfer:
            run_conf.takes_steps = self._transfer.limits.takes_steps
        elif self.has_checkpoint and (self.counters.updates or self._has_head_start):
            run_conf.takes_steps = self._saved.checkpoint.get("limits", {}).get("takes_steps", False)
            if run_conf.takes_steps:
                hold, space = TrainedLimits(has_hold=True), self._saved.plant.action_space
                run_conf.kept_limits.append(KeptLimits(hold, str(self._root_dir), space))
        else:
            # An imitation starts out trained, and whole positions correct its errors where steps add them up.
            gives_whole_actions = given.chunk_length or self._config.pretrain_updates
            is_from_scratch = is_learning(self._config) and given.base_policy is None
            run_conf.takes_steps = is_from_scratch and not gives_whole_actions

    @property
    def is_checkpoint_current(self) -> bool:
        """Tells whether there is one with this launch's limits and base, which a kill must not undo."""
        terms = dataclasses.asdict(self._limits), self.base_fingerprint
        return self.has_checkpoint and self._stored_terms == terms

    def _recover_counters(self) -> Counters:
        counters = self._saved.counters() if self.has_checkpoint else Counters(secrets.randbits(31))
        self._checkpointed = dataclasses.replace(counters)
        if self._config.random_seed is not None:
            counters.seed = self._config.random_seed
        # After a hard kill, the experience and the summary are newer than the checkpoint.
        if (transitions := self.experience.count_transitions()) > counters.transitions:
            counters.transitions = transitions
            for name in ("dropped_steps", "missed_ticks", "episodes", "seconds"):
                setattr(counters, name, max(getattr(counters, name), self._summarised(name)))
            if self._config.unroll.is_unsafe or self._config.unroll.info_limits:
                for rows in self.experience.rows_after(self._checkpointed.transitions):
                    counters.note_safeguards(rows, read_info_limits(self._config.unroll.info_limits))
        return counters

    def _summarised(self, name: str) -> Any:
        value: Any = self._summary.get(name)
        return value if type(value) in (int, float) and 0 <= value < 1e15 else 0

    def tell_of_lost_learning(self) -> bool:
        """Warns, and returns True, if the run had got further than the checkpoint that it goes on from."""
        steps, updates = self._checkpointed.env_steps, self._checkpointed.updates
        reached = max(self.counters.env_steps, self._summarised("env_steps"))
        if reached <= steps:
            return False
        kept = f"the newest is of step {steps:,}" if self.has_checkpoint else "there is none"
        lost = max(self._summarised("updates") - updates, 0)
        _logger.warning(
            "The run had got to step %s, but of the whole checkpoints in %s, %s. %s",
            *(f"{reached:,}", self.checkpoints.folder, kept, f"At least {lost:,} updates are lost."),
        )
        return True

    def restore(self, agent: Agent, learner: Learner, layout: Layout, options: UnrollOptions) -> None:
        """Refuses a conf that does not fit the stored run, and otherwise loads the checkpoint."""
        self._agent, self._learner = agent, learner
        self._relabeler = Relabeler(layout, base_for_stored_rows(options), None)
        self._limits = TrainedLimits.in_force(options, layout, agent.takes_steps)
        self._spaces = describe_spaces(layout.observation_space, layout.action_space)
        self._encoded_spaces = encode_spaces(layout.observation_space, layout.action_space)
        checkpoint = self._saved.checkpoint
        plant = PlantDescription.of(layout, options.step_interval)
        if self._plant:
            self._plant.require_fit(plant, f"the run in {self._root_dir}", _RESUME_FIX)
        for trained in self._trained_runs.values():
            trained.require_fit(plant)
        if self.experience.paths and (rows := PlantDescription.of(self.experience.layout())).misfits(plant):
            rows.require_fit(plant, f"the experience in {self._root_dir}", _RESUME_FIX)
        self.tell_of_lost_learning()
        if self._transfer:
            self._has_head_start, self._transfer = self._transfer.fill(agent, plant), None
        if self._config.pretrain_updates and not self.counters.updates:
            self._has_head_start = True
        elif self._config.pretrain_updates > checkpoint.get("learner", {}).get("pretrained", 0):
            _logger.warning(
                "TrainerConfig.pretrain_updates has no effect once learning on the plant has begun."
            )
        for member in agent.members.values():
            member.algorithm.has_head_start = self._has_head_start
        if agent.residual and self._config.pretrain_updates and not self.counters.env_steps:
            _logger.warning(
                "With a base_policy, pretraining fits only its correction. If the policy should act by "
                "itself, set TrainerConfig.base_policy = None."
            )
        if checkpoint:
            self._load_checkpoint()
        del self._saved  # Its checkpoint is as large as the agent and the optimizers together.

    def _load_checkpoint(self) -> None:
        checkpoint, optimizers = self._saved.checkpoint, self._agent.optimizers
        load_weights(self._agent, self._saved, _RESUME_FIX)
        current = {name: optimizer.state_dict() for name, optimizer in optimizers.items()}
        require_same(
            "optimizers", _sizes(checkpoint["optimizers"]), _sizes(current), self._root_dir, _RESUME_FIX
        )
        for name, optimizer in optimizers.items():
            # Only what was learned is loaded. The learning rate and the like are this conf's to set.
            optimizer.load_state_dict({**current[name], "state": checkpoint["optimizers"][name]["state"]})
        self._learner.load_state_dict(checkpoint["learner"])
        _set_random_state(checkpoint["random"])

    def refill_replay(self) -> None:
        """Fills replay with all that it can hold, and counts the episodes since the checkpoint."""
        counters, experience, episodes = self.counters, self.experience, self._checkpointed.episodes
        intervals = []
        for path, rows in experience.newest_segments(self._learner.capacity):
            intervals.append(self._step_intervals[path])
            size = max(_RESTORE_CHUNK_BYTES // rows.itemsize, 1)
            for start in range(0, len(rows), size):
                self._learner.restore(rows[start : start + size], str(path))
        for interval in distinct_intervals(intervals):
            # `restore` has told of the last launch's rate.
            if interval and self._plant and not is_same_rate(interval, self._plant.step_interval):
                tell_of_rate(interval, self._limits.step_interval, f"an earlier launch of {self._root_dir}")
        if self._agent.residual:
            self._agent.residual.after_loading()
            if self._agent.residual.has_begun and not self._has_the_same_base():
                self._agent.residual.start_over()
                counters.own_episodes, counters.floor = [], {}
                self._stored_terms = None, None
        for rows in experience.rows_after(self._checkpointed.transitions):
            ends = rows[(rows["step_type"] == StepType.LAST) & np.isfinite(rows["episode_return"])]
            episodes += counters.note_episodes(ends)
        counters.episodes = max(counters.episodes, episodes)
        if self._learner.capacity and self._config.save_experience:
            experience.tell_of_missing_files(self._checkpointed.transitions)

    def _has_the_same_base(self) -> bool:
        """A correction that was learned for one base is no safer for another than a new one.

        The stored steps tell of a change that the fingerprint misses, such as in a file of gains, and stand
        in for it in a checkpoint that has none.
        """
        if self._learned_for_base not in (None, self.base_fingerprint):
            return False
        paths = self.experience.paths
        newest = next(filter(len, self.experience.read(paths[-1])), None) if paths else None
        verdict = None if newest is None else self._relabeler.base_gives_the_same(newest)
        return self._learned_for_base is not None if verdict is None else verdict

    def checkpoint_bytes(self) -> int:
        """The estimate counts the weights, and two moments of each for Adam."""
        return 3 * sum(value.nbytes for value in self._agent.state_dict().values() if torch.is_tensor(value))

    def bytes_for_a_last_save(self, layout: Layout) -> int:
        """A last save writes a checkpoint, and the rows that are not yet written."""
        rows = self._config.save_experience * _UNWRITTEN_ROWS
        return self.checkpoint_bytes() + rows * layout.dtype.itemsize

    def save(self, is_interim: bool = False) -> Path:
        """Raises WeightsError rather than put a diverged state in place of a good one."""
        counters, optimizers = self.counters, self._agent.optimizers
        learned = {
            "agent": self._agent.state_dict(),
            "optimizers": {name: optimizer.state_dict() for name, optimizer in optimizers.items()},
        }
        buffers = dict(self._agent.named_buffers(remove_duplicate=False))  # such as bounds, may be infinite
        for path, leaf in leaves_with_paths(learned):
            if torch.is_tensor(leaf) and (leaf.isnan() if path[-1] in buffers else ~leaf.isfinite()).any():
                raise WeightsError(
                    f"Training has diverged: {path_name(path[0], path[1:])} is not finite. The last good "
                    "checkpoint is kept. Lower the learning rate or scale the rewards, and resume."
                )
        score, best = credited_return(counters.own_episodes), counters.best_checkpoint_return
        is_suspended = self._agent.residual and self._agent.residual.ceiling == 0
        is_best = (
            not (is_interim or is_suspended) and score is not None and (best is None or _beats(score, best))
        )
        if is_best:
            counters.best_checkpoint_return = score
        state = {
            **learned,
            "spaces": self._spaces,
            **self._encoded_spaces,
            "counters": dataclasses.asdict(counters),
            "learner": self._learner.state_dict(),
            "random": _random_state(),
            "policy_conf": self.policy_conf,
            "own_parts": own_parts(self._agent),
            **{TRAINED_RUNS[setting]: each.stored for setting, each in self._trained_runs.items()},
            "base_fingerprint": self.base_fingerprint,
            "limits": dataclasses.asdict(self._limits),
            "init_from": self._began_from,
            "init_from_limits": self._init_from_limits and dataclasses.asdict(self._init_from_limits),
            "has_head_start": self._has_head_start,
            "is_collection": not self._agent.learns,
            "policies": policies_of(self._agent),
        }
        return self.checkpoints.save(state, counters.env_steps, is_best, is_interim)


def _beats(score: float, best: float) -> bool:
    """A return that one wild reward has made could never be matched."""
    return is_wild(best, usual=score) or (score >= best and not is_wild(score, usual=best))


def _sizes(optimizers: dict[str, Any]) -> dict[str, str]:
    return {
        name: f"groups of {[len(group['params']) for group in state['param_groups']]} tensors"
        for name, state in optimizers.items()
    }


def _random_state() -> dict[str, Any]:
    numpy_state: Any = np.random.get_state()
    return {
        "python": random.getstate(),
        "numpy": (numpy_state[0], numpy_state[1].tolist(), *numpy_state[2:]),
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else [],
    }


def _set_random_state(state: dict[str, Any]) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if torch.cuda.is_initialized():
        torch.cuda.set_rng_state_all(state["cuda"][: torch.cuda.device_count()])
