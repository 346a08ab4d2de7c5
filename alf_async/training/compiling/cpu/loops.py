"""Writes the kernel of a loop over elements, with its innermost axis in vectors."""

import contextlib
from collections.abc import Sequence

import torch

from alf_async.training.compiling.cpu import llvm
from alf_async.training.compiling.cpu.functions import REDUCING, TYPES, Vectors
from alf_async.training.compiling.cpu.fusion import Loop
from alf_async.training.compiling.cpu.llvm import Call, Kernel, Variable
from alf_async.training.compiling.cpu.operations import Assignment, View


def loop_calls(loop: Loop) -> list[Call]:
    """The totals of its reductions are reset first."""
    calls = []
    for each in loop.assignments:
        if each.function in REDUCING:
            totals = each.target.permute([axis for axis, stride in enumerate(each.target.strides) if stride])
            calls.append(copying_call(totals, REDUCING[each.function].start))
    return [*calls, _LoopKernel(loop).call()]


def copying_call(target: View, source: View | float) -> Call:
    assignment = Assignment("copy", target, [source], target.dtype)
    return _LoopKernel(Loop([assignment], assignment.reads, assignment.writes)).call()


def _nested(views: Sequence[View]) -> tuple[list[int], list[list[int]]]:
    """Returns the sizes of as few nested loops as can be, outermost first, and each one's strides by view."""
    axes = zip(views[0].shape, zip(*(view.strides for view in views), strict=True), strict=True)
    sizes: list[int] = []
    strides: list[list[int]] = []
    for size, own in sorted(axes, key=lambda axis: -sum(axis[1])):
        if sizes and strides[-1] == [size * stride for stride in own]:
            sizes[-1], strides[-1] = sizes[-1] * size, list(own)
        elif size > 1:
            sizes.append(size)
            strides.append(list(own))
    return sizes or [1], strides or [[1] * len(views)]


class _LoopKernel(Kernel):
    def __init__(self, loop: Loop) -> None:
        super().__init__()
        self._loop, self._scalars = loop, Vectors(self, 0)
        views = list(dict.fromkeys([*loop.reads, *loop.writes]))
        sizes, strides = _nested(views)
        self._constants = {
            (each, place): self._number(operand, each.dtype)
            for each in loop.assignments
            for place, operand in enumerate(each.operands)
            if not isinstance(operand, View)
        }
        self._rows = {view: self.word(view.address, "ptr") for view in views}  # where the current row begins
        self._strides = dict(zip(views, strides[-1], strict=True))  # within a row
        with contextlib.ExitStack() as outer:
            for size, own in zip(sizes[:-1], strides[:-1], strict=True):
                index = outer.enter_context(self.loop(self.word(size)))
                for view, stride in zip(views, own, strict=True):
                    if stride:
                        step = self.word(stride * view.dtype.itemsize)
                        self._rows[view] = self.moved(self._rows[view], index, step)
            self._write_row(sizes[-1])

    def _number(self, number: float, dtype: torch.dtype) -> str:
        given = torch.float64 if isinstance(number, float) else torch.int64
        return self._scalars.cast(self.word(number, TYPES[given]), given, dtype)

    def _write_row(self, size: int) -> None:
        """Whole vectors come first, and then a shorter one."""
        lanes, scalars = llvm.lanes(), self._scalars
        fixed = {view: self._load(view, "0", scalars) for view in self._loop.reads if not self._strides[view]}
        along_the_row = {
            each.target: REDUCING[each.function]
            for each in self._loop.assignments
            if each.function in REDUCING and not self._strides[each.target]
        }
        for width in filter(None, [lanes * (size >= lanes), size % lanes]):
            vectors = Vectors(self, width)
            values = {view: vectors.repeated(value, view.dtype) for view, value in fixed.items()}
            totals = {}
            for view, reduction in along_the_row.items():
                start = vectors.repeated(self._number(reduction.start, view.dtype), view.dtype)
                totals[view] = Variable(vectors.type(view.dtype), start)
            if width == lanes:
                with self.loop(self.word(size // lanes), list(totals.values())) as index:
                    self._write_vector(
                        self.value(f"mul nuw nsw i64 {index}, {lanes}"), vectors, values, totals
                    )
            else:
                self._write_vector(self.word(size - width) if size > width else "0", vectors, values, totals)
            for view, reduction in along_the_row.items():
                own = vectors.reduced(reduction, view.dtype, totals[view].value)
                total = scalars.apply(reduction.function, view.dtype, self._load(view, "0", scalars), own)
                self._store(view, "0", scalars, total)

    def _write_vector(
        self, position: str, vectors: Vectors, values: dict[View, str], totals: dict[View, Variable]
    ) -> None:
        """All stores come last, so a result may take the memory of an operand."""
        for each in self._loop.assignments:
            operands, function, target = [], each.function, each.target
            for place, operand in enumerate(each.operands):
                if not isinstance(operand, View):
                    operands.append(vectors.repeated(self._constants[each, place], each.dtype))
                    continue
                if operand not in values:
                    values[operand] = self._load(operand, position, vectors)
                dtype = torch.bool if (function, place) == ("where", 0) else each.dtype
                operands.append(vectors.cast(values[operand], operand.dtype, dtype))
            if function in REDUCING:
                total = totals[target].value if target in totals else self._load(target, position, vectors)
                function, operands = REDUCING[function].function, [*operands, total]
            values[target] = vectors.apply(function, each.dtype, *operands)
        for view in self._loop.writes:
            if view in totals:
                totals[view].value = values[view]
            else:
                self._store(view, position, vectors, values[view])

    def _load(self, view: View, position: str, vectors: Vectors) -> str:
        stored = _stored(view.dtype)
        type, (place, is_scattered) = vectors.type(stored), self._place(view, position, vectors)
        gather = f"call {type} @llvm.masked.gather({place}, {type} poison)"
        return vectors.cast(
            self.value(gather if is_scattered else f"load {type}, {place}"), stored, view.dtype
        )

    def _store(self, view: View, position: str, vectors: Vectors, value: str) -> None:
        stored = _stored(view.dtype)
        value = f"{vectors.type(stored)} {vectors.cast(value, view.dtype, stored)}"
        place, is_scattered = self._place(view, position, vectors)
        self.do(
            f"call void @llvm.masked.scatter({value}, {place})" if is_scattered else f"store {value}, {place}"
        )

    def _place(self, view: View, position: str, vectors: Vectors) -> tuple[str, bool]:
        """Gives the operands that say where a vector lies, and whether its elements lie apart."""
        stride, size, width = self._strides[view], view.dtype.itemsize, vectors.width
        if not width or stride == 1:
            return f"ptr {self.moved(self._rows[view], position, size)}, align {size}", False
        step, counting = self.word(stride * size), ", ".join(f"i64 {lane}" for lane in range(width))
        offsets = vectors.apply("mul", torch.int64, vectors.repeated(step, torch.int64), f"<{counting}>")
        first = self.moved(self._rows[view], position, step)
        addresses = self.value(f"getelementptr i8, ptr {first}, <{width} x i64> {offsets}")
        return f"<{width} x ptr> {addresses}, i32 {size}, <{width} x i1> splat (i1 true)", True


def _stored(dtype: torch.dtype) -> torch.dtype:
    return torch.uint8 if dtype == torch.bool else dtype
