"""How to do in NumPy what a torch call did.

A translation takes `out`, the spec of torch's result (the first, if there were several), and then the call's
own arguments with a Value for each tensor. Whatever it raises means that the policy stays with torch, so an
argument that it cannot honour is simply left out of its signature.
"""

import itertools
import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from alf_async.core.spaces import Array, ArraySpec
from alf_async.unroll.policy.numpy_replay.values import (
    Dependency,
    UntraceableError,
    Value,
    apply,
    cast,
    elementwise,
    instances_in,
)

Translation = Callable[..., Any]

_BOOL = np.dtype(bool)


def torch_functions(names: str, *owners: Any) -> list[Any]:
    """Returns the functions, methods and properties with these names, and their in-place variants."""
    owners = owners or (torch, Tensor)
    found = [
        getattr(owner, name + end, None) for name in names.split() for owner in owners for end in ("", "_")
    ]
    return [f if callable(f) else f.__get__ for f in found if f and (callable(f) or hasattr(f, "__get__"))]


class Translations(dict[Any, Translation]):
    """Maps torch's functions to their translations."""

    def translates(self, names: str, *owners: Any) -> Callable[[Translation], Translation]:
        def register(translation: Translation) -> Translation:
            self.update(dict.fromkeys(torch_functions(names, *owners), translation))
            return translation

        return register


OPERATIONS = Translations()
_translates = OPERATIONS.translates


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise UntraceableError(otherwise)


def require_fixed(*arguments: Any) -> None:
    require(not list(instances_in(Value, arguments)), "a size or bound is given as a tensor")


# Arithmetic


def _ufunc(function: Callable[..., Any], *, flipped: bool = False) -> Translation:
    return lambda out, *xs: elementwise(function, out.dtype, *(xs[::-1] if flipped else xs))


def _predicate(function: Callable[..., Any]) -> Translation:
    def translate(out: ArraySpec, *xs: Any) -> Value:
        stand_ins = [torch.tensor(x.example) if isinstance(x, Value) else x for x in (xs[0], xs[-1])]
        return elementwise(function, torch.empty(0, dtype=torch.result_type(*stand_ins)).numpy().dtype, *xs)

    return translate


for _name in "abs exp expm1 log log1p sqrt square sin cos tanh floor ceil maximum minimum".split():  # noqa: SIM905
    _translates(_name)(_ufunc(getattr(np, _name)))
for _names, _translation in {
    "neg": _ufunc(np.negative),
    "reciprocal": _ufunc(np.reciprocal),
    "round": _ufunc(np.rint),
    "atanh": _ufunc(np.arctanh),
    "atan2": _ufunc(np.arctan2),
    "mul": _ufunc(np.multiply),
    "div": _ufunc(np.divide),
    "pow __pow__": _ufunc(np.power),
    "__rsub__": _ufunc(np.subtract, flipped=True),
    "__rtruediv__": _ufunc(np.divide, flipped=True),
    "__rpow__": _ufunc(np.power, flipped=True),
    "__and__ __iand__": _ufunc(np.bitwise_and),
    "__or__ __ior__": _ufunc(np.bitwise_or),
    "__invert__ bitwise_not": _ufunc(np.invert),
    "logical_not": _ufunc(np.logical_not),
    "logical_and": _ufunc(np.logical_and),
    "logical_or": _ufunc(np.logical_or),
    "eq __eq__": _predicate(np.equal),
    "ne": _predicate(np.not_equal),
    "lt": _predicate(np.less),
    "le": _predicate(np.less_equal),
    "gt": _predicate(np.greater),
    "ge": _predicate(np.greater_equal),
    "isnan": _predicate(np.isnan),
    "isfinite": _predicate(np.isfinite),
}.items():
    _translates(_names)(_translation)


@_translates("clamp clip")
def clamp(out: ArraySpec, x: Value, min: Any = None, max: Any = None) -> Value:
    x = x if min is None else elementwise(np.maximum, out.dtype, x, min)
    return x if max is None else elementwise(np.minimum, out.dtype, x, max)


@_translates("where", torch)
def where(out: ArraySpec, condition: Value, x: Any, other: Any) -> Value:
    return apply(np.where, condition, cast(x, out.dtype), cast(other, out.dtype))


