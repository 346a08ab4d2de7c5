"""The learner for algorithms that learn from replay."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import torch

from alf_async.algorithms.algorithm import Batch, Metrics, NewSteps, OffPolicyAlgorithm, Update
from alf_async.algorithms.optimization import adam, descend
from alf_async.config.trainer_config import TrainerConfig
from alf_async.core.errors import ConfError
from alf_async.core.layout import Layout, Rows
from alf_async.core.nest import map_nest
from alf_async.training.agent.agent import Agent
from alf_async.training.learners.checks import checked_update
from alf_async.training.learners.demonstrations import Demonstrations, Draws
from alf_async.training.learners.learner import BufferLearner
from alf_async.training.learners.prior_data import PriorData
from alf_async.training.learners.priorities import PrioritizedBuffer
from alf_async.training.learners.replay import Indices, ReplayBuffer, choose_capacity, follow
from alf_async.transformers.moments import RewardMoments, settle_ranges
from alf_async.transformers.transformer import DataTransformer
from alf_async.unroll.realtime.memory import require_memory

_REPLAY_ROWS = 1_000_000
_FRAME_BYTES = 9_000_000_000  # of stored frames, which the disk must have room for
_BYTES_PER_PATH_STEP = 16
_IMITATION_RATE = 1e-3
_CRITIC_UPDATES = 1000  # before another run's actor follows critics that have yet to learn this plant


class OffPolicyLearner(BufferLearner):
    """Samples batches of n-step transitions from replay, and a set share of each from any prior data."""

    def __init__(
        self,
        agent: Agent,
        config: TrainerConfig,
        layout: Layout,
        sources: int,
        device: torch.device,
        seed: int,
        base: Any,
        memory_share: float = 1.0,
    ) -> None:
        assert isinstance(agent.algorithm, OffPolicyAlgorithm)
        assert config.mini_batch_size and config.mini_batch_length and config.num_updates_per_train_iter
        super().__init__(agent, config, layout, device, seed, base)
        self._algorithm = agent.algorithm
        self._batch_size = config.mini_batch_size
        self._steps = config.mini_batch_length - 1
        self._updates = config.num_updates_per_train_iter

        self._is_observed = (
            type(self._algorithm).observe_new_steps is not OffPolicyAlgorithm.observe_new_steps
        )
        has_prior = bool(config.prior_data and config.prior_data_share)
        self._extras = ("source",) * self._is_observed + ("intervened",) * has_prior
        self._pretrained = 0  # updates

        history = agent.transformers.history
        row_bytes = ReplayBuffer.bytes_per_row(self._kept_layout, history, self._extras)
        if config.priority_replay:
            row_bytes += PrioritizedBuffer.EXTRA_BYTES_PER_ROW
        setting = "TrainerConfig.mini_batch_size"
        batch_bytes = self._batch_size * (2 * row_bytes * (history + 1) + _BYTES_PER_PATH_STEP * self._steps)
        require_memory(batch_bytes, f"A batch of {self._batch_size:,}", f"Lower {setting}.", setting)
        # First, so that replay is sized by the memory that is left.
        prior = self._load_prior(layout, row_bytes) if has_prior else None
        least = sources * (history + config.mini_batch_length)
        default_rows = _REPLAY_ROWS
        if agent.frozen_encoder and config.save_experience:  # the disk must hold the frames of all these rows
            default_rows = min(default_rows, _FRAME_BYTES // layout.dtype.itemsize)
        self.capacity = choose_capacity(
            config, sources, row_bytes, default_rows, least, len(agent.acts_for) or 1, memory_share
        )
        self._buffer = self._new_buffer(self.capacity)
        self._demonstrations = prior and Demonstrations(prior, self._buffer)
        if config.pretrain_updates and self._demonstrations and not len(self._demonstrations.shown):
            raise ConfError(
                "Nobody was at the controls in any step of TrainerConfig.prior_data, so there is nothing to "
                "imitate. Collect with a person or a base_policy, or unset TrainerConfig.pretrain_updates.",
                setting="TrainerConfig.pretrain_updates",
            )
        # Another run's statistics replace those of the prior data, which must then be shown again.
        self._unseen_prior = prior.held_indices() if prior and config.init_from else np.empty(0, np.intp)

    def _new_buffer(self, capacity: int) -> ReplayBuffer:
        layout, history = self._kept_layout, self._transformers.history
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

    def _recall_rewards(self, indices: Indices) -> None:
        if not (len(indices) and (self._is_observed or self._transformers.has_statistics)):
            return
        buffer, later = self._buffer, self._buffer.successor(indices)
        reward, discount = (self._tensors(buffer.column(name, later)) for name in ("reward", "discount"))
        source = self._tensors(buffer.column("source", later)) if self._is_observed else None
        for part in [*self._transformers, self._algorithm]:
            for each in part.modules():
                if isinstance(each, RewardMoments):
                    each.recall(reward, discount, source)
            if isinstance(part, DataTransformer):
                reward = part.transform_reward(reward)

    def add(self, rows: Rows) -> None:
        super().add(rows)
        self._show_prior(len(rows))  # no faster than the plant's steps, so that learning keeps up

    def _show_prior(self, count: int) -> None:
        indices, self._unseen_prior = self._unseen_prior[:count], self._unseen_prior[count:]
        if self._demonstrations:
            for start in range(0, len(indices), self._batch_size):
                self._update_statistics(self._demonstrations.prior, indices[start : start + self._batch_size])

    def _load_prior(self, layout: Layout, row_bytes: int) -> ReplayBuffer:
        """On a resume the checkpoint then replaces the statistics, so each step still counts once."""
        data = PriorData(self._config, layout, row_bytes, self._agent.acts_for)
        buffer = self._new_buffer(data.row_count)
        for indices in data.fill(buffer, self._new_relabeler()):
            self._update_statistics(buffer, indices)
        return buffer

    def _store(self, rows: Rows) -> Iterator[Indices]:
        for indices in super()._store(rows):
            if self._demonstrations:
                self._demonstrations.note(indices)
            yield indices
            if self._config.priority_replay_initial == "td_error":
                self._prioritize(indices)  # now that the transformers have seen them

    @torch.no_grad()
    def _prioritize(self, new: Indices) -> None:
        if isinstance(buffer := self._buffer, PrioritizedBuffer):
            for start in range(0, len(new), self._batch_size):
                indices = new[start : start + self._batch_size]
                errors = self._algorithm.td_error(self._batch(buffer, indices))
                buffer.set_errors(indices, errors.float().cpu().numpy())

    def state_dict(self) -> dict[str, Any]:
        return {
            **super().state_dict(),
            "pretrained": self._pretrained,
            "unseen_prior": len(self._unseen_prior),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._pretrained = state.get("pretrained", 0)
        self._unseen_prior = self._unseen_prior[len(self._unseen_prior) - state.get("unseen_prior", 0) :]

    def figures(self) -> dict[str, Any]:
        if not (wanted := self._config.pretrain_updates):
            return super().figures()
        return super().figures() | {"pretrained": self._pretrained, "pretrain_updates": wanted}

    @property
    def ready(self) -> bool:
        has_data = bool(self._buffer.held or self._demonstrations)
        return has_data and self._collected >= (self._config.initial_collect_steps or 0)

    @property
    def stages_over(self) -> tuple[bool, ...]:
        return not self._imitation_share(), not self._actor_rests()

    def pretrain(self) -> Iterator[Metrics]:
        """Also after a resume from a checkpoint that has lost it, though the plant has moved."""
        while self._pretrained < self._config.pretrain_updates and not self._agent.progress.updates:
            if len(self._unseen_prior):
                settle_ranges(self._agent, "none")
                self._show_prior(len(self._unseen_prior))
            batch = self._joined(self._draw_demonstrations(self._batch_size))
            assert self._demonstrations
            update = self._imitate(batch, self._shown_batch() if self._demonstrations.has_idle else batch)
            self._pretrained += 1
            yield update.metrics

    def train(self, policy_version: int) -> Iterator[Metrics]:
        for _ in range(self._updates):
            if not (draws := self._draw()):
                return
            batch = self._joined(draws)
            self._make_optimizers()
            update = self._update(batch)
            if self._config.priority_replay:
                self._set_priorities(draws, update.td_error)
            yield update.metrics

    def _update(self, batch: Batch) -> Update:
        algorithm, self._made_whole_update = self._algorithm, False
        if (share := self._imitation_share()) and self._random.random() < share:
            return self._imitate(batch, self._shown_batch())
        if self._actor_rests():
            return checked_update(algorithm, algorithm.update_critics(batch))
        self._made_whole_update = True
        return checked_update(algorithm, algorithm.update(batch))

    def _actor_rests(self) -> bool:
        is_from_another_run = self._algorithm.has_head_start and not self._pretrained
        return is_from_another_run and self._agent.progress.updates < _CRITIC_UPDATES

    def _shown_batch(self) -> Batch:
        assert self._demonstrations
        return self._joined(self._demonstrations.draw_shown(self._batch_size, self._random))

    def _draw(self) -> Draws:
        size, share, buffer = self._batch_size, self._config.prior_data_share, self._buffer
        if not self._demonstrations:
            return [(buffer, buffer.draw(size, self._random))] if buffer.held else []
        shown = size if share == 1 or not buffer.held else max(min(round(share * size), size - 1), 1)
        own = [(buffer, buffer.draw(size - shown, self._random))] if shown < size else []
        return [*own, *self._draw_demonstrations(shown)]

    def _draw_demonstrations(self, count: int) -> Draws:
        assert self._demonstrations
        return self._demonstrations.draw(count, self._random)

    def _joined(self, draws: Draws) -> Batch:
        batch, *others = (self._batch(buffer, indices) for buffer, indices in draws)
        return (
            Batch(*(map_nest(_join, *each) for each in zip(batch, *others, strict=True))) if others else batch
        )

    def _imitation_share(self) -> float:
        """Of the updates. The critics have seen only the actions that were shown, and mislead at first."""
        if not (self._pretrained and self._demonstrations and len(self._demonstrations.shown)):
            return 0.0
        # A task that takes long to show also takes the critics long to learn.
        length = self._config.imitation_steps or min(max(5 * len(self._demonstrations.shown), 5000), 100_000)
        return max(1 - self._agent.progress.env_steps / length, 0)

    def _imitate(self, batch: Batch, demonstrations: Batch) -> Update:
        loss = self._algorithm.imitation_loss(demonstrations)
        descend(loss, self._imitation_optimizer)
        update = checked_update(self._algorithm, self._algorithm.update_critics(batch))
        return update._replace(metrics={**update.metrics, "imitation_loss": loss.detach()})

    @cached_property
    def _imitation_optimizer(self) -> torch.optim.Optimizer:
        """Its own, so that Adam evens out this loss and the algorithm's, whatever the size of the rewards."""
        return adam(self._algorithm.policy.parameters(), _IMITATION_RATE)

    def _set_priorities(self, draws: Draws, td_error: torch.Tensor | None) -> None:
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
        action = self._tensors(buffer.group("prev_action", paths.second))
        if steps := self._agent.steps:
            action = steps.step(action, self._tensors(buffer.group("prev_action", indices)))
        if residual := self._agent.residual:
            action = residual.correction(
                action, self._tensors(buffer.column("observation/base_action", indices))
            )
        return Batch(
            observation=self._shift(self._observation(buffer, indices)),
            action=action,
            reward=rewards[0] if self._steps == 1 else (rewards * self._tensors(paths.reward_weights)).sum(0),
            discount=self._tensors(paths.discount),
            next_observation=self._shift(self._observation(buffer, paths.last)),
            weight=self._tensors(weight),
        )


def _join(*parts: torch.Tensor) -> torch.Tensor:
    return torch.cat(parts)
