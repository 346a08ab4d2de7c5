import os

import pytest
from config.toys import Kitchen
from internal.config import load_conf

from alf_async import ConfError

BAD_LINES = [
    ("Kitchn.guests = 1", "Did you mean 'Kitchen'?"),
    ("Kitchen.gusts = 1", "Did you mean 'guests'?"),
    ("Kitchen.degrees = 1", "There is Oven.degrees"),
    ("Kitchen.oven_ctor = @Ovn", "Did you mean 'Oven'?"),
    ("Kitchen.guests = %GUESTS", "%GUESTS is not defined"),
    ("Kitchen.guests = %gin.REQUIRED", "Give it a value"),
    ("nowhere/Kitchen.guests = 1", "Nothing runs in the scope 'nowhere'"),
    ("vegan = True", "Did you mean 'Kitchen.vegan'?"),
    ("Kitchen.vegan = 'False'", "Write False, without quotes"),
    ("Kitchen.guests = -1", "> 0"),
    ("Kitchen.guests = '%N'", "Write %N, without quotes"),
    ("Kitchen.guests = @Oven", "whole number"),
    ("Kitchen.minutes = 1e999", "finite"),
    ("Kitchen.heat = 'inducton'", "Did you mean 'induction'?"),
    ("Kitchen.shelves = (64)", "(64,)"),
    ("Kitchen.oven_ctor = @bake()", "drop the parentheses"),
    ("Kitchen.oven_ctor = Oven", "Write @Oven"),
    ("Kitchen.oven_ctor = @Oven(degrees=1)", "takes no arguments"),
    ("Kitchen.vegan = true", "Write True"),
    ("Kitchen.extras = {'a': null}", "Write None"),
    ("Kitchen.extras = dict(a=1)", "cannot call dict()"),
    ("Kitchen.dish = CartPole-v1", "'CartPole-v1'"),
    ("Kitchen.dish = my_envs:Arm-v0", "'my_envs:Arm-v0'"),
    ("Kitchen.dish = /dev/ttyUSB0", "'/dev/ttyUSB0'"),
    ("Kitchen.dish = 'pie", "quote is never closed"),
    ("Kitchen.minutes = 1/30", "no arithmetic"),
    ("Kitchen.minutes = 2 * 3", "no arithmetic"),
    ("Kitchen.minutes = -%X", "no arithmetic"),
    ("Kitchen.guests = 1,", "Remove the comma"),
    ("Kitchen.guests =", "value is missing"),
    ("Kitchen.shelves = [1, 2", "[ is never closed"),
    ("Kitchen.dish = \u201cpie\u201d", "curly quotes"),
    ("Kitchen.guests =\u00a01", "not ASCII"),
    ("Kitchen.minutes = 1e\u22123", "not ASCII"),
    ("alf.config('Kitchen', guests=1)", "suffix .py"),
    ("import no_such_module_at_all", "No module named"),
    # Rarer slips get their place and the general form.
    ("Kitchen.extras = {[1]: 2}", "A setting reads"),
    (r"Kitchen.dish = 'C:\Users'", "A setting reads"),
    ("Kitchen.minutes = 0,5", "A setting reads"),
    ("Kitchen.minutes = 10ms", "A setting reads"),
    ("Kitchen.guests = 010", "A setting reads"),
    ("Kitchen.guests = 1;", "A setting reads"),
    ("Kitchen.guests: 1", "A setting reads"),
    ("// a comment", "A setting reads"),
    ("Kitchen.minutes = inf", "quotes around a string"),
]


@pytest.mark.parametrize(("line", "said"), BAD_LINES)
def test_a_bad_gin_line_is_located_and_explained(write, refusal, line, said):
    path = write(f"# first\n{line}\nOven.fan = True\n")
    message = refusal(path)
    assert message.startswith(f"{path}:2: ")
    assert said in message.splitlines()[0]


@pytest.mark.parametrize(("line", "said"), BAD_LINES)
def test_a_bad_override_is_named_and_explained(write, refusal, line, said):
    place, message = f"override {line!r}: ", refusal(write(""), line)
    assert message.startswith(place)
    assert said in message.removeprefix(place)


