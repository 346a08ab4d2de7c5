"""The acting half of an algorithm, and the bases of the policies that act through other policies."""

from typing import Any

import torch
from torch import nn

from alf_async.core.errors import UnrollerError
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


def checked_step(policy: Policy, method: str, time_step: TimeStep, state: Nest) -> AlgStep:
    """Calls `rollout_step` or `predict_step`, whichever `method` names, and refuses any other answer."""
    step = getattr(policy, method)(time_step, state)
    if not isinstance(step, AlgStep):
        raise UnrollerError(
            f"{type(policy).__name__}.{method} returned a {type(step).__name__}. It must return "
            "AlgStep(output=action)."
        )
    return step


class CompositePolicy(Policy):
    """A subclass defines one `step`, so it need not know whether it explores or is evaluated."""

    def rollout_step(self, time_step: TimeStep, state: Nest) -> AlgStep:
        return self.step("rollout_step", time_step, state)

    def predict_step(self, time_step: TimeStep, state: Nest) -> AlgStep:
        return self.step("predict_step", time_step, state)

    def step(self, method: str, time_step: TimeStep, state: Nest) -> AlgStep:
        """`method` is the name of the method that was called, and that the other policies are to get."""
        raise NotImplementedError


class PolicyWrapper(CompositePolicy):
    """Passes everything on to `inner`.

    A subclass overrides `change_action` if it changes only the action, and otherwise `step`.
    """

    def __init__(self, inner: Policy) -> None:
        nn.Module.__init__(self)  # A wrapper has no counters of its own, and shows those of `inner`.
        self.inner, self.traceable = inner, inner.traceable

    def __getattr__(self, name: str) -> Any:
        return getattr(self.inner, name) if name in ("iteration", "env_steps") else super().__getattr__(name)

    def initial_state(self, batch_size: int) -> Nest:
        return self.inner.initial_state(batch_size)

    def recorded_state(self, state: Nest) -> Nest:
        return self.inner.recorded_state(state)

    def step(self, method: str, time_step: TimeStep, state: Nest) -> AlgStep:
        step = checked_step(self.inner, method, time_step, state)
        return step._replace(output=self.change_action(step.output, time_step))

    def change_action(self, action: Nest, time_step: TimeStep) -> Nest:
        return action
