"""When, and how fast, a new policy gets the whole range of its actions."""

import logging

import torch
from torch import nn

from alf_async.algorithms.algorithm import Progress

_STEPS, _FRACTION = 4000, 1 / 3  # The range opens over the shorter of these, and twice that after a setback.
_SETBACK = 0.2  # of the way
_MOST_SETBACKS = 3  # A task whose reward ends early by design must get its whole range too.

_logger = logging.getLogger("alf_async")


class Opening(nn.Module):
    """A policy's `reach` is the share of the range that is open.

    A robot that tips over shows the critics only a few steps of why, and then lies still. At the same reach
    it would tip over for many more episodes, so the range narrows until they have caught up.
    """

    began_at: torch.Tensor  # in env steps, as if it had always opened at the present pace
    setbacks: torch.Tensor

    def __init__(self, initial_reach: float) -> None:
        super().__init__()
        self._initial = initial_reach
        self.register_buffer("began_at", torch.tensor(2**62))
        self.register_buffer("setbacks", torch.tensor(0))

    def advance(self, reach: torch.Tensor, progress: Progress) -> float:
        """Returns how far it has come, from 0 to 1. A run that is made longer keeps its reach."""
        self.began_at.clamp_(max=progress.env_steps)
        opened = min(self._opened(progress), 1)
        reach.clamp_(min=self._reach(opened))
        return opened

    def go_on_from(self, reach: float, progress: Progress) -> None:
        if reach < 1:
            opened = (reach - self._initial) / max(1 - self._initial, 1e-6)
            self.began_at.fill_(round(progress.env_steps - opened * self._length(progress)))

    def set_back(self, reach: torch.Tensor, progress: Progress, steps_ago: int) -> None:
        then = self._opened(progress) - steps_ago / self._length(progress)
        if then < 1 and self._initial < 1 and self.setbacks < _MOST_SETBACKS:
            self.setbacks += 1
            reach.fill_(self._reach(max(then - _SETBACK, 0)))
            self.go_on_from(float(reach), progress)
            _logger.info(
                "The reward broke off for the rest of an episode, as when a robot tips over. So the range of "
                "actions goes back to %s, and opens more slowly.",
                f"{float(reach):.0%}",
            )

    def _opened(self, progress: Progress) -> float:
        return (progress.env_steps - int(self.began_at)) / self._length(progress)

    def _reach(self, opened: float) -> float:
        return self._initial + (1 - self._initial) * opened

    def _length(self, progress: Progress) -> float:
        return min(max(_FRACTION * progress.run_steps, 1), _STEPS) * (2 if self.setbacks else 1)
