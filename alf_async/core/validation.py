"""Checks of settings against their type annotations, with errors that name the cause and the fix."""

import dataclasses
import difflib
import functools
import inspect
import math
import numbers
import os
import re
import reprlib
import sys
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import numpy as np

from alf_async.core.errors import ConfError

if sys.version_info >= (3, 14):  # there, reading an annotation evaluates it
    from annotationlib import Format, get_annotations

    def signature(function: Callable[..., Any]) -> inspect.Signature:
        return inspect.signature(function, annotation_format=Format.FORWARDREF)

    def own_annotations(cls: type) -> dict[str, Any]:
        return get_annotations(cls, format=Format.FORWARDREF)

else:
    signature, own_annotations = inspect.signature, inspect.get_annotations


def has_parameter(function: Callable[..., Any], name: str) -> bool:
    try:
        return name in signature(function).parameters
    except (TypeError, ValueError):  # native code, without a signature
        return False


__all__ = ["has_parameter", "own_annotations", "signature"]


@dataclasses.dataclass(frozen=True)
class Range:
    """Bounds on a number, for use as `Annotated[float, Range(above=0, at_most=1)]`."""

    above: float | None = None
    at_least: float | None = None
    below: float | None = None
    at_most: float | None = None

    def __contains__(self, number: float) -> bool:
        return (
            (self.above is None or number > self.above)
            and (self.at_least is None or number >= self.at_least)
            and (self.below is None or number < self.below)
            and (self.at_most is None or number <= self.at_most)
        )

    def __str__(self) -> str:
        bounds = zip((">", ">=", "<", "<="), dataclasses.astuple(self), strict=True)
        return " and ".join(f"{sign} {bound}" for sign, bound in bounds if bound is not None)


@dataclasses.dataclass(frozen=True)
class Limit:
    """Caps a number, or the length of a list, where more would be valid but is surely a mistake."""

    most: float


PositiveInt = Annotated[int, Range(above=0), Limit(10**18)]
NonNegativeInt = Annotated[int, Range(at_least=0)]
PositiveFloat = Annotated[float, Range(above=0)]
NonNegativeFloat = Annotated[float, Range(at_least=0)]
Count = Annotated[int, Range(at_least=0), Limit(10**18)]  # steps or iterations, within 64 bits
Size = Annotated[int, Range(above=0), Limit(1_000_000)]  # the size of a batch
Width = Annotated[int, Range(above=0), Limit(16_384)]  # the width of a layer
Widths = Annotated[Sequence[Width], Limit(100)]
Few = Annotated[int, Range(above=0), Limit(1024)]  # processes, threads, networks or stacked frames
UnitFloat = Annotated[float, Range(at_least=0, at_most=1)]


class Pending:
    """Stands for a value that is computed later, so every annotation accepts it for now."""


def checked(name: str, value: Any, annotation: Any) -> Any:
    """Return `value` in the form that `annotation` asks for, or raise a ConfError about the setting `name`.

    `1e5` becomes an int, an int a float, a NumPy scalar a Python one, and a list a tuple or the reverse.
    An annotation that is not understood accepts everything.
    """
    try:
        return _clean(name, value, annotation)
    except _Refused:
        shown = getattr(value, "__qualname__", None) or reprlib.repr(value)
        message = f"{name} must be {_describe(annotation)}, not {shown}.{_hint(value, annotation)}"
        raise ConfError(message) from None


def check_fields(instance: Any) -> None:
    """Check and clean every field of a dataclass instance, frozen or not. Call it in `__post_init__`."""
    annotations = field_annotations(type(instance))
    for field in dataclasses.fields(instance):
        if hasattr(instance, field.name):
            name = f"{type(instance).__name__}.{field.name}"
            value = checked(name, getattr(instance, field.name), annotations[field.name])
            object.__setattr__(instance, field.name, value)


def nearest(name: str, candidates: Iterable[str]) -> str:
    """Return " Did you mean 'x'?" for the candidate most like `name`, or "" when none is close."""
    by_lower_case = {candidate.lower(): candidate for candidate in candidates}
    close = difflib.get_close_matches(name.lower(), by_lower_case, n=1)
    return f" Did you mean {by_lower_case[close[0]]!r}?" if close else ""


