"""Runs the recorded programs as a PolicyRunner."""

import contextvars
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from alf_async.backends.numpy_replay.tracing import trace
from alf_async.backends.numpy_replay.values import Program, UntraceableError
from alf_async.core.nest import leaves, map_nest
from alf_async.core.spaces import Array
from alf_async.policy.call import leaf_paths
from alf_async.policy.runner import Answer, RunnerParts


def can_be_replayed(parts: RunnerParts) -> bool:
    return parts.call.policy.traceable and parts.call.device.type == "cpu"


def make_numpy_runner(parts: RunnerParts) -> "NumpyRunner | None":
    return NumpyRunner(parts) if can_be_replayed(parts) else None


class NumpyRunner:
    """A program's results own their memory and are never changed, so the state needs no copy."""

    name = "numpy"

    def __init__(self, parts: RunnerParts, convert: Callable[[Program], Any] = lambda same: same) -> None:
        """`convert` may replace the step's Program by something that acts like it."""
        call, time_step, loader = parts
        if not loader.is_direct or any(map(_is_compiled, call.policy.modules())):
            raise UntraceableError("a module is compiled or loads its weights in its own way")
        with torch.no_grad():
            initial = call.initial_state()
        self._inputs, self._state = leaves(time_step), [leaf.numpy() for leaf in leaves(initial)]
        actions = slice(len(self._state), len(self._state) + len(leaves(time_step.prev_action)))
        self._parts = slice(actions.start), actions, slice(actions.stop, None)  # of the step's results

        def step(*tensors: Tensor) -> list[Tensor]:
            remaining = iter(tensors)
            inputs, state = map_nest(lambda _: next(remaining), (time_step, initial))
            recorded = call.recorded_state(state)
            answer = call.run(inputs, state)
            new_state = call.pick("state", answer.state, leaf_paths(initial))
            if [(x.shape, x.dtype) for x in new_state] != [(x.shape, x.dtype) for x in leaves(initial)]:
                raise UntraceableError("the state's shapes or dtypes differ from the initial state's")
            return [*new_state, *call.actions(answer), *recorded, *call.info(answer)]

        weights = loader.tensors()
        self._programs = [
            convert(trace(step, [*self._inputs, *self._state], weights)),
            trace(lambda: leaves(call.unchecked_initial_state()), [], weights),
        ]
        self._slots = [self._select(dict(enumerate(views))) for views in loader.slot_views]
        # Silent like torch on overflow and NaN. Entering a context costs far less than np.errstate does.
        with np.errstate(all="ignore"):
            self._quietly = contextvars.copy_context().run
        self._bind(self._select(dict(weights)))
        self.start(None)

    def _select(self, weights: dict[int, Tensor]) -> list[list[Array]]:
        return [
            [weights[at].numpy(force=True) for at in program.weight_positions] for program in self._programs
        ]

    def _bind(self, weights: list[list[Array]]) -> None:
        self._step = self._quietly(self._programs[0].bind, *weights[0])
        self._initial_state = self._quietly(self._programs[1].bind, *weights[1])

    def use_weights(self, slot: int) -> None:
        self._bind(self._slots[slot])

    def start(self, seed: int | None) -> None:
        # A child of the seed's generator: an env with the same seed draws from that one itself.
        (generator,) = np.random.default_rng(seed).spawn(1)
        for program in self._programs:
            program.draw_from(generator)
        self._state = self._quietly(self._initial_state)

    def reset_state(self, envs: Array) -> None:
        self._state = [leaf.copy() for leaf in self._state]  # two leaves may be one array
        for leaf, fresh in zip(self._state, self._quietly(self._initial_state), strict=True):
            leaf[envs] = fresh[envs]

    def submit(self) -> None:
        results = self._quietly(self._step, *self._inputs, *self._state)
        state, actions, recorded = self._parts
        self._state, self._answer = results[state], Answer(results[actions], results[recorded])

    def poll(self, seconds: float) -> Answer:
        return self._answer


def _is_compiled(module: torch.nn.Module) -> bool:
    scripted = isinstance(module, torch.jit.ScriptModule)
    return scripted or "_orig_mod" in module._modules or module._compiled_call_impl is not None
