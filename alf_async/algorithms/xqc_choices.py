"""How XQC values and learns the discrete part of an action, which its paper does not have."""

import math

import torch
from torch import nn

from alf_async.algorithms.actions import DiscreteActions
from alf_async.algorithms.sac_policy import IMITATION_LOG_TEMPERATURE, Proposal
from alf_async.unroll.policy.masks import Legal

_PACE = 0.2  # the most that the log of the temperature moves in an update
_LOG_TEMPERATURES = (math.log(1e-6), 0.0)


class Choices(nn.Module):
    """A critic gives logits over its bins that all choices share, and an offset to those for each choice."""

    log_temperature: torch.Tensor
    settled: torch.Tensor  # from 0, where choices are random, to 1, where they keep their share of entropy

    def __init__(self, actions: DiscreteActions, num_bins: int, entropy_share: float) -> None:
        super().__init__()
        self._shape, self._entropy_share = (*actions.padding.shape, num_bins), entropy_share
        self.actions = actions
        self.register_buffer("log_temperature", torch.tensor(math.log(0.01)))
        self.register_buffer("settled", torch.tensor(0.0))

    def logits(self, outputs: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
        """Returns [critics, batch, bins] for the choices `indices` [batch, branches]."""
        return self._parts(outputs, indices)[0]

    def alternatives(self, outputs: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
        """Returns the logits [critics, batch, branches, choices, bins] if just one branch chose otherwise."""
        logits, offsets, chosen = self._parts(outputs, indices)
        return logits[:, :, None, None] + offsets - chosen

    def _parts(self, outputs: torch.Tensor, indices: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Returns the logits, the offsets of all choices, and the offsets of those that were made."""
        bins = self._shape[2]
        offsets = outputs[..., bins:].unflatten(2, self._shape)
        chosen = offsets.gather(3, indices[..., None, None].expand(len(outputs), -1, -1, 1, bins))
        return outputs[..., :bins] + chosen.sum((2, 3)), offsets, chosen

    def loss(self, values: torch.Tensor, proposal: Proposal, legal: Legal) -> torch.Tensor:
        """Fits the actor to a softmax of `values` [batch, branches, choices], and tunes its temperature.

        SAC's loss has the same minimum, but next to no gradient once the actor is sure of a wrong choice.
        """
        temperature = self.log_temperature.exp()
        wanted = self.actions.log_probabilities(self.actions.only_legal(values / temperature, legal))
        # It steers by entropy alone, since the gaps between values differ by orders of magnitude.
        most, share = self.actions.max_entropy(legal), 1 + (self._entropy_share - 1) * self.settled
        excess = (self.actions.entropy(wanted).mean() - share * most) / most.clamp(min=1e-6)
        self.log_temperature.copy_((self.log_temperature - _PACE * excess).clamp(*_LOG_TEMPERATURES))
        return temperature * self.actions.entropy(proposal.log_probabilities, under=wanted).mean()

    def hold_still(self) -> None:
        """It is called while the actor imitates."""
        self.log_temperature.fill_(IMITATION_LOG_TEMPERATURE)
        self.settled.fill_(1)
