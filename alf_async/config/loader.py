"""Applies conf files of both kinds, their includes and the overrides to the store."""

import contextlib
import importlib
import os
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import gin
from gin import config_parser

from alf_async.config import gin_syntax, python_files, registry
from alf_async.config.errors import MOST_INCLUDES, MOST_STATEMENTS, Budget, located, require_shallow
from alf_async.config.store import STORE, Binding, Priority
from alf_async.config.texts import ConfTexts
from alf_async.core.errors import ConfError


class Loader:
    """Loads one conf at a time, and undoes what the last one did to this process."""

    def __init__(self) -> None:
        self._kept = ConfTexts()
        self._open_files: list[str] = []  # The outermost file comes first.
        self._modules: dict[str, types.ModuleType] = {}  # Python confs, by path
        self._import_folders: list[str] = []
        self._renew_budgets()

    def _renew_budgets(self) -> None:
        self._includes = Budget(MOST_INCLUDES, "includes")
        self._statements = Budget(MOST_STATEMENTS, "statements")

    def load(self, path: str, overrides: Sequence[str], kept: ConfTexts) -> None:
        """Replace the conf in force. `kept` gains whatever had to be read from the disk."""
        if self._open_files:
            raise ConfError("A conf cannot load another in its place. Use alf.import_config to include it.")
        self._clear()
        self._kept = kept
        self._renew_budgets()
        STORE.loading = True
        try:
            with python_files.importing_from(kept):
                self._allow_imports_beside(path)
                # Overrides go first, so that a Python conf computes from their values.
                for override in overrides:
                    self._apply_override(override)
                self._apply_file(path)
            STORE.finish()
        except BaseException:
            self._clear()
            raise
        finally:
            STORE.loading = False

    @contextlib.contextmanager
    def set_aside(self) -> Iterator[None]:
        """Lets another conf be loaded inside. The one in force then comes back without being run again."""
        loader, store, path = dict(vars(self)), dict(vars(STORE)), list(sys.path)
        modules = {name: sys.modules[name] for name in self._module_names() if name in sys.modules}
        with registry.restoring():
            try:
                yield
            finally:
                self._clear()
                vars(self).update(loader)
                vars(STORE).update(store)
                sys.path[:] = path
                for name, module in modules.items():
                    python_files.restore_module(name, module)

    def include(self, written: str, including: str) -> types.ModuleType:
        """Applies the file that the conf `including` names, and returns its module.

        The module of a .gin file is empty.
        """
        path = self._kept.included_path(written, including)
        if path in self._open_files:
            cycle = " -> ".join([*self._open_files[self._open_files.index(path) :], path])
            raise ConfError(f"These confs include each other in a cycle: {cycle}. Remove one include.")
        require_shallow(len(self._open_files), "Includes")
        self._includes.spend(bool(self._open_files))
        module = self._apply_file(path)
        if not STORE.loading and not self._open_files:
            STORE.finish()
        return module

    def keep_importing_modules(self, frame: types.FrameType | None) -> None:
        """Treat the modules whose import led to a binding in `frame` as part of the conf.

        Python runs a module only once, so loading the conf again would otherwise lose that binding.
        """
        while STORE.loading and frame and frame.f_code is not Loader.load.__code__:
            path = frame.f_code.co_filename
            is_import = frame.f_code.co_name == "<module>" and path not in self._modules
            if is_import and (path in self._kept.texts or os.path.isfile(path)):
                self._kept.text(path)
                self._kept.modules[frame.f_globals["__name__"]] = path
            frame = frame.f_back

    def _module_names(self) -> list[str]:
        return [*(module.__name__ for module in self._modules.values()), *self._kept.modules]

    def _clear(self) -> None:
        gin.clear_config()
        STORE.reset()
        for name in self._module_names():
            python_files.forget_module(name)
        sys.path[:] = [folder for folder in sys.path if folder not in self._import_folders]
        self._kept, self._modules, self._import_folders = ConfTexts(), {}, []

    def _allow_imports_beside(self, path: str) -> None:
        folder = os.path.dirname(path)
        if folder and folder not in sys.path:
            # The folder goes last, so that a conf called mujoco.py or queue.py hides no library.
            sys.path.append(folder)
            self._import_folders.append(folder)
        importlib.invalidate_caches()

    def _apply_file(self, path: str) -> types.ModuleType:
        if path in self._modules:
            return self._modules[path]
        text = self._kept.text(path)
        self._allow_imports_beside(path)
        self._open_files.append(path)
        try:
            if path.lower().endswith(".py"):
                module = self._modules[path] = python_files.new_module(path)
                with python_files.explained(f"{path}:1", self._kept.texts):
                    python_files.run(module, path, text)
                return module
            self._apply_gin(text, lambda line: f"{path}:{line}", Priority.NORMAL)
            return types.ModuleType(Path(path).stem)
        finally:
            self._open_files.pop()

    def _apply_override(self, override: str) -> None:
        self._apply_gin(override.strip(), lambda line: f"override {override!r}", Priority.OVERRIDE)

    def _apply_gin(self, text: str, origin_of: Callable[[int], str], priority: Priority) -> None:
        is_override = priority is Priority.OVERRIDE
        for statement in gin_syntax.parse(text, origin_of, in_shell=is_override):
            origin = origin_of(statement.location.line_num)
            with located(origin):
                self._statements.spend()
                if isinstance(statement, config_parser.BindingStatement):
                    _bind(statement, origin, priority)
                elif isinstance(statement, config_parser.ImportStatement):
                    self._import(statement.module, origin)
                elif isinstance(statement, config_parser.IncludeStatement):
                    if is_override:
                        raise ConfError("An override cannot include a file. Put the include in the conf.")
                    self.include(statement.filename, self._open_files[-1])
                elif not is_override:
                    registry.find(statement.selector)  # The statement is the heading of a block.

    def _import(self, module: str, origin: str) -> None:
        if module.startswith("__gin__"):
            raise ConfError(
                "Dynamic registration is not supported. Remove this line and use @alf.configurable."
            )
        with python_files.explained(origin, self._kept.texts):
            importlib.import_module(module)


def _bind(statement: config_parser.BindingStatement, origin: str, priority: Priority) -> None:
    name = f"{statement.scope}/{statement.selector}.{statement.arg_name}".strip("/.")
    binding = Binding(name, statement.value, origin, priority)
    if not statement.arg_name:
        STORE.define_macro(binding)
    elif priority is Priority.OVERRIDE:
        STORE.bind_ahead(binding)
    else:
        STORE.bind(binding)


LOADER = Loader()
