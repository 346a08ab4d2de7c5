"""Soft actor-critic (Haarnoja et al. 2018), with the critics of REDQ and DroQ as settings."""

import math
from typing import Annotated

import torch
from torch import nn

from alf_async.algorithms.actions import MixedActions
from alf_async.algorithms.algorithm import Batch, Metrics, OffPolicyAlgorithm, Progress, Task, Update
from alf_async.algorithms.noise import NoiseColor
from alf_async.algorithms.optimization import (
    Target,
    Tau,
    UpdateCounter,
    adam,
    decay_learning_rate,
    descend,
    frozen,
)
from alf_async.algorithms.sac_policy import IMITATION_LOG_TEMPERATURE, Proposal, SacPolicy, critic_inputs
from alf_async.config import configurable
from alf_async.core.errors import ConfError
from alf_async.core.validation import (
    Few,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    Range,
    UnitFloat,
    Widths,
)
from alf_async.networks import StackedMlp, make_encoder
from alf_async.networks.encoders import EncoderCtor, build_encoder
from alf_async.unroll.policy.masks import Legal

# Of a random policy's entropy. With two actions, the better one is then taken 95% of the time.
_DISCRETE_ENTROPY_SHARE = 0.3


@configurable
class SacAlgorithm(OffPolicyAlgorithm):
    """Learns continuous, discrete and mixed actions.

    Args:
        num_target_critics: The target is the lowest of this many critics, which are drawn anew for each
            update.
        critic_dropout: The share of the critics' hidden units that are dropped.
        temperature_learning_rate: With 0 the temperature stays fixed.
    """

    policy: SacPolicy
    obeys_action_mask = True
    compiled_methods = ("_update_critics", "_update_actor")

    def __init__(
        self,
        task: Task,
        *,
        encoder_ctor: EncoderCtor = make_encoder,
        actor_hidden_sizes: Widths = (256, 256),
        critic_hidden_sizes: Widths = (256, 256),
        num_critics: Few = 2,
        num_target_critics: Few = 2,
        critic_layer_norm: bool = False,
        critic_dropout: Annotated[float, Range(at_least=0, below=1)] = 0.0,
        gamma: UnitFloat = 0.99,
        learning_rate: PositiveFloat = 3e-4,
        final_learning_rate: NonNegativeFloat | None = None,
        target_update_tau: Tau = 0.005,
        actor_update_period: PositiveInt = 1,
        initial_temperature: PositiveFloat = 0.2,
        temperature_learning_rate: NonNegativeFloat = 1e-3,
        target_entropy: float | None = None,
        noise_color: NoiseColor = "white",
        unbounded_action_range: PositiveFloat = 1.0,
    ) -> None:
        super().__init__()
        space, encoder = task.action_space, build_encoder(encoder_ctor, task.observation_space)
        actions = MixedActions(space, unbounded_action_range, "SacAlgorithm")
        if noise_color != "white" and not actions.size:
            raise ConfError(f"SacAlgorithm.noise_color is for Box actions, not for {space}. Unset it.")
        self.policy = SacPolicy(task, encoder, actor_hidden_sizes, actions, noise_color)
        self.critics = StackedMlp(
            num_critics,
            self.policy.critic_input_size,
            critic_hidden_sizes,
            actions.num_choices or 1,
            critic_layer_norm,
            critic_dropout,
        )
        self.target_encoder = Target(encoder)
        self.target_critics = Target(self.critics)
        self.log_temperature = nn.Parameter(torch.tensor(math.log(initial_temperature)))
        self.updates = UpdateCounter()

        self.gamma = gamma
        self._num_target_critics = num_target_critics
        self._actor_uses_mean = num_critics > num_target_critics or critic_dropout > 0  # as REDQ and DroQ do
        self._learning_rate, self._final_learning_rate = learning_rate, final_learning_rate
        self._temperature_learning_rate = temperature_learning_rate
        self._tau = target_update_tau
        self._actor_update_period = actor_update_period
        self._target_entropy = target_entropy

    def make_optimizers(self) -> dict[str, torch.optim.Optimizer]:
        self.policy.actions.warn_if_unbounded("SacAlgorithm")  # here, so that only the learner says it
        return {
            "critic": adam(
                [*self.critics.parameters(), *self.policy.encoder.parameters()], self._learning_rate
            ),
            "actor": adam(self.policy.actor.parameters(), self._learning_rate),
            "temperature": adam([self.log_temperature], self._temperature_learning_rate),
        }

    def follow_schedule(self, progress: Progress) -> None:
        self.policy.trained.fill_(self.is_trained(progress))
        for name in ("critic", "actor"):
            optimizer = self.optimizers[name]
            decay_learning_rate(optimizer, self._learning_rate, self._final_learning_rate, progress.fraction)

    def update(self, batch: Batch) -> Update:
        update, features, legal = self._update_critics(batch)
        if self.updates.advance(self._actor_update_period):
            return update._replace(metrics={**update.metrics, **self._update_actor(features, legal)})
        return update

    def imitation_loss(self, batch: Batch) -> torch.Tensor:
        self.log_temperature.detach().fill_(IMITATION_LOG_TEMPERATURE)
        return self.policy.imitation_loss(batch.observation, batch.action)

    def update_critics(self, batch: Batch) -> Update:
        return self._update_critics(batch)[0]

    def _update_critics(self, batch: Batch) -> tuple[Update, torch.Tensor, Legal]:
        features, legal = self.policy.read(batch.observation)
        action, choices = self.policy.actions.from_env(batch.action), self.policy.actions.choices
        outputs = self.critics(critic_inputs(features, action.unit))
        values = choices.value_of(choices.split(outputs), action.indices) if choices else outputs.squeeze(2)
        errors = values - self._value_target(batch)
        critic_loss = (errors.square() * batch.weight).mean()
        descend(critic_loss, self.optimizers["critic"])
        self.target_critics.follow(self.critics, self._tau)
        self.target_encoder.follow(self.policy.encoder, self._tau)

        metrics = {"critic_loss": critic_loss.detach(), "value": values.detach().mean()}
        return Update(metrics, errors.detach().abs().mean(0)), features.detach(), legal

    @torch.no_grad()
    def _value_target(self, batch: Batch) -> torch.Tensor:
        observation, legal = self.policy.mask(batch.next_observation)
        proposal = self.policy.propose(self.policy.encoder(observation), legal)
        features = self.target_encoder(observation)
        values, entropy = self._expected_values(self.target_critics, features, proposal), proposal.entropy
        if len(values) > self._num_target_critics:
            values = values[torch.randperm(len(values), device=values.device)[: self._num_target_critics]]
        return batch.reward + batch.discount * (values.amin(0) + self.log_temperature.exp() * entropy)

    def _expected_values(
        self, critics: nn.Module, features: torch.Tensor, proposal: Proposal
    ) -> torch.Tensor:
        """Returns [critics, batch]. The critics value every choice, so the expectation is exact."""
        outputs = critics(critic_inputs(features, proposal.unit))
        if choices := self.policy.actions.choices:
            return (proposal.log_probabilities.exp() * choices.split(outputs)).sum((-2, -1))
        return outputs.squeeze(2)

    def _update_actor(self, features: torch.Tensor, legal: Legal) -> Metrics:
        proposal = self.policy.propose(features, legal)
        with frozen(self.critics):
            values = self._expected_values(self.critics, features, proposal)
        value = values.mean(0) if self._actor_uses_mean else values.amin(0)
        temperature, entropy = self.log_temperature.detach().exp(), proposal.entropy.mean()
        actor_loss = -(value.mean() + temperature * entropy)
        temperature_loss = self.log_temperature * (entropy.detach() - self._wanted_entropy(legal))
        descend(actor_loss + temperature_loss, self.optimizers["actor"], self.optimizers["temperature"])
        return {"actor_loss": actor_loss.detach(), "entropy": entropy.detach(), "temperature": temperature}

    def _wanted_entropy(self, legal: Legal) -> torch.Tensor | float:
        if self._target_entropy is not None:
            return self._target_entropy
        choices, size = self.policy.actions.choices, self.policy.actions.size
        return _DISCRETE_ENTROPY_SHARE * choices.max_entropy(legal) - size if choices else -size
