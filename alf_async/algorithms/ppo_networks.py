"""PPO's acting policy, with a distribution for each leaf of the action space, and its critic."""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from gymnasium import spaces
from torch import nn

from alf_async.algorithms.actions import BoxActions, DiscreteActions
from alf_async.algorithms.algorithm import Task
from alf_async.algorithms.noise import HeldNoise
from alf_async.core.errors import ConfError
from alf_async.core.nest import Nest, leaves, map_nest
from alf_async.core.spaces import space_nest
from alf_async.core.steps import AlgStep, TimeStep
from alf_async.networks.layers import Memory, mlp
from alf_async.transformers.moments import RunningMoments
from alf_async.unroll.policy.masks import ActionMask, Legal
from alf_async.unroll.policy.policy import Policy

_LOG_SQRT_2_PI = 0.5 * math.log(2 * math.pi)
_MIN_LOG_STD = -5.0
_MIN_VALUE_SCALE = 1e-6
_OUT_OF_REACH = 10.0  # times the largest value that the rewards can give


class GaussianHead(nn.Module):
    """Samples are in units of half a Box's range, and are clipped only on their way to the env."""

    def __init__(self, actions: BoxActions, initial_std: float) -> None:
        super().__init__()
        self.actions = actions
        self.log_std = nn.Parameter(torch.full((actions.size,), math.log(initial_std)))

    def mode(self, outputs: torch.Tensor) -> torch.Tensor:
        return outputs

    def sample(self, outputs: torch.Tensor, draws: torch.Tensor | None) -> torch.Tensor:
        """The draws are for choices. A Gaussian's noise is always fresh."""
        return torch.addcmul(outputs, self._log_std().exp(), torch.randn_like(outputs))

    def log_prob(self, outputs: torch.Tensor, sample: torch.Tensor) -> torch.Tensor:
        log_std = self._log_std()
        return -0.5 * ((sample - outputs) / log_std.exp()).square().sum(1) - (log_std + _LOG_SQRT_2_PI).sum()

    def mean_entropy(self, outputs: torch.Tensor) -> torch.Tensor:
        return (self._log_std() + (_LOG_SQRT_2_PI + 0.5)).sum()

    def _log_std(self) -> torch.Tensor:
        return self.log_std.clamp(min=_MIN_LOG_STD)


class CategoricalHead(nn.Module):
    """Chooses each element of a Discrete, MultiDiscrete or MultiBinary independently."""

    def __init__(self, actions: DiscreteActions) -> None:
        super().__init__()
        self.actions = actions

    def mode(self, logits: torch.Tensor) -> torch.Tensor:
        return self.actions.best(logits)

    def sample(self, logits: torch.Tensor, draws: torch.Tensor | None) -> torch.Tensor:
        return self.actions.sample(logits, draws)

    def log_prob(self, logits: torch.Tensor, sample: torch.Tensor) -> torch.Tensor:
        return self.actions.log_likelihood(logits, sample)

    def mean_entropy(self, logits: torch.Tensor) -> torch.Tensor:
        return self.actions.entropy(self.actions.log_probabilities(logits)).mean()


