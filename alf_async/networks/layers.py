"""Multilayer perceptrons, alone and stacked into ensembles, and a recurrent cell."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Literal, TypeAlias

import torch
from torch import nn

from alf_async.unroll.realtime.memory import require_memory

_BYTES_PER_WEIGHT = 16  # with its gradient and Adam's two moments
Cell: TypeAlias = Literal["gru", "lstm"]


def layer_sizes(input_size: int, hidden_sizes: Sequence[int], count: int = 1) -> list[int]:
    """The input's and the hidden ones. Refuses `count` networks that cannot be trained in this memory."""
    sizes = [input_size, *hidden_sizes]
    weights = count * sum(inputs * outputs for inputs, outputs in pairwise(sizes))
    what = f"Training a network of {weights:,} weights"
    require_memory(weights * _BYTES_PER_WEIGHT, what, "Use fewer or narrower hidden layers.")
    return sizes


def mlp(
    input_size: int,
    hidden_sizes: Sequence[int],
    output_size: int,
    activation: Callable[[], nn.Module] = nn.ReLU,
) -> nn.Sequential:
    """Linear layers with an activation after each but the last."""
    sizes = layer_sizes(input_size, hidden_sizes)
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(sizes):
        layers += [nn.Linear(inputs, outputs), activation()]
    return nn.Sequential(*layers, nn.Linear(sizes[-1], output_size))


class StackedLinear(nn.Module):
    """`count` independent linear layers in one matrix product: [count, batch, in] to [count, batch, out]."""

    def __init__(self, count: int, input_size: int, output_size: int, bias: bool = True) -> None:
        super().__init__()
        bound = max(input_size, 1) ** -0.5  # as nn.Linear has it
        self.weight = nn.Parameter(torch.empty(count, input_size, output_size).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(count, 1, output_size).uniform_(-bound, bound)) if bias else None

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        if self.bias is None:
            return torch.bmm(inputs, self.weight)
        return torch.baddbmm(self.bias, inputs, self.weight)


class StackedLayerNorm(nn.Module):
    """Layer norm of [count, batch, size] with a gain and a bias for each member."""

    def __init__(self, count: int, size: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(count, 1, size))
        self.bias = nn.Parameter(torch.zeros(count, 1, size))

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return torch.addcmul(self.bias, nn.functional.layer_norm(inputs, inputs.shape[-1:]), self.weight)


class StackedMlp(nn.Module):
    """`count` independent ReLU networks on one input: [batch, input_size] to [count, batch, output_size]."""

    def __init__(
        self,
        count: int,
        input_size: int,
        hidden_sizes: Sequence[int],
        output_size: int,
        layer_norm: bool = False,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.count = count
        sizes = layer_sizes(input_size, hidden_sizes, count)
        layers: list[nn.Module] = []
        for inputs, outputs in pairwise(sizes):
            layers.append(StackedLinear(count, inputs, outputs))
            if dropout:
                layers.append(nn.Dropout(dropout))
            if layer_norm:
                layers.append(StackedLayerNorm(count, outputs))
            layers.append(nn.ReLU(inplace=True))
        self.layers = nn.Sequential(*layers, StackedLinear(count, sizes[-1], output_size))

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return self.layers(inputs.expand(self.count, -1, -1))


class Memory(nn.Module):
    """A GRU or an LSTM. Its output is the first `output_size` entries of its state."""

    def __init__(self, cell: Cell, input_size: int, output_size: int) -> None:
        super().__init__()
        self.cell = (nn.LSTMCell if cell == "lstm" else nn.GRUCell)(input_size, output_size)
        self.output_size = output_size
        self.state_size = 2 * output_size if cell == "lstm" else output_size
        nn.init.orthogonal_(self.cell.weight_hh)
        nn.init.xavier_uniform_(self.cell.weight_ih)
        with torch.no_grad():
            # In both cells the second gate keeps the old state. Opening it lets gradients reach far back.
            self.cell.bias_hh[output_size : 2 * output_size] += 1.0

    def forward(self, inputs: torch.Tensor, state: torch.Tensor) -> torch.Tensor:
        """The next state [batch, state_size]."""
        if isinstance(self.cell, nn.GRUCell):
            return self.cell(inputs, state)
        return torch.cat(self.cell(inputs, state.chunk(2, dim=1)), dim=1)

    def unroll(self, inputs: torch.Tensor, state: torch.Tensor) -> torch.Tensor:
        """The state after each of `inputs` [time, batch, input_size]."""
        states = []
        for step in inputs.unbind():
            state = self(step, state)
            states.append(state)
        return torch.stack(states)

    def output(self, state: torch.Tensor) -> torch.Tensor:
        return state[:, : self.output_size]
