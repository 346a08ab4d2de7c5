"""A learner keeps the rows that the trainer gathers, and turns them into an algorithm's gradient steps."""

import abc
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch

from alf_async.algorithms.algorithm import Metrics
from alf_async.config.trainer_config import TrainerConfig
from alf_async.core.layout import Layout, Rows
from alf_async.core.nest import Nest, map_with_path
from alf_async.training.agent.agent import Agent
from alf_async.training.learners.augmentation import RandomShifts
from alf_async.training.learners.feature_rows import FeatureRows
from alf_async.training.learners.outliers import OutlierFilter
from alf_async.training.learners.relabeling import Relabeler
from alf_async.training.learners.replay import Indices, ReplayBuffer
from alf_async.transformers.moments import settle_ranges

_SETTLING_UPDATES = 1000  # by then the networks rely on a constant to stay 0


class Learner(abc.ABC):
    """What the trainer and its observers know of learning."""

    capacity: int  # how many stored rows it can use on a resume
    is_on_policy = False

    @property
    @abc.abstractmethod
    def replay_steps(self) -> int: ...

    @property
    @abc.abstractmethod
    def ready(self) -> bool:
        """Whether there is enough data for an iteration."""

    @property
    @abc.abstractmethod
    def last_update(self) -> Mapping[str, bool]:
        """For each member that it changed, whether it was the algorithm's whole update and not a part."""

    @abc.abstractmethod
    def add(self, rows: Rows) -> None:
        """Takes a copy of new rows, and shows them to the transformers."""

    @abc.abstractmethod
    def restore(self, rows: Rows, file: str = "a file") -> None:
        """Takes rows from before a resume, which the transformers have seen already."""

    @abc.abstractmethod
    def train(self, policy_version: int) -> Iterator[Metrics]:
        """Runs one iteration and yields after each gradient step, when rows may be added.

        `policy_version` is that of the newest weights sent to the unrollers.
        """

    @property
    def stages_over(self) -> tuple[bool, ...]:
        """For each stage in which it learns otherwise than in the end, whether that is over."""
        return ()

    def pretrain(self) -> Iterator[Metrics]:
        """Yields after each of the updates that are due before the plant moves."""
        yield from ()

    @abc.abstractmethod
    def figures(self) -> dict[str, Any]:
        """For summary.json and the display."""

    @abc.abstractmethod
    def state_dict(self) -> dict[str, Any]: ...

    @abc.abstractmethod
    def load_state_dict(self, state: dict[str, Any]) -> None: ...


class BufferLearner(Learner):
    """What off-policy and on-policy learning of one policy share."""

    _made_whole_update = True
    _buffer: ReplayBuffer

    def __init__(
        self, agent: Agent, config: TrainerConfig, layout: Layout, device: torch.device, seed: int, base: Any
    ) -> None:
        self._agent, self._outliers = agent, OutlierFilter(layout)
        encoder = agent.frozen_encoder
        features = FeatureRows(layout.seen, encoder, agent.own_path, device) if encoder else None
        self._kept_layout = features.layout if features else layout.seen
        self._new_relabeler = partial(Relabeler, layout, base, config.reward_function, features)
        self._relabel, self._relabel_stored = self._new_relabeler(), self._new_relabeler()
        self._transformers = agent.transformers
        if agent.algorithm.obeys_action_mask:
            agent.transformers.mask.warn_if_unfit()  # here, so that only the learner says it
        self._config = config
        self._device = device
        self._random = np.random.default_rng(seed)
        self._shift = RandomShifts(
            agent.transformers.observation_space, config.image_shift or 0, self._random
        )
        self._collected = 0  # transitions, including those no longer held
        self._is_settled = False

    @property
    def replay_steps(self) -> int:
        return self._buffer.held

    @property
    def last_update(self) -> Mapping[str, bool]:
        return {"": self._made_whole_update}

    def figures(self) -> dict[str, Any]:
        residual = self._agent.residual
        figures = (
            {"base_return": residual.base_return, "residual_share": float(residual.share)} if residual else {}
        )
        return figures if self._agent.algorithm.learns else {"is_collection": True}

    def add(self, rows: Rows) -> None:
        if self._agent.residual:
            self._agent.residual.note_rows(rows)
        has_learned = (
            self._agent.algorithm.has_head_start or self._agent.progress.updates >= _SETTLING_UPDATES
        )
        if has_learned and not self._is_settled:
            self._is_settled = True
            # A policy that is still finding its way must see at once where it has got to, as in a first fall.
            settle_ranges(self._agent, "all" if self._agent.algorithm.has_head_start else "closed")
        for indices in self._store(self._relabel(self._outliers.of_the_env(rows), "the env", True)):
            self._update_statistics(self._buffer, indices)

    def restore(self, rows: Rows, file: str = "a file") -> None:
        if self.capacity:
            for indices in self._store(
                self._relabel_stored(self._outliers.of_a_file(rows, file), file, True)
            ):
                self._recall_rewards(indices)

    def _recall_rewards(self, indices: Indices) -> None:
        """For restored transitions."""

    def state_dict(self) -> dict[str, Any]:
        return {"random": self._random.bit_generator.state}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._random.bit_generator.state = state["random"]

    def _store(self, rows: Rows) -> Iterator[Indices]:
        # Pieces of half the buffer, so that a piece does not overwrite the rows that it continues.
        size = max(self._buffer.capacity // 2, 1)
        for start in range(0, len(rows), size):
            indices = self._buffer.add(rows[start : start + size])
            self._collected += len(indices)
            yield indices

    def _update_statistics(self, buffer: ReplayBuffer, indices: Indices) -> None:
        if self._transformers.has_statistics and len(indices):
            observation, reward = (
                buffer.observation(indices),
                buffer.column("reward", buffer.successor(indices)),
            )
            self._transformers.update_statistics(self._tensors(observation), self._tensors(reward))

    def _make_optimizers(self) -> None:
        """Else a mistake in them might show only at the first checkpoint."""
        _ = self._agent.algorithm.optimizers

    def _tensors(self, arrays: Nest) -> Nest:
        if isinstance(arrays, np.ndarray):
            return torch.from_numpy(arrays).to(self._device)
        return map_with_path(lambda _, array: self._tensors(array), arrays)

    def _observation(self, buffer: ReplayBuffer, indices: Indices) -> Nest:
        return self._transformers.transform_observation(self._tensors(buffer.observation(indices)))
