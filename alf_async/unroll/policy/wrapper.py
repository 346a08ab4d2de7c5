"""The bases of the policies that act through other policies."""

from typing import Any

from torch import nn

from alf_async.core.errors import UnrollerError
from alf_async.core.nest import Nest
from alf_async.core.steps import AlgStep, TimeStep
from alf_async.unroll.policy.policy import Policy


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
