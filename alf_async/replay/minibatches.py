"""Cuts a rollout into windows of consecutive steps, and deals them into minibatches."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch


class Minibatch(NamedTuple):
    """Some windows of a rollout. A recurrent network runs down `grid`; others need only `steps`."""

    steps: torch.Tensor  # [steps]: indices into the rollout, one window after another
    grid: torch.Tensor  # [time, windows]: indices into `steps`; a short window repeats its last one
    cells: torch.Tensor  # [steps]: where each step is in the flattened grid


class Windows:
    """Each step is in one window of up to `length` steps. None spans an episode's end or a gap."""

    def __init__(self, continued: torch.Tensor, length: int) -> None:
        self._device = continued.device
        index = torch.arange(len(continued))  # on the CPU, as the shapes below depend on the data
        run_starts = torch.where(continued.cpu().roll(1), 0, index).cummax(0).values
        self._starts = index[(index - run_starts) % length == 0]
        self._lengths = self._starts.diff(append=torch.tensor([len(index)]))

    def deal(self, size: int, shuffle: bool) -> Iterator[Minibatch]:
        """One pass, in minibatches of at most `size` windows. They are even, so none is tiny and noisy."""
        count = len(self._starts)
        order = torch.randperm(count) if shuffle else torch.arange(count)
        for windows in order.tensor_split(math.ceil(count / size)):
            lengths = self._lengths[windows]
            firsts = lengths.cumsum(0) - lengths
            window = torch.repeat_interleave(lengths)
            time = torch.arange(len(window)) - firsts[window]
            yield Minibatch(
                steps=(self._starts[windows][window] + time).to(self._device),
                grid=(firsts + torch.arange(int(lengths.max()))[:, None].minimum(lengths - 1)).to(
                    self._device
                ),
                cells=(time * len(windows) + window).to(self._device),
            )
