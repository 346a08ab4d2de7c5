"""Twin delayed DDPG (Fujimoto et al. 2018), with plain DDPG as a setting."""

from collections.abc import Sequence
from typing import Any

import torch
from gymnasium import spaces
from torch import nn

from alf_async.algorithms.actions import BoxActions, refuse_action_space
from alf_async.algorithms.algorithm import Batch, Metrics, OffPolicyAlgorithm, Progress, Task, Update
from alf_async.algorithms.noise import NoiseColor, make_noise
from alf_async.algorithms.optimization import (
    Target,
    Tau,
    UpdateCounter,
    adam,
    decay_learning_rate,
    descend,
    frozen,
    root_mean_square,
)
from alf_async.config import configurable
from alf_async.core.nest import Nest
from alf_async.core.steps import AlgStep, TimeStep
from alf_async.core.validation import Few, NonNegativeFloat, PositiveFloat, PositiveInt, UnitFloat, Widths
from alf_async.networks import StackedMlp, make_encoder, mlp
from alf_async.networks.encoders import EncoderCtor, build_encoder
from alf_async.unroll.policy.policy import Policy

# The actor pays for outputs beyond this, where tanh is 0.995. Further out its gradient vanishes, and an actor
# that followed an early critic to the wrong bound would stay there.
_SATURATION = 3.0


class Td3Policy(Policy):
    """Gives one action for each observation, plus Gaussian noise while training."""

    traceable = True
    warming_up: torch.Tensor

    def __init__(
        self,
        encoder: Any,
        hidden_sizes: Sequence[int],
        actions: BoxActions,
        noise: float,
        noise_color: NoiseColor,
    ) -> None:
        super().__init__()
        self.encoder = encoder
        self.actor = mlp(encoder.output_size, hidden_sizes, actions.size)
        self.actions = actions
        self.noise = make_noise(noise_color, actions.size)
        self._noise_scale = noise
        self.register_buffer("warming_up", torch.tensor(False))

    def initial_state(self, batch_size: int) -> Nest:
        return self.noise.initial_state(batch_size)

    def recorded_state(self, state: Nest) -> Nest:
        return ()

    def rollout_step(self, time_step: TimeStep, state: Nest) -> AlgStep:
        action = self.actor(self.encoder(time_step.observation)).tanh()
        noise, state = self.noise(action, time_step, state)
        # The tanh of standard noise covers [-1, 1] almost evenly.
        action = torch.where(self.warming_up, noise.tanh(), action + noise * self._noise_scale)
        return AlgStep(self.actions.to_env(action), state)

    def predict_step(self, time_step: TimeStep, state: Nest) -> AlgStep:
        return AlgStep(self.actions.to_env(self.actor(self.encoder(time_step.observation)).tanh()), state)


