"""The learner of one policy keeps that policy's rows, and turns them into its algorithm's gradient steps."""

import abc
import math
from collections.abc import Iterator, Mapping
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
import torch

from alf_async.algorithms.algorithm import Algorithm, Metrics, Update
from alf_async.config.trainer_config import TrainerConfig
from alf_async.core.errors import ConfError
from alf_async.core.layout import Layout, Rows
from alf_async.core.nest import Nest, map_with_path
from alf_async.core.spaces import Array
from alf_async.core.steps import StepType
from alf_async.runs.marks import End
from alf_async.training.agent.agent import Member
from alf_async.training.learners.augmentation import RandomShifts
from alf_async.training.learners.failures import Failures
from alf_async.training.learners.outliers import OutlierFilter
from alf_async.training.learners.relabeling import LIVE, FeatureRows, Relabeler
from alf_async.training.learners.replay import Indices, Paths, ReplayBuffer
from alf_async.transformers.clocks import ClockFinder, Streams
from alf_async.transformers.moments import settle_ranges
from alf_async.unroll.policy.devices import upload

_SETTLING_UPDATES = 1000  # By then the networks rely on a constant to stay 0.


def checked_update(algorithm: Algorithm, update: Any) -> Update:
    """Checks what `update` returned."""
    method = f"{type(algorithm).__name__}.update"
    if not isinstance(update, Update):
        raise ConfError(
            f"{method} returned {type(update).__name__}. It must return Update(metrics), "
            "with Update from alf_async.algorithms."
        )
    _check_metrics(method, update.metrics)
    return update


def checked_steps(algorithm: Algorithm, steps: Any) -> Iterator[Metrics]:
    """Checks what `learn` yields."""
    method = f"{type(algorithm).__name__}.learn"
    if not isinstance(steps, Iterator):
        raise ConfError(
            f"{method} returned {type(steps).__name__}. It must yield its metrics after each gradient step."
        )
    for metrics in steps:
        _check_metrics(method, metrics)
        yield metrics


def _check_metrics(method: str, metrics: Any) -> None:
    if not isinstance(metrics, Mapping):
        raise ConfError(
            f"{method} gave {type(metrics).__name__} as its metrics. "
            'Give a dict of scalars by name, such as {"loss": loss.detach()}, or {} for none.'
        )
    for name, value in metrics.items():
        shape = getattr(value, "shape", None)  # not the value itself, for which a GPU would have to finish
        if shape is None and not isinstance(value, Real):
            raise ConfError(
                f"{method} gave the metric {name!r} as {type(value).__name__}. "
                "Give a scalar tensor or a number."
            )
        if shape and math.prod(shape) != 1:
            raise ConfError(
                f"{method} gave the metric {name!r} with the shape {tuple(shape)}. "
                "Reduce it to a scalar, for instance with .mean()."
            )