_translates("add")(lambda out, x, y, *, alpha=1: cast(x, out.dtype) + cast(y, out.dtype) * alpha)
_translates("sub")(lambda out, x, y, *, alpha=1: cast(x, out.dtype) - cast(y, out.dtype) * alpha)
_translates("addcmul")(lambda out, x, y, z, *, value=1: cast(x, out.dtype) + cast(y, out.dtype) * z * value)
_translates("lerp")(lambda out, x, end, weight: x + (end - x) * weight)
_translates("rsqrt")(lambda out, x: apply(np.reciprocal, elementwise(np.sqrt, out.dtype, x)))
_translates("clamp_min")(lambda out, x, min: clamp(out, x, min=min))
_translates("clamp_max")(lambda out, x, max: clamp(out, x, max=max))
_translates("where", Tensor)(lambda out, x, condition, other: where(out, condition, x, other))
_translates("masked_fill")(lambda out, x, mask, value: where(out, mask, value, x))
_translates("nan_to_num")(
    lambda out, x, nan=0.0, posinf=None, neginf=None: apply(
        np.nan_to_num, x, True, nan or 0.0, posinf, neginf
    )
)
_translates("sign")(lambda out, x: cast(apply(np.greater, x, 0), out.dtype) - apply(np.less, x, 0))


def _division(function: np.ufunc, out: ArraySpec, x: Any, y: Any) -> Value:
    divisor = cast(y, out.dtype)
    require(divisor.dependency is Dependency.CONSTANT, "torch refuses to divide by zero where NumPy does not")
    return elementwise(function, out.dtype, x, divisor)


_translates("remainder __mod__")(partial(_division, np.remainder))
_translates("floor_divide __floordiv__")(partial(_division, np.floor_divide))


# Reductions


def reduce(ufunc: np.ufunc, x: Value, dim: Any, keepdim: bool) -> Value:
    require_fixed(dim, keepdim)
    axes = tuple(np.ravel([] if dim is None else dim).tolist()) or tuple(range(len(x.shape)))
    reduced = apply(ufunc.reduce, x, axes, x.dtype, None, keepdim)
    return x.reshape(reduced.shape) if all(x.shape[axis] == 1 for axis in axes) else reduced


def _reduction(ufunc: np.ufunc) -> Translation:
    return lambda out, x, dim=None, keepdim=False, dtype=None: reduce(ufunc, cast(x, out.dtype), dim, keepdim)


def _extreme(
    ufunc: np.ufunc, position: str, out: ArraySpec, x: Value, dim: Any = None, keepdim: bool = False
) -> Any:
    if isinstance(dim, Value):
        require(dim.shape, "a tensor without dimensions may stand for a dimension or for a value")
        return elementwise(ufunc, out.dtype, x, dim)
    values = reduce(ufunc, x, dim, keepdim)
    return values if dim is None else (values, x.method(position, dim, keepdims=keepdim))


