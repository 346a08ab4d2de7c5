"""Copies an env's methods, so that another process can call them and still cannot reach the plant.

Pickling a method takes its whole env along, and loading that imports the env's module. Either may open the
plant a second time. A detached copy holds only the code and the plain data that the methods mention by name.
Its classes have no constructors or destructors, and it imports only libraries that compute.
"""

import collections
import dis
import enum
import functools
import sys
import types
from collections.abc import Iterator
from typing import Any

import numpy as np

_COMPUTING = {"cmath", "collections", "copy", "itertools", "math", "numpy", "operator", "_operator", "scipy"}
_COMPUTING |= {"statistics", "typing"}
_SPECIAL_METHODS = ("__call__", "__getattr__", "__getitem__")


class LeftOut:
    """Stands for a function that might reach the plant."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        raise RuntimeError(f"it calls {self._name}")


def detach(value: Any) -> Any:
    """Returns a copy for cloudpickle. None of the copied code is run."""
    names = set(_SPECIAL_METHODS)
    while True:  # A method that is found may mention attributes of an object that was copied before it.
        copier = _Copier(frozenset(names))
        copy = copier.copy(value)
        if copier.mentioned <= names:
            return copy
        names |= copier.mentioned


class _Copier:
    """Keeps the attributes that have one of `names`, and collects the names that the kept code mentions."""

    def __init__(self, names: frozenset[str]) -> None:
        self._names, self.mentioned = names, set[str]()
        self._copies: dict[int, tuple[Any, Any]] = {}  # It holds each original too, to keep its id taken.

    def copy(self, value: Any) -> Any:
        if id(value) in self._copies:
            return self._copies[id(value)][1]
        if _is_harmless(value):
            return value
        match value:
            case str():
                return str.__str__(value)
            case int() | float():
                return value.real
            case dict():
                copy = self._note(value, {})
                copy.update({self.copy(key): self.copy(item) for key, item in list(value.items())})
                return copy
            case tuple() if fields := getattr(value, "_fields", None):
                return collections.namedtuple("Fields", fields)(*map(self.copy, value))
            case list() | tuple() | set() | frozenset():
                kind = next(each for each in (list, tuple, set, frozenset) if isinstance(value, each))
                return kind(map(self.copy, value))
            case types.FunctionType():
                return self._function(value)
            case types.MethodType():
                return types.MethodType(self.copy(value.__func__), self.copy(value.__self__))
            case staticmethod() | classmethod():
                return type(value)(self.copy(value.__func__))
            case property():
                return property(self.copy(value.fget))
            case functools.partial():
                return functools.partial(*self.copy((value.func, *value.args)), **self.copy(value.keywords))
            case type():
                return self._class(value)
            case types.BuiltinFunctionType():
                return LeftOut(value.__qualname__)
            case types.ModuleType():
                return self._fill(self._note(value, types.SimpleNamespace()), vars(value))
        return self._instance(value)

    def _note(self, original: Any, copy: Any) -> Any:
        self._copies[id(original)] = original, copy
        return copy

    def _fill(self, copy: Any, attributes: Any) -> Any:
        for name in self._names & attributes.keys():
            setattr(copy, name, self.copy(attributes[name]))
        return copy

    def _function(self, function: types.FunctionType) -> Any:
        codes = list(_codes(function.__code__))
        uses = [(each.opname, each.argval) for code in codes for each in dis.get_instructions(code)]
        used_globals = {name for kind, name in uses if kind == "LOAD_GLOBAL"}
        imports = [name for kind, name in uses if kind == "IMPORT_NAME" and not _computes(name)]
        if outside := [*imports, *used_globals & {"open"}]:
            return LeftOut(f"{function.__qualname__}, which uses {outside[0]}")
        # A string may name an attribute too, for getattr or get_wrapper_attr.
        words = {
            word for code in codes for word in (*code.co_names, *code.co_consts) if isinstance(word, str)
        }
        self.mentioned |= {word for word in words if not word.startswith("__")}

        cells = tuple(types.CellType() for _ in function.__closure__ or ())
        copy = self._note(function, types.FunctionType(function.__code__, {}, closure=cells))
        for name in used_globals & function.__globals__.keys():
            copy.__globals__[name] = self.copy(function.__globals__[name])
        for cell, original in zip(cells, function.__closure__ or (), strict=True):
            cell.cell_contents = self.copy(original.cell_contents)
        copy.__defaults__, copy.__kwdefaults__ = self.copy((function.__defaults__, function.__kwdefaults__))
        return copy

    def _class(self, kind: type) -> Any:
        own = (base for base in kind.__bases__ if base.__module__ not in ("builtins", *_COMPUTING))
        bases = tuple(map(self.copy, own))
        if id(kind) in self._copies:  # A base's method has mentioned it.
            return self.copy(kind)
        copy = self._note(kind, type(kind.__name__, bases, {}))
        members: Any = kind.__members__ if isinstance(kind, enum.EnumType) else {}
        kept = {name: each for name, each in vars(kind).items() if not _is_slot(each)}
        return self._fill(copy, {**kept, **members})

    def _instance(self, value: Any) -> Any:
        kind = self._class(type(value)) if _is_harmless(type(value)) else self.copy(type(value))
        if id(value) in self._copies:  # Its class holds it, as an Enum does.
            return self.copy(value)
        slots = {name for name in self._names if _is_slot(getattr(type(value), name, None))}
        attributes = {name: getattr(value, name) for name in slots if hasattr(value, name)}
        own = vars(value) if type(value).__dictoffset__ else {}
        return self._fill(self._note(value, kind()), {**attributes, **own})


def _is_harmless(value: Any) -> bool:
    """Tells whether `value` is plain data, or a part of a library that only computes."""
    if value is None or type(value) in (bool, int, float, complex, str, bytes, slice, range):
        return True
    if isinstance(value, np.ndarray | np.generic):
        return not value.dtype.hasobject
    if isinstance(value, types.ModuleType):
        return _computes(value.__name__)
    if isinstance(value, type) and value.__module__ == "builtins":
        return True
    if isinstance(value, np.dtype | np.ufunc):
        return True
    if not (isinstance(value, type) or _computes(type(value).__module__) or _is_function(value)):
        return False
    module, name = getattr(value, "__module__", None) or "", getattr(value, "__name__", "")
    return _computes(module) and getattr(sys.modules.get(module), name, None) is value


def _is_function(value: Any) -> bool:
    return isinstance(value, types.FunctionType | types.BuiltinFunctionType)


def _is_slot(attribute: Any) -> bool:
    return isinstance(attribute, types.MemberDescriptorType)


def _computes(module: str) -> bool:
    return module.partition(".")[0] in _COMPUTING


def _codes(code: types.CodeType) -> Iterator[types.CodeType]:
    """Yields a function's code, and that of the functions and comprehensions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _codes(constant)
