"""The policy of SAC and XQC: a Gaussian squashed by tanh for the Boxes, and a softmax for each choice."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import nn

from alf_async.algorithms.actions import FlatAction, MixedActions
from alf_async.algorithms.algorithm import Task
from alf_async.algorithms.noise import HeldNoise, NoiseColor, make_noise
from alf_async.algorithms.optimization import root_mean_square
from alf_async.core.nest import Nest
from alf_async.core.spaces import space_nest
from alf_async.core.steps import AlgStep, TimeStep
from alf_async.networks import mlp
from alf_async.unroll.policy.masks import ActionMask, Legal
from alf_async.unroll.policy.policy import Policy

_LOG_STD_RANGE = (-10.0, 2.0)
_IMITATION_LOG_STD = math.log(0.03)  # a pretrained policy explores little
# Its entropy is thus far below the target. At the usual temperature each step would cost so much that the
# critics would prefer to end the episode, so the temperature is held here for as long as it imitates.
IMITATION_LOG_TEMPERATURE = math.log(1e-4)

# From the input's size, the hidden sizes and the output's size to a network.
ActorCtor: TypeAlias = Callable[[int, Sequence[int], int], Any]


class Proposal(NamedTuple):
    """Says what the policy would do, in a form that passes gradients. A part that the space lacks is None."""

    unit: Any  # one sample [batch, size] in [-1, 1]
    mean: Any  # [batch, size], before it is squashed
    log_probabilities: Any  # [batch, branches, choices]
    box_entropy: torch.Tensor  # [batch], estimated from that sample; 0 without Boxes
    choice_entropy: torch.Tensor  # [batch], exact; 0 without choices

    @property
    def entropy(self) -> torch.Tensor:
        return self.box_entropy + self.choice_entropy


class SacPolicy(Policy):
    """The actor's outputs are the means, the log standard deviations, and the choices' logits."""

    traceable = True

    # Multiplies the actor's outputs. It is 0 during warm-up, which spreads actions over the whole space.
    trained: torch.Tensor

    def __init__(
        self,
        task: Task,
        encoder: Any,
        hidden_sizes: Sequence[int],
        actions: MixedActions,
        noise_color: NoiseColor,
        actor_ctor: ActorCtor = mlp,
    ) -> None:
        super().__init__()
        self.encoder = encoder
        self.actor = actor_ctor(encoder.output_size, hidden_sizes, 2 * actions.size + actions.num_choices)
        self.register_buffer("trained", torch.tensor(1.0))
        self.actions = actions
        self.noise = make_noise(noise_color if actions.size else "white", actions.size)
        is_mixed = actions.size and actions.choices  # a game of choices alone needs a fresh one at each move
        self.held_noise = HeldNoise(actions.num_choices, task.step_interval) if is_mixed else None
        self.mask = ActionMask(space_nest(task.observation_space), task.action_space)
        self.critic_input_size = encoder.output_size + actions.size

    def initial_state(self, batch_size: int) -> Nest:
        state = self.noise.initial_state(batch_size)
        return (state, self.held_noise.initial_state(batch_size)) if self.held_noise else state

    def recorded_state(self, state: Nest) -> Nest:
        return ()

    def rollout_step(self, time_step: TimeStep, state: Nest) -> AlgStep:
        features, legal = self.read(time_step.observation)
        outputs, unit, indices, draws = self.actor(features) * self.trained, None, None, None
        if self.held_noise:
            state, (draws, held) = state[0], self.held_noise(state[1])
        if self.actions.size:
            mean, log_std = self._gaussian(outputs)
            noise, state = self.noise(mean, time_step, state)
            unit = self.squash(torch.addcmul(mean, log_std.exp(), noise))
        if choices := self.actions.choices:
            indices = choices.sample(self._logits(outputs, legal), draws)
        return AlgStep(
            self.actions.to_env(FlatAction(unit, indices)), (state, held) if self.held_noise else state
        )

    def predict_step(self, time_step: TimeStep, state: Nest) -> AlgStep:
        features, legal = self.read(time_step.observation)
        outputs, size = self.actor(features), self.actions.size
        unit = self.squash(outputs[:, :size]) if size else None
        indices = choices.best(self._logits(outputs, legal)) if (choices := self.actions.choices) else None
        return AlgStep(self.actions.to_env(FlatAction(unit, indices)), state)

    def read(self, observation: Nest) -> tuple[torch.Tensor, Legal]:
        """Returns the features of an observation, and the choices that it allows."""
        observation, legal = self.mask(observation)
        return self.encoder(observation), legal

    def squash(self, sample: torch.Tensor) -> torch.Tensor:
        return sample.tanh()

    def propose(self, features: torch.Tensor, legal: Legal = (), actor: Any = None) -> Proposal:
        """`actor` is a network like the policy's own, to be used in its place."""
        outputs, size = (actor or self.actor)(features), self.actions.size
        unit = mean = log_probabilities = None
        box_entropy = choice_entropy = outputs.new_zeros(len(outputs))
        if size:
            mean, log_std = self._gaussian(outputs)
            sample = torch.addcmul(mean, log_std.exp(), torch.randn_like(mean))
            # The Gaussian's entropy plus log(1 - tanh(x)^2), as 2 (log 2 + x - softplus(2 x)) to stay finite.
            entropy = log_std.add(sample - nn.functional.softplus(2 * sample), alpha=2).sum(1)
            box_entropy = entropy + size * (math.log(2 * math.pi * math.e) / 2 + 2 * math.log(2))
            unit = self.squash(sample)
        if choices := self.actions.choices:
            log_probabilities = choices.log_probabilities(self._logits(outputs, legal))
            choice_entropy = choices.entropy(log_probabilities)
        return Proposal(unit, mean, log_probabilities, box_entropy, choice_entropy)

    def imitation_loss(self, observation: Nest, action: Nest, actor: Any = None) -> torch.Tensor:
        """Boxes get a distance. A likelihood would be ruled by the bounds, which tanh never reaches."""
        features, legal = self.read(observation)
        outputs, shown = (actor or self.actor)(features), self.actions.from_env(action)
        loss = outputs.new_zeros(())
        if size := self.actions.size:
            mean, log_std = outputs[:, : 2 * size].chunk(2, dim=1)
            error = self.squash(mean) - shown.unit.clamp(-1, 1)
            loss = root_mean_square(error) + 0.1 * (log_std - _IMITATION_LOG_STD).square().mean()
        if choices := self.actions.choices:
            loss = loss - choices.log_likelihood(self._logits(outputs, legal), shown.indices).mean()
        return loss

    def _gaussian(self, outputs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        size = self.actions.size
        return outputs[:, :size], outputs[:, size : 2 * size].clamp(*_LOG_STD_RANGE)

    def _logits(self, outputs: torch.Tensor, legal: Legal) -> torch.Tensor:
        choices = self.actions.choices
        assert choices
        return choices.only_legal(choices.split(outputs[:, 2 * self.actions.size :]), legal)


def critic_inputs(features: torch.Tensor, unit: torch.Tensor | None) -> torch.Tensor:
    """The continuous part of an action goes into a critic. The choices each have outputs of their own."""
    return features if unit is None else torch.cat([features, unit], dim=1)
