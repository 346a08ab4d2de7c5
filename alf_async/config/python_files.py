"""Runs Python confs from their text, as modules that can be pickled and run again."""

import ast
import builtins
import contextlib
import importlib.abc
import importlib.machinery
import importlib.util
import linecache
import re
import sys
import traceback
import types
import warnings
from collections.abc import Container, Iterator
from pathlib import Path
from typing import Any

import cloudpickle

from alf_async.config import registry
from alf_async.config.errors import LocatedError
from alf_async.config.texts import ConfTexts
from alf_async.core.errors import AlfError
from alf_async.core.spaces import FROM_GYM
from alf_async.core.validation import nearest
from alf_async.unroll.process.output import NoInput


def new_module(path: str) -> types.ModuleType:
    """Makes an empty module for a conf. Every process that loads the conf gives it the same name."""
    name = "alf_conf_" + re.sub(r"\W", "_", Path(path).stem, flags=re.ASCII)
    while name in sys.modules:
        name += "_"
    module = sys.modules[name] = types.ModuleType(name)
    module.__file__ = path
    cloudpickle.register_pickle_by_value(module)  # No other process could import it.
    return module


def forget_module(name: str) -> None:
    """Removes a module and its configurables from this process, so that it can be run again."""
    registry.forget_module(name)
    module = sys.modules.pop(name, None)
    package, _, attribute = name.rpartition(".")
    # `from package import module` would find the old one here and import nothing.
    if module is not None and getattr(sys.modules.get(package), attribute, None) is module:
        delattr(sys.modules[package], attribute)


def restore_module(name: str, module: types.ModuleType) -> None:
    sys.modules[name] = module
    package, _, attribute = name.rpartition(".")
    if package in sys.modules:
        setattr(sys.modules[package], attribute, module)


def run(module: types.ModuleType, path: str, text: str) -> None:
    with warnings.catch_warnings():
        # Loading a conf again repeats its gymnasium.register calls.
        warnings.filterwarnings("ignore", message=".*Overriding environment")
        exec(_compiled(path, text), vars(module))
    _refuse_gin_style_settings(module, path, text)


@contextlib.contextmanager
def explained(origin: str, conf_paths: Container[str]) -> Iterator[None]:
    """Turn whatever the user's code raises into a one-line error at the last conf line that ran."""
    try:
        yield
    except LocatedError:
        raise
    except (Exception, SystemExit, NoInput) as error:
        frames = list(traceback.walk_tb(error.__traceback__))
        places = [(frame.f_code.co_filename, line) for frame, line in frames]
        if isinstance(error, SyntaxError) and error.filename:
            places.append((error.filename, error.lineno or 1))
        in_confs = [f"{path}:{line}" for path, line in places if path in conf_paths]
        message = f"{in_confs[-1] if in_confs else origin}: {_describe(error, frames[-1][0])}"
        path, line = places[-1]
        if path not in conf_paths and not path.startswith("<") and not isinstance(error, AlfError):
            message += f"\n    Raised at {path}:{line}"
        raise LocatedError(message) from error


@contextlib.contextmanager
def importing_from(kept: ConfTexts) -> Iterator[None]:
    """Inside, `import` takes a module that made bindings from its kept text, and not from the disk."""
    finder = _KeptModules(kept)
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        sys.meta_path.remove(finder)


class _KeptModules(importlib.abc.MetaPathFinder):
    def __init__(self, kept: ConfTexts) -> None:
        self._kept = kept

    def find_spec(self, name: str, path: Any, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        if (file := self._kept.modules.get(name)) is None:
            return None
        loader = _TextLoader(name, file, self._kept.text(file))
        return importlib.util.spec_from_file_location(name, file, loader=loader)


class _TextLoader(importlib.machinery.SourceFileLoader):
    def __init__(self, name: str, path: str, text: str) -> None:
        super().__init__(name, path)
        self._text = text

    def get_code(self, fullname: str) -> types.CodeType:
        return _compiled(self.path, self._text)


def _compiled(path: str, text: str) -> types.CodeType:
    # Tracebacks then quote the text that ran, whatever has become of the file.
    linecache.cache[path] = (len(text), None, [line + "\n" for line in text.split("\n")], path)
    return compile(text, path, "exec", dont_inherit=True)


def _describe(error: BaseException, frame: types.FrameType) -> str:
    """Returns one line about an error in a conf's code, with a fix where the mistake is a common one."""
    if isinstance(error, AlfError):
        return str(error)
    if isinstance(error, SyntaxError):
        return f"{type(error).__name__}: {error.msg}."
    fix = ""
    if isinstance(error, NameError) and error.name == "alf":
        fix = " Start the conf with: import alf_async as alf"
    elif isinstance(error, NameError) and error.name:
        fix = nearest(error.name, [*vars(builtins), *frame.f_globals, *frame.f_locals])
    elif isinstance(error, ModuleNotFoundError) and error.name == "alf":
        fix = " This conf is written for ALF. Write `import alf_async as alf`, and see "
        fix += "docs/reference/coming_from_alf.md."
    elif isinstance(error, ModuleNotFoundError) and error.name == "gym":
        fix = f" That is the old `gym` package. {FROM_GYM}"
    elif isinstance(error, SystemExit) and frame.f_globals.get("__name__") in ("argparse", "optparse"):
        fix = " It needs flags from the command line, and gets none here. Pass the values as arguments."
    elif isinstance(error, ModuleNotFoundError):
        fix = " Install it, or put it beside the conf."
    return f"{type(error).__name__}: {error}{'.' if fix else ''}{fix}"


def _refuse_gin_style_settings(module: types.ModuleType, path: str, text: str) -> None:
    """Refuses `Name.parameter = 1`, which is valid Python too, but would set nothing."""
    entries = {entry.name: entry for entry in registry.entries()}
    for statement in ast.parse(text).body:
        match statement:
            case ast.Assign(targets=[ast.Attribute(value=ast.Name(id=name), attr=parameter)]):
                is_configurable = name in entries and callable(getattr(module, name, None))
                if is_configurable and parameter in entries[name].parameters:
                    raise LocatedError(
                        f"{path}:{statement.lineno}: In a Python conf, assigning to {name}.{parameter}"
                        f" sets nothing. Write alf.config({name!r}, {parameter}=...)."
                    )
