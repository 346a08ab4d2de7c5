"""Writes the docs' tables of options, settings and flags from the code. `make docs` runs it.

A page asks for a table with a comment, such as `<!-- options: Tuning Faults -->`. Its first word is one of
`TABLES`, and the others name what to list.
"""

import ast
import dataclasses
import inspect
import itertools
import re
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from alf_async import algorithms, networks, transformers
from alf_async.config import environment, trainer_config, wrappers
from alf_async.integrations import lerobot, ros2
from alf_async.transformers import frozen
from alf_async.unroll import options

Rows = Iterator[list[str]]  # the header first


def named(name: str) -> Any:
    modules = (options, trainer_config, environment, algorithms, networks, transformers, frozen, wrappers)
    modules += (lerobot, ros2)
    return next(getattr(module, name) for module in modules if hasattr(module, name))


def code(value: object) -> str:
    text = getattr(value, "__name__", None) or repr(value)
    return "`" + re.sub(r"(0\.\d{8})\d+", r"\1", text) + "`"  # without the noise of a float's last digits


def option_rows(groups: list[str]) -> Rows:
    """Of dataclasses, in which a docstring follows each field."""
    rows = [["In a conf", "In `AsyncUnroller`", "Default", "Meaning"]]
    for group in map(named, groups):
        defaults = {field.name: field.default for field in dataclasses.fields(group)}
        [declaration] = ast.parse(inspect.getsource(group)).body
        for field, docstring in itertools.pairwise(declaration.body):
            if isinstance(field, ast.AnnAssign):
                name = field.target.id
                names = [name, ""]
                if group.__module__ == options.__name__:
                    names = [options.CONF_NAMES.get(name, "").partition(".")[2], name]
                rows.append([*(each and f"`{each}`" for each in names), code(defaults[name])])
                rows[-1].append(docstring.value.value)
    used_columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
    return map(list, zip(*used_columns, strict=True))


def meanings(thing: Any) -> dict[str, str]:
    """From the `Args:` of its docstring."""
    section = inspect.getdoc(thing).partition("\nArgs:")[2]
    return dict(re.findall(r"^    (\w+): (.*(?:\n {8}.*)*)", section, re.MULTILINE))


def setting_rows(names: list[str]) -> Rows:
    """Of configurable classes and functions."""
    yield ["Setting", "Default", "Meaning"]
    for name in names:
        parameters = inspect.signature(named(name)).parameters
        for setting, meaning in meanings(named(name)).items():
            default = parameters[setting].default
            yield [
                f"`{name}.{setting}`",
                "Required" if default is inspect.Parameter.empty else code(default),
                meaning,
            ]


def shared_rows(names: list[str]) -> Rows:
    """The settings that several algorithms have, with the default of each."""
    yield ["Setting", *(name.removesuffix("Algorithm").upper() for name in names), "Meaning"]
    signatures = [inspect.signature(named(name)).parameters for name in names]
    for setting, meaning in meanings(algorithms).items():
        defaults = [code(each[setting].default) if setting in each else "" for each in signatures]
        yield [f"`{setting}`", *defaults, meaning]


def flag_rows(commands: list[str]) -> Rows:
    yield ["Flag", "Meaning"]
    for command in commands:
        text = subprocess.check_output([sys.executable, "-m", f"alf_async.{command}", "--help"], text=True)
        for flag, meaning in re.findall(r"^  (--\w+) +(.*)", text, re.MULTILINE):
            if not flag.startswith("--gin_"):  # other names of --conf and --conf_param
                yield [f"`{flag}`", meaning]


TABLES: dict[str, Callable[[list[str]], Rows]] = {
    "options": option_rows,
    "settings": setting_rows,
    "shared": shared_rows,
    "flags": flag_rows,
}


def with_tables(page: str) -> str:
    def table(found: re.Match[str]) -> str:
        header, *rows = TABLES[found[2]](found[3].split())
        lines = [f"| {' | '.join(' '.join(cell.split()) for cell in row)} |\n" for row in [header, *rows]]
        return "".join([found[1], "\n", lines[0], "|---" * len(header) + "|\n", *lines[1:]])

    return re.sub(rf"^(<!-- ({'|'.join(TABLES)}): ([\w ]+) -->\n)(?:\n?\|.*\n)*", table, page, flags=re.M)


if __name__ == "__main__":
    for path in Path(__file__).parent.rglob("*.md"):
        path.write_text(with_tables(path.read_text()))
