"""Large matrix products through oneDNN, which on AMD's AVX-512 processors is twice as fast as torch's MKL."""

import functools
from pathlib import Path
from typing import Any

import torch

_SMALLEST_SIDE = 128  # below this, the call costs more than it saves
_SMALLEST_WEIGHT = 128 * 256  # elements, likewise


@functools.cache
def _is_faster_here() -> bool:
    try:
        with Path("/proc/cpuinfo").open() as file:
            is_amd = "AuthenticAMD" in file.read(1000)
    except OSError:
        return False
    return is_amd and torch.backends.cpu.get_cpu_capability() == "AVX512" and is_available()


def is_available() -> bool:
    """The operator is the one that torch.compile uses. It is not public, so a later torch may lack it."""
    return torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def suits(inputs: torch.Tensor, weight: torch.Tensor) -> bool:
    return (
        inputs.ndim == weight.ndim
        and min(inputs.shape[-2], *weight.shape[-2:]) >= _SMALLEST_SIDE
        and weight.shape[-2] * weight.shape[-1] >= _SMALLEST_WEIGHT
        and inputs.is_cpu
        and inputs.dtype == weight.dtype == torch.float32
        and _is_faster_here()
    )


class Affine(torch.autograd.Function):
    """`inputs @ weight + bias` for matrices, or for stacks of them with a bias of [count, 1, out]."""

    @staticmethod
    def forward(
        ctx: Any, inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
    ) -> torch.Tensor:
        ctx.save_for_backward(inputs, weight)
        return torch.ops.alf_async.affine.default(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        for_inputs, for_weight, for_bias = ctx.needs_input_grad
        return (
            Affine.apply(gradient, weight.mT, None) if for_inputs else None,
            Affine.apply(inputs.mT, gradient, None) if for_weight else None,
            gradient.sum(-2, keepdim=inputs.ndim == 3) if for_bias else None,
        )


def _affine(inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    if inputs.ndim == 3:
        biases = [None] * len(inputs) if bias is None else bias.squeeze(1)
        return torch.stack([_affine(*member) for member in zip(inputs, weight, biases, strict=True)])
    if not weight.T.is_contiguous():  # oneDNN is fast only on dense rows or dense columns
        weight = weight.contiguous()
    return torch.ops.mkldnn._linear_pointwise(inputs, weight.T, bias, "none", [], "")


# An operator of our own, because torch's compiler takes oneDNN's only with weights that never change.
torch.library.define("alf_async::affine", "(Tensor inputs, Tensor weight, Tensor? bias) -> Tensor")
torch.library.impl("alf_async::affine", "cpu", _affine)
torch.library.register_fake("alf_async::affine", lambda inputs, weight, bias: inputs @ weight)
