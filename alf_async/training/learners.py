"""Learners keep the rows that the trainer gathers, and turn them into an algorithm's gradient steps."""

import abc
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from alf_async.algorithms.algorithm import Metrics, NewSteps, OffPolicyAlgorithm, OnPolicyAlgorithm
from alf_async.algorithms.checks import checked_steps, checked_update
from alf_async.config.trainer_config import TrainerConfig
from alf_async.core.errors import ConfError
from alf_async.core.layout import Layout, Rows
from alf_async.core.nest import Nest, map_nest, map_with_path
from alf_async.realtime.memory import require_memory
from alf_async.replay.batches import Batch, Rollout
from alf_async.replay.buffer import Indices, ReplayBuffer
from alf_async.replay.capacity import choose_capacity
from alf_async.replay.n_step import follow
from alf_async.replay.priorities import PrioritizedBuffer
from alf_async.training.agent import Agent, with_defaults
from alf_async.training.outliers import OutlierFilter
from alf_async.training.prior_data import PriorData

_REPLAY_ROWS = 1_000_000
_BYTES_PER_PATH_STEP = 16
_WAITING_ROLLOUTS = 8  # bounds the work of an iteration, which would grow without end behind a faster env
_ROLLOUT_COLUMNS = ("source", "policy_version", "policy_state", "policy_info", "intervened", "greedy")


class Learner(abc.ABC):
    """One interface to off-policy and on-policy learning."""

    capacity: int  # how many stored rows it can use on a resume
    _buffer: ReplayBuffer

    def __init__(
        self, agent: Agent, config: TrainerConfig, layout: Layout, device: torch.device, seed: int
    ) -> None:
        self._agent, self._outliers = agent, OutlierFilter(layout)
        self._transformers = agent.transformers
        self._config = config
        self._device = device
        self._random = np.random.default_rng(seed)
        self._collected = 0  # transitions, including those no longer held

    @property
    def replay_steps(self) -> int:
        return self._buffer.held

    @property
    @abc.abstractmethod
    def ready(self) -> bool:
        """Whether there is enough data for an iteration."""

    @abc.abstractmethod
    def train(self, policy_version: int) -> Iterator[Metrics]:
        """Runs one iteration and yields after each gradient step, when rows may be added.

        `policy_version` is that of the newest weights sent to the unrollers.
        """

    def add(self, rows: Rows) -> None:
        """Takes a copy of new rows, and shows them to the transformers."""
        for indices in self._store(self._outliers.of_the_env(rows)):
            self._update_statistics(self._buffer, indices)

    def restore(self, rows: Rows, file: str = "a file") -> None:
        """Takes rows from before a resume, which the transformers have seen already."""
        if self.capacity:
            deque(self._store(self._outliers.of_a_file(rows, file)), maxlen=0)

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


