"""The configurables that gin knows, looked up by name, and the parameters that each one takes.

gin offers no way to list, replace or remove configurables and bindings, so this file alone uses its tables.
"""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

from gin import config as gin_config

from alf_async.core import validation
from alf_async.core.errors import ConfError
from alf_async.core.validation import evaluated, field_annotations, nearest

REQUIRED = gin_config.REQUIRED
NAMED_KINDS = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


@dataclasses.dataclass(frozen=True)
class Parameter:
    annotation: Any
    default: Any  # It is REQUIRED when the parameter has no default.


@dataclasses.dataclass(frozen=True)
class Entry:
    """One configurable, with the parameters that a conf may set."""

    selector: str  # the full name, module included
    target: Callable[..., Any]
    allowed: tuple[str, ...] = ()  # If it is empty, every parameter is allowed.
    denied: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return self.selector.rpartition(".")[2]

    @property
    def lineage(self) -> list[str]:
        """Lists its selector, and then those of the bases whose bindings fill in what its own leave out."""
        bases = _constructor_chain(self.target)[1:] if inspect.isclass(self.target) else []
        return [self.selector, *(gin_config._INVERSE_REGISTRY[base].selector for base in bases)]

    @functools.cached_property
    def parameters(self) -> dict[str, Parameter]:
        return {
            name: parameter
            for name, parameter in parameters_of(self.target).items()
            if name not in self.denied and (name in self.allowed or not self.allowed)
        }

    def annotation(self, parameter: str) -> Any:
        """Returns the annotation of a parameter that a conf may set. Any other name raises ConfError."""
        if parameter in self.parameters:
            return self.parameters[parameter].annotation
        if _takes_any_keyword(self.target) and not self.allowed and parameter not in self.denied:
            return Any
        others = [other for other in entries() if other.selector != self.selector]
        owners = [f"{other.name}.{parameter}" for other in others if parameter in other.parameters]
        fix = nearest(parameter, self.parameters)
        if owners:
            fix += f" There is {' and '.join(owners)}."
        fix = fix or f" It has: {', '.join(self.parameters) or 'none'}."
        raise ConfError(f"{self.name} has no parameter {parameter!r}.{fix}")


def register(selector: str, wrapper: Callable[..., Any], wrapped: Callable[..., Any]) -> None:
    """Make `wrapper` what gin hands out for `selector`, in place of any earlier definition."""
    module, _, name = selector.rpartition(".")
    record = gin_config.Configurable(wrapper, wrapped, name, module, None, None, None, selector)
    gin_config._REGISTRY[selector] = gin_config._INVERSE_REGISTRY[wrapped] = record


def forget_module(module: str) -> None:
    """Drop the configurables that a module defined."""
    for selector, record in list(gin_config._REGISTRY.items()):
        if getattr(record.wrapped, "__module__", None) == module:
            gin_config._REGISTRY.pop(selector)
            gin_config._INVERSE_REGISTRY.pop(record.wrapped, None)


@contextlib.contextmanager
def restoring() -> Iterator[None]:
    """Puts the configurables and bindings that existed on entry back on exit."""
    records, bound = dict(gin_config._REGISTRY.items()), dict(gin_config._CONFIG)
    try:
        yield
    finally:
        for selector, record in records.items():
            gin_config._REGISTRY[selector] = gin_config._INVERSE_REGISTRY[record.wrapped] = record
        gin_config._CONFIG.update(bound)


def is_registered(selector: str) -> bool:
    return selector in gin_config._REGISTRY


def entries() -> list[Entry]:
    """Lists every configurable but gin's own."""
    return [_entry(record) for _, record in gin_config._REGISTRY.items() if record.module != "gin"]


def find(name: str) -> Entry:
    """Returns the configurable called `name`, which may start with any tail of its module's name."""
    selectors = gin_config._REGISTRY.matching_selectors(name)
    if len(selectors) > 1:
        raise ConfError(f"{name!r} is ambiguous. Write one of: {', '.join(sorted(selectors))}.")
    if not selectors:
        fix = nearest(name.rpartition(".")[2], [entry.name for entry in entries()])
        fix = fix or " If it is your own, decorate it with @alf.configurable and import its module first."
        raise ConfError(f"There is no configurable named {name!r}.{fix}")
    record = gin_config._REGISTRY[selectors[0]]
    if dataclasses.is_dataclass(record.wrapped) and not _receives_bindings(record):
        raise ConfError(f"{name} would ignore its settings. Put its @configurable above its @dataclass.")
    return _entry(record)


