"""Runs a policy on NumPy inputs, one step at a time, as cheaply as it can be done."""

import contextvars
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from alf_async.core.nest import Nest, leaves, map_nest
from alf_async.core.spaces import Array
from alf_async.core.steps import TimeStep
from alf_async.unroll.numpy_values import UntraceableError
from alf_async.unroll.policy import Policy
from alf_async.unroll.policy_call import PolicyCall, leaf_paths, to_numpy
from alf_async.unroll.tracing import trace
from alf_async.unroll.weights import Slot, WeightsLayout, WeightsLoader

_WARM_UP_STEPS = 3
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


def probe(policy: Policy, time_step: TimeStep, greedy: bool) -> tuple[Nest, Nest]:
    """Runs one step and returns nests of ArraySpec for the recorded state and for the AlgStep's info."""
    policy.eval()
    device = next(
        (tensor.device for tensor in (*policy.parameters(), *policy.buffers())), torch.device("cpu")
    )
    call = PolicyCall(policy, time_step, greedy, device)
    with torch.no_grad():
        state = call.initial_state()
        recorded_state = call.specs("recorded state", policy.recorded_state(state))
        step = call.run(map_nest(lambda array: torch.from_numpy(array.copy()).to(device), time_step), state)
        call.check_state(step.state, state)
        return recorded_state, call.specs("info", step.info)


class Inference:
    """Acts on `time_step`, whose arrays [B, ...] the caller refills before each step, and carries the state.

    It takes `policy` over, so that must be a copy that nobody trains. Until the first `use_slot` it acts
    with the weights that the policy came with. `layout` is that of `weights_owner`, by default the policy.
    """

    def __init__(
        self,
        policy: Policy,
        time_step: TimeStep,
        layout: WeightsLayout,
        slots: Sequence[Slot],
        *,
        greedy: bool,
        device: str | torch.device,
        seed: int | None,
        weights_owner: torch.nn.Module | None = None,
    ) -> None:
        device = torch.device(device)
        policy.to(device).eval().requires_grad_(False)
        call = PolicyCall(policy, time_step, greedy, device)
        loader = WeightsLoader(policy if weights_owner is None else weights_owner, layout, slots, device)
        self._runner: _TorchRunner | _NumpyRunner = _TorchRunner(call, time_step, loader)
        self._warm_up()  # in torch whatever follows, so that a faulty policy fails with torch's own words
        self.backend = "torch"
        self.fallback_reason: str | None = None  # why a traceable policy runs in torch
        if policy.traceable and device.type == "cpu":
            try:
                self._runner = _NumpyRunner(call, time_step, loader)
            except Exception as error:  # it ran in torch, so it is the recording that failed
                self.fallback_reason = str(error)
            else:
                self.backend = "numpy"
                self._warm_up()
        self._runner.restart(seed)

    def _warm_up(self) -> None:
        for _ in range(_WARM_UP_STEPS):
            self._runner.step()

    def use_slot(self, index: int) -> None:
        """Acts with the weights in this slot, which nobody may write to until the next swap."""
        self._runner.use_slot(index)

    def reset_state(self, envs: Array) -> None:
        """Sets the state of the envs with these indices to the policy's initial one."""
        self._runner.reset_state(envs)

    def step(self) -> tuple[list[Array], list[Array]]:
        """The leaves of the action, and those of the incoming recorded state followed by the info's.

        They are valid until the next call of any method, and must not be written to.
        """
        return self._runner.step()


