"""Calls a policy and takes its answer apart, with a clear error for whatever is amiss."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from alf_async.core.errors import UnrollerError
from alf_async.core.nest import Nest, Path, leaves_with_paths, map_nest, map_with_path, path_name
from alf_async.core.spaces import Array, ArraySpec
from alf_async.core.steps import AlgStep, TimeStep
from alf_async.unroll.policy.devices import upload
from alf_async.unroll.policy.policy import Policy, checked_step


class PolicyCall:
    """Leaves are picked by path, so the order in which a policy fills its dicts does not matter."""

    def __init__(self, policy: Policy, time_step: TimeStep, greedy: bool, device: torch.device) -> None:
        self.policy = policy
        self.device = device
        self.batch_size = len(time_step.step_type)
        self._method = "predict_step" if greedy else "rollout_step"
        self._name = f"{type(policy).__name__}.{self._method}"
        self._action_paths = leaf_paths(time_step.prev_action)
        self._first_paths: dict[str, list[Path]] = {}

    def unchecked_initial_state(self) -> Nest:
        return self.policy.initial_state(self.batch_size)

    def initial_state(self) -> Nest:
        state = self.unchecked_initial_state()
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
        """The copy has memory of its own, as a state may be a view of an input, a weight or one row."""
        return map_with_path(self._copy_state_leaf, state)

    def _copy_state_leaf(self, path: Path, leaf: Any) -> Tensor:
        if not isinstance(leaf, Tensor):
            raise UnrollerError(
                f"{self._name}: {path_name('state', path)} is of type {type(leaf).__name__}. "
                "A state is a tensor, or a dict or tuple of tensors; () stands for none."
            )
        return leaf.to(self.device, copy=True, memory_format=torch.contiguous_format)

    def run(self, time_step: TimeStep, state: Nest) -> AlgStep:
        return checked_step(self.policy, self._method, time_step, state)

    def actions(self, step: AlgStep) -> list[Any]:
        return self.pick("action", step.output, self._action_paths)

    def recorded_state(self, state: Nest) -> list[Any]:
        return self._pick_as_at_first("recorded state", self.policy.recorded_state(state))

    def info(self, step: AlgStep) -> list[Any]:
        return self._pick_as_at_first("info", step.info)

    def _pick_as_at_first(self, name: str, nest: Nest) -> list[Any]:
        if name not in self._first_paths:
            self._first_paths[name] = leaf_paths(nest)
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
        found = ", ".join(path_name(name, path) for path in leaf_paths(nest)) or "nothing"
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
            array = to_numpy(leaf)
            if array.shape[:1] != (self.batch_size,):
                raise UnrollerError(
                    f"{where} has shape {array.shape}. Its first dimension must be the batch, "
                    f"of size {self.batch_size}."
                )
            return ArraySpec(array.shape[1:], array.dtype)

        return map_with_path(spec, nest)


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
        step = call.run(map_nest(lambda array: upload(array.copy(), device), time_step), state)
        call.check_state(step.state, state)
        return recorded_state, call.specs("info", step.info)


def leaf_paths(nest: Nest) -> list[Path]:
    return [path for path, _ in leaves_with_paths(nest)]


def to_numpy(leaf: Any) -> Array:
    if not isinstance(leaf, Tensor):
        return np.asarray(leaf)
    return (leaf.float() if leaf.dtype is torch.bfloat16 else leaf).numpy(force=True)
