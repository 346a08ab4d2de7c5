"""What a binding can hold beside plain values: `%MACRO`, `@reference` and `@call()`."""

import copy
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

from gin.config import ConfigurableReference

from alf_async.core.validation import Pending


@dataclasses.dataclass(frozen=True)
class Macro:
    """A `%name` as it was written, before it is looked up."""

    name: str

    def __repr__(self) -> str:
        return f"%{self.name}"


@dataclasses.dataclass(frozen=True)
class Reference:
    """An `@scope/name` or `@scope/name()` as it was written, before it is looked up."""

    scoped_name: str
    is_call: bool

    def __repr__(self) -> str:
        return f"@{self.scoped_name}{'()' * self.is_call}"


@dataclasses.dataclass(frozen=True, repr=False)
class Call(Pending):
    """A resolved `@name()`. It runs each time the value is supplied."""

    name: str
    target: Callable[[], Any]

    def __repr__(self) -> str:
        return f"@{self.name}()"

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        # A deep copy is how gin's own wrapper asks a reference for its value.
        return self.target()


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """Rebuild nested lists, tuples and dicts with `function` applied to everything else."""
    if type(value) in (list, tuple):
        return type(value)(map_leaves(function, item) for item in value)
    if type(value) is dict:
        return {map_leaves(function, key): map_leaves(function, item) for key, item in value.items()}
    return function(value)


def leaves(value: Any) -> Iterator[Any]:
    if type(value) in (list, tuple, dict):
        for item in value.items() if isinstance(value, dict) else value:
            yield from leaves(item)
    else:
        yield value


def supplied(value: Any) -> Any:
    """Returns the value as a configurable receives it.

    Its calls are made, its lists, tuples and dicts are new, and all other objects are shared.
    """
    return map_leaves(
        lambda leaf: copy.deepcopy(leaf) if isinstance(leaf, Call | ConfigurableReference) else leaf, value
    )
