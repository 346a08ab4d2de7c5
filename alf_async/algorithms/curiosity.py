"""Leads a policy to unusual observations for as long as its env gives it nothing to learn from."""

import logging
from typing import Any

import torch

from alf_async.algorithms.algorithm import NewSteps
from alf_async.unroll.policy.upgrading import Upgradable

_PATIENCE_SECONDS, _LEAST_PATIENCE_STEPS = 20.0, 1000
_ENOUGH_FINDS = 50  # After these, a dry spell is the policy's or the plant's fault, and no reason to search.
_LARGEST_VALUE = 3.0  # in scaled units, where the best return so far is worth up to 4

_logger = logging.getLogger("alf_async")


class Curiosity(Upgradable):
    """A step tells something if its reward is positive or differs from the one before, or if it terminates.

    Noise alone seldom finds a sparse reward, since what it adds to a motion it soon takes away again.
    """

    weight: torch.Tensor  # from 0 to 1
    finds: torch.Tensor  # the telling steps that came after one that told nothing

    def __init__(self, strength: float, step_interval: float, envs: int) -> None:
        super().__init__()
        self._value = strength * _LARGEST_VALUE
        self._patience = max(
            envs * _PATIENCE_SECONDS / step_interval, _LEAST_PATIENCE_STEPS
        )  # in steps of all envs
        self._rewards: dict[int, float] = {}  # the last of each source
        self._dry_steps, self._has_told = 0, False
        self.register_buffer("weight", torch.tensor(0.0))
        self.register_buffer("finds", torch.tensor(0))

    def observe(self, steps: NewSteps) -> None:
        """The weight rises and falls slowly, so that the critics can follow it."""
        weight, finds = float(self.weight), int(self.finds)
        for reward, discount, source in zip(*(column.tolist() for column in steps[1:]), strict=True):
            if source < 0:  # Hindsight has only imagined this step.
                continue
            tells = reward > 0 or reward != self._rewards.get(source, reward) or not discount
            finds += tells and self._dry_steps > 0
            self._rewards[source], self._dry_steps = reward, 0 if tells else self._dry_steps + 1
            is_searching = self._value and self._dry_steps > self._patience and finds < _ENOUGH_FINDS
            weight = min(max(weight + (1 if is_searching else -1) / self._patience, 0), 1)
        if weight and not self._has_told:
            self._has_told = True
            _logger.info(
                "No reward has come for %s steps, so the policy now seeks readings that it has seldom seen. "
                "To prevent that, set XqcAlgorithm.curiosity = 0.",
                f"{self._patience:,.0f}",
            )
        self.weight.fill_(weight)
        self.finds.fill_(finds)

    def forward(self, features: torch.Tensor, discount: torch.Tensor) -> torch.Tensor:
        """Returns a reward [batch] for arriving at these standardised features. Usual ones earn nothing."""
        distance = features.square().mean(1)
        return self._value * self.weight * discount * (1 - discount) * (distance - 1) / (distance + 1)

    def upgrade(self, stored: dict[str, Any], prefix: str) -> None:
        """A run that was stored without curiosity does not begin to search."""
        stored.setdefault(f"{prefix}weight", torch.tensor(0.0))
        stored.setdefault(f"{prefix}finds", torch.tensor(_ENOUGH_FINDS))