@configurable
class Td3Algorithm(OffPolicyAlgorithm):
    """Learns Box actions. Noise is in units of half the action's range.

    Args:
        ddpg: Changes the defaults of `num_critics`, `actor_update_period` and `target_noise` from 2, 2 and
            0.2 to DDPG's 1, 1 and 0.
        target_noise: The standard deviation of the noise on the target's action.
        target_noise_clip: The limit of that noise.
        exploration_noise: The standard deviation of the noise on actions while training.
    """

    policy: Td3Policy
    compiled_methods = ("_update_critics", "_update_actor")

    def __init__(
        self,
        task: Task,
        *,
        encoder_ctor: EncoderCtor = make_encoder,
        actor_hidden_sizes: Widths = (256, 256),
        critic_hidden_sizes: Widths = (256, 256),
        critic_layer_norm: bool = False,
        ddpg: bool = False,
        num_critics: Few | None = None,
        actor_update_period: PositiveInt | None = None,
        target_noise: NonNegativeFloat | None = None,
        target_noise_clip: NonNegativeFloat = 0.5,
        exploration_noise: NonNegativeFloat = 0.1,
        noise_color: NoiseColor = "white",
        gamma: UnitFloat = 0.99,
        learning_rate: PositiveFloat = 3e-4,
        final_learning_rate: NonNegativeFloat | None = None,
        target_update_tau: Tau = 0.005,
        unbounded_action_range: PositiveFloat = 1.0,
    ) -> None:
        super().__init__()
        if not isinstance(task.action_space, spaces.Box):
            refuse_action_space("Td3Algorithm", task.action_space)
        actions = BoxActions(task.action_space, unbounded_action_range)
        encoder = build_encoder(encoder_ctor, task.observation_space)
        self.policy = Td3Policy(encoder, actor_hidden_sizes, actions, exploration_noise, noise_color)
        count = num_critics or (1 if ddpg else 2)
        self.critics = StackedMlp(
            count, encoder.output_size + actions.size, critic_hidden_sizes, 1, critic_layer_norm
        )
        self.target_encoder = Target(encoder)
        self.target_actor = Target(self.policy.actor)
        self.target_critics = Target(self.critics)
        self.updates = UpdateCounter()

        self.gamma = gamma
        self._actor_update_period = actor_update_period or (1 if ddpg else 2)
        self._target_noise = (0.0 if ddpg else 0.2) if target_noise is None else target_noise
        self._target_noise_clip = target_noise_clip
        self._learning_rate, self._final_learning_rate = learning_rate, final_learning_rate
        self._tau = target_update_tau

    def make_optimizers(self) -> dict[str, torch.optim.Optimizer]:
        self.policy.actions.warn_if_unbounded("Td3Algorithm")  # here, so that only the learner says it
        return {
            "critic": adam(
                [*self.critics.parameters(), *self.policy.encoder.parameters()], self._learning_rate
            ),
            "actor": adam(self.policy.actor.parameters(), self._learning_rate),
        }

    def follow_schedule(self, progress: Progress) -> None:
        self.policy.warming_up.fill_(not self.is_trained(progress))
        for optimizer in self.optimizers.values():
            decay_learning_rate(optimizer, self._learning_rate, self._final_learning_rate, progress.fraction)

    def update(self, batch: Batch) -> Update:
        update, features = self._update_critics(batch)
        if self.updates.advance(self._actor_update_period):
            return update._replace(metrics={**update.metrics, **self._update_actor(features)})
        return update

    def imitation_loss(self, batch: Batch) -> torch.Tensor:
        outputs = self.policy.actor(self.policy.encoder(batch.observation))
        error = outputs.tanh() - self.policy.actions.from_env(batch.action).clamp(-1, 1)
        return root_mean_square(error) + _saturation(outputs)

    def update_critics(self, batch: Batch) -> Update:
        self._move_targets()
        return self._update_critics(batch)[0]

    def _update_critics(self, batch: Batch) -> tuple[Update, torch.Tensor]:
        features = self.policy.encoder(batch.observation)
        values = _values(self.critics, features, self.policy.actions.from_env(batch.action))
        errors = values - self._value_target(batch)
        critic_loss = (errors.square() * batch.weight).mean()
        descend(critic_loss, self.optimizers["critic"])

        metrics = {"critic_loss": critic_loss.detach(), "value": values.detach().mean()}
        return Update(metrics, errors.detach().abs().mean(0)), features.detach()

    def _update_actor(self, features: torch.Tensor) -> Metrics:
        outputs = self.policy.actor(features)
        with frozen(self.critics):
            value = _values(self.critics, features, outputs.tanh())[0]
        actor_loss = _saturation(outputs) - value.mean()
        descend(actor_loss, self.optimizers["actor"])
        self._move_targets()
        return {"actor_loss": actor_loss.detach()}

    def _move_targets(self) -> None:
        self.target_encoder.follow(self.policy.encoder, self._tau)
        self.target_actor.follow(self.policy.actor, self._tau)
        self.target_critics.follow(self.critics, self._tau)

    @torch.no_grad()
    def _value_target(self, batch: Batch) -> torch.Tensor:
        features = self.target_encoder(batch.next_observation)
        action = self.target_actor(features).tanh()
        noise = torch.randn_like(action) * self._target_noise
        action = (action + noise.clamp(-self._target_noise_clip, self._target_noise_clip)).clamp(-1, 1)
        return batch.reward + batch.discount * _values(self.target_critics, features, action).amin(0)


def _saturation(outputs: torch.Tensor) -> torch.Tensor:
    return nn.functional.softshrink(outputs, _SATURATION).square().mean()


def _values(critics: nn.Module, features: torch.Tensor, action: torch.Tensor) -> torch.Tensor:
    """Returns [critics, batch]."""
    return critics(torch.cat([features, action], dim=1)).squeeze(2)
