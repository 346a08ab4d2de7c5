"""docs/api.md keeps up with the public names."""

import ast
import dataclasses
import re
from pathlib import Path

import alf_async
from alf_async.unroll.options import UnrollOptions

REFERENCE = (Path(__file__).parents[2] / "docs/api.md").read_text()


def test_every_public_name_and_field_is_there():
    records = [alf_async.TimeStep, alf_async.TimingStats, alf_async.Transitions, alf_async.UnrollResult]
    names = [*alf_async.__all__, *(field for record in records for field in record._fields)]
    assert [name for name in names if not re.search(rf"`@?{name}\b", REFERENCE)] == []


def test_the_options_are_listed_with_their_defaults():
    table = REFERENCE.split("### Options\n")[1].split("\n## ")[0]
    rows = re.findall(r"^\| `(\w+)` \| `?(.+?)`? \|", table, re.MULTILINE)
    listed = {name: ast.literal_eval(default) for name, default in rows}
    defaults = {field.name: field.default for field in dataclasses.fields(UnrollOptions)}
    assert listed.items() <= defaults.items()
    assert defaults.keys() - listed == {"name", "greedy_episodes", "free_running_rows"}  # the internal ones
