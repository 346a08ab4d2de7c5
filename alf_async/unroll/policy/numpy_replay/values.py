"""Arrays that remember how they were computed, and the flat Python function that computes them again."""

import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, TypeVar

import numpy as np

from alf_async.core.spaces import Array

_NOISE_BLOCK = 256  # numbers drawn at once: enough to spread the cost of a call, too few to make a tick late

Found = TypeVar("Found")


class UntraceableError(Exception):
    """NumPy could not be trusted to give torch's answer, or would be slower."""


class Dependency(IntEnum):
    """What a value depends on, and so when it is computed: once, at each swap or at each step."""

    CONSTANT = 0
    WEIGHTS = 1
    STEP = 2


@dataclass(eq=False)
class Value:
    """The result of `function(*args)`. Without a function, it is an input, a weight or a constant."""

    example: Array
    dependency: Dependency
    function: Callable[..., Any] | None = None
    args: tuple[Any, ...] = ()
    number: int = field(default_factory=itertools.count().__next__)
    method_call: tuple[str, tuple[Any, ...]] = ("", ())  # if the function calls one of the array's methods

    @property
    def shape(self) -> tuple[int, ...]:
        return self.example.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.example.dtype

    def method(self, name: str, *args: Any, **kwargs: Any) -> "Value":
        result = apply(operator.methodcaller(name, *args, **kwargs), self)
        result.method_call = name, args
        return result

    def reshape(self, shape: tuple[int, ...]) -> "Value":
        return self if shape == self.shape else self.method("reshape", shape)

    def __bool__(self) -> bool:
        raise UntraceableError("a tensor is used as a flag")

    def __add__(self, other: Any) -> "Value":
        return _unless_neutral(np.add, 0, self, other)

    def __sub__(self, other: Any) -> "Value":
        return elementwise(np.subtract, self.dtype, self, other)

    def __mul__(self, other: Any) -> "Value":
        return _unless_neutral(np.multiply, 1, self, other)

    def __truediv__(self, other: Any) -> "Value":
        return elementwise(np.divide, self.dtype, self, other)


def instances_in(kind: type[Found], argument: Any) -> Iterator[Found]:
    """Finds them in the argument of a call, which may hold lists and tuples to any depth."""
    if isinstance(argument, kind):
        yield argument
    elif isinstance(argument, tuple | list):
        for part in argument:
            yield from instances_in(kind, part)


def apply(function: Callable[..., Any], *args: Any) -> Value:
    """Records a call of `function`, which must not change its arguments, since values share memory."""
    example = np.asarray(function(*map(example_of, args)))
    dependency = max((value.dependency for value in instances_in(Value, args)), default=Dependency.CONSTANT)
    return (
        Value(example, dependency)
        if dependency is Dependency.CONSTANT
        else Value(example, dependency, function, args)
    )


def example_of(argument: Any) -> Any:
    if isinstance(argument, tuple):
        return tuple(map(example_of, argument))
    return argument.example if isinstance(argument, Value) else argument


def cast(operand: Any, dtype: np.dtype[Any]) -> Value:
    """Returns a Value of this dtype. Numbers become arrays too, or NumPy would convert them at each call."""
    if not isinstance(operand, Value):
        return Value(np.array(operand, dtype), Dependency.CONSTANT)
    return operand if operand.dtype == dtype else operand.method("astype", dtype)


def elementwise(function: Callable[..., Any], dtype: np.dtype[Any], *operands: Any) -> Value:
    values = [cast(operand, dtype) for operand in operands]
    shape = np.broadcast_shapes(*(value.shape for value in values))
    # Broadcasting triples the cost of a small operation, and at batch size 1 a bias can do without it.
    return apply(
        function,
        *(
            value.reshape(shape)
            if value.dependency < Dependency.STEP and value.example.size == math.prod(shape)
            else value
            for value in values
        ),
    )