def field_annotations(cls: type) -> dict[str, Any]:
    """The annotations of a class and its bases, each evaluated in the module that wrote it."""
    return {
        name: evaluated(annotation, getattr(sys.modules.get(base.__module__), "__dict__", {}))
        for base in reversed(cls.__mro__)
        for name, annotation in own_annotations(base).items()
    }


def evaluated(annotation: Any, namespace: dict[str, Any]) -> Any:
    """Evaluate an annotation that is a string. One that only a type checker can resolve becomes Any."""
    if not isinstance(annotation, str):
        return annotation
    try:
        return eval(annotation, namespace)
    except Exception:
        return Any


class _Refused(Exception):
    """The value does not fit."""


class _WrongType(_Refused):
    """The value is not even of the right kind, so another member of a union may take it."""


def _kind(annotation: Any) -> Any:
    """Returns `int` for PositiveInt, `tuple` for tuple[int, ...], Union for a union, and so on."""
    origin = get_origin(annotation)
    if origin is Annotated:
        return _kind(get_args(annotation)[0])
    if origin is types.UnionType:
        return Union
    return types.NoneType if annotation is None else origin or annotation


def _arguments(annotation: Any) -> tuple[Any, ...]:
    if get_origin(annotation) is Annotated:
        return _arguments(get_args(annotation)[0])
    return get_args(annotation)


def _ranges(annotation: Any) -> list[Range]:
    return [mark for mark in getattr(annotation, "__metadata__", ()) if isinstance(mark, Range)]


def _clean(name: str, value: Any, annotation: Any) -> Any:
    cleaner = _CLEANERS.get(_kind(annotation))
    if cleaner is None or isinstance(value, Pending):
        return value
    if isinstance(value, np.generic | np.ndarray) and value.ndim == 0:
        value = value.item()
    value = cleaner(name, value, annotation)
    if isinstance(value, numbers.Real) and any(float(value) not in bounds for bounds in _ranges(annotation)):
        raise _Refused
    for limit in (mark.most for mark in getattr(annotation, "__metadata__", ()) if isinstance(mark, Limit)):
        if (len(value) if isinstance(value, Sequence) else value) > limit:
            size = f"has {len(value):,} entries" if isinstance(value, Sequence) else f"is {value:,.7g}"
            raise ConfError(f"{name} {size}, which is past any real use. The limit is {limit:,.0f}.")
    return value


