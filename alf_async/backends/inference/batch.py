"""Answers the questions of several seats with one call of the policy."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from alf_async.backends.inference.seat import NO_SEED, Seat
from alf_async.core.errors import UnrollerError
from alf_async.core.layout import Layout
from alf_async.core.nest import Nest, leaves, leaves_with_paths, map_nest, path_name
from alf_async.core.spaces import Array, ArraySpec
from alf_async.plant.writer import as_numbers
from alf_async.policy.call import PolicyCall, to_numpy
from alf_async.policy.policy import Policy
from alf_async.policy.probing import probe_until_accepted
from alf_async.policy.torch_runner import reset_rows
from alf_async.unroll.options import option_name


@dataclass(eq=False)
class Sitter:
    """A seat, and the policy's state for its envs."""

    seat: Seat
    greedy: bool
    state: Nest


class BatchedPolicy:
    def __init__(
        self,
        policy: Policy,
        layout: Layout,
        size: int,
        device: torch.device,
        greedy: bool,
        chunk_length: int | None,
    ) -> None:
        """Each seat has `size` envs. What the policy records is kept where it acts as `greedy` says."""
        self.probed = probe_until_accepted(policy, layout, size, greedy)
        policy.to(device).eval().requires_grad_(False)
        self._layout, self._size, self._device, self._greedy = layout, size, device, greedy
        self._chunk = (chunk_length,) if chunk_length else ()
        time_step = layout.time_step(layout.example(size))
        self._calls = {each: PolicyCall(policy, time_step, each, device) for each in (False, True)}
        self._action_names = [
            path_name("action", path) for path, _ in leaves_with_paths(layout.specs["action"])
        ]

    @torch.no_grad()
    def new_sitter(self, greedy: bool) -> Sitter:
        # Float64 carries whatever the policy gives to the gate, which alone judges it.
        actions = [
            ArraySpec((*self._chunk, *spec.shape), np.dtype(np.float64))
            for spec in leaves(self._layout.specs["action"])
        ]
        recorded = leaves((self.probed.state_specs, self.probed.info_specs)) * (greedy == self._greedy)
        seat = Seat(self._layout, self._size, actions, recorded)
        return Sitter(seat, greedy, self._calls[greedy].initial_state())

    def try_out(self, greedy: bool, count: int) -> None:
        """On made-up questions from `count` seats, if the policy takes such."""
        if self.probed.observation is not None:
            sitters = [self.new_sitter(greedy) for _ in range(count)]
            for sitter in sitters:
                sitter.seat.record["rows"] = self._layout.example(self._size)
                map_nest(np.copyto, sitter.seat.time_step.observation, self.probed.observation)
            self.answer(sitters)

    @torch.no_grad()
    def answer(self, sitters: Sequence[Sitter]) -> None:
        for sitter in sitters:
            record = sitter.seat.record
            if record["seed"] != NO_SEED:
                torch.manual_seed(int(record["seed"]))
            if len(envs := np.flatnonzero(record["resets"])):
                reset_rows(self._calls[sitter.greedy], sitter.state, envs)
        for greedy, call in self._calls.items():
            if alike := [sitter for sitter in sitters if sitter.greedy == greedy]:
                self._step(call, alike)

    def _step(self, call: PolicyCall, sitters: list[Sitter]) -> None:
        time_step = map_nest(
            lambda *arrays: torch.from_numpy(np.concatenate(arrays)).to(self._device),
            *(sitter.seat.time_step for sitter in sitters),
        )
        state = map_nest(lambda *tensors: torch.cat(tensors), *(sitter.state for sitter in sitters))
        # Copied first, as the step may change its state in place.
        recorded = [to_numpy(leaf).copy() for leaf in call.recorded_state(state)]
        step = call.run(time_step, state)
        recorded += map(to_numpy, call.info(step))
        state, answers = call.copy_state(step.state), [sitter.seat.answer for sitter in sitters]
        actions = [
            self._fitted(name, to_numpy(action), (len(sitters) * self._size, *target.shape[1:]))
            for name, action, target in zip(
                self._action_names, call.actions(step), answers[0].actions, strict=True
            )
        ]
        for position, (sitter, answer) in enumerate(zip(sitters, answers, strict=True)):
            own = slice(position * self._size, (position + 1) * self._size)
            sitter.state = map_nest(lambda leaf, own=own: leaf[own], state)
            for target, array in zip(
                [*answer.actions, *answer.recorded], [*actions, *recorded], strict=False
            ):
                target[...] = array[own]

    def _fitted(self, name: str, action: Array, shape: tuple[int, ...]) -> Array:
        """Axes of length 1 may be missing, as they may for the gate."""
        if action.size != math.prod(shape) or action.squeeze().shape != tuple(n for n in shape if n != 1):
            axes = "envs, the steps of a chunk, and" if self._chunk else "envs, and"
            fix = "Return that many steps, or change" if self._chunk else "If it is a chunk of actions, set"
            raise UnrollerError(
                f"The policy's {name} has shape {action.shape} instead of {shape}. Its axes are the {axes} "
                f"those of one action. {fix} {option_name('chunk_length')}."
            )
        return as_numbers(f"the policy's {name}", action.reshape(shape), shape)
