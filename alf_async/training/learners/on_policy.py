"""The learner for algorithms that learn from their newest steps alone."""

from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from alf_async.algorithms.algorithm import Metrics, OnPolicyAlgorithm, Rollout
from alf_async.config.trainer_config import TrainerConfig
from alf_async.core.layout import Layout, Rows
from alf_async.training.agent.agent import Member
from alf_async.training.learners.policy_learner import PolicyLearner, checked_steps
from alf_async.training.learners.replay import Indices, ReplayBuffer, choose_capacity, follow

_WAITING_ROLLOUTS = 8  # bounds the work of an iteration, which would grow without end behind a faster env
_ROLLOUT_COLUMNS = ("source", "policy_version", "policy_state", "policy_info", "intervened", "greedy")


class OnPolicyLearner(PolicyLearner):
    """Hands the algorithm every step that came since its last iteration, once there are enough."""

    capacity, is_on_policy = 0, True

    def __init__(
        self,
        member: Member,
        config: TrainerConfig,
        layout: Layout,
        sources: int,
        device: torch.device,
        seed: int,
        base: Any,
        memory_share: float = 1.0,
    ) -> None:
        assert isinstance(member.algorithm, OnPolicyAlgorithm)
        super().__init__(member, config, layout, device, seed, base)
        self._algorithm = member.algorithm
        self._fewest_steps = max(config.initial_collect_steps or 0, 1)
        # Learning went on from these versions. Sending unchanged weights again makes no step older.
        self._outdated: deque[int] = deque(maxlen=(config.max_policy_lag or 0) + 2)
        self._stale_steps = self._reported_overwritten = 0

        history = member.transformers.history
        rollout_rows = max(2 * self._fewest_steps, (config.unroll_length or 0) * sources)
        least = rollout_rows + sources * (history + 1)
        extras = _ROLLOUT_COLUMNS + self._columns + ("fallback_steps",) * layout.has_fallback
        row_bytes = ReplayBuffer.bytes_per_row(self._kept_layout, history, extras)
        rows = choose_capacity(
            config,
            sources,
            row_bytes,
            _WAITING_ROLLOUTS * least,
            least,
            member.rows_per_step,
            memory_share,
        )
        self._buffer = ReplayBuffer(self._kept_layout, rows, history, extras)

    def _store(self, rows: Rows) -> Iterator[Indices]:
        """Leaves out a person's, the fallback's and greedy actions. Their probabilities are not recorded."""
        buffer = self._buffer
        for indices in super()._store(rows):
            later = buffer.successor(indices)
            buffer.release(indices[buffer.column("intervened", later) | buffer.column("greedy", later)])
            if self._kept_layout.has_fallback:
                buffer.release(indices[buffer.column("fallback_steps", indices) > 0])
            yield indices

    def restore(self, rows: Rows, file: str) -> None:
        """Stored steps are too old to learn from."""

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
        reward, discount = self._return(buffer, indices, follow(buffer, indices, steps=1, gamma=1))
        return Rollout(
            observation=self._shift(self._observation(buffer, indices)),
            action=self._tensors(buffer.group("prev_action", later)),
            reward=reward,
            discount=discount,
            next_observation=self._observation(buffer, later),
            continued=self._tensors(np.append(later[:-1] == indices[1:], False)),
            policy_state=self._tensors(buffer.group("policy_state", indices)),
            policy_info=self._tensors(buffer.group("policy_info", indices)),
        )
