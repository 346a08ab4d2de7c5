"""What a saved conf sets, read from its text. A run may come from anyone, so none of it is executed."""

import ast
import hashlib
import pprint
import sys
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gin import config_parser

from alf_async.config import gin_syntax
from alf_async.config.conf import Conf
from alf_async.config.errors import TooLarge, value_budget
from alf_async.config.gin_syntax import Macro, map_leaves
from alf_async.core.errors import ConfError

SEED = "TrainerConfig.random_seed"


class _Code(str):
    """An expression, which is shown as it was written."""

    def __repr__(self) -> str:
        return str(self)


def read_settings(conf: Conf) -> dict[str, str]:
    """Returns each setting's value as text, in one spelling. The seed is left out.

    What cannot be read without running it becomes a digest, so that two confs that differ in it still differ.
    """
    reader = _Reader(conf)
    try:
        for path in (conf.path, *conf.kept.texts):
            reader.read_file(path)
        reader.values |= reader.fixed
        for override in conf.overrides:
            reader.read_gin(override.strip(), conf.path)
        return reader.settings()
    except (TooLarge, RecursionError, MemoryError):
        return {"other code": _digest([*conf.kept.texts.values(), *conf.overrides])}


def differing(*confs: Mapping[str, object]) -> list[str]:
    """Returns the sorted names of the settings on which these confs disagree, or that only some set."""
    names = sorted({name for conf in confs for name in conf})
    return [name for name in names if any(conf.get(name) != confs[0].get(name) for conf in confs)]


def _digest(texts: list[str]) -> str:
    return hashlib.sha256("\n".join(texts).encode(errors="replace")).hexdigest()[:8]


class _Reader:
    def __init__(self, conf: Conf) -> None:
        self._kept = conf.kept
        self.values: dict[str, Any] = {}  # of parameters, macros and a Python conf's variables
        self.fixed: dict[str, Any] = {}  # by pre_config
        self._code: list[str] = []
        self._read_paths: set[str] = set()
        self._used_macros: set[str] = set()
        self._budget = value_budget()

    def read_file(self, path: str | None) -> None:
        if path in self._read_paths or path not in self._kept.texts:
            return
        self._read_paths.add(path)
        read = self._read_python if path.lower().endswith(".py") else self.read_gin
        read(self._kept.texts[path], path)

    def _include(self, written: str, including: str) -> None:
        self.read_file(self._kept.includes.get(including, {}).get(written))

    def read_gin(self, text: str, path: str) -> None:
        try:
            statements = gin_syntax.parse(text, str)
        except ConfError:
            self._code.append(text)
            return
        for statement in statements:
            if isinstance(statement, config_parser.BindingStatement):
                name = f"{statement.scope}/{statement.selector}.{statement.arg_name}".strip("/.")
                self.values[_without_module(name)] = statement.value
            elif isinstance(statement, config_parser.IncludeStatement):
                self._include(statement.filename, path)

    def _read_python(self, text: str, path: str) -> None:
        try:
            with warnings.catch_warnings(action="ignore"):
                module = ast.parse(text)
        except (SyntaxError, ValueError):  # it may be written for a newer Python
            self._code.append(text)
            return
        for statement in module.body:
            match statement:
                case ast.Expr(ast.Constant()):  # a docstring
                    pass
                case ast.Assign([ast.Name(name)], value) if name not in self.values:
                    self.values[name] = _value(value)
                case ast.Expr(ast.Call() as call) if self._read_call(call, path):
                    pass
                case _:
                    self._code.append(ast.unparse(statement))

    def _read_call(self, call: ast.Call, path: str) -> bool:
        """Returns False unless it is a call of the conf API in which every name is spelled out."""
        function = ast.unparse(call.func).rpartition(".")[2]
        keywords = {keyword.arg: keyword.value for keyword in call.keywords}
        match function, call.args:
            case "import_config", [ast.Constant(str(written))]:
                self._include(written, path)
                return True
            case "config", [ast.Constant(str(prefix))] if None not in keywords:
                pairs = [(f"{prefix}.{name}", value) for name, value in keywords.items()]
            case "config" | "pre_config", [ast.Dict(keys, values)]:
                names = [key.value for key in keys if isinstance(key, ast.Constant)]
                if len(names) < len(keys):
                    return False
                pairs = list(zip(map(str, names), values, strict=True))
            case _:
                return False
        for name, value in pairs:
            if function == "pre_config":
                self.fixed.setdefault(_without_module(name), _value(value))
            else:
                self.values[_without_module(name)] = _value(value)
        return True

    def settings(self) -> dict[str, str]:
        texts = {
            name: pprint.pformat(self._resolved(value), width=sys.maxsize)
            for name, value in self.values.items()
        }
        # A macro is seen in the settings that use it, and the seed may have come from a variable.
        for name in [*self._used_macros, texts.pop(SEED, "")]:
            texts.pop(name, None)
        if self._code:
            texts["other code"] = _digest(self._code)
        return texts

    def _resolved(self, value: Any, expanding: tuple[str, ...] = ()) -> Any:
        def resolve(leaf: Any) -> Any:
            self._budget.spend()
            if not isinstance(leaf, Macro) or leaf.name in expanding or leaf.name not in self.values:
                return leaf
            self._used_macros.add(leaf.name)
            return self._resolved(self.values[leaf.name], (*expanding, leaf.name))

        return map_leaves(resolve, value)


def _value(node: ast.expr) -> Any:
    try:
        return ast.literal_eval(node)
    except (ValueError, TypeError):
        return _Code(ast.unparse(node))


def _without_module(name: str) -> str:
    scope, slash, rest = name.rpartition("/")
    return scope + slash + ".".join(rest.split(".")[-2:])


def conf_files(conf: Conf) -> list[tuple[str, str]]:
    """Returns the name and the text of each file, after those of the overrides."""
    overrides = [("Overrides", "\n".join(conf.overrides))] if conf.overrides else []
    return overrides + [(Path(path).name, text) for path, text in conf.kept.texts.items()]
