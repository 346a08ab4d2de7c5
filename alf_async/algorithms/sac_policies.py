"""SAC's policies for continuous and discrete actions, and how each one reads the critics."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import nn

from alf_async.algorithms.actions import BoxActions, DiscreteActions
from alf_async.algorithms.noise import NoiseColor, make_noise
from alf_async.core.nest import Nest
from alf_async.core.steps import AlgStep, TimeStep
from alf_async.networks import mlp
from alf_async.policy.policy import Policy

_LOG_STD_RANGE = (-10.0, 2.0)
# Of a random policy's entropy. With two actions, the better one is then taken 95% of the time.
_DISCRETE_ENTROPY_SHARE = 0.3
_IMITATION_LOG_STD = math.log(0.03)  # a pretrained policy explores little
# Its entropy is thus far below the target. At the usual temperature each step would cost so much that the
# critics would prefer to end the episode, so the temperature is held here for as long as it imitates.
IMITATION_LOG_TEMPERATURE = math.log(1e-4)

# From the input's size, the hidden sizes and the output's size to a network.
ActorCtor: TypeAlias = Callable[[int, Sequence[int], int], Any]


class SacPolicy(Policy):
    traceable = True

    # Set by subclasses.
    critic_input_size: int
    critic_output_size: int
    default_target_entropy: float

    # Multiplies the actor's outputs. It is 0 during warm-up, which spreads actions over the whole space.
    trained: torch.Tensor

    def __init__(
        self, encoder: Any, hidden_sizes: Sequence[int], output_size: int, actor_ctor: ActorCtor = mlp
    ) -> None:
        super().__init__()
        self.encoder = encoder
        self.actor = actor_ctor(encoder.output_size, hidden_sizes, output_size)
        self.register_buffer("trained", torch.tensor(1.0))

    def action_values(self, critics: nn.Module, features: torch.Tensor, action: torch.Tensor) -> torch.Tensor:
        """Each critic's value [critics, batch] of actions that the env took."""
        raise NotImplementedError

    def expected_values(
        self, critics: nn.Module, features: torch.Tensor, outputs: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Each critic's value [critics, batch] of acting on the actor's `outputs`, and the entropy."""
        raise NotImplementedError

    def imitation_loss(self, observation: Nest, action: torch.Tensor) -> torch.Tensor:
        raise NotImplementedError


class GaussianSacPolicy(SacPolicy):
    """A Gaussian squashed by tanh. Expectations are estimated from one differentiable sample."""

    def __init__(
        self,
        encoder: Any,
        hidden_sizes: Sequence[int],
        actions: BoxActions,
        noise_color: NoiseColor,
        actor_ctor: ActorCtor = mlp,
    ) -> None:
        super().__init__(encoder, hidden_sizes, 2 * actions.size, actor_ctor)
        self.actions = actions
        self.noise = make_noise(noise_color, actions.size)
        self.critic_input_size = encoder.output_size + actions.size
        self.critic_output_size = 1
        self.default_target_entropy = -actions.size

    def initial_state(self, batch_size: int) -> Nest:
        return self.noise.initial_state(batch_size)

    def recorded_state(self, state: Nest) -> Nest:
        return ()

    def rollout_step(self, time_step: TimeStep, state: Nest) -> AlgStep:
        mean, log_std = self._gaussian(self.actor(self.encoder(time_step.observation)) * self.trained)
        noise, state = self.noise(mean, time_step, state)
        return AlgStep(self.actions.to_env(self.squash(torch.addcmul(mean, log_std.exp(), noise))), state)

    def predict_step(self, time_step: TimeStep, state: Nest) -> AlgStep:
        mean = self.actor(self.encoder(time_step.observation))[:, : self.actions.size]
        return AlgStep(self.actions.to_env(self.squash(mean)), state)

    def squash(self, sample: torch.Tensor) -> torch.Tensor:
        return sample.tanh()

    def action_values(self, critics: nn.Module, features: torch.Tensor, action: torch.Tensor) -> torch.Tensor:
        return critics(torch.cat([features, self.actions.from_env(action)], dim=1)).squeeze(2)

    def expected_values(
        self, critics: nn.Module, features: torch.Tensor, outputs: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        action, entropy = self.sample(outputs)
        return critics(torch.cat([features, action], dim=1)).squeeze(2), entropy

    def imitation_loss(self, observation: Nest, action: torch.Tensor) -> torch.Tensor:
        """A squared error. The likelihood would be ruled by actions on a bound, which tanh never reaches."""
        mean, log_std = self.actor(self.encoder(observation)).chunk(2, dim=1)
        error = self.squash(mean) - self.actions.from_env(action).clamp(-1, 1)
        return error.square().mean() + 0.1 * (log_std - _IMITATION_LOG_STD).square().mean()

    def sample(self, outputs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """A differentiable action [batch, size] in [-1, 1], and an estimate [batch] of the entropy."""
        mean, log_std = self._gaussian(outputs)
        sample = torch.addcmul(mean, log_std.exp(), torch.randn_like(mean))
        # The Gaussian's entropy plus log(1 - tanh(x)^2), as 2 (log 2 + x - softplus(2 x)) to stay finite.
        entropy = log_std.add(sample - nn.functional.softplus(2 * sample), alpha=2).sum(1)
        entropy = entropy + self.actions.size * (math.log(2 * math.pi * math.e) / 2 + 2 * math.log(2))
        return self.squash(sample), entropy

    def _gaussian(self, outputs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return outputs[:, : self.actions.size], outputs[:, self.actions.size :].clamp(*_LOG_STD_RANGE)


class CategoricalSacPolicy(SacPolicy):
    """A softmax for each branch. The critics value every choice, so expectations are exact."""

    def __init__(self, encoder: Any, hidden_sizes: Sequence[int], actions: DiscreteActions) -> None:
        super().__init__(encoder, hidden_sizes, actions.size)
        self.actions = actions
        self.critic_input_size = encoder.output_size
        self.critic_output_size = actions.size
        self.default_target_entropy = _DISCRETE_ENTROPY_SHARE * actions.max_entropy

    def rollout_step(self, time_step: TimeStep, state: Nest) -> AlgStep:
        logits = self.actions.split(self.actor(self.encoder(time_step.observation)) * self.trained)
        return AlgStep(self.actions.to_env(self.actions.sample(logits)))

    def predict_step(self, time_step: TimeStep, state: Nest) -> AlgStep:
        logits = self.actions.split(self.actor(self.encoder(time_step.observation)))
        return AlgStep(self.actions.to_env(self.actions.best(logits)))

    def action_values(self, critics: nn.Module, features: torch.Tensor, action: torch.Tensor) -> torch.Tensor:
        return self.actions.value_of(self.actions.split(critics(features)), self.actions.from_env(action))

    def expected_values(
        self, critics: nn.Module, features: torch.Tensor, outputs: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        log_probabilities = self.actions.log_probabilities(self.actions.split(outputs))
        values = (log_probabilities.exp() * self.actions.split(critics(features))).sum((-2, -1))
        return values, self.actions.entropy(log_probabilities)

    def imitation_loss(self, observation: Nest, action: torch.Tensor) -> torch.Tensor:
        return self.actions.cross_entropy(self.actions.split(self.actor(self.encoder(observation))), action)
