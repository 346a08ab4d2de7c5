"""What an algorithm is to the trainer. It owns a policy and learns; it never sees an env or an unroller.

Observations and actions keep the dtypes and ranges of their spaces, so images are still uint8.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, TypeAlias

import torch
from torch import nn

from alf_async.config.trainer_config import TrainerConfig
from alf_async.core.errors import ConfError
from alf_async.core.nest import Nest
from alf_async.core.spaces import Space
from alf_async.unroll.policy.policy import Policy

# Scalar tensors, left on their device: the trainer reads them only when it writes a summary.
Metrics: TypeAlias = Mapping[str, torch.Tensor]


class Batch(NamedTuple):
    """Transitions of up to n steps, cut short at an episode's end or a gap. Each field is [batch, ...].

    The target of a value is `reward + discount * value(next_observation)`.
    """

    observation: Nest
    action: Nest
    reward: torch.Tensor  # the discounted sum over the steps
    discount: torch.Tensor  # gamma to the power of the steps; 0 after termination
    next_observation: Nest
    weight: torch.Tensor  # corrects for prioritised sampling; otherwise ones


class Rollout(NamedTuple):
    """Holds one-step transitions, sorted by env and then by time. Each field is [steps, ...]."""

    observation: Nest
    action: Nest
    reward: torch.Tensor
    discount: torch.Tensor  # 0 after termination, else 1; gamma is not applied
    next_observation: Nest
    continued: torch.Tensor  # bool: the next entry starts where this one ends
    policy_state: Nest  # what the acting policy was given with `observation`
    policy_info: Nest  # what it recorded with `action`


@dataclass(frozen=True)
class Task:
    """This is the one argument that the trainer gives `algorithm_ctor`."""

    observation_space: Space  # after the data transformers
    action_space: Space
    num_unrollers: int = 1
    envs_per_unroller: int = 1  # so `time_step.env_id // envs_per_unroller` is an env's unroller
    step_interval: float = 0.0  # seconds; 0 if the env is not paced


class Progress(NamedTuple):
    env_steps: int
    updates: int
    fraction: float  # of num_env_steps or num_iterations; stays 0 in a run without an end
    share: float = 1.0  # of a correction that reaches the plant

    @property
    def run_steps(self) -> float:
        """The run ends after about this many env steps. They are infinite if that is not known."""
        return self.env_steps / self.fraction if self.fraction else math.inf


class Algorithm(nn.Module):
    """Subclass OffPolicyAlgorithm or OnPolicyAlgorithm. Checkpoints hold the `state_dict` and optimizers."""

    policy: Policy
    gamma: float = 0.99

    # Values for the TrainerConfig settings that the conf leaves at None.
    trainer_defaults: ClassVar[Mapping[str, Any]] = {}

    learns: ClassVar[bool] = True  # False stands in for one while steps are only collected
    # True asks for the legal choices beside each transformed observation. An ActionMask takes the two apart.
    obeys_action_mask: ClassVar[bool] = False
    has_head_start = False  # the trainer sets it if the policy is pretrained or comes from another run
    corrects_a_base = False  # the trainer sets it if the policy's actions are added to a base policy's
    # Above 0, a policy that takes steps waits before it reverses a joint. See training/agent/steps.py.
    smoothness: float = 0.0

    def is_trained(self, progress: Progress) -> bool:
        """While this is false, a policy should act at random to warm up."""
        return self.has_head_start or progress.updates > 0

    def make_optimizers(self) -> dict[str, torch.optim.Optimizer]:
        """It is called once, on the learner's device. The unroller's copy never calls it."""
        raise NotImplementedError(f"{type(self).__name__} must define make_optimizers()")

    @cached_property
    def optimizers(self) -> dict[str, torch.optim.Optimizer]:
        optimizers: Any = self.make_optimizers()
        if not isinstance(optimizers, dict) or not all(
            hasattr(one, "param_groups") for one in optimizers.values()
        ):
            raise ConfError(
                f"{type(self).__name__}.make_optimizers returned {' '.join(repr(optimizers).split()):.60}. "
                'It must return a dict of optimizers by name, such as {"main": optimizer}.'
            )
        return optimizers

    def start_around(self, calm_action: Nest) -> None:
        """Hears of the calm command, as a batch of one, unless the policy has learned something already."""

    def follow_schedule(self, progress: Progress) -> None:
        """Sets learning rates and exploration. Called before the first action and before each iteration."""

    def go_on_from_policy(self, progress: Progress) -> None:
        """The policy has been given earlier weights. Whatever learns or opens ahead of it goes back too."""

    def after_upset(self, progress: Progress, steps_ago: int) -> None:
        """The reward broke off so many env steps ago, and stayed away until its episode ended."""


class Update(NamedTuple):
    metrics: Metrics
    td_error: torch.Tensor | None = None  # [batch]; prioritised replay needs it


class NewSteps(NamedTuple):
    """Holds one-step transitions in the order in which they came, after the data transformers."""

    observation: Nest
    reward: torch.Tensor
    discount: torch.Tensor  # 0 after termination, else 1
    source: torch.Tensor  # which env


class OffPolicyAlgorithm(Algorithm):
    """Learns from batches sampled from replay."""

    # The parts of `update` that are pure tensor code, from nests of tensors to nests of tensors.
    compiled_methods: ClassVar[tuple[str, ...]] = ()

    def observe_new_steps(self, steps: NewSteps) -> None:
        """Sees each step once, for running statistics. Hindsight adds imagined ones, of negative sources."""

    def update(self, batch: Batch) -> Update:
        """Takes one gradient step."""
        raise NotImplementedError(f"{type(self).__name__} must define update(batch)")

    def td_error(self, batch: Batch) -> torch.Tensor:
        """Returns [batch], and learns nothing. `priority_replay_initial = 'td_error'` needs it."""
        raise NotImplementedError

    def imitation_loss(self, batch: Batch) -> torch.Tensor:
        """Measures how far the policy is from the batch's actions. `pretrain_updates` needs it."""
        raise NotImplementedError

    def update_critics(self, batch: Batch) -> Update:
        """Does what `update` does, without any part for the actor, so that the critics catch up with it."""
        return self.update(batch)


class OnPolicyAlgorithm(Algorithm):
    """Learns from the newest steps, and then discards them."""

    def learn(self, rollout: Rollout, config: TrainerConfig) -> Iterator[Metrics]:
        """Yields after each gradient step, which lets the trainer store new steps and answer signals."""
        raise NotImplementedError(f"{type(self).__name__} must define learn(rollout, config)")
