"""Writes the docs' tables of options and settings from their declarations. `make docs` runs it.

A page asks for a table with a comment such as `<!-- conf: TheRun Unrolling -->`, which names its groups.
`conf` lists them by a conf's names, and `api` by AsyncUnroller's.
"""

import ast
import dataclasses
import inspect
import itertools
import re
from pathlib import Path

from alf_async.config import environment, trainer_config
from alf_async.unroll import options

_TABLE = re.compile(r"^(<!-- (conf|api): ([\w ]+) -->\n)(?:\n?\|.*\n)*", re.MULTILINE)


def table_rows(group_name: str, kind: str) -> list[str]:
    module = next(each for each in (options, trainer_config, environment) if group_name in vars(each))
    group = getattr(module, group_name)
    defaults = {field.name: field.default for field in dataclasses.fields(group)}
    [declaration] = ast.parse(inspect.getsource(group)).body
    rows = []
    for field, docstring in itertools.pairwise(declaration.body):
        if isinstance(field, ast.AnnAssign):
            name = field.target.id
            shown = (
                options.CONF_NAMES[name].partition(".")[2] if (kind, module) == ("conf", options) else name
            )
            meaning = " ".join(docstring.value.value.split())
            rows.append(f"| `{shown}` | `{defaults[name]!r}` | {meaning} |\n")
    return rows


def with_tables(page: str) -> str:
    def table(found: re.Match[str]) -> str:
        rows = [row for group in found[3].split() for row in table_rows(group, found[2])]
        return "".join([found[1], "\n| Name | Default | Meaning |\n|---|---|---|\n", *rows])

    return _TABLE.sub(table, page)


if __name__ == "__main__":
    for path in Path(__file__).parent.glob("*.md"):
        path.write_text(with_tables(path.read_text()))