class OffPolicyLearner(Learner):
    """Samples batches of n-step transitions from replay, and a set share of each from any prior data."""

    def __init__(
        self,
        agent: Agent,
        config: TrainerConfig,
        layout: Layout,
        sources: int,
        device: torch.device,
        seed: int,
    ) -> None:
        assert isinstance(agent.algorithm, OffPolicyAlgorithm)
        assert config.mini_batch_size and config.mini_batch_length and config.num_updates_per_train_iter
        super().__init__(agent, config, layout, device, seed)
        self._algorithm = agent.algorithm
        self._batch_size = config.mini_batch_size
        self._steps = config.mini_batch_length - 1
        self._updates = config.num_updates_per_train_iter

        self._is_observed = (
            type(self._algorithm).observe_new_steps is not OffPolicyAlgorithm.observe_new_steps
        )
        self._extras = ("source",) if self._is_observed else ()

        history = agent.transformers.history
        row_bytes = ReplayBuffer.bytes_per_row(layout, history, self._extras)
        if config.priority_replay:
            row_bytes += PrioritizedBuffer.EXTRA_BYTES_PER_ROW
        setting = "TrainerConfig.mini_batch_size"
        batch_bytes = self._batch_size * (2 * row_bytes * (history + 1) + _BYTES_PER_PATH_STEP * self._steps)
        require_memory(batch_bytes, f"A batch of {self._batch_size:,}", f"Lower {setting}.", setting)
        # First, so that replay is sized by the memory that is left.
        self._prior = self._load_prior(layout, row_bytes) if _uses_prior_data(config) else None
        least = sources * (history + config.mini_batch_length)
        self.capacity = choose_capacity(config, sources, row_bytes, _REPLAY_ROWS, least)
        self._buffer = self._new_buffer(layout, self.capacity)

    def _new_buffer(self, layout: Layout, capacity: int) -> ReplayBuffer:
        history = self._transformers.history
        if self._config.priority_replay:
            return PrioritizedBuffer(
                layout, capacity, history, self._config.priority_replay_alpha, self._extras
            )
        return ReplayBuffer(layout, capacity, history, self._extras)

    def _update_statistics(self, buffer: ReplayBuffer, indices: Indices) -> None:
        super()._update_statistics(buffer, indices)
        if self._is_observed and len(indices):
            later = buffer.successor(indices)
            reward, discount, source = (
                self._tensors(buffer.column(name, later)) for name in NewSteps._fields[1:]
            )
            reward = self._transformers.transform_reward(reward)
            self._algorithm.observe_new_steps(
                NewSteps(self._observation(buffer, indices), reward, discount, source)
            )

    def _load_prior(self, layout: Layout, row_bytes: int) -> ReplayBuffer:
        """On a resume the checkpoint then replaces the statistics, so each step still counts once."""
        data = PriorData(self._config.prior_data, layout, row_bytes)
        buffer = self._new_buffer(layout, data.row_count)
        for indices in data.fill(buffer):
            self._update_statistics(buffer, indices)
        return buffer

    @property
    def ready(self) -> bool:
        return bool(self._parts()) and self._collected >= (self._config.initial_collect_steps or 0)

    def _parts(self) -> list[tuple[ReplayBuffer, int]]:
        """The buffers that a batch comes from now, and how much of it from each."""
        size, share = self._batch_size, self._config.prior_data_share
        if self._prior is None:
            return [(self._buffer, size)] if self._buffer.held else []
        if share == 1 or not self._buffer.held:
            return [(self._prior, size)]
        prior = max(min(round(share * size), size - 1), 1)
        return [
            (buffer, count) for buffer, count in [(self._buffer, size - prior), (self._prior, prior)] if count
        ]

    def train(self, policy_version: int) -> Iterator[Metrics]:
        for _ in range(self._updates):
            draws = [(buffer, buffer.draw(count, self._random)) for buffer, count in self._parts()]
            if not draws:
                return
            batch, *others = (self._batch(buffer, indices) for buffer, indices in draws)
            if others:
                batch = Batch(*(map_nest(_join, *fields) for fields in zip(batch, *others, strict=True)))
            self._make_optimizers()
            update = checked_update(self._algorithm, self._algorithm.update(batch))
            if self._config.priority_replay:
                self._set_priorities(draws, update.td_error)
            yield update.metrics

    def _set_priorities(
        self, draws: list[tuple[ReplayBuffer, Indices]], td_error: torch.Tensor | None
    ) -> None:
        if td_error is None or td_error.shape != (self._batch_size,):
            raise ConfError(
                f"Prioritised replay needs {type(self._algorithm).__name__}.update to return a "
                "td_error of shape [batch]. Return one, or unset TrainerConfig.priority_replay.",
                setting="TrainerConfig.priority_replay",
            )
        errors = td_error.detach().float().cpu().numpy()
        for buffer, indices in draws:
            assert isinstance(buffer, PrioritizedBuffer)
            buffer.set_errors(indices, errors[: len(indices)])
            errors = errors[len(indices) :]

    def _batch(self, buffer: ReplayBuffer, indices: Indices) -> Batch:
        paths = follow(buffer, indices, self._steps, self._algorithm.gamma)
        rewards = self._transformers.transform_reward(self._tensors(paths.rewards))
        if isinstance(buffer, PrioritizedBuffer):
            beta = self._config.priority_replay_beta
            weight = buffer.importance(indices, beta + (1 - beta) * self._agent.progress.fraction)
        else:
            weight = np.ones(len(indices), np.float32)
        return Batch(
            observation=self._observation(buffer, indices),
            action=self._tensors(buffer.group("prev_action", paths.second)),
            reward=rewards[0] if self._steps == 1 else (rewards * self._tensors(paths.reward_weights)).sum(0),
            discount=self._tensors(paths.discount),
            next_observation=self._observation(buffer, paths.last),
            weight=self._tensors(weight),
        )


def _uses_prior_data(config: TrainerConfig) -> bool:
    return bool(config.prior_data and config.prior_data_share)


def _join(*parts: torch.Tensor) -> torch.Tensor:
    return torch.cat(parts)


