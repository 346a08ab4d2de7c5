"""Writes the kernels of a matrix product, after Goto and van de Geijn (2008).

A panel of the right matrix is copied into one piece that stays in the fastest cache. The left matrix then
passes by it in tiles of a few rows, whose sums stay in registers.
"""

import functools
from collections.abc import Iterator, Sequence

import torch

from alf_async.training.compiling.cpu import llvm
from alf_async.training.compiling.cpu.llvm import Call, Kernel, Variable
from alf_async.training.compiling.cpu.loops import copying_call
from alf_async.training.compiling.cpu.operations import Buffer, Product, View

_DEPTH = 256  # rows of a panel
_FLOAT = 4  # bytes


def tile() -> tuple[int, int]:
    """Returns the rows and columns whose sums fill most registers."""
    return (8, 32) if llvm.lanes() == 16 else (6, 16)


def new_panel() -> Buffer:
    return Buffer(torch.zeros(_DEPTH * tile()[1]).untyped_storage(), is_temporary=False)


def calls(product: Product, panel: Buffer) -> Iterator[Call]:
    (count, _, columns), width = product.target.shape, tile()[1]
    for member in range(count):
        views = (view.narrow(0, member, 1).permute([1, 2]) for view in product.writes + product.reads)
        target, left, right, *bias = views
        for depth in range(0, right.shape[0], _DEPTH):
            own_left, own_right = left.narrow(1, depth, _DEPTH), right.narrow(0, depth, _DEPTH)
            for column in range(0, columns, width):
                source = own_right.narrow(1, column, width)
                packed = View(panel, torch.float32, 0, source.shape, (width, 1))
                yield _packing(packed, source)
                sums = [view.narrow(1, column, width) for view in [target, *([target] if depth else bias)]]
                yield from _tiles(packed, own_left, *sums)


def _packing(packed: View, source: View) -> Call:
    (depth, width), (down, across) = source.shape, source.strides
    if across == 1:
        return Call(_copying_code(width, tile()[1]), [depth, packed.address, source.address, down * _FLOAT])
    if down == 1 and depth % 4 == 0 and width == tile()[1]:
        return Call(_transposing_code(width), [depth // 4, packed.address, source.address, across * _FLOAT])
    return copying_call(packed, source)


@functools.cache
def _copying_code(width: int, panel_width: int) -> str:
    kernel = Kernel()
    depth, panel, source, stride = (kernel.word(0, type) for type in ("i64", "ptr", "ptr", "i64"))
    with kernel.loop(depth) as row:
        values = _load(kernel, kernel.moved(source, row, stride), width)
        _store(kernel, kernel.moved(panel, row, panel_width * _FLOAT), width, values)
    return kernel.call().code


@functools.cache
def _transposing_code(width: int) -> str:
    """It turns blocks of 4 by 4, side by side, since shuffles within 128 bits are the cheap ones."""

    def joined(parts: Sequence[str]) -> str:
        if len(parts) == 1:
            return parts[0]
        half = len(parts) // 2
        return _shuffle(kernel, joined(parts[:half]), joined(parts[half:]), 4 * half, range(8 * half))

    def mixed(first: str, second: str, pattern: Sequence[int]) -> str:
        """In `pattern`, 0 to 3 are the first's entries in a block, and 4 to 7 the second's."""
        order = [block + entry % 4 + entry // 4 * width for block in range(0, width, 4) for entry in pattern]
        return _shuffle(kernel, first, second, width, order)

    kernel = Kernel()
    blocks, panel, source, stride = (kernel.word(0, type) for type in ("i64", "ptr", "ptr", "i64"))
    with kernel.loop(blocks) as block:
        first = kernel.moved(source, block, 4 * _FLOAT)
        columns = [_load(kernel, kernel.moved(first, column, stride), 4) for column in range(width)]
        a, b, c, d = (joined(columns[index::4]) for index in range(4))
        halves = [(mixed(a, b, pattern), mixed(c, d, pattern)) for pattern in [(0, 4, 1, 5), (2, 6, 3, 7)]]
        rows = [mixed(*half, pattern) for half in halves for pattern in [(0, 1, 4, 5), (2, 3, 6, 7)]]
        top = kernel.moved(panel, block, 4 * width * _FLOAT)
        for index, row in enumerate(rows):
            _store(kernel, kernel.moved(top, index, width * _FLOAT), width, row)
    return kernel.call().code


def _tiles(packed: View, left: View, target: View, addend: View | None = None) -> Iterator[Call]:
    """Gives the call for the whole tiles, and that for the rows that remain."""
    (rows, columns), height = target.shape, tile()[0]
    for first, count, own_height in [(0, rows // height, height), (rows - rows % height, 1, rows % height)]:
        if count and own_height:
            words = [count, left.shape[1], packed.address, left.strides[1] * _FLOAT]
            for view in (target, left, addend or target):
                words += [view.address + first * view.strides[0] * _FLOAT, view.strides[0] * _FLOAT]
            yield Call(_tiles_code(own_height, columns, packed.strides[0], addend is not None), words)


@functools.cache
def _tiles_code(rows: int, columns: int, panel_width: int, has_addend: bool) -> str:
    width = max(1 << (columns - 1).bit_length(), 4)  # LLVM is slow on other widths. The rest is dropped.
    kernel, vector = Kernel(), f"<{width} x float>"
    tiles, depth, panel, left_step = (kernel.word(0, type) for type in ("i64", "i64", "ptr", "i64"))
    matrices = [(kernel.word(0, "ptr"), kernel.word(0)) for _ in range(3)]
    with kernel.loop(tiles) as tile_index:
        first = kernel.value(f"mul i64 {tile_index}, {rows}")
        targets, lefts, addends = (
            [kernel.moved(kernel.moved(start, first, stride), row, stride) for row in range(rows)]
            for start, stride in matrices
        )
        sums = [Variable(vector, "zeroinitializer") for _ in range(rows)]
        for total, row in zip(sums, addends, strict=True) if has_addend else ():
            order = [min(column, columns) for column in range(width)]
            total.value = _shuffle(kernel, _load(kernel, row, columns), "zeroinitializer", columns, order)
        with kernel.loop(depth, sums) as index:
            right = _load(kernel, kernel.moved(panel, index, panel_width * _FLOAT), width)
            for total, row in zip(sums, lefts, strict=True):
                left = kernel.value(f"load float, ptr {kernel.moved(row, index, left_step)}")
                left = kernel.repeated(left, "float", width)
                total.value = kernel.intrinsic("fmuladd", vector, left, right, total.value)
        for total, row in zip(sums, targets, strict=True):
            _store(kernel, row, columns, _shuffle(kernel, total.value, "poison", width, range(columns)))
    return kernel.call().code


def _load(kernel: Kernel, pointer: str, width: int) -> str:
    return kernel.value(f"load <{width} x float>, ptr {pointer}, align {_FLOAT}")


def _store(kernel: Kernel, pointer: str, width: int, value: str) -> None:
    kernel.do(f"store <{width} x float> {value}, ptr {pointer}, align {_FLOAT}")


def _shuffle(kernel: Kernel, first: str, second: str, width: int, order: Sequence[int]) -> str:
    """Picks entries of two vectors, which count as one of twice the width."""
    vector, entries = f"<{width} x float>", ", ".join(f"i32 {entry}" for entry in order)
    return kernel.value(
        f"shufflevector {vector} {first}, {vector} {second}, <{len(order)} x i32> <{entries}>"
    )
