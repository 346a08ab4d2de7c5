"""Turns a recorded program into instructions for the kernel. Importing it imports Numba."""

import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from alf_async.core.spaces import Array
from alf_async.unroll.policy.compiled import kernel
from alf_async.unroll.policy.compiled.kernel import Op
from alf_async.unroll.policy.numpy_replay.values import (
    Dependency,
    Program,
    Value,
    apply,
    cast,
    example_of,
    instances_in,
)

_MOST_ELEMENTS = 10_000  # per step; beyond it, NumPy's vector instructions outweigh the cost of its calls
_ROUNDINGS = {"float64": kernel.DOUBLE, "float32": kernel.SINGLE, "int64": kernel.WHOLE, "bool": kernel.FLAG}
_MOVING_METHODS = ("reshape", "transpose", "swapaxes", "copy")
_ON_FLAGS = {"logical_and": "multiply", "bitwise_and": "multiply", "logical_or": "add", "bitwise_or": "add"}


class NotCompiled(Exception):
    """The kernel lacks an operation, or would be no faster."""


class CompiledProgram:
    """Computes what a Program does, through the same methods, in one call of the kernel."""

    def __init__(self, program: Program) -> None:
        if program.elements_per_step > _MOST_ELEMENTS:
            raise NotCompiled
        self._code: list[tuple[int, ...]] = []
        self._places: list[int] = []
        self._cells: list[float] = []
        self._cells_of: dict[Value, Array] = {}  # the cell of each element, in the value's shape
        # These values depend only on the weights, so NumPy prepares them at a swap.
        self._borrowed: list[Value] = []
        self._noises = [value for value in program.needed if value.function is next]
        given = [value for value in program.inputs if value in program.needed]
        for value in (*given, *self._noises):
            self._cells_of[value] = self._allocate(value.shape)
        for value in program.needed:
            if value.dependency is Dependency.STEP and value not in self._cells_of:
                self._cells_of[value] = self._lower(value)
        results = [self._emit(Op.positive, value, [self._find(value)] * 2) for value in program.outputs]

        self._weights = Program([], program.weights, self._borrowed, copies=False)
        self.weight_positions = self._weights.weight_positions
        cells, code = np.array(self._cells), np.array(self._code, kernel.INSTRUCTION)
        self._addresses = np.zeros(len(self._borrowed), np.int64)
        scratch = np.zeros(code["width"].max(), np.float32)
        self._arguments = code, np.array(self._places, np.uint32), cells, self._addresses, scratch

        def view(own: Array) -> Array:
            return cells[own.min(initial=len(cells)) :][: own.size].reshape(own.shape)

        self._inputs = [(program.inputs.index(value), view(self._cells_of[value])) for value in given]
        self._noise_cells = [view(self._cells_of[value]) for value in self._noises]
        self._outputs, self._dtypes = [*map(view, results)], [value.dtype for value in program.outputs]
        self._draws: list[tuple[Array, Iterator[Array]]] = []

    def bind(self, *weights: Array) -> Callable[..., list[Array]]:
        # The arrays are kept alive, since the kernel has only their addresses. No float32 weight is copied.
        self._kept = self._weights.bind(*weights)()
        for position, array in enumerate(self._kept):
            kernel.note_address(self._addresses, position, array)
        return self._step

    def draw_from(self, generator: np.random.Generator) -> None:
        streams = (value.args[0].stream(generator) for value in self._noises)
        self._draws = list(zip(self._noise_cells, streams, strict=True))

    def _step(self, *inputs: Array) -> list[Array]:
        for position, cells in self._inputs:
            cells[...] = inputs[position]
        for cells, stream in self._draws:
            cells[...] = next(stream)
        kernel.run(*self._arguments)
        return [*map(np.ndarray.astype, self._outputs, self._dtypes)]

    def _lower(self, value: Value) -> Array:
        function, args, (method, method_args) = value.function, value.args, value.method_call
        is_fixed = all(each.dependency is Dependency.CONSTANT for each in instances_in(Value, args[1:]))
        assert function is not None
        if method in _MOVING_METHODS or (function is operator.getitem and is_fixed):
            return np.asarray(function(self._find(args[0]), *example_of(args[1:])))
        if function is np.concatenate:
            return np.concatenate([self._find(part) for part in args[0]], args[1])
        if function is np.full:
            return np.broadcast_to(self._find(args[1]), value.shape)
        if function in (np.ndarray.dot, np.matmul):
            return self._product(value, *args)
        if method in ("argmax", "argmin"):
            return self._reduce(Op[method.upper()], value, args[0], method_args[0])
        if getattr(function, "__name__", "") == "reduce":
            return self._reduce(_op(function.__self__, value), value, args[0], args[1])  # type: ignore[attr-defined]
        if function in (np.logical_not, np.invert) and value.dtype == bool:
            function, args = np.equal, (*args, 0)
        op = Op.positive if method == "astype" else Op.WHERE if function is np.where else _op(function, value)
        operands = [np.broadcast_to(self._find(each), value.shape) for each in args]
        return self._emit(op, value, operands * 2 if len(operands) == 1 else operands)

    def _product(self, value: Value, vectors: Value, matrix: Value) -> Array:
        if matrix.dependency is Dependency.STEP or len(matrix.shape) != 2 or value.dtype != np.float32:
            raise NotCompiled
        (width, count), address = matrix.shape, self._borrow(matrix.method("transpose"))
        results = self._allocate(value.shape)
        for out, own in zip(results.reshape(-1, count), self._find(vectors).reshape(-1, width), strict=True):
            self._code.append((Op.PRODUCT, out[0], count, width, kernel.DOUBLE, self._place(own), address, 0))
        return results

    def _reduce(self, op: Op, value: Value, operand: Value, axes: Any) -> Array:
        axes = np.ravel(range(len(operand.shape)) if axes is None else axes).astype(int).tolist()
        own = np.moveaxis(self._find(operand), axes, range(-len(axes), 0))
        if not own.size:
            raise NotCompiled
        return self._emit(op, value, [own], own.size // value.example.size)

    def _emit(self, op: Op, value: Value, operands: list[Array], width: int = 0) -> Array:
        if (rounding := _ROUNDINGS.get(value.dtype.name)) is None:
            raise NotCompiled  # narrow integers wrap
        starts = [*map(self._place, operands), 0, 0][:3]
        self._code.append((op, len(self._cells), value.example.size, width, rounding, *starts))
        return self._allocate(value.shape)

    def _find(self, operand: Any) -> Array:
        value = operand if isinstance(operand, Value) else Value(np.asarray(operand), Dependency.CONSTANT)
        if value not in self._cells_of:
            start, self._cells_of[value] = len(self._cells), self._allocate(value.shape)
            if value.dependency is Dependency.CONSTANT:
                self._cells[start:] = value.example.astype(np.float64).ravel().tolist()
            else:
                op = Op.LOAD_SINGLE if value.dtype == np.float32 else Op.LOAD_DOUBLE
                self._code.append(
                    (op, start, value.example.size, 0, kernel.DOUBLE, self._borrow(value), 0, 0)
                )
        return self._cells_of[value]

    def _borrow(self, value: Value) -> int:
        self._borrowed.append(
            apply(np.ravel, value if value.dtype == np.float32 else cast(value, np.dtype(float)))
        )
        return len(self._borrowed) - 1

    def _place(self, own: Array) -> int:
        self._places += own.ravel().tolist()
        return len(self._places) - own.size

    def _allocate(self, shape: tuple[int, ...]) -> Array:
        start, count = len(self._cells), math.prod(shape)
        if start + count > 4 * _MOST_ELEMENTS:  # a large input or weight, of which little may be used
            raise NotCompiled
        self._cells += [0.0] * count
        return np.arange(start, start + count).reshape(shape)


def _op(function: Any, value: Value) -> Op:
    name = function.__name__ if isinstance(function, np.ufunc) else ""
    name = _ON_FLAGS.get(name, name) if value.dtype == bool else name
    if name not in Op.__members__:
        raise NotCompiled
    return Op[name]