def _unless_neutral(function: Callable[..., Any], neutral: int, first: Value, second: Any) -> Value:
    """Leaves out adding 0 and multiplying by 1, as scaling actions to [-1, 1] does."""
    operands = first, cast(second, first.dtype)
    result = elementwise(function, first.dtype, *operands)
    for kept, other in (operands, operands[::-1]):
        if (
            other.dependency is Dependency.CONSTANT
            and (other.example == neutral).all()
            and kept.shape == result.shape
        ):
            return kept
    return result


@dataclass(frozen=True, eq=False)
class Noise:
    """A random draw, which is made by calling `method` of a NumPy generator."""

    method: str
    args: tuple[int, ...]
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def value(self) -> Value:
        return Value(np.zeros(self.shape, self.dtype), Dependency.STEP, next, (self,))

    def stream(self, generator: np.random.Generator) -> Iterator[Array]:
        size = (max(1, _NOISE_BLOCK // max(1, math.prod(self.shape))), *self.shape)
        while True:
            yield from getattr(generator, self.method)(*self.args, size=size, dtype=self.dtype)


class Program:
    """Computes `outputs` from `inputs` and `weights`, with one line of Python for each value that matters."""

    def __init__(
        self,
        inputs: Sequence[Value],
        weights: dict[int, Value],
        outputs: Sequence[Value],
        copies: bool = True,
    ) -> None:
        """Without `copies`, a result may be a view of an input or a weight."""
        self.inputs, self.weights, self.outputs = list(inputs), weights, outputs
        borrowed = [value.example for value in (*inputs, *weights.values())]
        results = tuple(
            value.method("copy")
            if copies
            and (
                value.dependency < Dependency.STEP
                or any(np.may_share_memory(value.example, other) for other in borrowed)
            )
            else value
            for value in outputs
        )
        self.needed = needed = _needed(results)
        self.elements_per_step = sum(
            value.example.size for value in needed if value.dependency is Dependency.STEP and value.function
        )
        self.weight_positions = [position for position, value in weights.items() if value in needed]
        self._globals: dict[str, Any] = {}

        def lines(dependency: Dependency, indent: str) -> list[str]:
            return [
                f"{indent}{self._name(value)} = {self._name(value.function)}{self._name(value.args)}"
                for value in needed
                if value.dependency is dependency and value.function
            ]

        self.source = "\n".join(
            [
                f"def bind{self._name(tuple(weights[position] for position in self.weight_positions))}:",
                *lines(Dependency.WEIGHTS, "    "),
                f"    def step{self._name(tuple(inputs))}:",
                *lines(Dependency.STEP, "        "),
                f"        return [{', '.join(map(self._name, results))}]",
                "    return step",
            ]
        )
        self._noises = {name: noise for name, noise in self._globals.items() if isinstance(noise, Noise)}
        exec(compile(self.source, "<the policy in NumPy>", "exec"), self._globals)

    def bind(self, *weights: Array) -> Callable[..., list[Array]]:
        """Takes the weights at `weight_positions` and returns the function from inputs to outputs."""
        return self._globals["bind"](*weights)

    def draw_from(self, generator: np.random.Generator) -> None:
        self._globals.update({name: noise.stream(generator) for name, noise in self._noises.items()})

    def _name(self, thing: Any) -> str:
        if isinstance(thing, tuple):
            return "(" + "".join(f"{self._name(part)}, " for part in thing) + ")"
        if isinstance(thing, Value) and thing.dependency is not Dependency.CONSTANT:
            return f"v{thing.number}"
        name = f"c{len(self._globals)}"
        self._globals[name] = example_of(thing)
        return name


def _needed(results: tuple[Value, ...]) -> dict[Value, None]:
    """Returns the results and all that they depend on, in the order in which they were made."""
    found, pending = set(), list(results)
    while pending:
        value = pending.pop()
        if value not in found:
            found.add(value)
            pending.extend(instances_in(Value, value.args))
    return dict.fromkeys(sorted(found, key=lambda value: value.number))