class OnPolicyLearner(Learner):
    """Hands the algorithm every step that came since its last iteration, once there are enough."""

    capacity = 0

    def __init__(
        self,
        agent: Agent,
        config: TrainerConfig,
        layout: Layout,
        sources: int,
        device: torch.device,
        seed: int,
    ) -> None:
        assert isinstance(agent.algorithm, OnPolicyAlgorithm)
        if _uses_prior_data(config):
            raise ConfError(
                f"{type(agent.algorithm).__name__} is on-policy and learns only from its own recent steps. "
                "Unset TrainerConfig.prior_data, or choose an off-policy algorithm such as SacAlgorithm.",
                setting="TrainerConfig.prior_data",
            )
        super().__init__(agent, config, layout, device, seed)
        self._algorithm = agent.algorithm
        self._fewest_steps = max(config.initial_collect_steps or 0, 1)
        # The versions from which learning went on. Sending unchanged weights again makes no step older.
        self._outdated: deque[int] = deque(maxlen=(config.max_policy_lag or 0) + 2)
        self._stale_steps = self._reported_overwritten = 0

        history = agent.transformers.history
        rollout_rows = max(2 * self._fewest_steps, (config.unroll_length or 0) * sources)
        least = rollout_rows + sources * (history + 1)
        row_bytes = ReplayBuffer.bytes_per_row(layout, history, _ROLLOUT_COLUMNS)
        rows = choose_capacity(config, sources, row_bytes, _WAITING_ROLLOUTS * least, least)
        self._buffer = ReplayBuffer(layout, rows, history, _ROLLOUT_COLUMNS)

    def _store(self, rows: Rows) -> Iterator[Indices]:
        """Leaves out a person's actions and greedy ones, for which the recorded probabilities do not hold."""
        buffer = self._buffer
        for indices in super()._store(rows):
            later = buffer.successor(indices)
            buffer.release(indices[buffer.column("intervened", later) | buffer.column("greedy", later)])
            yield indices

    @property
    def ready(self) -> bool:
        return self._buffer.held >= self._fewest_steps

    def train(self, policy_version: int) -> Iterator[Metrics]:
        """Yields nothing if too few steps are recent enough. Those that are wait for the next call."""
        indices = self._buffer.held_indices()
        versions = self._buffer.column("policy_version", indices)
        recent = self._is_recent(versions, policy_version)
        self._buffer.release(indices[~recent])
        self._stale_steps += len(indices) - self._buffer.held
        if not self.ready:
            return
        indices = indices[recent]
        self._buffer.release(indices)
        counts = {
            "rollout_steps": len(indices),
            "stale_steps": self._stale_steps + self._buffer.overwritten - self._reported_overwritten,
        }
        self._stale_steps, self._reported_overwritten = 0, self._buffer.overwritten
        if policy_version not in self._outdated:
            self._outdated.append(policy_version)
        figures = {name: torch.tensor(float(count), device=self._device) for name, count in counts.items()}
        self._make_optimizers()
        steps = self._algorithm.learn(self._rollout(indices), self._config)
        for metrics in checked_steps(self._algorithm, steps):
            yield {**metrics, **figures}

    def _is_recent(self, versions: Indices, policy_version: int) -> Any:
        limit = self._config.max_policy_lag
        if limit is None:
            return np.ones(len(versions), bool)
        outdated = np.array([version for version in self._outdated if version < policy_version])
        return len(outdated) - outdated.searchsorted(versions) <= limit

    def _rollout(self, indices: Indices) -> Rollout:
        buffer = self._buffer
        indices = indices[buffer.column("source", indices).argsort(kind="stable")]
        later = buffer.successor(indices)
        return Rollout(
            observation=self._observation(buffer, indices),
            action=self._tensors(buffer.group("prev_action", later)),
            reward=self._transformers.transform_reward(self._tensors(buffer.column("reward", later))),
            discount=self._tensors(buffer.column("discount", later)),
            next_observation=self._observation(buffer, later),
            continued=self._tensors(np.append(later[:-1] == indices[1:], False)),
            policy_state=self._tensors(buffer.group("policy_state", indices)),
            policy_info=self._tensors(buffer.group("policy_info", indices)),
        )


def make_learner(
    agent: Agent,
    config: TrainerConfig,
    layout: Layout,
    num_sources: int,
    device: torch.device | str,
    seed: int,
) -> Learner:
    """`agent` must be on `device` already. `num_sources` counts the envs of all unrollers."""
    kind = OnPolicyLearner if isinstance(agent.algorithm, OnPolicyAlgorithm) else OffPolicyLearner
    return kind(
        agent, with_defaults(config, agent.algorithm), layout, num_sources, torch.device(device), seed
    )
