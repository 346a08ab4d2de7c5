"""The base class of data transformers."""

import torch
from torch import nn

from alf_async.core.nest import Nest
from alf_async.core.spaces import Space


class DataTransformer(nn.Module):
    """Changes nothing. Subclasses override what they need, and keep what they learn in buffers.

    Replay holds raw steps and transforms them each time they are sampled, so the `transform_` methods
    must depend only on their argument and the buffers, and must not write into either.
    """

    # How many earlier observations `transform_observation` needs beside the current one.
    history: int = 0

    # How many of the latest actions it needs. If any, what it gets in place of an observation is the pair
    # (observation, actions), whose actions are [batch, num_actions, ...], oldest first.
    num_actions: int = 0

    # True promises that the `transform_` methods are pure tensor code, as `Policy.traceable` does.
    traceable: bool = False

    def __init__(self, observation_space: Space) -> None:
        """A subclass that changes the observation passes on the space of its output.

        One that has a parameter named `action_space` is given the env's.
        """
        super().__init__()
        self.observation_space = observation_space

    def transform_observation(self, observation: Nest) -> Nest:
        """Leaves are [batch, ...]. With history they come in as [batch, history + 1, ...], oldest first."""
        return observation

    def transform_reward(self, reward: torch.Tensor) -> torch.Tensor:
        """Maps each element of `reward`, which may have any shape."""
        return reward

    def update_statistics(self, observation: Nest, reward: torch.Tensor) -> None:
        """Sees each new env step once, in the trainer, in the form that the `transform_` methods get."""