class PolicyLearner(abc.ABC):
    """Off-policy and on-policy learning share this. Its methods are those of the run's Learner."""

    capacity: int
    is_on_policy = False
    _buffer: ReplayBuffer

    def __init__(
        self,
        member: Member,
        config: TrainerConfig,
        layout: Layout,
        device: torch.device,
        seed: int,
        base: Any,
    ) -> None:
        self._member, self._stages, self._outliers = member, member.stages, OutlierFilter(layout)
        encoder = member.frozen_encoder
        features = FeatureRows(layout.seen, encoder, member.own_path, device) if encoder else None
        self._kept_layout = features.layout if features else layout.seen
        self._new_relabeler = partial(
            Relabeler, layout, base, config.reward_function, features, config.unroll.is_unsafe
        )
        self._relabel = self._new_relabeler()
        self._transformers = member.transformers
        if member.algorithm.obeys_action_mask:
            member.transformers.mask.warn_if_unfit()  # here, so that only the learner says it
        self._config = config
        self._device = device
        self._random = np.random.default_rng(seed)
        self._shift = RandomShifts(
            member.transformers.observation_space, config.image_shift or 0, self._random
        )
        self._collected = 0  # transitions, including those no longer held
        self._is_settled = False
        self._clock_finders = [each for each in member.modules() if isinstance(each, ClockFinder)]
        self._streams = Streams()
        self._failures = Failures(member.algorithm.gamma, self._reward) if layout.has_safeguards else None
        # Any buffer must keep these.
        self._columns = Streams.COLUMNS * bool(self._clock_finders) + Failures.COLUMNS * layout.has_safeguards
        self._columns += End._fields * bool(config.reward_from)

    @property
    def replay_steps(self) -> int:
        return self._buffer.held

    @property
    @abc.abstractmethod
    def ready(self) -> bool: ...

    @abc.abstractmethod
    def train(self, policy_version: int) -> Iterator[Metrics]: ...

    @abc.abstractmethod
    def restore(self, rows: Rows, file: str) -> None: ...

    def pretrain(self) -> Iterator[Metrics]:
        yield from ()

    def add(self, rows: Rows) -> None:
        if self._member.residual:
            self._member.residual.note_rows(rows)
        has_head_start = self._member.algorithm.has_head_start
        has_learned = has_head_start or self._stages.progress.updates >= _SETTLING_UPDATES
        if has_learned and not self._is_settled:
            self._is_settled = True
            # A policy that is still finding its way must see at once where it has got to, as in a first fall.
            settle_ranges(self._member, "all" if has_head_start else "closed")
        for indices in self._store(self._relabel(self._outliers.of_the_env(rows), LIVE, True)):
            self._update_statistics(self._buffer, indices, is_prior=False)

    def amend(self, row: Rows) -> None:
        if self._config.reward_from:
            # The scale of rewards must hear of a first success.
            self._update_statistics(self._buffer, self._buffer.amend(row, End._fields), is_prior=False)

    def state_dict(self) -> dict[str, Any]:
        return {"random": self._random.bit_generator.state}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._random.bit_generator.state = state["random"]

    def _store(self, rows: Rows) -> Iterator[Indices]:
        # A piece is at most half the buffer, so that it does not overwrite the rows that it continues.
        size = max(self._buffer.capacity // 2, 1)
        for start in range(0, len(rows), size):
            indices = self._buffer.add(rows[start : start + size])
            self._collected += len(indices)
            yield indices

    def _update_statistics(self, buffer: ReplayBuffer, indices: Indices, is_prior: bool) -> None:
        if self._failures:
            self._failures.observe(buffer, indices)
        if self._clock_finders and len(indices):
            self._tell_origins(buffer, indices, is_prior)
        if self._transformers.has_statistics and len(indices):
            observation, reward = (
                buffer.observation(indices),
                buffer.column("reward", buffer.successor(indices)),
            )
            self._transformers.update_statistics(self._tensors(observation), self._tensors(reward))

    def _tell_origins(self, buffer: ReplayBuffer, indices: Indices, is_prior: bool) -> None:
        columns = [buffer.column(name, indices).tolist() for name in Streams.COLUMNS]
        endings = int((buffer.column("step_type", buffer.successor(indices)) == StepType.LAST).sum())
        origins = self._streams.origins(columns, endings, is_prior)
        for finder in self._clock_finders:
            finder.origins = origins

    def _make_optimizers(self) -> None:
        """Without this call, a mistake in them might show only at the first checkpoint."""
        _ = self._member.algorithm.optimizers

    def _tensors(self, arrays: Nest) -> Nest:
        if isinstance(arrays, np.ndarray):
            return upload(arrays, self._device)
        if isinstance(arrays, torch.Tensor):  # Replay has kept it on the device.
            return arrays
        return map_with_path(lambda _, array: self._tensors(array), arrays)

    def _reward(self, rewards: Array) -> torch.Tensor:
        return self._transformers.transform_reward(self._tensors(rewards))

    def _return(
        self, buffer: ReplayBuffer, starts: Indices, paths: Paths
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns what each path earns, and the discount of the value at its end."""
        if self._failures:
            paths, failed = self._failures.cut(buffer, starts, paths)
        rewards = self._reward(paths.rewards)
        total = rewards[0] if len(rewards) == 1 else (rewards * self._tensors(paths.reward_weights)).sum(0)
        if self._failures:
            total = total + self._tensors(failed) * self._failures.value()
        return total, self._tensors(paths.discount)

    def _observation(self, buffer: ReplayBuffer, indices: Indices) -> Nest:
        return self._transformers.transform_observation(self._tensors(buffer.observation(indices)))
