"""The protocol between the tick and whatever computes its actions, and the runner that calls torch."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np
import torch

from alf_async.core.nest import Nest, leaves, map_nest
from alf_async.core.spaces import Array
from alf_async.core.steps import TimeStep
from alf_async.unroll.policy.call import PolicyCall, leaf_paths, to_numpy
from alf_async.unroll.policy.devices import signed, upload
from alf_async.unroll.policy.weights import WeightsLoader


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
        """Returns the answer, or None if it has not come within that time. Each is taken once."""


class RunnerParts(NamedTuple):
    """A runner is made from these."""

    call: PolicyCall  # has the policy, calls it and takes its answer apart
    time_step: TimeStep  # NumPy arrays [envs, ...], which are refilled before each `submit`
    weights: WeightsLoader


# Returns None for a policy that it is not meant for. The text of an exception becomes `fallback_reason`.
RunnerFactory = Callable[[RunnerParts], PolicyRunner | None]


class TorchRunner:
    name = "torch"

    def __init__(self, parts: RunnerParts) -> None:
        call, time_step, self._weights = parts
        self._call = call
        # The policy gets contiguous copies: it may call `view` on them, or change them in place.
        copies = map_nest(lambda array: np.array(array, order="C"), time_step)
        self._copies = list(zip(leaves(copies), leaves(time_step), strict=True))
        self._inputs = map_nest(torch.from_numpy, copies)
        self._on_cpu = call.device.type == "cpu"
        self._no_gradients = torch.inference_mode if self._on_cpu else torch.no_grad
        self.start(None)
        self._stateful = bool(leaves(self._state))

    def start(self, seed: int | None) -> None:
        if seed is not None:
            torch.manual_seed(seed)
        with self._no_gradients():
            self._state = self._call.initial_state()

    def use_weights(self, slot: int) -> None:
        self._weights.load(slot)

    def reset_state(self, envs: Array) -> None:
        if self._stateful:
            with self._no_gradients():
                reset_rows(self._call, self._state, envs)

    def submit(self) -> None:
        call, inputs = self._call, self._inputs
        for copy, source in self._copies:
            copy[...] = source
        with self._no_gradients():
            if not self._on_cpu:
                inputs = map_nest(lambda tensor: upload(tensor.numpy(), call.device), inputs)
            # Copied first, as the step may change its state in place.
            recorded = [to_numpy(leaf).copy() for leaf in call.recorded_state(self._state)]
            step = call.run(inputs, self._state)
            self._state = call.copy_state(step.state) if self._stateful else step.state
            recorded += map(to_numpy, call.info(step))
            self._answer = Answer(list(map(to_numpy, call.actions(step))), recorded)

    def poll(self, seconds: float) -> Answer:
        return self._answer


def reset_rows(call: PolicyCall, state: Nest, envs: Array) -> None:
    """Gives these envs the initial state, in place."""
    index, initial = torch.tensor(envs, dtype=torch.int64, device=call.device), call.initial_state()
    for leaf, fresh in zip(call.pick("state", state, leaf_paths(initial)), leaves(initial), strict=True):
        signed(leaf)[index] = signed(fresh.to(leaf.dtype))[index]
