import os

import gin
import pytest
from config.toys import Kitchen, Oven, bake
from internal.config import load_conf

from alf_async import get_config_value
from alf_async.config import declare_scope, texts
from alf_async.config.api import where


def test_includes_resolve_against_the_including_file(write, tmp_path, monkeypatch):
    write("Kitchen.dish = 'decoy'", "base.gin")
    write("Kitchen.dish = 'pie'\nKitchen.guests = 3", "parts/base.gin")
    write("import_config('base.gin')\nconfig('Kitchen', vegan=True)", "parts/middle.py")
    write("include '../parts/middle.py'\nKitchen.guests = 4", "confs/main.gin")
    monkeypatch.chdir(tmp_path)
    assert load_conf("confs/main.gin").name == "main"
    assert Kitchen() == Kitchen(dish="pie", guests=4, vegan=True)
    assert where("Kitchen.dish") == f"{tmp_path}/parts/base.gin:1"
    assert where("Kitchen.vegan") == f"{tmp_path}/parts/middle.py:3"
    assert where("Kitchen.minutes") is None


@pytest.mark.parametrize("folder", ["package/conf", "conf"], ids=["wheel", "checkout"])
def test_shipped_confs_are_found_by_name(write, refusal, tmp_path, monkeypatch, folder):
    monkeypatch.setattr(texts, "_PACKAGE", tmp_path / "package")
    write("Kitchen.guests = 7", f"{folder}/banquet.gin")
    write("config('Kitchen', guests=8)", f"{folder}/picnic.py")
    for conf, guests in [("banquet", 7), ("picnic", 8), (write("include 'banquet.gin'"), 7)]:
        load_conf(conf)
        assert Kitchen().guests == guests
    assert "Did you mean 'banquet'? The shipped confs are: banquet, picnic." in refusal("banqet")


def test_loading_replaces_the_earlier_conf(write):
    load_conf(write("Kitchen.guests = 3"))
    load_conf(write(""))
    assert Kitchen().guests == 2


def test_macros_take_their_last_value_and_can_be_overridden(write):
    conf = write("SIZE = 1\nKitchen:\n  shelves = [%SIZE, %LATER]\nSIZE = 2e0\nLATER = %SIZE")
    load_conf(conf)
    assert repr(Kitchen().shelves) == "(2, 2)"
    load_conf(conf, ["SIZE = 5"])
    assert Kitchen().shelves == (5, 5)


def test_references_scopes_and_calls(write):
    conf = """
        Kitchen.oven_ctor = @hot/Oven
        Kitchen.extras = {'spare': @Oven()}
        hot/Oven.degrees = 300
    """
    load_conf(write(conf))
    oven = Kitchen().oven_ctor()
    assert (type(oven), oven.degrees) == (Oven, 300)
    assert Kitchen().extras["spare"].degrees == 180
    assert Kitchen().extras["spare"] is not Kitchen().extras["spare"]


def test_a_scope_that_code_enters_can_be_declared(write):
    declare_scope("sunday")
    load_conf(write("sunday/Oven.degrees = 220"))
    with gin.config_scope("sunday"):
        assert Oven().degrees == 220


def test_an_override_beats_scoped_bindings_but_not_a_scoped_override(write):
    conf = write("Kitchen.oven_ctor = @hot/Oven\nhot/Oven.degrees = 300")
    load_conf(conf, ["Oven.degrees=1", "Oven.degrees=100"])
    assert Kitchen().oven_ctor().degrees == 100
    assert where("hot/Oven.degrees") == "override 'Oven.degrees=100'"
    load_conf(conf, ["hot/Oven.degrees=250", "Oven.degrees=100"])
    assert (Kitchen().oven_ctor().degrees, Oven().degrees) == (250, 100)


def test_an_override_may_orphan_a_macro_or_scope(write):
    conf = write("N = 3\nKitchen.guests = %N\nKitchen.oven_ctor = @hot/Oven\nhot/Oven.degrees = 300")
    load_conf(conf, ["Kitchen.guests=9", "Kitchen.oven_ctor=None"])
    assert Kitchen() == Kitchen(guests=9, oven_ctor=None)


