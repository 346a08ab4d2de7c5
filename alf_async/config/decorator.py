"""The decorators that give a conf something to set: arguments, and the options of the unroller."""

import dataclasses
import functools
import inspect
import re
from collections.abc import Callable
from typing import Any, TypeVar, overload

import gin

from alf_async.config import registry
from alf_async.config.errors import located
from alf_async.config.gin_syntax import supplied
from alf_async.config.store import STORE, Key
from alf_async.core import validation
from alf_async.core.errors import ConfError
from alf_async.core.validation import checked
from alf_async.unroll.options import CONF_NAMES, UnrollOptions

Target = TypeVar("Target", bound=Callable[..., Any])
Class = TypeVar("Class", bound=type)


@overload
def configurable(name_or_target: Target, /) -> Target: ...
@overload
def configurable(name_or_target: str | None = None, /) -> Callable[[Target], Target]: ...
def configurable(name_or_target: Any = None, /) -> Any:
    """Let confs set the parameters of a function or class, under its own name or the one given.

    An argument that the caller passes beats the conf, and the conf beats the default.
    On a dataclass, this decorator goes above `@dataclass`.
    """
    if callable(name_or_target):
        return _make_configurable(name_or_target, name_or_target.__name__)
    return lambda target: _make_configurable(target, name_or_target or target.__name__)


def _make_configurable(target: Any, name: str) -> Any:
    if not re.fullmatch(r"[A-Za-z_]\w*(\.[A-Za-z_]\w*)*", name):
        raise ConfError(f"{name!r} cannot name a configurable. Give one, as in configurable('my_name').")
    module = re.sub(r"[^\w.]|\b(?=\d)", "_", target.__module__, flags=re.ASCII)
    supplier = _Supplier(f"{module}.{name}", target)
    wrapper = target
    if not inspect.isclass(target):
        wrapper = _with_supplier(target, supplier)
    elif (construct := registry.constructor(target)) is not object.__init__:
        method = _with_supplier(construct, supplier)
        is_new = construct.__name__ == "__new__"
        setattr(target, "__new__" if is_new else "__init__", staticmethod(method) if is_new else method)
    registry.register(supplier.selector, wrapper, target)
    return wrapper


def _with_supplier(function: Callable[..., Any], supplier: "_Supplier") -> Any:
    """Wraps `function` so that `supplier` fills in the arguments that a caller leaves out.

    gin's own wrapper would replace the exceptions that pass through it, and it cannot be pickled.
    """
    parameters = list(validation.signature(function).parameters.values())
    positional = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    required = [
        p.name
        for p in parameters
        if p.kind in registry.NAMED_KINDS and (p.default is p.empty or p.default is registry.REQUIRED)
    ]
    if hasattr(function, "__wrapped__"):
        required = []  # The inner wrapper, such as a configurable base's, may supply them.

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        given = {*positional[: len(args)], *kwargs}
        return function(*args, **supplier.arguments(given, required), **kwargs)

    return call


class _Supplier:
    """Fetches one configurable's arguments from the store.

    A configurable defined in a conf is pickled by value. Its bindings travel along in here, so that
    it behaves the same in a process that has loaded no conf.
    """

    def __init__(self, selector: str, target: Callable[..., Any]) -> None:
        self.selector = selector
        self._target = target
        self._carried: dict[str, Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {"selector": self.selector, "_target": self._target, "_carried": self._bindings()}

    def arguments(self, given: set[str], required: list[str]) -> dict[str, Any]:
        """Returns the bound values of the parameters that the caller left out."""
        for parameter in self._parameters.keys() - given:
            STORE.note_supplied(self.selector, parameter)
        bound = {name: value for name, value in self._bindings().items() if name not in given}
        missing = [self._full_name(name) for name in required if name not in given and name not in bound]
        if missing:
            raise ConfError(f"No value for {', '.join(missing)}. Set it in the conf, or pass it.")
        return {name: self._checked(name, supplied(value)) for name, value in bound.items()}

    @functools.cached_property
    def _parameters(self) -> dict[str, registry.Parameter]:
        return registry.parameters_of(self._target)

    def _bindings(self) -> dict[str, Any]:
        if not registry.is_registered(self.selector):
            return self._carried
        STORE.settle()
        return gin.get_bindings(self.selector, resolve_references=False)

    def _checked(self, parameter: str, value: Any) -> Any:
        # Loading checked all other values, but the result of an `@name()` is first seen here.
        if parameter not in self._parameters:
            return value
        with located(STORE.origin(Key(gin.current_scope_str(), self.selector, parameter))):
            return checked(self._full_name(parameter), value, self._parameters[parameter].annotation)

    def _full_name(self, parameter: str) -> str:
        return f"{self.selector.rpartition('.')[2]}.{parameter}"


def with_unroll_settings(configurable_name: str) -> Callable[[Class], Class]:
    """Adds a field for each option of the unroller that CONF_NAMES gives to this configurable.

    The decorator goes below `@dataclass`.
    """

    def add_fields(cls: Class) -> Class:
        annotations = dict(cls.__annotations__)
        for field in dataclasses.fields(UnrollOptions):
            owner, _, setting = CONF_NAMES.get(field.name, "").partition(".")
            if owner == configurable_name:
                annotations[setting] = field.type
                setattr(cls, setting, field.default)
        cls.__annotations__ = annotations
        return cls

    return add_fields


def option_values(settings: object, group: Any) -> dict[str, Any]:
    """Returns what `settings` holds for a group of options, by the options' own names."""
    names = [field.name for field in dataclasses.fields(group)]
    return {name: getattr(settings, CONF_NAMES[name].partition(".")[2]) for name in names}
