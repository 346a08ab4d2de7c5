"""The acting half of an algorithm."""

import torch
from torch import nn

from alf_async.core.nest import Nest
from alf_async.core.steps import AlgStep, TimeStep


class Policy(nn.Module):
    """Chooses actions for a batch of envs.

    The unroller keeps its own copy, in eval mode and without gradients, and receives only the `state_dict`.
    So whatever the learner changes that affects acting must be a parameter or a buffer.
    """

    # True promises that the steps below are pure tensor code: no Python state, randomness or side effects.
    # The unroller then records them once and replays them in NumPy, which is faster for small networks.
    traceable: bool = False

    # The trainer's counters when it sent these weights, for schedules.
    iteration: torch.Tensor
    env_steps: torch.Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("iteration", torch.tensor(0))
        self.register_buffer("env_steps", torch.tensor(0))

    def initial_state(self, batch_size: int) -> Nest:
        """Returns tensors [batch_size, ...] that each env's state is set to at FIRST."""
        return ()

    def recorded_state(self, state: Nest) -> Nest:
        """Returns the part of the state that the learner needs with each step."""
        return state

    def rollout_step(self, time_step: TimeStep, state: Nest) -> AlgStep:
        """Acts while training. Tensors are [batch_size, ...], in the dtypes of the env's spaces.

        The inputs are overwritten at the next step, so copy what must last and is not returned as state.
        """
        raise NotImplementedError(f"{type(self).__name__} must define rollout_step(time_step, state)")

    def predict_step(self, time_step: TimeStep, state: Nest) -> AlgStep:
        """Acts greedily, for evaluation."""
        return self.rollout_step(time_step, state)
