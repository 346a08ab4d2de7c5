"""How XQC acts: as SAC does, within a range that opens."""

from collections.abc import Sequence
from typing import Any

import torch

from alf_async.algorithms.actions import MixedActions
from alf_async.algorithms.algorithm import Task
from alf_async.algorithms.noise import NoiseColor
from alf_async.algorithms.sac_policy import SacPolicy
from alf_async.networks.normalized import LayerNormActor
from alf_async.unroll.policy.upgrading import Upgradable


class XqcPolicy(SacPolicy, Upgradable):
    """Its actions begin near the calm command, which spares the plant and keeps a robot upright."""

    reach: torch.Tensor  # the share of the range that is open
    calm: torch.Tensor  # [size], from -1 to 1: the point from which the range opens

    def __init__(
        self,
        task: Task,
        encoder: Any,
        hidden_sizes: Sequence[int],
        actions: MixedActions,
        noise_color: NoiseColor,
        reach: float,
    ) -> None:
        super().__init__(task, encoder, hidden_sizes, actions, noise_color, LayerNormActor)
        self.register_buffer("reach", torch.tensor(float(reach)))
        self.register_buffer("calm", torch.zeros(actions.size))

    def squash(self, sample: torch.Tensor) -> torch.Tensor:
        return torch.addcmul(self.calm, sample.tanh() - self.calm, self.reach)

    def upgrade(self, stored: dict[str, Any], prefix: str) -> None:
        if f"{prefix}reach" in stored:  # a policy that was stored without `calm` opened from the middle
            stored.setdefault(f"{prefix}calm", torch.zeros_like(self.calm))
