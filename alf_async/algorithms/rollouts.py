"""What on-policy algorithms do with a rollout: deal it into minibatches, and find its value targets."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch


class Minibatch(NamedTuple):
    """Holds some windows of a rollout. A recurrent network runs down `grid`; others need only `steps`."""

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
        """Makes one pass in minibatches of at most `size` windows. They are even, so none is tiny."""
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


class VTrace(NamedTuple):
    targets: torch.Tensor  # the paper's v_s
    advantages: torch.Tensor  # not yet weighted by the importance ratio


def vtrace(
    rewards: torch.Tensor,
    discounts: torch.Tensor,
    continued: torch.Tensor,
    values: torch.Tensor,
    next_values: torch.Tensor,
    ratios: torch.Tensor,
    td_lambda: float = 1.0,
    max_ratio: float = 1.0,
    max_trace_ratio: float = 1.0,
) -> VTrace:
    """All tensors are [steps], in the order of a Rollout. `discounts` include gamma.

    `ratios` are each action's probability under the learner's policy over that under the one that acted.
    The two limits on them are the paper's rho-bar and c-bar. Where all ratios are 1, the targets are
    TD(lambda) returns and the advantages are those of GAE.
    """
    errors = rewards + discounts * next_values - values
    carried = td_lambda * discounts * continued
    corrections = _sum_backwards(
        ratios.clamp(max=max_ratio) * errors, ratios.clamp(max=max_trace_ratio) * carried
    )
    return VTrace(values + corrections, errors + carried * _shifted(corrections, 1))


def _sum_backwards(terms: torch.Tensor, factors: torch.Tensor) -> torch.Tensor:
    """Solves x[t] = terms[t] + factors[t] * x[t + 1]. Each round doubles how far ahead x has looked."""
    reach = 1
    while reach < len(terms):
        terms = terms + factors * _shifted(terms, reach)
        factors = factors * _shifted(factors, reach)
        reach *= 2
    return terms


def _shifted(values: torch.Tensor, steps: int) -> torch.Tensor:
    return torch.cat([values[steps:], values.new_zeros(steps)])