class _TorchRunner:
    def __init__(self, call: PolicyCall, time_step: TimeStep, loader: WeightsLoader) -> None:
        self._call = call
        self.use_slot = loader.load
        # The policy gets contiguous copies: it may call `view` on them, or change them in place.
        copies = map_nest(lambda array: np.array(array, order="C"), time_step)
        self._copies = list(zip(leaves(copies), leaves(time_step), strict=True))
        self._inputs = map_nest(torch.from_numpy, copies)
        self._on_cpu = call.device.type == "cpu"
        self._no_gradients = torch.inference_mode if self._on_cpu else torch.no_grad
        with self._no_gradients():
            self._state = call.initial_state()
        self._stateful = bool(leaves(self._state))

    def restart(self, seed: int | None) -> None:
        if seed is not None:
            torch.manual_seed(seed)
        with self._no_gradients():
            self._state = self._call.initial_state()

    def reset_state(self, envs: Array) -> None:
        if not self._stateful:
            return
        with self._no_gradients():
            index = torch.tensor(envs, dtype=torch.int64, device=self._call.device)
            initial = self._call.initial_state()
            current = self._call.pick("state", self._state, leaf_paths(initial))
            for leaf, fresh in zip(current, leaves(initial), strict=True):
                _signed(leaf)[index] = _signed(fresh.to(leaf.dtype))[index]

    def step(self) -> tuple[list[Array], list[Array]]:
        call, inputs = self._call, self._inputs
        for copy, source in self._copies:
            copy[...] = source
        with self._no_gradients():
            if not self._on_cpu:
                inputs = map_nest(lambda tensor: tensor.to(call.device), inputs)
            # Copied first, as the step may change its state in place.
            recorded = [to_numpy(leaf).copy() for leaf in call.recorded_state(self._state)]
            step = call.run(inputs, self._state)
            self._state = call.copy_state(step.state) if self._stateful else step.state
            recorded += map(to_numpy, call.info(step))
            return list(map(to_numpy, call.actions(step))), recorded


class _NumpyRunner:
    """A program's results own their memory and are never changed, so the state needs no copy."""

    def __init__(self, call: PolicyCall, time_step: TimeStep, loader: WeightsLoader) -> None:
        if not loader.is_direct or any(map(_is_compiled, call.policy.modules())):
            raise UntraceableError("a module is compiled or loads its weights in its own way")
        with torch.no_grad():
            initial = call.initial_state()
        self._inputs, self._state = leaves(time_step), [leaf.numpy() for leaf in leaves(initial)]
        self._action_count = len(leaves(time_step.prev_action))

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
            trace(step, [*self._inputs, *self._state], weights),
            trace(lambda: leaves(call.policy.initial_state(call.batch_size)), [], weights),
        ]
        self._slots = [self._select(dict(enumerate(views))) for views in loader.slot_views]
        # Silent like torch on overflow and NaN. Entering a context costs far less than np.errstate does.
        with np.errstate(all="ignore"):
            self._quietly = contextvars.copy_context().run
        self._bind(self._select(dict(weights)))
        self.restart(None)

    def _select(self, weights: dict[int, Tensor]) -> list[list[Array]]:
        return [
            [weights[at].numpy(force=True) for at in program.weight_positions] for program in self._programs
        ]

    def _bind(self, weights: list[list[Array]]) -> None:
        self._step = self._quietly(self._programs[0].bind, *weights[0])
        self._initial_state = self._quietly(self._programs[1].bind, *weights[1])

    def use_slot(self, index: int) -> None:
        self._bind(self._slots[index])

    def restart(self, seed: int | None) -> None:
        # A child of the seed's generator: an env with the same seed draws from that one itself.
        (generator,) = np.random.default_rng(seed).spawn(1)
        for program in self._programs:
            program.draw_from(generator)
        self._state = self._quietly(self._initial_state)

    def reset_state(self, envs: Array) -> None:
        self._state = [leaf.copy() for leaf in self._state]  # two leaves may be one array
        for leaf, fresh in zip(self._state, self._quietly(self._initial_state), strict=True):
            leaf[envs] = fresh[envs]

    def step(self) -> tuple[list[Array], list[Array]]:
        results = self._quietly(self._step, *self._inputs, *self._state)
        actions_start = len(self._state)
        actions_end = actions_start + self._action_count
        self._state = results[:actions_start]
        return results[actions_start:actions_end], results[actions_end:]


def _signed(tensor: Tensor) -> Tensor:
    """A view of the same bits, as torch cannot assign by index to unsigned integers wider than a byte."""
    return tensor.view(_SIGNED[tensor.dtype]) if tensor.dtype in _SIGNED else tensor


def _is_compiled(module: torch.nn.Module) -> bool:
    scripted = isinstance(module, torch.jit.ScriptModule)
    return scripted or "_orig_mod" in module._modules or module._compiled_call_impl is not None