def test_an_override_wins_throughout_a_python_conf(write):
    conf = """
        import gin
        pre_config({"Kitchen.guests": 3})
        alf.config("Kitchen", guests=4)
        alf.config("Kitchen", minutes=10 * get_config_value("Kitchen.guests"))
        @configurable
        def topping(name="ham"):
            return name
        alf.config("bake", dough=topping())
        gin.bind_parameter("Kitchen.guests", 5)
    """
    load_conf(
        write(conf, "main.py"), ["Kitchen.guests=6", "topping.name='kale'", "Kitchen.oven_ctor=@topping"]
    )
    assert (Kitchen().guests, Kitchen().minutes, bake()[0]) == (6, 60, "kale")
    assert Kitchen().oven_ctor() == "kale"


def test_the_first_pre_config_or_immutable_setting_wins(write):
    base = """
        pre_config({"Kitchen.guests": 4})
        @configurable
        def scale(by: int = 1):
            return by
        config("Kitchen", guests=5, dish="stew")
        MINUTES = scale()
    """
    main = """
        pre_config({"Kitchen.guests": 3, "scale.by": 7})
        config("Kitchen", dish="pie", mutable=False)
        config("Kitchen", minutes=import_config("base.py").MINUTES)
    """
    write(base, "base.py")
    load_conf(write(main, "main.py"))
    assert Kitchen() == Kitchen(guests=3, dish="pie", minutes=7)


def test_a_python_conf_runs_once_however_often_it_is_imported(write):
    write("config('Kitchen', guests=get_config_value('Kitchen.guests') + 1)", "base.py")
    load_conf(write("assert import_config('base.py') is import_config('./base.py')", "main.py"))
    assert Kitchen().guests == 3


def test_get_config_value_gives_defaults_and_macros(write):
    write("N = 3", "base.gin")
    load_conf(write("import_config('base.gin')\nconfig('Kitchen', guests=get_config_value('%N'))", "main.py"))
    assert [get_config_value(f"Kitchen.{name}") for name in ("guests", "dish", "extras")] == [3, "soup", {}]


def test_a_gin_conf_imports_modules_beside_it(write):
    write("@configurable\ndef pantry(jars=1):\n    return jars", "confs/beside_pantry.py")
    conf = write("import beside_pantry\npantry.jars = 5\nKitchen.guests = @pantry()", "confs/main.gin")
    for _ in range(2):
        load_conf(conf)
        assert Kitchen().guests == 5


def test_a_conf_named_like_a_library_does_not_hide_it(write):
    load_conf(write("import colorsys\nconfig('Kitchen', dish=colorsys.__file__)", "colorsys.py"))
    assert os.path.dirname(Kitchen().dish) == os.path.dirname(os.__file__)


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode(),
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: text.encode("utf-16"),
        lambda text: f"\ufeff{text}".replace("\n", "\r\n").encode("utf-16-le"),
        lambda text: f"\ufeff{text}".encode("utf-16-be"),
        lambda text: text.encode("utf-32"),
        lambda text: text.encode("cp1252"),
        lambda text: b"# coding: cp1252\n" + text.encode(),
        lambda text: b"# coding: cp1252\n" + text.encode("cp1252"),
        lambda text: b"# joined\n" + text.encode("utf-8-sig") + b"\x1a",
    ],
)
@pytest.mark.parametrize("suffix", [".gin", ".py"])
def test_a_conf_reads_the_same_however_it_was_saved(write, save, suffix):
    setting = {".gin": "Kitchen.dish = 'crème €'", ".py": "config('Kitchen', dish='crème €')"}[suffix]
    path = write(f"# Größe\n{setting}\n", f"saved{suffix}")
    path.write_bytes(save(path.read_text(encoding="utf-8")))
    for conf in (path, write(f"include '{path.name}'")):
        load_conf(conf)
        assert Kitchen().dish == "crème €"
