"""The functions that a Python conf calls to set and read parameters, and to include other confs."""

import os
import sys
import types
from collections.abc import Mapping
from typing import Any

import gin

from alf_async.config import registry
from alf_async.config.errors import located
from alf_async.config.gin_syntax import supplied
from alf_async.config.loader import LOADER
from alf_async.config.store import STORE, Binding, Priority, look_up
from alf_async.core.errors import ConfError


def config(
    prefix_or_dict: str | Mapping[str, Any],
    /,
    *,
    mutable: bool = True,
    raise_if_used: bool = True,
    **kwargs: Any,
) -> None:
    """Set parameters, as `config("TrainerConfig", x=1)` or `config({"TrainerConfig.x": 1})`.

    With `mutable=False`, later settings of these parameters are ignored, though not overrides.
    Setting a parameter that a call earlier in the conf has already taken is an error, unless
    `raise_if_used` is False.
    """
    origin = _calling_line()
    with located(origin):
        if isinstance(prefix_or_dict, str):
            registry.find(prefix_or_dict.rpartition("/")[2])
            settings = {f"{prefix_or_dict}.{parameter}": value for parameter, value in kwargs.items()}
        elif kwargs or not _is_settings(prefix_or_dict):
            raise ConfError('Write alf.config("Name", parameter=1) or alf.config({"Name.parameter": 1}).')
        else:
            settings = dict(prefix_or_dict)
        for name, value in settings.items():
            key, _ = look_up(name)
            if raise_if_used and STORE.was_supplied(key):
                raise ConfError(
                    f"{name} is set after a call has used its value. Move this line above that call,"
                    " or pass raise_if_used=False."
                )
            STORE.bind(Binding(name, value, origin, Priority.NORMAL if mutable else Priority.FIXED))


def pre_config(settings: Mapping[str, Any]) -> None:
    """Fix parameters ahead of the confs that would set them, even before their configurables exist.

    The first `pre_config` of a parameter wins, and only an override beats it.
    """
    origin = _calling_line()
    with located(origin):
        if not _is_settings(settings):
            raise ConfError('Write alf.pre_config({"Name.parameter": 1}).')
    for name, value in settings.items():
        STORE.bind_ahead(Binding(name, value, origin, Priority.FIXED))


def import_config(path: str | os.PathLike[str]) -> types.ModuleType:
    """Apply another conf, found from the calling file or among the shipped ones, and return its module."""
    with located(_calling_line()):
        return LOADER.include(os.fspath(path), os.path.abspath(_calling_frame().f_code.co_filename))


def get_config_value(name: str) -> Any:
    """Returns the bound or default value that `"Configurable.parameter"` has by now, or a `"%MACRO"`'s."""
    if name.startswith("%"):
        return supplied(STORE.macro_value(name[1:]))
    key, entry = look_up(name)
    for selector in entry.lineage:
        STORE.settle((selector, key.parameter))
        bound = gin.get_bindings(f"{key.scope}/{selector}".lstrip("/"), resolve_references=False)
        value = bound.get(key.parameter, registry.REQUIRED)
        if value is not registry.REQUIRED:
            return supplied(value)
    parameter = entry.parameters.get(key.parameter)
    if parameter is None or parameter.default is registry.REQUIRED:
        raise ConfError(f"{name} has no default and has not been set. Set it before reading it.")
    return (
        parameter.default.build()
        if isinstance(parameter.default, registry.DefaultFactory)
        else parameter.default
    )


def where(name: str) -> str | None:
    """Returns the `file:line` or override that set `"Configurable.parameter"`, or None if nothing did."""
    try:
        key, _ = look_up(name)
    except ConfError:
        return None
    return STORE.origin(key)


def declare_scope(name: str) -> None:
    """Allow bindings in a scope that code enters with `gin.config_scope`, which loading cannot see."""
    STORE.declared_scopes.update(name.split("/"))


def _is_settings(settings: object) -> bool:
    return isinstance(settings, Mapping) and all(isinstance(name, str) for name in settings)


def _calling_frame() -> types.FrameType:
    """Returns the nearest frame outside this API, which is that of the conf or program that called it."""
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__") in (__name__, __package__):
        frame = frame.f_back
    return frame


def _calling_line() -> str:
    """Returns the caller's `file:line`, and makes the modules whose import led here part of the conf."""
    frame = _calling_frame()
    LOADER.keep_importing_modules(frame)
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"