@_translates("mean")
def mean(out: ArraySpec, x: Value, dim: Any = None, keepdim: bool = False) -> Value:
    total = reduce(np.add, x, dim, keepdim)
    return total / (x.example.size // total.example.size)


_translates("sum")(_reduction(np.add))
_translates("amax")(_reduction(np.maximum))
_translates("amin")(_reduction(np.minimum))
_translates("any")(
    lambda out, x, dim=None, keepdim=False: reduce(np.logical_or, cast(x, _BOOL), dim, keepdim)
)
_translates("all")(
    lambda out, x, dim=None, keepdim=False: reduce(np.logical_and, cast(x, _BOOL), dim, keepdim)
)
_translates("max")(partial(_extreme, np.maximum, "argmax"))
_translates("min")(partial(_extreme, np.minimum, "argmin"))
_translates("argmax")(lambda out, x, dim=None, keepdim=False: x.method("argmax", dim, keepdims=keepdim))
_translates("argmin")(lambda out, x, dim=None, keepdim=False: x.method("argmin", dim, keepdims=keepdim))
_translates("cumsum")(lambda out, x, dim: x.method("cumsum", dim, out.dtype))


# Shapes and indices


@_translates("reshape view flatten unflatten squeeze unsqueeze")
def _reshape(out: ArraySpec, x: Value, *args: Any, **kwargs: Any) -> Value:
    require_fixed(*args, *kwargs.values())
    require(out.dtype == x.dtype, "bytes are viewed as another dtype")
    return x.reshape(out.shape)


@_translates("movedim")
def _movedim(out: ArraySpec, x: Value, source: int, destination: int) -> Value:
    axes = list(range(len(x.shape)))
    axes.insert(destination % len(x.shape), axes.pop(source))
    return x.method("transpose", axes)


@_translates("expand broadcast_to")
def _expand(out: ArraySpec, x: Any, *sizes: Any) -> Value:
    require_fixed(sizes)
    x = cast(x, out.dtype)
    if x.example.size == math.prod(out.shape):
        return x.reshape(out.shape)
    return apply(np.full, out.shape, x, out.dtype)


@_translates("cat concat")
def _cat(out: ArraySpec, tensors: list[Value], dim: int = 0) -> Value:
    parts = tuple(cast(x, out.dtype) for x in tensors)
    return parts[0] if len(parts) == 1 else apply(np.concatenate, parts, operator.index(dim))


@_translates("stack")
def _stack(out: ArraySpec, tensors: list[Value], dim: int = 0) -> Value:
    return _cat(out, [x.reshape(np.expand_dims(x.example, dim).shape) for x in tensors], dim)


@_translates("split split_with_sizes")
def split(out: ArraySpec, x: Value, sizes: Any, dim: int = 0) -> list[Value]:
    length = x.shape[dim]
    edges = (
        [*range(0, length, sizes), length] if isinstance(sizes, int) else [0, *itertools.accumulate(sizes)]
    )
    return [along(x, dim, slice(start, stop)) for start, stop in itertools.pairwise(edges)]


def along(x: Value, dim: int, index: Any) -> Value:
    return apply(operator.getitem, x, (*[slice(None)] * (dim % len(x.shape)), index))


@_translates("__getitem__")
def _getitem(out: ArraySpec, x: Value, index: Any) -> Value:
    parts = index if isinstance(index, tuple) else (index,)
    parts = tuple(cast(part, np.array(part).dtype) if isinstance(part, list) else part for part in parts)
    arrays = list(instances_in(Value, parts))
    require(all(array.dtype.kind == "i" for array in arrays), "a mask makes a shape depend on the data")
    scalars = [part for part in parts if isinstance(part, int | np.integer | Value) and not np.shape(part)]
    require(
        not (scalars and any(array.shape for array in arrays)), "NumPy would order the dimensions otherwise"
    )
    return apply(operator.getitem, x, parts)


@_translates("gather")
def _gather(out: ArraySpec, x: Value, dim: int, index: Value) -> Value:
    grid: list[Any] = [cast(axis, index.dtype) for axis in np.indices(index.shape, sparse=True)]
    grid[dim] = apply(not_negative, index)
    return apply(operator.getitem, x, tuple(grid))


def not_negative(index: Array) -> Array:
    """Refuses a negative index, as torch does. NumPy would count from the end."""
    if np.count_nonzero(index < 0):
        raise IndexError(f"An index is negative: {index}")
    return index


_translates("to type_as float double long int bool clone detach contiguous cpu", Tensor)(
    lambda out, x, *args, **kwargs: x
)
_translates("clone detach as_tensor", torch)(lambda out, x, dtype=None, device=None: cast(x, x.dtype))
_translates("view_as reshape_as")(lambda out, x, other: x.reshape(out.shape))
_translates("expand_as")(lambda out, x, other: _expand(out, x))
_translates("T t")(lambda out, x: x.method("transpose"))
_translates("mT")(lambda out, x: x.method("swapaxes", -1, -2))
_translates("transpose")(lambda out, x, dim0, dim1: x.method("swapaxes", dim0, dim1))
_translates("permute")(lambda out, x, *dims: x.method("transpose", *dims))
_translates("repeat")(lambda out, x, *counts: apply(partial(np.tile, reps=np.ravel(counts).astype(int)), x))
_translates("roll")(lambda out, x, shifts, dims=None: apply(partial(np.roll, shift=shifts, axis=dims), x))
_translates("unbind")(lambda out, x, dim=0: [along(x, dim, index) for index in range(x.shape[dim])])
_translates("chunk")(lambda out, x, chunks, dim=0: split(out, x, -(-x.shape[dim] // chunks), dim))
_translates("index_select")(lambda out, x, dim, index: along(x, dim, apply(not_negative, index)))
