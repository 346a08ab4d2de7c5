"""`@configurable`: a function or class whose arguments a conf can supply."""

import functools
import inspect
import re
from collections.abc import Callable
from typing import Any, TypeVar, overload

import gin

from alf_async.config import registry
from alf_async.core.errors import ConfError

Target = TypeVar("Target", bound=Callable[..., Any])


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
    module = re.sub(r"[^\w.]|\b(?=\d)", "_", target.__module__)
    selector = f"{module}.{name}"
    if inspect.isclass(target):
        construct = registry.constructor(target)
        method = _with_bindings(construct, selector)
        is_new = construct.__name__ == "__new__"
        setattr(target, "__new__" if is_new else "__init__", staticmethod(method) if is_new else method)
        wrapper = target
    else:
        wrapper = _with_bindings(target, selector)
    registry.register(selector, wrapper, target)
    return wrapper


def _with_bindings(function: Callable[..., Any], selector: str) -> Any:
    """gin's own wrapper would replace the exceptions that pass through it, and it cannot be pickled."""
    positional = [
        parameter.name
        for parameter in inspect.signature(function).parameters.values()
        if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
    ]

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        given = {*positional[: len(args)], *kwargs}
        bound = {name: value for name, value in gin.get_bindings(selector).items() if name not in given}
        return function(*args, **bound, **kwargs)

    return call
