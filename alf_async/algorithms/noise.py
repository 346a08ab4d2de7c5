"""Exploration noise that drifts, so that a motor is not thrown across its range at every tick."""

from typing import Literal, TypeAlias

import torch
from torch import nn

from alf_async.core.nest import Nest
from alf_async.core.steps import StepType, TimeStep

NoiseColor: TypeAlias = Literal["white", "pink"]

# In steps. Equal shares of drifts that are a factor of four apart have a spectrum close to 1/f.
_TIME_CONSTANTS = (2.0, 8.0, 32.0)


class WhiteNoise(nn.Module):
    """A fresh standard normal draw at each step."""

    def initial_state(self, batch_size: int) -> Nest:
        return ()

    def forward(self, like: torch.Tensor, time_step: TimeStep, state: Nest) -> tuple[torch.Tensor, Nest]:
        """Noise of the shape of `like`, [batch, size], and the next state."""
        return torch.randn_like(like), state


class PinkNoise(nn.Module):
    """Standard normal at each step, and correlated over an episode's steps (Eberhard et al. 2023)."""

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


def make_noise(color: NoiseColor, size: int) -> WhiteNoise | PinkNoise:
    return PinkNoise(size) if color == "pink" else WhiteNoise()
