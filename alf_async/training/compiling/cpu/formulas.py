"""Spells torch's operators out in the few that functions.py has, so that they join their neighbours' loops.

A formula has its operator's name and arguments. It returns NotImplemented for a case that it leaves alone.
An operator with no formula is still right, since torch then runs it.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

_aten = torch.ops.aten
_SMALL_TANH = 0.25  # Below this, the quotient of exponentials loses digits and the series is exact.

FORMULAS: dict[str, Callable[..., Any]] = {
    "add": lambda x, y, alpha=1: NotImplemented if alpha == 1 else x + y * alpha,
    "sub": lambda x, y, alpha=1: NotImplemented if alpha == 1 else x - y * alpha,
    "rsub": lambda x, y, alpha=1: x * -alpha + y,
    "lift_fresh": lambda x: x.clone() if x.untyped_storage().resizable() else NotImplemented,
    "randn_like": lambda x, **options: torch.empty_like(x, **options).normal_(),
    "rand_like": lambda x, **options: torch.empty_like(x, **options).uniform_(),
    "any": lambda x, *axes: x.bool().sum(*axes) > 0 if x.dtype == torch.bool else NotImplemented,
    "neg": lambda x: x * -1,
    "reciprocal": lambda x: torch.ones_like(x) / x,
    "rsqrt": lambda x: x.sqrt().reciprocal(),
    "sgn": lambda x: (x > 0).to(x.dtype) - (x < 0).to(x.dtype),
    "logical_not": lambda x: x == 0,
    "logical_and": lambda x, y: x.bool() & y.bool(),
    "logical_or": lambda x, y: x.bool() | y.bool(),
    "bitwise_not": lambda x: x == 0 if x.dtype == torch.bool else NotImplemented,
    "addcmul": lambda x, y, z, value=1: x + (y if value == 1 else y * value) * z,
    "relu": lambda x: x.clamp_min(0),
    "threshold_backward": lambda gradient, x, threshold: torch.where(x <= threshold, 0, gradient),
    "sigmoid": lambda x: ((-x).exp() + 1).reciprocal(),
    "sigmoid_backward": lambda gradient, y: gradient * (1 - y) * y,
    "tanh_backward": lambda gradient, y: gradient * (1 - y * y),
    "softshrink": lambda x, width=0.5: x - x.clamp(-width, width),
    "softshrink_backward": lambda gradient, x, width: torch.where(x.abs() <= width, 0, gradient),
    "_softmax_backward_data": lambda gradient, y, axis, _: y * (gradient - (gradient * y).sum(axis, True)),
    "_log_softmax_backward_data": lambda gradient, y, axis, _: gradient - y.exp() * gradient.sum(axis, True),
}


def _formula(function: Callable[..., Any]) -> Callable[..., Any]:
    FORMULAS[function.__name__] = function
    return function


@_formula
def clamp(x: Tensor, least: Any = None, most: Any = None) -> Tensor:
    x = x if least is None else x.clamp_min(least)
    return x if most is None else x.clamp_max(most)


@_formula
def lerp(start: Tensor, end: Tensor, weight: Any) -> Tensor:
    """It counts from the nearer end, so that a weight of 1 gives `end` exactly."""
    gap, is_nearer_the_start = end - start, abs(weight) < 0.5
    if isinstance(weight, Tensor):
        return torch.where(is_nearer_the_start, start + gap * weight, end + gap * (weight - 1))
    return start + gap * weight if is_nearer_the_start else end + gap * (weight - 1)


@_formula
def pow(base: Any, exponent: Any) -> Any:
    if isinstance(exponent, Tensor) or not base.is_floating_point() or exponent not in (1, 2, 3):
        return NotImplemented
    return math.prod([base] * int(exponent - 1), start=base.clone())


@_formula
def tanh(x: Tensor) -> Any:
    if x.dtype != torch.float32:
        return NotImplemented
    square = x * x
    series = 1 + square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
    return torch.where(x.abs() < _SMALL_TANH, x * series, 1 - 2 / ((x * 2).exp() + 1))


@_formula
def softplus(x: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
    power = (x * beta).exp()
    rounded = (power + 1) - 1  # The quotient below makes up for what this loses of a small power.
    logarithm = torch.where(rounded == 0, power, (power + 1).log() * (power / rounded))
    return torch.where(x * beta > threshold, x, logarithm * (1 / beta))


@_formula
def softplus_backward(gradient: Tensor, x: Tensor, beta: float, threshold: float) -> Tensor:
    return torch.where(x * beta > threshold, gradient, gradient * (x * beta).sigmoid())


@_formula
def mean(x: Tensor, axes: Any = None, keepdim: bool = False, dtype: Any = None) -> Any:
    total = x.sum(axes, keepdim, dtype=dtype)
    return total * (total.numel() / x.numel() if x.numel() else math.nan)


@_formula
def _softmax(x: Tensor, axis: int, _: bool) -> Tensor:
    powers = (x - x.amax(axis, True)).exp()
    return powers * powers.sum(axis, True).reciprocal()


@_formula
def _log_softmax(x: Tensor, axis: int, _: bool) -> Tensor:
    largest = x.amax(axis, True)
    logarithm = (x - largest).exp().sum(axis, True).log()
    return (x - largest) - logarithm


@_formula
def native_layer_norm(x: Tensor, shape: Sequence[int], gain: Any, bias: Any, epsilon: float) -> Any:
    axes = list(range(-len(shape), 0))
    centre = x.mean(axes, True)
    scale = ((x - centre).square().mean(axes, True) + epsilon).rsqrt()
    y = (x - centre) * scale
    y = y if gain is None else y * gain
    return y if bias is None else y + bias, centre, scale


@_formula
def native_layer_norm_backward(
    gradient: Tensor, x: Tensor, shape: Any, centre: Tensor, scale: Tensor, gain: Any, _: Any, wanted: Any
) -> Any:
    axes, y = list(range(-len(shape), 0)), (x - centre) * scale
    scaled = gradient if gain is None else gradient * gain
    for_gain, for_bias = (gradient * y).sum_to_size(shape), gradient.sum_to_size(shape).clone()
    for_x = (scaled - scaled.mean(axes, True) - y * (scaled * y).mean(axes, True)) * scale
    return tuple(each if wanted[index] else None for index, each in enumerate([for_x, for_gain, for_bias]))


@_formula
def mse_loss(x: Tensor, y: Tensor, reduction: int = 1) -> Tensor:
    squares = (x - y).square()
    return squares.mean() if reduction == 1 else squares.sum() if reduction == 2 else squares


@_formula
def mse_loss_backward(gradient: Tensor, x: Tensor, y: Tensor, reduction: int) -> Tensor:
    return (x - y) * gradient * (2 / max(x.numel(), 1) if reduction == 1 else 2)


@_formula
def slice_backward(gradient: Tensor, shape: Any, axis: int, start: int, end: int, step: int) -> Tensor:
    whole = gradient.new_zeros(shape)
    _aten.slice(whole, axis, start, end, step).copy_(gradient)
    return whole


@_formula
def select_backward(gradient: Tensor, shape: Any, axis: int, index: int) -> Tensor:
    whole = gradient.new_zeros(shape)
    whole.select(axis, index).copy_(gradient)
    return whole


@_formula
def cat(parts: Sequence[Tensor], axis: int = 0) -> Any:
    if len({(part.dtype, part.ndim) for part in parts}) > 1:
        return NotImplemented
    shape, sizes = list(parts[0].shape), [part.shape[axis] for part in parts]
    shape[axis] = sum(sizes)
    whole = parts[0].new_empty(shape)
    for place, part in zip(whole.split_with_sizes(sizes, axis), parts, strict=True):
        place.copy_(part)
    return whole


@_formula
def mm(left: Tensor, right: Tensor) -> Any:
    """A product with a side of 1 has no tiles to fill."""
    if left.shape[-1] == 1:
        return (left * right).contiguous()
    return (left * right.mT).sum(-1, True) if right.shape[-1] == 1 else NotImplemented


@_formula
def addmm(bias: Tensor, left: Tensor, right: Tensor, **factors: float) -> Any:
    return left @ right + bias if 1 in right.shape[-2:] and not factors else NotImplemented


FORMULAS |= {"bmm": mm, "baddbmm": addmm}


@_formula
def _foreach_add_(tensors: Sequence[Tensor], term: Any, alpha: float = 1) -> Any:
    if not isinstance(term, int | float):
        return NotImplemented
    for tensor in tensors:
        tensor.add_(term, alpha=alpha)
    return None


@_formula
def _foreach_lerp_(starts: Sequence[Tensor], ends: Sequence[Tensor], weight: Any) -> Any:
    if not isinstance(weight, int | float):
        return NotImplemented
    for start, end in zip(starts, ends, strict=True):
        start.lerp_(end, weight)
    return None


@_formula
def _fused_adam_(
    *lists: Sequence[Tensor], lr: Any, beta1: float, beta2: float, eps: float, **variants: Any
) -> Any:
    if any(variants.values()):
        return NotImplemented
    weights, gradients, means, squares, _, counts = lists
    for weight, gradient, mean, square, count in zip(weights, gradients, means, squares, counts, strict=True):
        steps = count.double()
        correction = (1 - beta2**steps).sqrt()
        rate, floor = (lr * correction / (1 - beta1**steps)).to(weight), (eps * correction).to(weight)
        mean.lerp_(gradient, 1 - beta1)
        square.lerp_(gradient * gradient, 1 - beta2)
        weight.sub_(mean * rate / (square.sqrt() + floor))
    return None
