"""The docs name all that exists, link only to what does, and show confs and flags that are valid."""

import dataclasses
import inspect
import re

import pytest
from fakes import Plant
from folders import ROOT
from internal.config import EnvironmentConfig, TrainerConfig, load_conf
from internal.core import Layout
from internal.saved import IDLE
from internal.unroll import State
from manual.pages import PAGES, blocks

from alf_async import algorithms, transformers
from alf_async.config import wrappers
from alf_async.core.safeguards import COLUMNS as SAFEGUARDS
from docs.option_tables import meanings, with_tables

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def names_in_tables(text):
    return {
        name
        for cell in re.findall(r"^\|([^|]*)", text, re.MULTILINE)
        for name in re.findall(r"`(\w+)`", cell)
    }


def test_every_conf_name_is_documented():
    settings = {
        field.name for kind in (TrainerConfig, EnvironmentConfig) for field in dataclasses.fields(kind)
    }
    for_confs = (ROOT / "docs/reference/options.md").read_text().partition("## Only in")[0]
    assert names_in_tables(for_confs) == settings


def test_every_setting_of_a_built_in_part_is_explained():
    parts = [
        getattr(module, name) for module in (algorithms, transformers, wrappers) for name in module.__all__
    ]
    configurable = [part for part in parts if inspect.isclass(part) and meanings(part)]
    assert len(configurable) == 14
    manual = "".join(page.read_text() for page in PAGES)
    for part in configurable:
        settings = inspect.signature(part).parameters
        own = {name for name, each in settings.items() if each.default is not each.empty}
        assert own - meanings(algorithms).keys() == meanings(part).keys()
        assert [manual.count(f"| `{part.__name__}.{name}` | `") for name in meanings(part)] == [1] * len(
            meanings(part)
        )


@each_page
def test_the_derived_tables_are_up_to_date(page):
    text = page.read_text()
    emptied = re.sub(r"(<!-- \w+: .* -->\n)\n(\|.*\n)+", r"\1", text)
    assert with_tables(emptied) == text, "Run `make docs`."


@each_page
def test_commands_have_only_flags_that_exist(page):
    pinned = (ROOT / "tests/public_api.txt").read_text().splitlines()
    for words, _ in (command for block in blocks(page) for command in block.commands()):
        if words[0] == "-m" and words[1].startswith("alf_async."):
            flags = [word.partition("=")[0] for word in words if word.startswith("--")]
            assert {f"{words[1].removeprefix('alf_async.')} {flag}" for flag in flags} <= {*pinned}
        elif words[0].startswith(("benchmarks/", "examples/")):
            assert (ROOT / words[0]).exists()


@each_page
def test_confs_load(page, tmp_path):
    (tmp_path / "empty.gin").touch()
    try:
        for number, block in enumerate(blocks(page)):
            assert block.language, f"Name the language of this block:\n{block.text}"
            if block.language == "gin" or (block.language == "python" and "alf." in block.text):
                suffix = "gin" if block.language == "gin" else "py"
                (conf := tmp_path / (block.file_name or f"block_{number}.{suffix}")).write_text(block.text)
                load_conf(conf)
    finally:
        load_conf(tmp_path / "empty.gin")


def test_every_column_is_documented():
    layout = Layout(Plant.observation_space, Plant.action_space)
    table = (ROOT / "docs/reference/storage.md").read_text().split("### Columns")[1]
    assert names_in_tables(table) == {*layout.dtype.names, *layout.specs, IDLE, *SAFEGUARDS}


@each_page
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r'(?:\]\(|src=")(?!https?:)([^)#"]*)#?([^)"]*)', page.read_text()):
        target = page.parent / name if name else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]


def test_the_architecture_names_real_files_and_draws_every_state():
    page = (ROOT / "docs/reference/architecture.md").read_text()
    for name in re.findall(r"`([\w/]+\.py)`", page):
        assert (ROOT / "alf_async" / name).exists() or (ROOT / name).exists(), name
    assert set(re.findall(r"--> ([A-Z]+)", page)) == {state.name for state in State}


def test_the_readmes_code_runs(runs):
    [code] = re.findall(r"```python\n(.*?)```", PAGES[0].read_text(), re.DOTALL)
    assert "of 100 Hz" in runs.script(code).finish().output
