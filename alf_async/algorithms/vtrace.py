"""V-trace (Espeholt et al. 2018): value targets from steps that an older policy took."""

from typing import NamedTuple

import torch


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
