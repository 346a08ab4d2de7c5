"""A recurrent cell whose state is one tensor, so that it is recorded as one column."""

from typing import Literal, TypeAlias

import torch
from torch import nn

Cell: TypeAlias = Literal["gru", "lstm"]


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
