"""Exploration noise that lasts, so that no motor or gripper is thrown back and forth at every tick."""

from typing import Literal, TypeAlias

import torch
from torch import nn

from alf_async.core.nest import Nest
from alf_async.core.steps import StepType, TimeStep

NoiseColor: TypeAlias = Literal["white", "pink"]

# In steps. Equal shares of drifts that are a factor of four apart have a spectrum close to 1/f.
_TIME_CONSTANTS = (2.0, 8.0, 32.0)

# A choice is held for this long, within limits in steps: a warm-up must still try it often enough.
_HOLD_SECONDS, _FEWEST_HELD_STEPS, _MOST_HELD_STEPS = 0.25, 5, 50
UNPACED_INTERVAL = 0.02  # the seconds that a step counts for in a run without a clock


class WhiteNoise(nn.Module):
    """Makes a fresh standard normal draw at each step."""

    def initial_state(self, batch_size: int) -> Nest:
        return ()

    def forward(self, like: torch.Tensor, time_step: TimeStep, state: Nest) -> tuple[torch.Tensor, Nest]:
        """Returns noise of the shape of `like`, [batch, size], and the next state."""
        return torch.randn_like(like), state


class PinkNoise(nn.Module):
    """It is standard normal at each step, and correlated over an episode (Eberhard et al. 2023)."""

    kept: torch.Tensor  # [drifts, 1]: the share of each drift that outlasts a step
    added: torch.Tensor  # [drifts, 1]: the fresh noise that keeps its variance at 1

    def __init__(self, size: int) -> None:
        super().__init__()
        self._size = size
        kept = torch.exp(-1 / torch.tensor(_TIME_CONSTANTS)).unsqueeze(1)
        self.register_buffer("kept", kept, persistent=False)
        self.register_buffer("added", (1 - kept.square()).sqrt(), persistent=False)

    def initial_state(self, batch_size: int) -> Nest:
        return self.kept.new_zeros(batch_size, len(_TIME_CONSTANTS), self._size)

    def forward(self, like: torch.Tensor, time_step: TimeStep, state: Nest) -> tuple[torch.Tensor, Nest]:
        fresh = torch.randn_like(state)
        is_first = (time_step.step_type == StepType.FIRST).reshape(-1, 1, 1)
        drifts = torch.where(is_first, fresh, self.kept * state + self.added * fresh)
        return drifts.sum(1) * len(_TIME_CONSTANTS) ** -0.5, drifts


class HeldNoise(nn.Module):
    """Makes uniform draws in [0, 1) for choices, which are kept for some steps and then drawn anew.

    Each step has the distribution that fresh draws would give it, so a policy that becomes sure of another
    choice, or a mask that forbids this one, still switches at once.
    """

    blank: torch.Tensor  # [size]

    def __init__(self, size: int, step_interval: float) -> None:
        super().__init__()
        steps = round(_HOLD_SECONDS / (step_interval or UNPACED_INTERVAL))
        self._steps = min(max(steps, _FEWEST_HELD_STEPS), _MOST_HELD_STEPS)
        self.register_buffer("blank", torch.zeros(size), persistent=False)

    def initial_state(self, batch_size: int) -> Nest:
        """The state is the draws, and for how many more steps they hold."""
        return self.blank.new_zeros(batch_size, len(self.blank)), self.blank.new_zeros(batch_size, 1)

    def forward(self, state: Nest) -> tuple[torch.Tensor, Nest]:
        """Draws [batch, size], and the next state."""
        draws, remaining = state
        is_due = remaining < 1
        draws = torch.where(is_due, torch.rand_like(draws), draws)
        return draws, (draws, torch.where(is_due, self._steps, remaining) - 1)


def make_noise(color: NoiseColor, size: int) -> WhiteNoise | PinkNoise:
    return PinkNoise(size) if color == "pink" else WhiteNoise()
