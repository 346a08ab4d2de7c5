"""Shares a large step between torch's own threads, which already keep off the clock's cores."""

import ctypes
import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import threadpoolctl

from alf_async.training.compiling.cpu import products
from alf_async.training.compiling.cpu.fusion import Loop
from alf_async.training.compiling.cpu.operations import Product, View, replaced

# A part of this size takes about 20 us. A smaller one gains less than it costs to hand over.
LEAST_MULTIPLICATIONS = 1_000_000
LEAST_ELEMENTS = 100_000  # that a loop reads and writes


class OpenMp(NamedTuple):
    """The addresses of functions that the runtimes of GCC, LLVM and Intel all have."""

    GOMP_parallel: int
    omp_get_thread_num: int
    omp_get_num_threads: int


@functools.cache
def open_mp() -> OpenMp | None:
    for runtime in threadpoolctl.ThreadpoolController().select(user_api="openmp").lib_controllers:
        if all(hasattr(runtime.dynlib, name) for name in OpenMp._fields):
            functions = (getattr(runtime.dynlib, name) for name in OpenMp._fields)
            return OpenMp(*(ctypes.cast(function, ctypes.c_void_p).value or 0 for function in functions))
    return None


def parts_of(step: Loop | Product, threads: int) -> Sequence[Loop | Product]:
    """No sum is split, so two threads never write to one place."""
    return _parts_of_a_loop(step, threads) if isinstance(step, Loop) else _parts_of_a_product(step, threads)


def _parts_of_a_loop(loop: Loop, threads: int) -> list[Loop]:
    shape = loop.assignments[0].target.shape
    count = min(threads, math.prod(shape) * len(loop.reads + loop.writes) // LEAST_ELEMENTS)
    axes = [axis for axis in range(len(shape)) if all(view.strides[axis] for view in loop.writes)]
    if count < 2 or not axes:
        return [loop]
    axis = max(axes, key=lambda axis: min(shape[axis], count))  # The outermost that is long enough wins.
    size = math.ceil(shape[axis] / count)

    def part(first: int) -> Loop:
        def narrowed(views: Any) -> Any:
            return replaced(views, View, lambda view: view.narrow(axis, first, size))

        assignments = [
            dataclasses.replace(each, target=narrowed(each.target), operands=narrowed(each.operands))
            for each in loop.assignments
        ]
        return Loop(assignments, narrowed(loop.reads), narrowed(loop.writes))

    return [part(first) for first in range(0, shape[axis], size)]


def _parts_of_a_product(product: Product, threads: int) -> list[Product]:
    (members, rows, _), height = product.target.shape, products.tile()[0]
    count = min(threads, math.prod(product.target.shape) * product.left.shape[2] // LEAST_MULTIPLICATIONS)
    if count < 2:
        return [product]
    pieces = count // math.gcd(count, members)  # of each member, so that every thread gets as many
    size = math.ceil(rows / pieces / height) * height

    def part(member: int, first: int) -> Product:
        target, left, right, *bias = (view.narrow(0, member, 1) for view in product.writes + product.reads)
        target, left, *bias = (view.narrow(1, first, size) for view in [target, left, *bias])
        return Product(target, left, right, bias[0] if bias else None)

    return [part(member, first) for member in range(members) for first in range(0, rows, size)]