@pytest.mark.parametrize(
    ("text", "line", "said"),
    [
        ("Kitchen.guests = %GUEST\nGUESTS = 1", 1, "Did you mean 'GUESTS'?"),
        ("N = -1\nKitchen.guests = %N", 2, "main.gin:1"),
        ("A = %B\nB = %A\nKitchen.guests = %A", 2, "%A -> %B -> %A"),
        ("RATE = 1\nRAT = 2\nKitchen.minutes = %RATE", 2, "Did you mean 'RATE'?"),
        ("GUESTS = 1\nGUEST = 2\nKitchen.minutes = %GUESTS", 2, "Did you mean 'GUESTS'?"),
        ("Kitchen.oven_ctor = @warm/Oven\nwram/Oven.fan = True", 2, "Did you mean 'warm'?"),
        ("Kitchen:\n    guests = 1\n    vegan = 1", 3, "Write True"),
        ("Kitchen:\n    guests = 1\n  vegan = True", 3, "indentation"),
        ("Kitchen.extras = {\n 'a': 1,\n 'b': false,\n}", 3, "Write False"),
        ("Kitchen.guests = 0\nKitchen.guests = 1", 1, "> 0"),
        ("\ninclude 'mian.gin'", 1, "Did you mean 'main.gin'?"),
        ("include base.gin", 1, "include 'base.gin'"),
        ("include 'main.gin'", 1, "cycle"),
        ("include '.'", 1, "is a folder"),
        ("from __gin__ import dynamic_registration", 1, "not supported"),
    ],
)
def test_mistakes_that_span_lines_or_files(write, refusal, text, line, said):
    path = write(text)
    message = refusal(path)
    assert message.startswith(f"{path}:{line}: ")
    assert said in message


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("alf.config('Kitchn', guests=1)", "Did you mean 'Kitchen'?"),
        ("alf.config('Kitchen', gusts=1)", "Did you mean 'guests'?"),
        ("alf.config('Kitchen', guests=0)", "> 0"),
        ("alf.config({'vegan': True})", "Did you mean 'Kitchen.vegan'?"),
        ("alf.config(Kitchen, guests=1)", 'Write alf.config("Name"'),
        ("pre_config({'Kitchen.gusts': 1})", "Did you mean 'guests'?"),
        ("get_config_value('bake.dough')", "has not been set"),
        ("Oven(); alf.config('Oven', fan=True)", "after a call has used its value"),
        ("import_config('nowhere.py')", "nowhere.py"),
        ("Kitchen.guests; Oven.fan = True", "alf.config('Oven', fan=...)"),
        ("x = 1 / 0", "ZeroDivisionError"),
        ("x = true", "Did you mean 'True'?"),
        ("x = (", "SyntaxError"),
        ("x = \u201cpie\u201d", "invalid character"),
        ("import json; json.loads('')", "Raised at"),
        ("raise SystemExit(0)", "SystemExit"),
    ],
)
def test_a_bad_python_line_is_located_through_an_include(write, refusal, line, said):
    path = write(f"{line}\n", "inner.py")
    message = refusal(write("include 'inner.py'"))
    assert message.startswith(f"{path}:2: ")
    assert said in message


def test_a_bad_override_is_blamed_when_a_python_conf_reads_it(write, refusal):
    conf = write("x = 1 / (get_config_value('Kitchen.guests') - 2)", "main.py")
    assert refusal(conf, "Kitchen.guests=0").startswith("override 'Kitchen.guests=0': ")


def test_a_cycle_through_both_kinds_is_spelt_out(write, refusal):
    inner, outer = write("import_config('main.gin')", "inner.py"), write("include 'inner.py'")
    assert refusal(outer).startswith(f"{inner}:2: ")
    assert f"{outer} -> {inner} -> {outer}" in refusal(outer)


def test_the_result_of_a_call_is_checked_when_it_is_made(write):
    path = write("headcount.result = 0\nKitchen.guests = @headcount()")
    load_conf(path)
    with pytest.raises(ConfError, match=r"main\.gin:2: Kitchen\.guests must be"):
        Kitchen()


def test_what_is_no_conf_is_refused(write, refusal, tmp_path):
    path = write("")
    assert "is a folder. Name a .gin or .py file: main.gin" in refusal(tmp_path)
    for data in (
        b"PK\x03\x04\x00\x00\x08\x08",
        b"Kitchen.guests = 10 \n\x00Kitchen.vegan = True",
        "Kitchen.dish = 'crème €'".encode("utf-16-le"),
        "Kitchen.guests = 10".encode("utf-16-be"),
    ):
        path.write_bytes(data)
        assert refusal(path).startswith(f"{path} is not a text file")


@pytest.mark.skipif(os.geteuid() == 0, reason="root can read any file")
def test_an_unreadable_include_is_refused(write, refusal):
    write("", "base.gin").chmod(0)
    assert "main.gin:1: Cannot read" in refusal(write("include 'base.gin'"))


def test_a_refused_conf_leaves_no_bindings(write, refusal):
    refusal(write("Kitchen.guests = 5\nKitchen.gusts = 5"))
    assert Kitchen().guests == 2
