import sys
import textwrap
from pathlib import Path

import pytest
from internal.config import load_conf

from alf_async import ConfError


@pytest.fixture(autouse=True)
def no_conf_left_behind(tmp_path_factory):
    yield
    empty = tmp_path_factory.getbasetemp() / "empty.gin"
    empty.touch()
    load_conf(empty)
    for name in list(sys.modules):
        if name.startswith("beside_"):
            del sys.modules[name]


@pytest.fixture
def write(tmp_path):
    """Write a conf. A Python one gains a first line of imports."""

    def write(text, name="main.gin") -> Path:
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        text = textwrap.dedent(text).lstrip("\n")
        if name.endswith(".py"):
            text = (
                "import alf_async as alf; from alf_async.config import *; from config.toys import *\n" + text
            )
        path.write_text(text, encoding="utf-8")
        return path

    return write


@pytest.fixture
def refusal():
    def refusal(path, *overrides) -> str:
        with pytest.raises(ConfError) as caught:
            load_conf(path, overrides)
        return str(caught.value)

    return refusal
