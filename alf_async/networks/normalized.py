"""Networks whose units keep weights of length 1, so that the learning rate alone sets how fast they turn."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import nn

from alf_async.networks.layers import StackedLinear, layer_sizes

_MOMENTUM = 0.01
_RENORM_MOMENTUM = 0.1  # an encoder that learns moves its features quickly
_EPSILON = 1e-5


class StackedBatchNorm(nn.Module):
    """Batch norm of [count, batch, size], with statistics, a gain and a bias for each member."""

    mean: torch.Tensor
    variance: torch.Tensor

    def __init__(self, count: int, size: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(count, 1, size))
        self.bias = nn.Parameter(torch.zeros(count, 1, size))
        self.register_buffer("mean", torch.zeros(count, 1, size))
        self.register_buffer("variance", torch.ones(count, 1, size))

    def forward(self, inputs: torch.Tensor, batch_statistics: bool) -> torch.Tensor:
        mean = inputs.mean(1, keepdim=True) if batch_statistics else self.mean
        centred = inputs - mean
        variance = centred.square().mean(1, keepdim=True) if batch_statistics else self.variance
        if batch_statistics:
            self.mean.lerp_(mean.detach(), _MOMENTUM)
            self.variance.lerp_(variance.detach(), _MOMENTUM)
        return torch.addcmul(self.bias, centred, self.weight * (variance + _EPSILON).rsqrt())


class BatchRenorm(nn.Module):
    """Standardises the `chosen` features by running statistics, with batch norm's gradient (Ioffe 2017).

    Critics with batch norm are blind to a feature's offset and scale. Left alone, those drift until an actor
    can no longer tell one observation from another.
    """

    chosen: torch.Tensor
    mean: torch.Tensor
    variance: torch.Tensor
    count: torch.Tensor

    def __init__(self, chosen: torch.Tensor) -> None:
        super().__init__()
        self.register_buffer("chosen", chosen, persistent=False)
        self.register_buffer("mean", torch.zeros(len(chosen)))
        self.register_buffer("variance", torch.ones(len(chosen)))
        self.register_buffer("count", torch.zeros(()))

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        if not (self.training and inputs.requires_grad):
            return torch.where(self.chosen, self._standardized(inputs), inputs)
        variance, mean = torch.var_mean(inputs, 0, correction=0)
        share = self.count.add_(1).reciprocal().clamp(min=_RENORM_MOMENTUM)
        self.mean.lerp_(mean.detach(), share)
        self.variance.lerp_(variance.detach(), share)
        deviation = (variance + _EPSILON).sqrt()
        by_batch = (inputs - mean) / deviation * (deviation.detach() * (self.variance + _EPSILON).rsqrt())
        outputs = self._standardized(inputs.detach()) + (by_batch - by_batch.detach())
        return torch.where(self.chosen, outputs, inputs)

    def _standardized(self, inputs: torch.Tensor) -> torch.Tensor:
        return ((inputs - self.mean) * (self.variance + _EPSILON).rsqrt()).clamp(-10, 10)


class BatchNormCritics(nn.Module):
    """`count` networks on one input: [batch, input_size] to [count, batch, output_size]."""

    def __init__(self, count: int, input_size: int, hidden_sizes: Sequence[int], output_size: int) -> None:
        super().__init__()
        self._count = count
        sizes = layer_sizes(input_size, hidden_sizes, count)
        self.hidden = nn.ModuleList(StackedLinear(count, *pair, bias=False) for pair in pairwise(sizes))
        self.norms = nn.ModuleList(StackedBatchNorm(count, size) for size in hidden_sizes)
        self.head = StackedLinear(count, sizes[-1], output_size)
        self.rescale_weights()

    def forward(self, inputs: torch.Tensor, companions: torch.Tensor | None = None) -> torch.Tensor:
        """With `companions` it normalises by the statistics of both batches, and else by running ones."""
        units = inputs if companions is None else torch.cat([inputs, companions])
        units = units.expand(self._count, -1, -1)
        for linear, norm in zip(self.hidden, self.norms, strict=True):
            units = norm(linear(units), companions is not None).relu()
        return self.head(units[:, : len(inputs)])

    def rescale_weights(self) -> None:
        for weight in self.hidden.parameters():
            _rescale(weight)


class LayerNormActor(nn.Sequential):
    """Its layer norm needs no batch, so it acts on one observation just as it learned on many."""

    def __init__(self, input_size: int, hidden_sizes: Sequence[int], output_size: int) -> None:
        sizes = layer_sizes(input_size, hidden_sizes)
        layers: list[nn.Module] = []
        for inputs, outputs in pairwise(sizes):
            layers += [nn.Linear(inputs, outputs), nn.LayerNorm(outputs), nn.ReLU()]
        super().__init__(*layers, nn.Linear(sizes[-1], output_size))
        self.rescale_weights()

    def rescale_weights(self) -> None:
        for layer in list(self)[:-1]:
            if isinstance(layer, nn.Linear):
                _rescale(layer.weight)


@torch.no_grad()
def _rescale(weight: torch.Tensor) -> None:
    """A unit's inputs lie along axis 1, in [out, in] as in [count, in, out]."""
    weight.mul_((weight.square().sum(1, keepdim=True) + 1e-12).rsqrt())
