"""The one function that Numba compiles. A policy is data for it, so a cached copy serves every policy.

It works on `cells`, an array of float64. An instruction fills `count` cells from `out` on, and finds the cell
of each operand's elements in `places`, so reshaping, slicing and broadcasting take no instruction.
"""

import enum
from typing import Any

import numba
import numpy as np
from numba.extending import intrinsic

from alf_async.core.spaces import Array
from alf_async.unroll.policy.compiled.caching import cached_jit

# The names in lower case are NumPy's.
Op = enum.IntEnum(
    "Op",
    "LOAD_SINGLE LOAD_DOUBLE PRODUCT WHERE ARGMAX ARGMIN positive add subtract multiply divide maximum "
    "minimum negative reciprocal absolute square sqrt exp expm1 log log1p sin cos tanh floor rint power "
    "logaddexp equal not_equal less less_equal greater greater_equal",
)
# How a result is rounded, by its dtype.
DOUBLE, SINGLE, WHOLE, FLAG = range(4)
INSTRUCTION = np.dtype(
    [(name, np.int64) for name in ("op", "out", "count", "width", "rounding", "first", "second", "third")]
)


@intrinsic
def _pointer(context: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(numba.types.voidptr))

    return numba.types.voidptr(numba.types.int64), generate


@numba.njit(error_model="numpy", inline="always")
def _scalar(op: int, x: Any, y: Any) -> Any:
    # fmt: off
    if op == Op.add: return x + y
    if op == Op.subtract: return x - y
    if op == Op.multiply: return x * y
    if op == Op.divide: return x / y
    if op == Op.maximum: return x if x > y or x != x else y
    if op == Op.minimum: return x if x < y or x != x else y
    if op == Op.negative: return -x
    if op == Op.reciprocal: return 1 / x
    if op == Op.absolute: return abs(x)
    if op == Op.square: return x * x
    if op == Op.sqrt: return np.sqrt(x)
    if op == Op.exp: return np.exp(x)
    if op == Op.expm1: return np.expm1(x)
    if op == Op.log: return np.log(x)
    if op == Op.log1p: return np.log1p(x)
    if op == Op.sin: return np.sin(x)
    if op == Op.cos: return np.cos(x)
    if op == Op.tanh: return np.tanh(x)
    if op == Op.floor: return np.floor(x)
    if op == Op.rint: return np.rint(x)
    if op == Op.power: return np.power(x, y)
    if op == Op.logaddexp: return np.logaddexp(x, y)
    if op == Op.equal: return 1.0 * (x == y)
    if op == Op.not_equal: return 1.0 * (x != y)
    if op == Op.less: return 1.0 * (x < y)
    if op == Op.less_equal: return 1.0 * (x <= y)
    if op == Op.greater: return 1.0 * (x > y)
    if op == Op.greater_equal: return 1.0 * (x >= y)
    # fmt: on
    return x


@numba.njit(fastmath={"reassoc", "contract"})  # which lets the sums use vector instructions
def _product(results: Array, vector: Array, matrix: Array) -> None:
    blocked = len(results) // 4 * 4
    for row in range(0, blocked, 4):  # four rows share each load of the vector
        first = second = third = fourth = np.float32(0)
        for column in range(len(vector)):
            first += vector[column] * matrix[row, column]
            second += vector[column] * matrix[row + 1, column]
            third += vector[column] * matrix[row + 2, column]
            fourth += vector[column] * matrix[row + 3, column]
        results[row], results[row + 1], results[row + 2], results[row + 3] = first, second, third, fourth
    for row in range(blocked, len(results)):
        total = np.float32(0)
        for column in range(len(vector)):
            total += vector[column] * matrix[row, column]
        results[row] = total


@numba.njit(error_model="numpy")
def _compute(step: Any, results: Array, places: Array, cells: Array) -> None:
    op, width = step.op, step.width
    first, second, third = places[step.first :], places[step.second :], places[step.third :]
    if op == Op.WHERE:
        for at in range(len(results)):
            results[at] = cells[second[at] if cells[first[at]] else third[at]]
    elif op == Op.ARGMAX or op == Op.ARGMIN:
        sign = 1 if op == Op.ARGMAX else -1
        for at in range(len(results)):
            best, results[at] = sign * cells[first[at * width]], 0
            for index in range(1, width):
                value = sign * cells[first[at * width + index]]
                if best == best and not value <= best:  # the first NaN wins, as in torch
                    best, results[at] = value, index
    elif width:  # a reduction
        for at in range(len(results)):
            total = cells[first[at * width]]
            for index in range(1, width):
                total = _scalar(op, total, cells[first[at * width + index]])
            results[at] = total
    elif op == Op.add:  # this and the next are most of a network's work, and a loop of their own is faster
        for at in range(len(results)):
            results[at] = cells[first[at]] + cells[second[at]]
    elif op == Op.maximum:
        for at in range(len(results)):
            results[at] = np.maximum(cells[first[at]], cells[second[at]])
    else:
        for at in range(len(results)):
            results[at] = _scalar(op, cells[first[at]], cells[second[at]])


@cached_jit(
    numba.void(
        numba.from_dtype(INSTRUCTION)[::1], numba.uint32[::1], numba.f8[::1], numba.i8[::1], numba.f4[::1]
    )
)
def run(code: Array, places: Array, cells: Array, addresses: Array, scratch: Array) -> None:
    """Runs the instructions. It reads weights in place, at `addresses`.

    `scratch` holds one input of a matrix product.
    """
    for step in code:
        results = cells[step.out : step.out + step.count]
        if step.op == Op.LOAD_SINGLE:
            singles = numba.carray(_pointer(addresses[step.first]), step.count, np.float32)
            for at in range(step.count):
                results[at] = singles[at]
        elif step.op == Op.LOAD_DOUBLE:
            doubles = numba.carray(_pointer(addresses[step.first]), step.count, np.float64)
            for at in range(step.count):
                results[at] = doubles[at]
        elif step.op == Op.PRODUCT:
            for at in range(step.width):
                scratch[at] = cells[places[step.first + at]]
            matrix = numba.carray(_pointer(addresses[step.second]), (step.count, step.width), np.float32)
            _product(results, scratch[: step.width], matrix)
        else:
            _compute(step, results, places, cells)
        if step.rounding == SINGLE:
            for at in range(step.count):
                results[at] = np.float32(results[at])
        elif step.rounding != DOUBLE:
            for at in range(step.count):
                results[at] = np.trunc(results[at]) if step.rounding == WHOLE else 1.0 * (results[at] != 0)


@cached_jit([numba.void(numba.i8[::1], numba.i8, kind[::1]) for kind in (numba.f4, numba.f8)])
def note_address(addresses: Array, position: int, array: Array) -> None:
    """Stores an array's address. Python takes several times as long for that, and a swap has little time."""
    addresses[position] = array.ctypes.data
