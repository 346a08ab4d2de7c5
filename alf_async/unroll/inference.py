"""Runs a policy on NumPy inputs, one step at a time, as cheaply as it can be done."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from alf_async.core.errors import UnrollerError
from alf_async.core.nest import Nest, Path, leaves, leaves_with_paths, map_nest, map_with_path, path_name
from alf_async.core.spaces import Array, ArraySpec
from alf_async.core.steps import AlgStep, TimeStep
from alf_async.unroll.policy import Policy
from alf_async.unroll.weights import Slot, WeightsLayout, WeightsLoader

_WARM_UP_STEPS = 3


def probe(policy: Policy, time_step: TimeStep, greedy: bool) -> tuple[Nest, Nest]:
    """Runs one step and returns nests of ArraySpec for the recorded state and for the AlgStep's info."""
    policy.eval()
    device = next(
        (tensor.device for tensor in (*policy.parameters(), *policy.buffers())), torch.device("cpu")
    )
    call = _PolicyCall(policy, time_step, greedy, device)
    with torch.no_grad():
        state = call.initial_state()
        recorded_state = call.specs("recorded state", policy.recorded_state(state))
        step = call.run(map_nest(lambda array: torch.from_numpy(array.copy()).to(device), time_step), state)
        call.check_state(step.state, state)
        return recorded_state, call.specs("info", step.info)


