"""The docs name all that exists, and link only to what does."""

import dataclasses
import re
from pathlib import Path

import pytest
from fakes import Plant

from alf_async.config.environment import EnvironmentConfig
from alf_async.config.trainer_config import TrainerConfig
from alf_async.core.layout import Layout
from alf_async.unroll.tick import State
from docs.option_tables import with_tables

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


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
    assert names_in_tables((ROOT / "docs/conf_names.md").read_text()) == settings


@pytest.mark.parametrize("name", ["api.md", "conf_names.md"])
def test_the_tables_of_options_are_up_to_date(name):
    page = (ROOT / "docs" / name).read_text()
    assert with_tables(page) == page, "Run `make docs`."
    assert with_tables(page.replace("`10.0`", "`11.0`")) == page


def test_every_column_is_documented():
    layout = Layout(Plant.observation_space, Plant.action_space)
    table = (ROOT / "docs/storage.md").read_text().split("### Columns")[1]
    assert names_in_tables(table) == {*layout.dtype.names, *layout.specs}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r'(?:\]\(|src=")(?!https?:)([^)#"]*)#?([^)"]*)', page.read_text()):
        target = page.parent / name if name else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]


def test_the_architecture_names_real_files_and_draws_every_state():
    page = (ROOT / "docs/architecture.md").read_text()
    for name in re.findall(r"`([\w/]+\.py)`", page):
        assert (ROOT / "alf_async" / name).exists() or (ROOT / name).exists(), name
    assert set(re.findall(r"--> ([A-Z]+)", page)) == {state.name for state in State}


def test_the_readmes_code_runs(runs):
    [code] = re.findall(r"```python\n(.*?)```", PAGES[0].read_text(), re.DOTALL)
    assert "of 100 Hz" in runs.script(code).finish().output
