"""Turns a policy's output into a bounded correction of the base policy's action."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import nn

from alf_async.core.errors import ConfError, UnrollerError
from alf_async.core.nest import Nest
from alf_async.core.spaces import Array, Space, bounds
from alf_async.core.steps import AlgStep, TimeStep
from alf_async.unroll.policy.policy import Policy

_NO_BOUND = 1e9


class OutputWrapper(Policy):
    """Acts as `inner` does, and then changes the action."""

    def __init__(self, inner: Policy) -> None:
        nn.Module.__init__(self)  # without counters of its own: it shows those of `inner`
        self.inner, self.traceable = inner, inner.traceable

    def __getattr__(self, name: str) -> Any:
        return getattr(self.inner, name) if name in ("iteration", "env_steps") else super().__getattr__(name)

    def change(self, output: Nest, time_step: TimeStep) -> Nest:
        raise NotImplementedError

    def initial_state(self, batch_size: int) -> Nest:
        return self.inner.initial_state(batch_size)

    def recorded_state(self, state: Nest) -> Nest:
        return self.inner.recorded_state(state)

    def rollout_step(self, time_step: TimeStep, state: Nest) -> AlgStep:
        return self._changed(self.inner.rollout_step(time_step, state), time_step)

    def predict_step(self, time_step: TimeStep, state: Nest) -> AlgStep:
        return self._changed(self.inner.predict_step(time_step, state), time_step)

    def _changed(self, step: AlgStep, time_step: TimeStep) -> AlgStep:
        if not isinstance(step, AlgStep):  # which the caller explains
            return step
        return step._replace(output=self.change(step.output, time_step))


class BaseAlone(OutputWrapper):
    """For any action space. The policy still runs, so a tick takes as long as it does with a correction."""

    def change(self, output: Nest, time_step: TimeStep) -> Nest:
        return time_step.observation["base_action"]


class CorrectedBase(OutputWrapper):
    """An output of 1 or more adds the largest correction, and one of -1 or less subtracts it."""

    largest: torch.Tensor

    def __init__(self, inner: Policy, largest: Array) -> None:
        super().__init__(inner)
        self.register_buffer("largest", torch.tensor(largest), persistent=False)

    def change(self, output: Nest, time_step: TimeStep) -> Nest:
        base = time_step.observation["base_action"]
        if not isinstance(output, torch.Tensor):
            output = torch.as_tensor(output, device=base.device)
        if output.shape != base.shape:
            if output.numel() != base.numel():
                raise UnrollerError(
                    f"The policy's correction has shape {tuple(output.shape)} instead of {tuple(base.shape)}."
                )
            output = output.reshape(base.shape)
        # Times 0, an infinity becomes a NaN, which the gate refuses. Clamped, it would be obeyed.
        return base + (output.clamp(-1, 1) + output * 0) * self.largest


def on_top_of_base(policy: Policy, action_space: Space, residual_scale: Any) -> Policy:
    if not np.any(residual_scale):
        return BaseAlone(policy)
    return CorrectedBase(policy, largest_correction(action_space, residual_scale))


def largest_correction(space: Space, residual_scale: Any) -> Array:
    """In the action's units and shape."""
    if not (
        isinstance(space, spaces.Box) and space.dtype.kind == "f" and np.abs(bounds(space)).max() < _NO_BOUND
    ):
        raise ConfError(
            f"A correction of base_policy needs actions in a Box of floats with bounds, not {space}. To "
            "imitate it instead, record it with alf_async.collect, and train with base_policy = None.",
            setting="base_policy",
        )
    scale = np.array(residual_scale, np.float64)
    if scale.size not in (1, space.low.size):
        raise ConfError(
            f"residual_scale has {scale.size} values, and the action {space.low.size}. Give one number, or "
            "one for each element.",
            setting="residual_scale",
        )
    radius = (space.high.astype(np.float64) - space.low) / 2
    exact = np.float64 if space.dtype == np.float64 else np.float32
    return np.array(np.resize(scale, space.shape) * radius, exact)