class Inference:
    """Acts on `time_step`, whose arrays [B, ...] the caller refills before each step, and carries the state.

    It takes `policy` over, so that must be a copy that nobody trains. Until the first `use_slot` it acts
    with the weights that the policy came with.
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
    ) -> None:
        device = torch.device(device)
        policy.to(device).eval().requires_grad_(False)
        call = _PolicyCall(policy, time_step, greedy, device)
        loader = WeightsLoader(policy, layout, slots, device)
        self._runner = _TorchRunner(call, time_step, loader)
        self.backend = "torch"
        for _ in range(_WARM_UP_STEPS):
            self._runner.step()
        self._runner.restart(seed)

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


class _PolicyCall:
    """Calls the policy and takes its answer apart, with a clear error for whatever is amiss."""

    def __init__(self, policy: Policy, time_step: TimeStep, greedy: bool, device: torch.device) -> None:
        self.policy = policy
        self.device = device
        self.batch_size = len(time_step.step_type)
        self._method = policy.predict_step if greedy else policy.rollout_step
        self._name = f"{type(policy).__name__}.{'predict_step' if greedy else 'rollout_step'}"
        self._action_paths = _paths(time_step.prev_action)
        # In the order of the first step, whatever order the policy fills its dicts in later.
        self._first_paths: dict[str, list[Path]] = {}

    def initial_state(self) -> Nest:
        state = self.policy.initial_state(self.batch_size)
        self.specs("initial state", state)
        return self.copy_state(state)

    def check_state(self, state: Nest, initial: Nest) -> None:
        returned, expected = (
            {
                path_name("state", path): spec.shape
                for path, spec in leaves_with_paths(self.specs("state", nest))
            }
            for nest in (state, initial)
        )
        if returned != expected:
            raise UnrollerError(
                f"{self._name} returned a state with the shapes {returned} per env. "
                f"It must match initial_state, which has {expected}."
            )

    def copy_state(self, state: Nest) -> Nest:
        """In memory of its own, as a state may be a view of an input, of a weight or of one row."""
        return map_with_path(self._copy_state_leaf, state)

    def _copy_state_leaf(self, path: Path, leaf: Any) -> Tensor:
        if not isinstance(leaf, Tensor):
            raise UnrollerError(
                f"{self._name}: {path_name('state', path)} is of type {type(leaf).__name__}. "
                "A state is a tensor, or a dict or tuple of tensors; () stands for none."
            )
        return leaf.to(self.device, copy=True, memory_format=torch.contiguous_format)

    def run(self, time_step: TimeStep, state: Nest) -> AlgStep:
        step = self._method(time_step, state)
        if not isinstance(step, AlgStep):
            raise UnrollerError(
                f"{self._name} returned a {type(step).__name__}. It must return AlgStep(output=action)."
            )
        return step

    def actions(self, step: AlgStep) -> list[Any]:
        return self.pick("action", step.output, self._action_paths)

    def recorded_state(self, state: Nest) -> list[Any]:
        return self._pick_as_at_first("recorded state", self.policy.recorded_state(state))

    def info(self, step: AlgStep) -> list[Any]:
        return self._pick_as_at_first("info", step.info)

    def _pick_as_at_first(self, name: str, nest: Nest) -> list[Any]:
        if name not in self._first_paths:
            self._first_paths[name] = _paths(nest)
        return self.pick(name, nest, self._first_paths[name])

    def pick(self, name: str, nest: Nest, paths: list[Path]) -> list[Any]:
        picked = []
        for path in paths:
            leaf = nest
            try:
                for key in path:
                    if isinstance(leaf, Tensor | np.ndarray):  # indexing it would pick an env
                        raise TypeError
                    leaf = leaf[key]
            except (LookupError, TypeError):
                raise self._lacks(name, nest, path) from None
            if isinstance(leaf, dict | tuple):
                raise self._lacks(name, nest, path)
            picked.append(leaf)
        return picked

    def _lacks(self, name: str, nest: Nest, path: Path) -> UnrollerError:
        found = ", ".join(path_name(name, path) for path in _paths(nest)) or "nothing"
        rule = "be nested like the env's action space" if name == "action" else "keep one structure"
        return UnrollerError(
            f"{self._name} gave {found}, but no {path_name(name, path)}. The {name} must {rule}."
        )

    def specs(self, name: str, nest: Nest) -> Nest:
        def spec(path: Path, leaf: Any) -> ArraySpec:
            where = f"{self._name}: {path_name(name, path)}"
            if not isinstance(leaf, Tensor | np.ndarray):
                raise UnrollerError(
                    f"{where} is of type {type(leaf).__name__}. It must be a tensor, or a dict or tuple of "
                    "tensors; () stands for none."
                )
            array = _to_numpy(leaf)
            if array.shape[:1] != (self.batch_size,):
                raise UnrollerError(
                    f"{where} has shape {array.shape}. Its first dimension must be the batch, "
                    f"of size {self.batch_size}."
                )
            return ArraySpec(array.shape[1:], array.dtype)

        return map_with_path(spec, nest)


class _TorchRunner:
    def __init__(self, call: _PolicyCall, time_step: TimeStep, loader: WeightsLoader) -> None:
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
            current = self._call.pick("state", self._state, _paths(initial))
            for leaf, fresh in zip(current, leaves(initial), strict=True):
                leaf[index] = fresh[index].to(leaf.dtype)

    def step(self) -> tuple[list[Array], list[Array]]:
        call, inputs = self._call, self._inputs
        for copy, source in self._copies:
            copy[...] = source
        with self._no_gradients():
            if not self._on_cpu:
                inputs = map_nest(lambda tensor: tensor.to(call.device), inputs)
            # Copied first, as the step may change its state in place.
            recorded = [_to_numpy(leaf).copy() for leaf in call.recorded_state(self._state)]
            step = call.run(inputs, self._state)
            self._state = call.copy_state(step.state) if self._stateful else step.state
            recorded += map(_to_numpy, call.info(step))
            return list(map(_to_numpy, call.actions(step))), recorded


def _paths(nest: Nest) -> list[Path]:
    return [path for path, _ in leaves_with_paths(nest)]


def _to_numpy(leaf: Any) -> Array:
    if not isinstance(leaf, Tensor):
        return np.asarray(leaf)
    return (leaf.float() if leaf.dtype is torch.bfloat16 else leaf).numpy(force=True)