def constants() -> dict[str, Any]:
    """Returns what `gin.constant` has defined, by full name."""
    return dict(gin_config._CONSTANTS.items())


def scopes_binding(selector: str, parameter: str) -> list[str]:
    """Lists the scopes in which a parameter is bound. The empty scope is the one around all others."""
    return [key[0] for key, bound in gin_config._CONFIG.items() if key[1] == selector and parameter in bound]


def bindings() -> dict[tuple[str, str, str], Any]:
    """Returns every bound value, by its scope, selector and parameter."""
    return {(*key, name): value for key, bound in gin_config._CONFIG.items() for name, value in bound.items()}


def unbind(scope: str, selector: str, parameter: str) -> None:
    del gin_config._CONFIG[scope, selector][parameter]


def parameters_of(target: Callable[..., Any]) -> dict[str, Parameter]:
    """Returns the parameters that can be given by name, with those of bases that get the `**kwargs`."""
    if not inspect.isclass(target):
        return _named_parameters(target)
    parameters: dict[str, Parameter] = {}
    for cls in reversed(_constructor_chain(target)):
        own = _named_parameters(constructor(cls), skip=1)
        if dataclasses.is_dataclass(cls):
            # A generated __init__ knows neither its fields' modules nor their default factories.
            annotations = field_annotations(cls)
            for field in dataclasses.fields(cls):
                if field.name in own:
                    factory = field.default_factory
                    default = (
                        own[field.name].default if factory is dataclasses.MISSING else DefaultFactory(factory)
                    )
                    own[field.name] = Parameter(annotations[field.name], default)
        parameters |= own
    return parameters


@dataclasses.dataclass(frozen=True)
class DefaultFactory:
    """The default of a dataclass field that is built on demand."""

    build: Callable[[], Any]


def constructor(cls: type) -> Any:
    """Returns the method that receives the arguments of `cls(...)`."""
    for base in cls.__mro__:
        for name in ("__init__", "__new__"):
            if name in vars(base):
                return getattr(base, name)
    raise AssertionError("object defines __init__")


def _entry(record: Any) -> Entry:
    return Entry(record.selector, record.wrapped, tuple(record.allowlist or ()), tuple(record.denylist or ()))


def _receives_bindings(record: Any) -> bool:
    """Tells whether a dataclass still has the constructor that `@configurable` wrapped."""
    is_changed_in_place = record.wrapper is record.wrapped
    # A generated __init__ has this name until a wrapper takes its place.
    return not is_changed_in_place or constructor(record.wrapped).__code__.co_name != "__init__"


def _named_parameters(function: Callable[..., Any], skip: int = 0) -> dict[str, Parameter]:
    namespace = getattr(inspect.unwrap(function), "__globals__", {})
    return {
        parameter.name: Parameter(
            evaluated(parameter.annotation, namespace),
            REQUIRED if parameter.default is parameter.empty else parameter.default,
        )
        for parameter in _signature(function)[skip:]
        if parameter.kind in NAMED_KINDS
    }


def _signature(function: Callable[..., Any]) -> list[inspect.Parameter]:
    if function is object.__init__:
        return []
    try:
        return list(validation.signature(function).parameters.values())
    except ValueError:  # Functions written in C may have none.
        return [inspect.Parameter("kwargs", inspect.Parameter.VAR_KEYWORD)]


def _has_kwargs(function: Callable[..., Any]) -> bool:
    return any(parameter.kind is parameter.VAR_KEYWORD for parameter in _signature(function))


def _constructor_chain(cls: type) -> list[type]:
    """Lists `cls`, and then each configurable base whose constructor it inherits or passes `**kwargs` to."""
    chain = [cls]
    for base in cls.__mro__[1:]:
        own = constructor(chain[-1])
        is_inherited = inspect.unwrap(own) is inspect.unwrap(constructor(base))
        if base in gin_config._INVERSE_REGISTRY and (is_inherited or _has_kwargs(own)):
            chain.append(base)
    return chain


def _takes_any_keyword(target: Callable[..., Any]) -> bool:
    return _has_kwargs(constructor(_constructor_chain(target)[-1]) if inspect.isclass(target) else target)
