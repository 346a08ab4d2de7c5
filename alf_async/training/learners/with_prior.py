"""The off-policy learner of a run with prior data, which it mixes into each batch and may imitate."""

import logging
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import torch

from alf_async.algorithms.algorithm import Batch, Metrics, Update
from alf_async.algorithms.optimization import adam, descend
from alf_async.core.errors import ConfError
from alf_async.core.layout import Layout, Rows
from alf_async.core.nest import map_nest
from alf_async.training.learners import held_out
from alf_async.training.learners.off_policy import OffPolicyLearner, concatenate
from alf_async.training.learners.policy_learner import checked_update
from alf_async.training.learners.pose_shifts import PoseShifts
from alf_async.training.learners.prior_data import Demonstrations, Draws, PriorData
from alf_async.training.learners.replay import Indices
from alf_async.transformers.moments import settle_ranges

_IMITATION_RATE = 1e-3
_MOST_STEPS_TO_FIND_JOINTS = 512

_logger = logging.getLogger("alf_async")


class LearnerWithPrior(OffPolicyLearner):
    """A set share of each batch is of the prior data and the takeovers."""

    _own_columns = ("intervened", "mark")

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        config, member = self._config, self._member
        self._demonstrations = Demonstrations(self._prior, self._buffer)
        self._stages.shown_steps = len(self._demonstrations.shown)
        if config.pretrain_updates and not self._stages.shown_steps:
            raise ConfError(
                "Nobody was at the controls in any step of TrainerConfig.prior_data, so there is nothing to "
                "imitate. Collect with a person or a base_policy, or unset TrainerConfig.pretrain_updates.",
                setting="TrainerConfig.pretrain_updates",
            )
        # Another run's statistics replace those of the prior data, which must then be shown again.
        self._unseen_prior = self._prior.held_indices() if config.init_from else np.empty(0, np.intp)
        self._gives_positions = self._kept_layout.has_hold and not (member.residual or member.steps)

    def _load_prior(self, layout: Layout, row_bytes: int) -> None:
        """On a resume the checkpoint then replaces the statistics, so each step still counts once."""
        data = PriorData(self._config, layout, row_bytes, self._member.acts_for)
        self._prior = self._new_buffer(data.row_count)
        for indices in data.fill(self._prior, self._new_relabeler()):
            self._update_statistics(self._prior, indices, is_prior=True)

    def add(self, rows: Rows) -> None:
        super().add(rows)
        self._show_prior(len(rows))  # no faster than the plant's steps, so that learning keeps up

    def _show_prior(self, count: int) -> None:
        indices, self._unseen_prior = self._unseen_prior[:count], self._unseen_prior[count:]
        for start in range(0, len(indices), self._batch_size):
            self._update_statistics(self._prior, indices[start : start + self._batch_size], is_prior=True)

    def _store(self, rows: Rows) -> Iterator[Indices]:
        for indices in super()._store(rows):
            self._demonstrations.note(indices)
            yield indices

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "unseen_prior": len(self._unseen_prior)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._unseen_prior = self._unseen_prior[len(self._unseen_prior) - state.get("unseen_prior", 0) :]

    def _has_data(self) -> bool:
        return True

    def pretrain(self) -> Iterator[Metrics]:
        if not self._config.pretrain_updates or self._stages.progress.updates:
            return
        imitated, judged = held_out.hold_out(self._prior, self._demonstrations.shown)
        while self._stages.is_pretraining:
            if len(self._unseen_prior):
                settle_ranges(self._member, "none")
                self._show_prior(len(self._unseen_prior))
            batch = self._joined(self._demonstrations.draw(self._batch_size, self._random))
            update = self._imitate(batch, [(self._prior, self._random.choice(imitated, self._batch_size))])
            self._stages.pretrained += 1
            yield update.metrics
        if len(judged):
            self._judge(judged, imitated[:: 1 + len(imitated) // len(judged) // 10])
        else:
            _logger.warning("The shown steps are too few to tell whether the policy is fit to drive.")

    def _judge(self, judged: Indices, imitated: Indices) -> None:
        member, prior = self._member, self._prior
        inputs = (
            (self._observation(prior, part), self._tensors(prior.group("prev_action", part)))
            for part in np.array_split(judged, -(-len(judged) // self._batch_size))
        )
        predicted = map_nest(concatenate, *held_out.greedy_actions(self._algorithm.policy, inputs))
        seen = prior.group("observation", judged) if self._gives_positions else ()
        actions = predicted, self._action(prior, judged), self._action(prior, imitated)
        score = held_out.score(member.action_space, *actions, seen)
        self._stages.held_out = {"held_out_error": score.error, "trivial_error": score.trivial_error}
        score.tell(f"the policy of {', '.join(member.acts_for)}" if member.acts_for else "the policy")

    def _draw(self, batches: int) -> Draws:
        size, share, buffer = self._batch_size, self._config.prior_data_share, self._buffer
        shown = size if share == 1 or not buffer.held else max(min(round(share * size), size - 1), 1)
        own = [(buffer, self._draw_own(batches * (size - shown)))] if shown < size else []
        return [*own, *self._demonstrations.draw(batches * shown, self._random)]

    def _update(self, batch: Batch) -> Update:
        if (share := self._stages.imitation_share) and self._random.random() < share:
            return self._imitate(batch, self._demonstrations.draw_shown(self._batch_size, self._random))
        return super()._update(batch)

    def _imitate(self, batch: Batch, shown: Draws) -> Update:
        loss = self._algorithm.imitation_loss(self._shown_batch(shown))
        descend(loss, self._imitation_optimizer)
        update = checked_update(self._algorithm, self._algorithm.update_critics(batch))
        return update._replace(metrics={**update.metrics, "imitation_loss": loss.detach()})

    def _shown_batch(self, draws: Draws) -> Batch:
        batch = self._joined(draws)
        if not (self._gives_positions and self._pose_shifts.reading_of):
            return batch
        raw = map_nest(concatenate, *(self._tensors(buffer.observation(each)) for buffer, each in draws))
        raw, action = self._pose_shifts(raw, batch.action, len(batch.reward), self._transformers.history)
        return batch._replace(
            observation=self._shift(self._transformers.transform_observation(raw)), action=action
        )

    @cached_property
    def _pose_shifts(self) -> PoseShifts:
        shown = self._demonstrations.shown
        some = shown[:: 1 + len(shown) // _MOST_STEPS_TO_FIND_JOINTS]
        observation, action = self._prior.group("observation", some), self._action(self._prior, some)
        return PoseShifts(self._member.action_space, observation, action, self._random)

    @cached_property
    def _imitation_optimizer(self) -> torch.optim.Optimizer:
        """Imitation has its own, so that Adam evens out the two losses, whatever the size of the rewards."""
        return adam(self._algorithm.parameters(), _IMITATION_RATE)
