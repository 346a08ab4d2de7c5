"""Turns a policy's output into a bounded correction of the base policy's action."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from alf_async.core.errors import ConfError, UnrollerError
from alf_async.core.nest import Nest
from alf_async.core.spaces import NO_BOUND, Array, Space, bounds
from alf_async.core.steps import TimeStep
from alf_async.unroll.policy.policy import Policy, PolicyWrapper


class BaseAlone(PolicyWrapper):
    """This fits any action space. The policy still runs, so a tick takes as long as with a correction."""

    def change_action(self, action: Nest, time_step: TimeStep) -> Nest:
        return time_step.observation["base_action"]


class CorrectedBase(PolicyWrapper):
    """An output of 1 or more adds the largest correction, and one of -1 or less subtracts it."""

    largest: torch.Tensor

    def __init__(self, inner: Policy, largest: Array) -> None:
        super().__init__(inner)
        self.register_buffer("largest", torch.tensor(largest), persistent=False)

    def change_action(self, action: Nest, time_step: TimeStep) -> Nest:
        base = time_step.observation["base_action"]
        if not isinstance(action, torch.Tensor):
            action = torch.as_tensor(action, device=base.device)
        if action.shape != base.shape:
            if action.numel() != base.numel():
                raise UnrollerError(
                    f"The policy's correction has shape {tuple(action.shape)} instead of {tuple(base.shape)}."
                )
            action = action.reshape(base.shape)
        # Times 0, an infinity becomes a NaN, which the gate refuses. Clamped, it would be obeyed.
        return base + (action.clamp(-1, 1) + action * 0) * self.largest


def on_top_of_base(policy: Policy, action_space: Space, residual_scale: Any) -> Policy:
    if not np.any(residual_scale):
        return BaseAlone(policy)
    return CorrectedBase(policy, largest_correction(action_space, residual_scale))


def largest_correction(space: Space, residual_scale: Any) -> Array:
    """The result has the action's units and shape."""
    if not (
        isinstance(space, spaces.Box) and space.dtype.kind == "f" and np.abs(bounds(space)).max() < NO_BOUND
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