def _clean_number(name: str, value: Any, annotation: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise _WrongType
    if not abs(value) <= sys.float_info.max:
        raise _Refused
    if _kind(annotation) is float:
        return float(value)
    if value != math.floor(value):
        raise _Refused
    return int(value)


def _clean_exact(name: str, value: Any, annotation: Any) -> Any:
    if _kind(annotation) is str and isinstance(value, os.PathLike):
        return os.fspath(value)
    if not isinstance(value, _kind(annotation)):
        raise _WrongType
    return value


def _clean_literal(name: str, value: Any, annotation: Any) -> Any:
    choices = [choice for choice in _arguments(annotation) if type(choice) is type(value)]
    if value not in choices:
        raise _Refused if choices else _WrongType
    return value


def _clean_union(name: str, value: Any, annotation: Any) -> Any:
    members = _arguments(annotation)
    known = [member for member in members if _kind(member) in _CLEANERS]
    refusal: Exception | None = None
    # The member of the value's own type goes first, so that `int | float` changes neither 2 nor 2.0.
    for member in sorted(known, key=lambda member: _kind(member) is not type(value)):
        try:
            return _clean(name, value, member)
        except _WrongType:
            continue
        except (_Refused, ConfError) as error:
            refusal = refusal or error
    if refusal or len(known) == len(members):
        raise refusal or _WrongType
    return value


def _clean_sequence(name: str, value: Any, annotation: Any) -> Sequence[Any]:
    if isinstance(value, str | bytes) or not isinstance(value, Sequence | np.ndarray):
        raise _WrongType
    kind, item_types = _kind(annotation), _arguments(annotation) or (Any, ...)
    if kind is not tuple or item_types[-1] is ...:
        item_types = item_types[:1] * len(value)
    if len(item_types) != len(value):
        raise _Refused
    items = [checked(f"{name}[{i}]", item, item_types[i]) for i, item in enumerate(value)]
    return items if kind is list or (kind is Sequence and isinstance(value, list)) else tuple(items)


def _clean_mapping(name: str, value: Any, annotation: Any) -> dict[Any, Any]:
    if not isinstance(value, Mapping):
        raise _WrongType
    key_type, item_type = _arguments(annotation) or (Any, Any)
    return {
        checked(f"A key of {name}", key, key_type): checked(f"{name}[{key!r}]", item, item_type)
        for key, item in value.items()
    }


def _clean_callable(name: str, value: Any, annotation: Any) -> Any:
    if not callable(value):
        raise _WrongType
    return value


def _clean_class(name: str, value: Any, annotation: Any) -> Any:
    cls = value
    while isinstance(cls, functools.partial):
        cls = cls.func
    if not isinstance(cls, type):
        raise _WrongType
    if not issubclass(cls, _required_base(annotation)):
        raise _Refused
    return value


def _required_base(annotation: Any) -> type:
    [base] = _arguments(annotation) or [object]
    checkable = isinstance(base, type) and base is not Any and not getattr(base, "_is_protocol", False)
    return base if checkable else object


_CLEANERS: dict[Any, Callable[[str, Any, Any], Any]] = {
    **dict.fromkeys((int, float), _clean_number),
    **dict.fromkeys((bool, str, types.NoneType), _clean_exact),
    **dict.fromkeys((Sequence, tuple, list), _clean_sequence),
    **dict.fromkeys((Mapping, dict), _clean_mapping),
    Literal: _clean_literal,
    Union: _clean_union,
    Callable: _clean_callable,
    type: _clean_class,
}
_DESCRIPTIONS: dict[Any, str] = {
    int: "a whole number",
    float: "a finite number",
    bool: "True or False",
    str: "a string",
    types.NoneType: "None",
    **dict.fromkeys((Sequence, tuple, list), "a list or tuple"),
    **dict.fromkeys((Mapping, dict), "a dict"),
    Callable: "a function or class",
    type: "a class",
}


def _describe(annotation: Any) -> str:
    kind, arguments = _kind(annotation), _arguments(annotation)
    if kind is Union:
        text = " or ".join(dict.fromkeys(map(_describe, arguments)))
    elif kind is Literal:
        text = "one of " + ", ".join(map(repr, arguments))
    elif kind is tuple and arguments and arguments[-1] is not ...:
        text = f"a list or tuple of {len(arguments)} values"
    elif kind is type and _required_base(annotation) is not object:
        text = f"a subclass of {_required_base(annotation).__name__}"
    else:
        text = _DESCRIPTIONS.get(kind) or f"a {getattr(kind, '__name__', kind)}"
    return " ".join([text, *map(str, _ranges(annotation))])


def _hint(value: Any, annotation: Any) -> str:
    """Returns a sentence on how to write what was probably meant, or an empty string."""
    kind = _kind(annotation)
    if kind is Union:
        return next(filter(None, (_hint(value, member) for member in _arguments(annotation))), "")
    if kind in (Sequence, tuple, list) and _fits([value], annotation):
        item = f"@{value.__name__}" if inspect.isclass(value) or inspect.isfunction(value) else repr(value)
        return f" For a single item write ({item},) with the comma, or [{item}]."
    if kind is bool and isinstance(value, int) and value in (0, 1):
        return f" Write {bool(value)}."
    if not isinstance(value, str):
        return ""
    if kind is Literal:
        return nearest(value, [choice for choice in _arguments(annotation) if isinstance(choice, str)])
    if kind in (Callable, type):
        return f" Drop the quotes: write @{value.lstrip('@')} in gin syntax, or the object itself in Python."
    is_meant_bare = re.fullmatch(r"True|False|None|[%@].*|[-+.]*\d.*", value)
    return f" Write {value}, without quotes." if is_meant_bare else ""


def _fits(value: Any, annotation: Any) -> bool:
    try:
        _clean("", value, annotation)
    except (_Refused, ConfError):
        return False
    return True
