"""On a plant that takes positions, an algorithm learns changes of the last command, from -1 to 1.

An untrained policy then stays near where the plant stands, and the critics see all of the actions that they
are asked about, which they would not if a limit cut whole positions down to small changes.
"""

import math

import numpy as np
import torch
from gymnasium import spaces
from torch import nn

from alf_async.algorithms.noise import UNPACED_INTERVAL
from alf_async.core.nest import Nest, Path, leaves_with_paths, map_with_path, pick
from alf_async.core.spaces import Array, Space, space_nest
from alf_async.core.steps import AlgStep, TimeStep
from alf_async.transformers.transformer import map_space
from alf_async.unroll.plant.change_limit import Limits, range_of
from alf_async.unroll.policy.policy import Policy, PolicyWrapper, checked_step

_MARK = "were_learned"
# This is in steps. A recording may jump across the range, and the critics' inputs must keep their scale.
_FURTHEST = 5.0
_REVERSAL_SECONDS = 0.25  # These pass between two reversals of a joint, at a smoothness of 1.
_URGENT_STEPS = 4  # The wait ends early once so many whole steps were withheld, at a smoothness of 1.


def is_mark(key: str) -> bool:
    """This entry of a state_dict keeps weights that give steps from passing for whole positions."""
    return key.endswith(f"steps.{_MARK}")


def step_size(box: spaces.Box, limit: Array) -> Array:
    return np.minimum(limit, range_of(box) / 2)


class _BoxSteps(nn.Module):
    size: torch.Tensor  # the change that 1 stands for, in the action's units

    def __init__(self, box: spaces.Box, limit: Array) -> None:
        super().__init__()
        size = step_size(box, limit)
        reach = np.array(size > 0, np.float32)
        self.space = spaces.Box(-reach, reach, box.shape)
        dtype = torch.float64 if box.dtype == np.float64 else torch.float32
        self.register_buffer("size", torch.tensor(size, dtype=dtype), persistent=False)

    def command(self, step: torch.Tensor, before: torch.Tensor) -> torch.Tensor:
        # Times 0, an infinity becomes a NaN, which the gate refuses. Clamped, it would be obeyed.
        return before + (step.clamp(-1, 1) + step * 0).reshape(before.shape) * self.size

    def step(self, command: torch.Tensor, before: torch.Tensor) -> torch.Tensor:
        """It lies beyond 1 where a person or a filter went further. The critics must know what was done."""
        step = torch.where(
            self.size > 0, (command.to(self.size) - before.to(self.size)) / self.size, 0
        ).float()
        # What was recorded without a hold_action has zeros in place of the pose at an episode's start.
        return torch.where((before == 0) & (step.abs() > 1.001), 0, step).clamp(-_FURTHEST, _FURTHEST)


class Steps(nn.Module):
    """Converts between the env's actions and the algorithm's. Choices are the same for both."""

    def __init__(self, action_space: Space, limits: Limits, step_interval: float) -> None:
        super().__init__()
        self.interval = step_interval or UNPACED_INTERVAL
        self.register_buffer(_MARK, torch.ones(()))
        self._leaves = space_nest(action_space)
        leaves = dict(leaves_with_paths(self._leaves))
        self.by_path = {path: _BoxSteps(leaves[path], limit) for path, limit in limits.items()}
        self.boxes = nn.ModuleList(self.by_path.values())
        self.action_space = map_space(
            lambda path, leaf: self.by_path[path].space if path in self.by_path else leaf, action_space
        )

    def command(self, steps: Nest, before: Nest) -> Nest:
        return self._each_box("command", steps, before)

    def step(self, command: Nest, before: Nest) -> Nest:
        return self._each_box("step", command, before)

    def _each_box(self, method: str, action: Nest, before: Nest) -> Nest:
        def converted(path: Path, _: Space) -> torch.Tensor:
            own, box = pick(action, path), self.by_path.get(path)
            return own if box is None else getattr(box, method)(own, pick(before, path))

        return map_with_path(converted, self._leaves)


class SteppingPolicy(PolicyWrapper):
    """With a `smoothness`, a joint that has just reversed stands still for a while before it does so again.

    That is meant for jitter. A strong and lasting wish to go back cuts the wait short.
    """

    def __init__(self, inner: Policy, steps: Steps, smoothness: float) -> None:
        super().__init__(inner)
        self.steps, self._urgent = steps, smoothness * _URGENT_STEPS
        self._steadied = steps.by_path if smoothness else {}
        self._ticks = float(math.ceil(smoothness * _REVERSAL_SECONDS / steps.interval))

    def initial_state(self, batch_size: int) -> Nest:
        """For each joint it adds the last direction, the ticks left to wait, and the steps withheld."""
        own = tuple(
            tuple(torch.zeros(batch_size, *box.size.shape, device=box.size.device) for _ in range(3))
            for box in self._steadied.values()
        )
        return self.inner.initial_state(batch_size), own

    def recorded_state(self, state: Nest) -> Nest:
        return self.inner.recorded_state(state[0])

    def step(self, method: str, time_step: TimeStep, state: Nest) -> AlgStep:
        step = checked_step(self.inner, method, time_step, state[0])
        steadied = {
            path: self._steady(pick(step.output, path), *own)
            for path, own in zip(self._steadied, state[1], strict=True)
        }
        steps = map_with_path(lambda path, own: steadied[path][0] if path in steadied else own, step.output)
        state = step.state, tuple(own for _, own in steadied.values())
        return step._replace(output=self.steps.command(steps, time_step.prev_action), state=state)

    def _steady(
        self, step: torch.Tensor, direction: torch.Tensor, wait: torch.Tensor, withheld: torch.Tensor
    ) -> tuple[torch.Tensor, Nest]:
        goes_back = step * direction < 0
        withheld = torch.where(goes_back, withheld + step.abs(), 0.0)
        step = torch.where(goes_back & (wait > 1) & (withheld < self._urgent), 0.0, step)
        reverses = step * direction < 0
        wait = torch.where(reverses, self._ticks, (wait - 1).clamp(min=0))
        direction = torch.where(step == 0, direction, step.sign())
        return step, (direction, wait, torch.where(reverses, 0.0, withheld))
