"""What the algorithms' updates share: Adam, gradient steps, target networks and the count of updates."""

import contextlib
import copy
from collections.abc import Iterable, Iterator
from typing import Annotated, Any

import torch
from torch import nn
from torch.optim import Optimizer

from alf_async.core.validation import Range

Tau = Annotated[float, Range(above=0, at_most=1)]


def adam(parameters: Iterable[torch.Tensor], learning_rate: float) -> Optimizer:
    """Adam in a single kernel, on the devices that have one."""
    tensors = list(parameters)
    return torch.optim.Adam(tensors, learning_rate, fused=tensors[0].is_cpu or tensors[0].is_cuda)


def descend(loss: torch.Tensor, *optimizers: Optimizer) -> None:
    """One gradient step."""
    for optimizer in optimizers:
        optimizer.zero_grad()
    loss.backward()
    for optimizer in optimizers:
        optimizer.step()


@contextlib.contextmanager
def frozen(network: nn.Module) -> Iterator[None]:
    """What `network` computes in here passes gradients on, but spends no time on those of its weights."""
    weights = [weight for weight in network.parameters() if weight.requires_grad]
    for weight in weights:
        weight.requires_grad_(False)
    try:
        yield
    finally:
        for weight in weights:
            weight.requires_grad_(True)


@contextlib.contextmanager
def without_denormals() -> Iterator[None]:
    """In here this thread takes floats under 1e-38 for 0. An env that shares it is not affected.

    The tails of a sharp softmax have them, and on Intel's processors they slow a matrix product tenfold.
    """
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)


def decay_learning_rate(optimizer: Optimizer, first: float, final: float | None, fraction: float) -> None:
    """Moves in a straight line to `final` over the run; None stays at `first`."""
    for group in optimizer.param_groups:
        group["lr"] = first if final is None else first + (final - first) * min(fraction, 1.0)


class Target(nn.Module):
    """A copy of a network that takes no gradients and trails the original."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = copy.deepcopy(network).requires_grad_(False)

    def forward(self, *inputs: Any) -> torch.Tensor:
        return self.network(*inputs)

    def follow(self, network: nn.Module, tau: float) -> None:
        follow(self.network, network, tau)


@torch.no_grad()
def follow(trailing: nn.Module, leading: nn.Module, tau: float) -> None:
    """Moves the weights the share `tau` of the way. Buffers, such as batch statistics, are copied."""
    if weights := list(trailing.parameters()):
        torch._foreach_lerp_(list(weights), list(leading.parameters()), tau)
    for own, original in zip(trailing.buffers(), leading.buffers(), strict=True):
        own.copy_(original)


class UpdateCounter(nn.Module):
    """Is in the `state_dict`, yet stays a Python int, so that reading it never waits for a GPU."""

    def __init__(self) -> None:
        super().__init__()
        self.count = 0

    def advance(self, period: int) -> bool:
        """Counts an update. True for the first, and then once in every `period`."""
        self.count += 1
        return (self.count - 1) % period == 0

    def get_extra_state(self) -> torch.Tensor:
        return torch.tensor(self.count)

    def set_extra_state(self, state: torch.Tensor) -> None:
        self.count = int(state)


def root_mean_square(error: torch.Tensor) -> torch.Tensor:
    """As a loss, it has the best point of the squared error, and its gradient does not fade near there."""
    return torch.linalg.vector_norm(error) / error.numel() ** 0.5
