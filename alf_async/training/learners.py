"""Learners keep the rows that the trainer gathers, and turn them into an algorithm's gradient steps."""

import abc
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from alf_async.algorithms.algorithm import Metrics, OffPolicyAlgorithm, OnPolicyAlgorithm
from alf_async.config.trainer_config import TrainerConfig
from alf_async.core.errors import ConfError
from alf_async.core.layout import Layout, Rows
from alf_async.core.nest import Nest, map_with_path
from alf_async.replay.batches import Batch, Rollout
from alf_async.replay.capacity import choose_capacity
from alf_async.replay.n_step import follow
from alf_async.replay.priorities import PriorityRing
from alf_async.replay.ring import Ring, Slots
from alf_async.training.agent import Agent, with_defaults

_REPLAY_ROWS = 1_000_000
_WAITING_ROLLOUTS = 8  # bounds the work of an iteration, which would grow without end behind a faster env
_ROLLOUT_COLUMNS = ("source", "policy_version", "policy_state", "policy_info")


class Learner(abc.ABC):
    """One interface to off-policy and on-policy learning."""

    capacity: int  # how many stored rows it can use on a resume

    def __init__(
        self, agent: Agent, config: TrainerConfig, ring: Ring, device: torch.device, seed: int
    ) -> None:
        self._agent = agent
        self._transformers = agent.transformers
        self._config = config
        self._ring = ring
        self._device = device
        self._random = np.random.default_rng(seed)
        self._collected = 0  # transitions, including those no longer held

    @property
    def replay_steps(self) -> int:
        return self._ring.held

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
        for slots in self._store(rows):
            if self._transformers.has_statistics and len(slots):
                later = self._ring.successor(slots)
                observation, reward = self._ring.observation(later), self._ring.column("reward", later)
                self._transformers.update_statistics(self._tensors(observation), self._tensors(reward))

    def restore(self, rows: Rows) -> None:
        """Takes rows from before a resume, which the transformers have seen already."""
        if self.capacity:
            deque(self._store(rows), maxlen=0)

    def state_dict(self) -> dict[str, Any]:
        return {"random": self._random.bit_generator.state}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._random.bit_generator.state = state["random"]

    def _store(self, rows: Rows) -> Iterator[Slots]:
        # Pieces of half the ring, so that a piece does not overwrite the rows that it continues.
        size = max(self._ring.capacity // 2, 1)
        for start in range(0, len(rows), size):
            slots = self._ring.add(rows[start : start + size])
            self._collected += len(slots)
            yield slots

    def _tensors(self, arrays: Nest) -> Nest:
        if isinstance(arrays, np.ndarray):
            return torch.from_numpy(arrays).to(self._device)
        return map_with_path(lambda _, array: self._tensors(array), arrays)

    def _observation(self, slots: Slots) -> Nest:
        return self._transformers.transform_observation(self._tensors(self._ring.observation(slots)))


class OffPolicyLearner(Learner):
    """Samples batches of n-step transitions from replay."""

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
        self._algorithm = agent.algorithm
        self._batch_size = config.mini_batch_size
        self._steps = config.mini_batch_length - 1
        self._updates = config.num_updates_per_train_iter

        history = agent.transformers.history
        row_bytes = Ring.bytes_per_row(layout, history)
        if config.priority_replay:
            row_bytes += PriorityRing.EXTRA_BYTES_PER_ROW
        least = sources * (history + config.mini_batch_length)
        self.capacity = choose_capacity(config, sources, row_bytes, _REPLAY_ROWS, least)
        ring = (
            PriorityRing(layout, self.capacity, history, config.priority_replay_alpha)
            if config.priority_replay
            else Ring(layout, self.capacity, history)
        )
        super().__init__(agent, config, ring, device, seed)

    @property
    def ready(self) -> bool:
        return self._ring.held > 0 and self._collected >= (self._config.initial_collect_steps or 0)

    def train(self, policy_version: int) -> Iterator[Metrics]:
        for _ in range(self._updates):
            if not self._ring.held:
                return
            slots = self._ring.draw(self._batch_size, self._random)
            update = self._algorithm.update(self._batch(slots))
            if isinstance(self._ring, PriorityRing):
                if update.td_error is None or update.td_error.shape != slots.shape:
                    raise ConfError(
                        f"Prioritised replay needs {type(self._algorithm).__name__}.update to return a "
                        "td_error of shape [batch]. Return one, or unset TrainerConfig.priority_replay."
                    )
                self._ring.set_errors(slots, update.td_error.detach().float().cpu().numpy())
            yield update.metrics

    def _batch(self, slots: Slots) -> Batch:
        paths = follow(self._ring, slots, self._steps, self._algorithm.gamma)
        rewards = self._transformers.transform_reward(self._tensors(paths.rewards))
        if isinstance(self._ring, PriorityRing):
            beta = self._config.priority_replay_beta
            weight = self._ring.importance(slots, beta + (1 - beta) * self._agent.progress.fraction)
        else:
            weight = np.ones(len(slots), np.float32)
        return Batch(
            observation=self._observation(slots),
            action=self._tensors(self._ring.group("prev_action", paths.second)),
            reward=rewards[0] if self._steps == 1 else (rewards * self._tensors(paths.reward_weights)).sum(0),
            discount=self._tensors(paths.discount),
            next_observation=self._observation(paths.last),
            weight=self._tensors(weight),
        )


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
        self._algorithm = agent.algorithm
        self._fewest_steps = max(config.initial_collect_steps or 0, 1)
        # The versions from which learning went on. Sending unchanged weights again makes no step older.
        self._outdated: deque[int] = deque(maxlen=(config.max_policy_lag or 0) + 2)
        self._stale_steps = self._reported_overwritten = 0

        history = agent.transformers.history
        rollout_rows = max(2 * self._fewest_steps, (config.unroll_length or 0) * sources)
        least = rollout_rows + sources * (history + 1)
        row_bytes = Ring.bytes_per_row(layout, history, _ROLLOUT_COLUMNS)
        rows = choose_capacity(config, sources, row_bytes, _WAITING_ROLLOUTS * least, least)
        super().__init__(agent, config, Ring(layout, rows, history, _ROLLOUT_COLUMNS), device, seed)

    @property
    def ready(self) -> bool:
        return self._ring.held >= self._fewest_steps

    def train(self, policy_version: int) -> Iterator[Metrics]:
        """Yields nothing if too few steps are recent enough. Those that are wait for the next call."""
        slots = self._ring.held_slots()
        versions = self._ring.column("policy_version", slots)
        recent = self._is_recent(versions, policy_version)
        self._ring.release(slots[~recent])
        self._stale_steps += len(slots) - self._ring.held
        if not self.ready:
            return
        slots = slots[recent]
        self._ring.release(slots)
        counts = {
            "rollout_steps": len(slots),
            "stale_steps": self._stale_steps + self._ring.overwritten - self._reported_overwritten,
        }
        self._stale_steps, self._reported_overwritten = 0, self._ring.overwritten
        if policy_version not in self._outdated:
            self._outdated.append(policy_version)
        figures = {name: torch.tensor(float(count), device=self._device) for name, count in counts.items()}
        for metrics in self._algorithm.learn(self._rollout(slots), self._config):
            yield {**metrics, **figures}

    def _is_recent(self, versions: Slots, policy_version: int) -> Any:
        limit = self._config.max_policy_lag
        if limit is None:
            return np.ones(len(versions), bool)
        outdated = np.array([version for version in self._outdated if version < policy_version])
        return len(outdated) - outdated.searchsorted(versions) <= limit

    def _rollout(self, slots: Slots) -> Rollout:
        ring = self._ring
        slots = slots[ring.column("source", slots).argsort(kind="stable")]
        later = ring.successor(slots)
        return Rollout(
            observation=self._observation(slots),
            action=self._tensors(ring.group("prev_action", later)),
            reward=self._transformers.transform_reward(self._tensors(ring.column("reward", later))),
            discount=self._tensors(ring.column("discount", later)),
            next_observation=self._observation(later),
            continued=self._tensors(np.append(later[:-1] == slots[1:], False)),
            policy_state=self._tensors(ring.group("policy_state", slots)),
            policy_info=self._tensors(ring.group("policy_info", slots)),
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
