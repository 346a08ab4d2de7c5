"""The learner for algorithms that learn from replay."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from alf_async.algorithms.algorithm import Batch, Metrics, NewSteps, OffPolicyAlgorithm, Update
from alf_async.config.trainer_config import TrainerConfig
from alf_async.core.errors import ConfError
from alf_async.core.layout import Layout, Rows
from alf_async.core.marks import rewarded_by_marks
from alf_async.core.nest import Nest, map_nest
from alf_async.training.agent.agent import Member
from alf_async.training.learners import focus
from alf_async.training.learners.hindsight import hindsight_for
from alf_async.training.learners.policy_learner import PolicyLearner, checked_update
from alf_async.training.learners.prior_data import Draws
from alf_async.training.learners.priorities import PrioritizedBuffer
from alf_async.training.learners.replay import Indices, ReplayBuffer, choose_capacity, follow, made_up_episode
from alf_async.transformers.moments import RewardMoments
from alf_async.transformers.transformer import DataTransformer
from alf_async.unroll.realtime.memory import require_memory

_REPLAY_ROWS = 1_000_000
_FRAME_BYTES = 9_000_000_000  # of stored frames, which the disk must have room for
_BYTES_PER_PATH_STEP = 16
_MOST_BATCHES, _DRAWN_BYTES = 32, 2_000_000  # at one draw


class OffPolicyLearner(PolicyLearner):
    """Samples batches of n-step transitions from replay."""

    _own_columns: tuple[str, ...] = ()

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
        assert isinstance(member.algorithm, OffPolicyAlgorithm)
        assert config.mini_batch_size and config.mini_batch_length and config.num_updates_per_train_iter
        super().__init__(member, config, layout, device, seed, base)
        self._algorithm, self._relabel_stored = member.algorithm, self._new_relabeler()
        self._batch_size = config.mini_batch_size
        self._steps = config.mini_batch_length - 1
        self._updates = config.num_updates_per_train_iter

        self._is_observed = (
            type(self._algorithm).observe_new_steps is not OffPolicyAlgorithm.observe_new_steps
        )
        self._extras = ("source",) * self._is_observed + self._own_columns + self._columns
        self._focus = 0 if config.priority_replay else config.focus_share or 0
        self._extras += focus.COLUMNS * bool(self._focus)
        self._hindsight = hindsight_for(config, layout, self._algorithm, self._random)
        self._extras += ("source", "env_info") if self._hindsight else ()

        history = member.transformers.history
        row_bytes = ReplayBuffer.bytes_per_row(self._kept_layout, history, self._extras)
        if config.priority_replay:
            row_bytes += PrioritizedBuffer.EXTRA_BYTES_PER_ROW
        setting = "TrainerConfig.mini_batch_size"
        batch_bytes = self._batch_size * (2 * row_bytes * (history + 1) + _BYTES_PER_PATH_STEP * self._steps)
        require_memory(batch_bytes, f"A batch of {self._batch_size:,}", f"Lower {setting}.", setting)
        self._drawn: list[Batch] = []  # for the next updates
        self._updates_on_these_rows = self._updates_on_earlier_rows = 0
        # Each update changes the priorities by which the next batch is drawn.
        self._most_batches = 1 if config.priority_replay else min(_DRAWN_BYTES // batch_bytes, _MOST_BATCHES)
        self._load_prior(layout, row_bytes)
        least = sources * (history + config.mini_batch_length)
        default_rows = _REPLAY_ROWS
        if member.frozen_encoder and config.save_experience:  # The disk must hold all these rows' frames.
            default_rows = min(default_rows, _FRAME_BYTES // layout.dtype.itemsize)
        self.capacity = choose_capacity(
            config, sources, row_bytes, default_rows, least, member.rows_per_step, memory_share
        )
        self._buffer = self._new_buffer(self.capacity)

    def _load_prior(self, layout: Layout, row_bytes: int) -> None:
        """It comes before replay is made, so that replay is sized by the memory that is left."""

    def _new_buffer(self, capacity: int) -> ReplayBuffer:
        layout, history = self._kept_layout, self._transformers.history
        buffer = (
            PrioritizedBuffer(layout, capacity, history, self._config.priority_replay_alpha, self._extras)
            if self._config.priority_replay
            else ReplayBuffer(layout, capacity, history, self._extras)
        )
        buffer.keep_on(self._device)
        return buffer

    def _update_statistics(self, buffer: ReplayBuffer, indices: Indices, is_prior: bool) -> None:
        for steps in self._new_steps(buffer, indices, is_prior):
            self._observe(*steps, is_prior)

    def _new_steps(self, buffer: ReplayBuffer, indices: Indices, is_prior: bool) -> Draws:
        imagined = self._hindsight.observe(buffer, indices, is_prior) if self._hindsight else []
        return [(buffer, indices), *imagined]

    def _observe(self, buffer: ReplayBuffer, indices: Indices, is_prior: bool) -> None:
        super()._update_statistics(buffer, indices, is_prior)
        if self._is_observed and len(indices):
            later = buffer.successor(indices)
            reward, discount, source = (
                self._tensors(buffer.column(name, later)) for name in NewSteps._fields[1:]
            )
            reward = self._transformers.transform_reward(reward)
            self._algorithm.observe_new_steps(
                NewSteps(self._observation(buffer, indices), reward, discount, source)
            )

    def restore(self, rows: Rows, file: str) -> None:
        rows = rewarded_by_marks(rows) if self._config.reward_from else rows
        for indices in self._store(self._relabel_stored(self._outliers.of_a_file(rows, file), file, True)):
            for steps in self._new_steps(self._buffer, indices, is_prior=False):
                self._recall_rewards(*steps)

    def _recall_rewards(self, buffer: ReplayBuffer, indices: Indices) -> None:
        if self._failures:
            self._failures.observe(buffer, indices)
        if not (len(indices) and (self._is_observed or self._transformers.has_statistics)):
            return
        later = buffer.successor(indices)
        reward, discount = (self._tensors(buffer.column(name, later)) for name in ("reward", "discount"))
        source = self._tensors(buffer.column("source", later)) if self._is_observed else None
        for part in [*self._transformers, self._algorithm]:
            for each in part.modules():
                if isinstance(each, RewardMoments):
                    each.recall(reward, discount, source)
            if isinstance(part, DataTransformer):
                reward = part.transform_reward(reward)

    def add(self, rows: Rows) -> None:
        self._drawn = []
        self._updates_on_earlier_rows, self._updates_on_these_rows = self._updates_on_these_rows, 0
        super().add(rows)

    def _store(self, rows: Rows) -> Iterator[Indices]:
        for indices in super()._store(rows):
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
            "pretrained": self._stages.pretrained,
            "imitation_left": self._stages.imitation_left,
            "held_out": self._stages.held_out,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._stages.pretrained = state.get("pretrained", 0)
        self._stages.held_out = state.get("held_out", {})
        self._stages.imitation_left = state.get("imitation_left", 1.0)

    @property
    def ready(self) -> bool:
        return self._has_data() and self._collected >= (self._config.initial_collect_steps or 0)

    def _has_data(self) -> bool:
        return bool(self._buffer.held)

    def train(self, policy_version: int) -> Iterator[Metrics]:
        for _ in range(self._updates):
            if not self._drawn:
                if not (draws := self._draw(count := self._batches_to_draw())):
                    return
                self._drawn = _dealt(self._joined(draws, in_hindsight=True), count)
                self._make_optimizers()
            self._updates_on_these_rows += 1
            update = self._update(self._drawn.pop())
            if self._config.priority_replay:
                self._set_priorities(draws, update.td_error)
            yield update.metrics

    def _batches_to_draw(self) -> int:
        """Many cost little more than one. They are dropped when rows come, so none is out of date."""
        expected = self._updates_on_earlier_rows - self._updates_on_these_rows
        return max(min(expected if expected > 0 else self._updates_on_these_rows // 2, self._most_batches), 1)

    def _update(self, batch: Batch) -> Update:
        algorithm = self._algorithm
        if self._stages.actor_rests:
            return checked_update(algorithm, algorithm.update_critics(batch))
        return checked_update(algorithm, algorithm.update(batch))

    def example_batch(self) -> Batch:
        rows = made_up_episode(self._kept_layout, self._transformers.history + self._steps)
        buffer = self._new_buffer(len(rows))
        return self._batch(buffer, np.resize(buffer.add(rows), self._batch_size))

    def _draw(self, batches: int) -> Draws:
        return [(self._buffer, self._draw_own(batches * self._batch_size))] if self._buffer.held else []

    def _draw_own(self, count: int) -> Indices:
        if self._config.priority_replay:
            return self._buffer.draw(count, self._random)
        return focus.draw_with_focus(self._buffer, count, self._focus, self._random, self._stages.fresh_steps)

    def _joined(self, draws: Draws, in_hindsight: bool = False) -> Batch:
        batch, *others = (self._batch(buffer, indices, in_hindsight) for buffer, indices in draws)
        return (
            Batch(*(map_nest(concatenate, *each) for each in zip(batch, *others, strict=True)))
            if others
            else batch
        )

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

    def _batch(self, buffer: ReplayBuffer, indices: Indices, in_hindsight: bool = False) -> Batch:
        paths = follow(buffer, indices, self._steps, self._algorithm.gamma)
        if in_hindsight and self._hindsight:
            buffer, paths = self._hindsight.relabel(buffer, indices, paths)
        reward, discount = self._return(buffer, indices, paths)
        if isinstance(buffer, PrioritizedBuffer):
            beta = self._config.priority_replay_beta
            weight = buffer.importance(indices, beta + (1 - beta) * self._stages.progress.fraction)
        else:
            weight = np.ones(len(indices), np.float32)
        return Batch(
            observation=self._shift(self._observation(buffer, indices)),
            action=self._action(buffer, indices),
            reward=reward,
            discount=discount,
            next_observation=self._shift(self._observation(buffer, paths.last)),
            weight=self._tensors(weight),
        )

    def _action(self, buffer: ReplayBuffer, indices: Indices) -> Nest:
        """Returns what was executed, in the algorithm's own space."""
        action = self._tensors(buffer.group("prev_action", buffer.successor(indices)))
        if steps := self._member.steps:
            action = steps.step(action, self._tensors(buffer.group("prev_action", indices)))
        if residual := self._member.residual:
            return residual.correction(
                action, self._tensors(buffer.column("observation/base_action", indices))
            )
        return action


def _dealt(nest: Nest, count: int) -> list[Any]:
    """Deals a batch's rows out like cards, so that each of `count` gets the same share of every source."""
    if count == 1 or (isinstance(nest, tuple | dict) and not nest):
        return [nest] * count
    if torch.is_tensor(nest):
        return list(nest.unflatten(0, (len(nest) // count, count)).transpose(0, 1).contiguous().unbind())
    if isinstance(nest, dict):
        return [dict(zip(nest, hand, strict=True)) for hand in _dealt(tuple(nest.values()), count)]
    hands = zip(*(_dealt(part, count) for part in nest), strict=True)
    return list(map(getattr(nest, "_make", tuple), hands))


def concatenate(*parts: torch.Tensor) -> torch.Tensor:
    return torch.cat(parts)
