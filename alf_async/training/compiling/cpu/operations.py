"""What a recorded method consists of: operations that read and write views of buffers."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import torch


@dataclass(eq=False)
class Buffer:
    """The memory behind a tensor and its views."""

    storage: torch.UntypedStorage
    is_temporary: bool  # The method makes it. Weights, arguments and the like were there before.
    offset: int = 0  # A temporary one gets a part of a shared storage, from this byte on.
    size: int = field(init=False)  # bytes

    def __post_init__(self) -> None:
        self.size = self.storage.nbytes()


class View(NamedTuple):
    buffer: Buffer
    dtype: torch.dtype
    start: int  # Like the strides, it counts elements.
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def address(self) -> int:
        return self.buffer.storage.data_ptr() + self.buffer.offset + self.start * self.dtype.itemsize

    def tensor(self) -> torch.Tensor:
        start = self.buffer.offset // self.dtype.itemsize + self.start
        return torch.empty(0, dtype=self.dtype).set_(self.buffer.storage, start, self.shape, self.strides)

    def narrow(self, axis: int, first: int, count: int) -> "View":
        """It takes at most `count` entries."""
        shape = (*self.shape[:axis], min(count, self.shape[axis] - first), *self.shape[axis + 1 :])
        return self._replace(start=self.start + first * self.strides[axis], shape=shape)

    def permute(self, axes: list[int]) -> "View":
        """An axis that is not listed stays at its first entry."""
        shape, strides = (tuple(each[axis] for axis in axes) for each in (self.shape, self.strides))
        return self._replace(shape=shape, strides=strides)

    def broadcast(self, shape: tuple[int, ...]) -> "View":
        own = [stride if size != 1 else 0 for size, stride in zip(self.shape, self.strides, strict=True)]
        return self._replace(shape=shape, strides=(0,) * (len(shape) - len(own)) + tuple(own))


@dataclass(eq=False)
class Assignment:
    """`target = function(*operands)` for each element, where all views have one shape.

    The target of a reduction has a stride of 0 along the axes that it reduces.
    """

    function: str
    target: View
    operands: list[View | float]
    dtype: torch.dtype  # The function computes in this.

    @property
    def is_reduction(self) -> bool:
        return self.function in ("sum", "amax", "amin")

    @property
    def reads(self) -> list[View]:
        return [operand for operand in self.operands if isinstance(operand, View)]

    @property
    def writes(self) -> list[View]:
        return [self.target]


@dataclass(eq=False)
class Product:
    """`target = bias + left @ right` in float32, for stacks of matrices [count, rows, columns]."""

    target: View
    left: View
    right: View
    bias: View | None

    @property
    def reads(self) -> list[View]:
        return [self.left, self.right, *filter(None, [self.bias])]

    @property
    def writes(self) -> list[View]:
        return [self.target]


@dataclass(eq=False)
class TorchCall:
    """An operator that torch runs itself, such as a convolution or a random draw."""

    function: Callable[..., Any]
    arguments: Any  # (positional, keywords), with a View in place of each tensor
    results: list[View | None]  # Each tensor that it returns is copied here, unless it is an argument.
    reads: list[View]
    writes: list[View]
    is_random: bool


Operation: TypeAlias = Assignment | Product | TorchCall


def replaced(arguments: Any, kind: type, replace: Callable[[Any], Any]) -> Any:
    """Copies an operator's arguments, with something else in place of each of this kind."""
    if isinstance(arguments, kind):
        return replace(arguments)
    if isinstance(arguments, dict):
        return {key: replaced(part, kind, replace) for key, part in arguments.items()}
    return (
        [replaced(part, kind, replace) for part in arguments]
        if type(arguments) in (list, tuple)
        else arguments
    )


def found_in(arguments: Any, kind: type) -> Iterator[Any]:
    if isinstance(arguments, kind):
        yield arguments
    elif isinstance(arguments, list | tuple | dict):
        for part in arguments.values() if isinstance(arguments, dict) else arguments:
            yield from found_in(part, kind)
