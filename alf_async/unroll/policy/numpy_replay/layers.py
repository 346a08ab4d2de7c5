"""Translations of network layers and random draws, in the manner of ops.py.

Convolutions and pooling are left out on purpose: torch is faster at them.
"""

import operator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from alf_async.core.spaces import Array, ArraySpec
from alf_async.unroll.policy.numpy_replay.ops import (
    Translations,
    along,
    clamp,
    mean,
    not_negative,
    reduce,
    require,
    require_fixed,
    split,
    where,
)
from alf_async.unroll.policy.numpy_replay.values import Noise, Value, apply, cast, elementwise

LAYERS = Translations()
_translates = LAYERS.translates

# Layers


def _one_hot(index: Array, classes: Array) -> Array:
    hot = index[..., None] == classes
    if np.count_nonzero(hot) != index.size:
        raise IndexError(f"one_hot takes classes from 0 to {len(classes) - 1}, not {index}")
    return hot


def _matmul(x: Value, y: Value) -> Value:
    return apply(np.ndarray.dot if len(x.shape) == len(y.shape) == 2 else np.matmul, x, y)


@_translates("linear", functional)
def _linear(out: ArraySpec, x: Value, weight: Value, bias: Value | None = None) -> Value:
    product = _matmul(x, weight.method("transpose"))
    return product if bias is None else product + bias


@_translates("sigmoid")
def _sigmoid(out: ArraySpec, x: Value) -> Value:
    return apply(np.reciprocal, apply(np.exp, elementwise(np.negative, out.dtype, x)) + 1)


@_translates("softplus", functional)
def _softplus(out: ArraySpec, x: Value, beta: float = 1, threshold: float = 20) -> Value:
    require(threshold >= 20, "the curve is cut off where that still matters")
    return elementwise(np.logaddexp, out.dtype, x * beta, 0) * (1 / beta)


@_translates("leaky_relu", functional)
def _leaky_relu(out: ArraySpec, x: Value, negative_slope: float = 0.01, inplace: bool = False) -> Value:
    return where(out, elementwise(np.greater, x.dtype, x, 0), x, x * negative_slope)


@_translates("elu", functional)
def _elu(out: ArraySpec, x: Value, alpha: float = 1.0, inplace: bool = False) -> Value:
    require(isinstance(inplace, bool), "elu_ takes a scale in this place")
    return clamp(out, x, min=0) + apply(np.expm1, clamp(out, x, max=0)) * alpha


@_translates("log_softmax", torch, Tensor, functional)
def _log_softmax(out: ArraySpec, x: Value, dim: int, _stacklevel: int = 3, dtype: Any = None) -> Value:
    x = cast(x, out.dtype)
    shifted = x - reduce(np.maximum, x, operator.index(dim), True)
    return shifted - apply(np.log, reduce(np.add, apply(np.exp, shifted), dim, True))


@_translates("softmax", torch, Tensor, functional)
def _softmax(out: ArraySpec, x: Value, dim: int, _stacklevel: int = 3, dtype: Any = None) -> Value:
    return apply(np.exp, _log_softmax(out, x, dim))


@_translates("logsumexp")
def _logsumexp(out: ArraySpec, x: Value, dim: Any, keepdim: bool = False) -> Value:
    return reduce(np.logaddexp, cast(x, out.dtype), dim, keepdim)


@_translates("layer_norm", functional)
def _layer_norm(out: ArraySpec, x: Value, shape: Any, weight: Any, bias: Any, eps: float) -> Value:
    axes = tuple(range(-len(shape), 0))
    centred = x - mean(out, x, axes, True)
    x = centred / apply(np.sqrt, mean(out, centred * centred, axes, True) + eps)
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


@_translates("dropout", functional)
def _dropout(out: ArraySpec, x: Value, p: float, training: bool, inplace: bool) -> Value:
    require(not training, "dropout is on")
    return x


@_translates("embedding", functional)
def _embedding(out: ArraySpec, index: Value, weight: Value, max_norm: Any, **for_gradients: Any) -> Value:
    require(max_norm is None, "max_norm changes the weights")
    return along(weight, 0, apply(not_negative, index))


@_translates("gru_cell")
def _gru_cell(out: ArraySpec, x: Value, hidden: Value, w_x: Value, w_h: Value, b_x: Any, b_h: Any) -> Value:
    size = out.shape[-1]
    gates_x, new_x = split(out, _linear(out, x, w_x, b_x), [2 * size, size], -1)
    gates_h, new_h = split(out, _linear(out, hidden, w_h, b_h), [2 * size, size], -1)
    reset, keep = split(out, _sigmoid(out, gates_x + gates_h), size, -1)
    new = apply(np.tanh, new_x + reset * new_h)
    return new + keep * (hidden - new)


@_translates("lstm_cell")
def _lstm_cell(out: ArraySpec, x: Value, state: Any, w_x: Value, w_h: Value, b_x: Any, b_h: Any) -> Any:
    hidden, cell = state
    gates = _linear(out, x, w_x, b_x) + _linear(out, hidden, w_h, b_h)
    write, keep, _, read = split(out, _sigmoid(out, gates), out.shape[-1], -1)
    cell = keep * cell + write * apply(np.tanh, split(out, gates, out.shape[-1], -1)[2])
    return read * apply(np.tanh, cell), cell


_translates("one_hot", functional)(lambda out, x, num_classes: apply(_one_hot, x, np.arange(num_classes)))
_translates("matmul __matmul__ mm bmm")(lambda out, x, y: _matmul(x, y))
_translates("addmm baddbmm")(lambda out, bias, x, y: _matmul(x, y) + bias)
_translates("relu", torch, Tensor, functional)(lambda out, x, inplace=False: clamp(out, x, min=0))
_translates("silu", functional)(lambda out, x, inplace=False: x * _sigmoid(out, x))
_translates("logsigmoid", functional)(lambda out, x: _softplus(out, x * -1) * -1)


# Random draws


def _draw(method: str, out: ArraySpec, *bounds: int) -> Value:
    require_fixed(bounds)
    return Noise(method, bounds, out.shape, np.dtype(np.int64) if bounds else out.dtype).value()


def _sized_draw(method: str, out: ArraySpec, *size: Any, dtype: Any = None, device: Any = None) -> Value:
    require_fixed(size)
    return _draw(method, out)


_translates("randn")(partial(_sized_draw, "standard_normal"))
_translates("rand")(partial(_sized_draw, "random"))
_translates("randn_like")(lambda out, x, dtype=None: _draw("standard_normal", out))
_translates("rand_like")(lambda out, x, dtype=None: _draw("random", out))
_translates("randint_like")(lambda out, x, *bounds, dtype=None: _draw("integers", out, *bounds))
_translates("normal", Tensor)(lambda out, x, mean=0, std=1: _draw("standard_normal", out) * std + mean)
_translates("uniform", Tensor)(lambda out, x, low=0, high=1: _draw("random", out) * (high - low) + low)
_translates("exponential", Tensor)(lambda out, x, lambd=1: _draw("standard_exponential", out) / lambd)
_translates("bernoulli", torch)(lambda out, p: apply(np.less, _draw("random", out), p))


@_translates("randint")
def _randint(out: ArraySpec, *bounds_and_size: Any, dtype: Any = None, device: Any = None) -> Value:
    require_fixed(bounds_and_size)
    require(len(bounds_and_size) > 1, "randint has no bound")
    return _draw("integers", out, *bounds_and_size[:-1])