class PpoPolicy(Policy):
    """Records its samples beside their log-probability, as clipping hides them from the action."""

    traceable = True

    def __init__(
        self,
        task: Task,
        encoder: Any,
        memory: Memory | None,
        hidden_sizes: Sequence[int],
        initial_std: float,
        unbounded_range: float,
    ) -> None:
        super().__init__()
        action_space = task.action_space
        self._spaces = space_nest(action_space, "action")
        heads: list[GaussianHead | CategoricalHead] = [
            GaussianHead(BoxActions(leaf, unbounded_range), initial_std)
            if isinstance(leaf, spaces.Box)
            else CategoricalHead(DiscreteActions(leaf))
            for leaf in leaves(self._spaces)
        ]
        if not heads:
            raise ConfError(f"The action space {action_space} holds no values, so there is nothing to learn.")
        self.heads: Any = nn.ModuleList(heads)
        self.encoder = encoder
        self.memory = memory
        self.feature_size: int = encoder.output_size + (memory.output_size if memory else 0)
        self._edges = [0, *accumulate(head.actions.size for head in heads)]
        self.actor = _tanh_mlp(self.feature_size, hidden_sizes, self._edges[-1], output_gain=0.01)
        self.mask = ActionMask(space_nest(task.observation_space), action_space)
        is_mixed = len(set(map(type, heads))) > 1
        self.held_noise = HeldNoise(self._edges[-1], task.step_interval) if is_mixed else None

    def initial_state(self, batch_size: int) -> Nest:
        """The state is the memory's. With mixed actions it is paired with the held noise's."""
        device = self.iteration.device
        state = torch.zeros(batch_size, self.memory.state_size, device=device) if self.memory else ()
        return (state, self.held_noise.initial_state(batch_size)) if self.held_noise else state

    def recorded_state(self, state: Nest) -> Nest:
        return state[0] if self.held_noise else state

    def rollout_step(self, time_step: TimeStep, state: Nest) -> AlgStep:
        outputs, state = self._step(time_step.observation, state)
        draws: Sequence[torch.Tensor | None] = [None] * len(self.heads)
        if self.held_noise:
            noise, held = self.held_noise(state[1])
            draws, state = self._by_head(noise), (state[0], held)
        samples = tuple(head.sample(*pair) for head, *pair in zip(self.heads, outputs, draws, strict=True))
        info = {"samples": samples, "log_prob": self.log_prob(outputs, samples)}
        return AlgStep(self._action(samples), state, info)

    def predict_step(self, time_step: TimeStep, state: Nest) -> AlgStep:
        outputs, state = self._step(time_step.observation, state)
        modes = [head.mode(output) for head, output in zip(self.heads, outputs, strict=True)]
        return AlgStep(self._action(modes), state)

    def _step(self, observation: Nest, state: Nest) -> tuple[Sequence[torch.Tensor], Nest]:
        observation, legal = self.mask(observation)
        features, remembered = self.advance(observation, self.recorded_state(state))
        return self.outputs(features, legal), (remembered, state[1]) if self.held_noise else remembered

    def advance(self, observation: Nest, state: Nest) -> tuple[torch.Tensor, Nest]:
        """Returns the actor's input for an observation, and the memory's state after it."""
        encoded = self.encoder(observation)
        if self.memory is not None:
            state = self.memory(encoded, state)
        return self.features(encoded, state), state

    def features(self, encoded: torch.Tensor, state: Nest) -> torch.Tensor:
        return encoded if self.memory is None else torch.cat([encoded, self.memory.output(state)], dim=1)

    def outputs(self, features: torch.Tensor, legal: Legal = ()) -> Sequence[torch.Tensor]:
        """Returns each head's parameters: means, or logits [batch, branches, choices]."""
        outputs, end = self._by_head(self.actor(features)), 0
        for index, head in enumerate(self.heads):
            if isinstance(head, CategoricalHead):
                logits = head.actions.split(outputs[index])
                start, end = end, end + logits.shape[1]
                own = legal[:, start:end, : logits.shape[2]] if isinstance(legal, torch.Tensor) else ()
                outputs[index] = head.actions.only_legal(logits, own)
        return outputs

    def _by_head(self, outputs: torch.Tensor) -> list[torch.Tensor]:
        if len(self.heads) == 1:
            return [outputs]
        return [outputs[:, start:end] for start, end in pairwise(self._edges)]

    def log_prob(self, outputs: Sequence[torch.Tensor], samples: Sequence[torch.Tensor]) -> torch.Tensor:
        parts = [head.log_prob(*pair) for head, *pair in zip(self.heads, outputs, samples, strict=True)]
        return sum(parts[1:], parts[0])

    def mean_entropy(self, outputs: Sequence[torch.Tensor]) -> torch.Tensor:
        parts = [head.mean_entropy(output) for head, output in zip(self.heads, outputs, strict=True)]
        return sum(parts[1:], parts[0])

    def _action(self, samples: Sequence[torch.Tensor]) -> Nest:
        actions = (head.actions.to_env(sample) for head, sample in zip(self.heads, samples, strict=True))
        return map_nest(lambda _: next(actions), self._spaces)


class Critic(nn.Module):
    """Learns values in units of their spread, so that rewards of any size suit one learning rate.

    This is Pop-Art (van Hasselt et al. 2016).
    """

    def __init__(self, input_size: int, hidden_sizes: Sequence[int]) -> None:
        super().__init__()
        self.layers = _tanh_mlp(input_size, hidden_sizes, 1, output_gain=0.0)
        self.moments = RunningMoments(())

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        """Returns normalised values [batch]."""
        return self.layers(features).squeeze(1)

    def values(self, features: torch.Tensor) -> torch.Tensor:
        mean, scale = self._units()
        return mean + scale * self(features)

    @torch.no_grad()
    def adapt_to(self, targets: torch.Tensor) -> torch.Tensor:
        """Takes `targets` into the units without changing any value, and returns them normalised."""
        old_mean, old_scale = self._units()
        self.moments.update(targets)
        mean, scale = self._units()
        last: Any = self.layers[-1]
        last.weight.mul_(old_scale / scale)
        last.bias.copy_((last.bias * old_scale + old_mean - mean) / scale)
        return (targets - mean) / scale

    def shrink_to(self, most: float) -> None:
        """Scales all values down if they are far above `most`, as on a resume with a far smaller reward."""
        size = float((self.moments.variance + self.moments.mean.square()).sqrt())
        if self.moments.count and 0 < _OUT_OF_REACH * most < size:
            self.moments.mean.mul_(most / size)
            self.moments.variance.mul_((most / size) ** 2)

    def _units(self) -> tuple[torch.Tensor, torch.Tensor]:
        mean = self.moments.mean.float()
        # Targets that are all alike must not blow rounding errors up into something to learn.
        return mean, self.moments.variance.sqrt().float().maximum(0.01 * mean.abs() + _MIN_VALUE_SCALE)


def _tanh_mlp(inputs: int, hidden_sizes: Sequence[int], outputs: int, output_gain: float) -> nn.Sequential:
    network = mlp(inputs, hidden_sizes, outputs, nn.Tanh)
    for layer in network:
        if isinstance(layer, nn.Linear):
            nn.init.orthogonal_(layer.weight, output_gain if layer is network[-1] else math.sqrt(2))
            nn.init.zeros_(layer.bias)
    return network
