"""The protocol between the tick and whatever computes its actions."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from alf_async.core.spaces import Array
from alf_async.core.steps import TimeStep
from alf_async.policy.call import PolicyCall
from alf_async.policy.weights import WeightsLoader


class Answer(NamedTuple):
    """Arrays [envs, ...], which the tick copies before it calls the runner again."""

    actions: list[Array]  # one for each leaf of the action space
    recorded: list[Array]  # the leaves of the recorded state before the step, and then those of the info


class PolicyRunner(Protocol):
    """Runs a policy for all envs of an unroller, and carries its state from step to step."""

    name: str  # users see it as `backend`

    def start(self, seed: int | None) -> None:
        """Seeds the policy's noise, and gives every env the initial state. It follows the trial steps."""

    def use_weights(self, slot: int) -> None:
        """Acts from now on with the weights in this slot of the mailbox. Until then, with its own."""

    def reset_state(self, envs: Array) -> None:
        """Gives the envs with these indices the policy's initial state."""

    def submit(self) -> None:
        """Asks for the answer to the time step as it is now. Any question that is still open is given up."""

    def poll(self, seconds: float) -> Answer | None:
        """The answer, or None if it has not come within that time. Each is taken once."""


class RunnerParts(NamedTuple):
    """What a runner is made from."""

    call: PolicyCall  # has the policy, calls it and takes its answer apart
    time_step: TimeStep  # NumPy arrays [envs, ...], which are refilled before each `submit`
    weights: WeightsLoader


# Returns None for a policy that it is not meant for. The text of an exception becomes `fallback_reason`.
RunnerFactory = Callable[[RunnerParts], PolicyRunner | None]
