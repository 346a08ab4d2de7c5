"""Which settings a search gives, and what their folders are called."""

import math
import re
import statistics

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from internal.config import Macro, Reference, gin_syntax

from alf_async import ConfError
from alf_async.tools.sweep.plan import draw, grid, make_trials, parse_axes, parse_seeds


def read_back(text):
    return gin_syntax.parse(f"X = {text}", str)[0].value


def test_a_grid_has_every_combination_once():
    found = grid(parse_axes(["A.x = [1e-3, 0.001, None]", "scope/B.y=integers(-1, 1)"]))
    assert [tuple(each.values()) for each in found] == [
        (x, y) for x in ("0.001", "None") for y in ("-1", "0", "1")
    ]
    assert grid({}) == [{}]


def test_values_keep_their_meaning_in_gin():
    text = """[(64, 64), (8,), 'a,b', "it's ]", @s/Sac, [@make(), %RATE], {'k': -1.5}, True]"""
    values = [read_back(each["A.x"]) for each in grid(parse_axes([f"A.x={text}"]))]
    references = [Reference("s/Sac", False), [Reference("make", True), Macro("RATE")]]
    assert values == [(64, 64), (8,), "a,b", "it's ]", *references, {"k": -1.5}, True]


def test_draws_follow_their_distributions():
    axes = parse_axes(["u=uniform(2, 4)", "log=log_uniform(1e-5, 1e-1)", "n=integers(1, 3)", "c=['a', 'b']"])
    drawn = draw(axes, 2000, seed=0)
    assert statistics.quantiles(float(each["u"]) for each in drawn) == pytest.approx([2.5, 3, 3.5], abs=0.1)
    exponents = [math.log10(float(each["log"])) for each in drawn]
    assert statistics.quantiles(exponents) == pytest.approx([-4, -3, -2], abs=0.2)
    assert {(each["n"], each["c"]) for each in drawn} == {(n, c) for n in "123" for c in ("'a'", "'b'")}


def test_draws_never_change():
    """Or a sweep could not be resumed after an upgrade."""
    axes = parse_axes(["A.x=log_uniform(1e-4, 1e-2)", "A.y=uniform(0.9, 1)", "A.n=integers(1, 100)"])
    assert [tuple(each.values()) for each in draw(axes, 2, seed=0)] == [
        ("0.001682", "0.9405", "80"),
        ("0.0005216", "0.9316", "81"),
    ]
    assert draw(axes, 2, seed=1) != draw(axes, 2, seed=0)


@settings(max_examples=40)
@given(st.floats(1e-9, 1e9), st.floats(1.0001, 1e6), st.integers(1, 20), st.integers(0, 99))
def test_more_samples_only_add_distinct_settings_within_the_bounds(low, factor, count, seed):
    searches = [f"{kind}={kind}({low!r}, {low * factor!r})" for kind in ("uniform", "log_uniform")]
    drawn = draw(parse_axes(searches), count + 5, seed)
    assert draw(parse_axes(searches[::-1]), count, seed) == drawn[:count]
    assert len({str(each) for each in drawn}) == count + 5
    assert all(low <= read_back(value) <= low * factor for each in drawn for value in each.values())


@pytest.mark.parametrize(
    ("search", "message"),
    [
        ("A.x", "then =, then a list"),
        ("A.x=1,2", "Give a list"),
        ("A.x=(64, 64)", "Give a list"),
        ("A.x=[]", "Give a list"),
        ("A.x=[1, 2", "never closed"),
        ("A.x=[relu, tanh]", "Put quotes around a string"),
        ("A.x=[1]\nA.y=[2]", "a flag of its own"),
        ("A.x=normal(0, 1)", "no range normal"),
        ("A.x=uniform(1)", "takes two numbers"),
        ("A.x=integers(1, 2.5)", "takes two whole numbers"),
        ("A.x=uniform(2, 1)", "must be below"),
        ("A.x=log_uniform(0, 1)", "above 0"),
        ("A.x=uniform(0, 1)", "add --samples"),
        ("A.x=integers(1, 100000000000000000000)", "a sweep takes 10,000"),
    ],
)
def test_a_bad_search_is_explained(search, message):
    with pytest.raises(ConfError, match=message):
        grid(parse_axes([search]))


def test_a_small_search_can_be_drawn_whole_but_no_more():
    axes = parse_axes(["a=integers(1, 10)", "b=[1, 2, 3]"])
    assert len(draw(axes, 30, seed=0)) == 30
    with pytest.raises(ConfError, match="only 30"):
        draw(axes, 31, seed=0)


def test_seeds_are_a_count_or_a_list():
    assert parse_seeds("3") == [1, 2, 3]
    assert parse_seeds("[7, 0, 7]") == [7, 0]
    for text in ("0", "1,2", "[-1]", "[1.5]", "[True]", "[]", "many"):
        with pytest.raises(ConfError, match="--seeds"):
            parse_seeds(text)


def test_names_are_readable_and_every_setting_comes_before_the_next_seed():
    found = grid(parse_axes(["Sac.sizes=[(64, 64)]", "Trainer.ctor=[@Sac, @Td3]"]))
    assert [trial.name for trial in make_trials(found, [1, 2], [])] == [
        "001-sizes=64_64-ctor=Sac-seed=1",
        "002-sizes=64_64-ctor=Td3-seed=1",
        "001-sizes=64_64-ctor=Sac-seed=2",
        "002-sizes=64_64-ctor=Td3-seed=2",
    ]
    assert make_trials([{"A.x": "1", "B.x": "2"}], [1], [])[0].name == "001-A.x=1-B.x=2-seed=1"


@settings(max_examples=40)
@given(
    st.lists(st.text() | st.sampled_from(["../..", "a", "A", "a" * 300, "a" * 301]), min_size=1, unique=True)
)
def test_any_strings_get_safe_folders_of_their_own_and_keep_them(values):
    found = grid(parse_axes([f"scope/A.x={values!r}"]))
    assert [read_back(each["scope/A.x"]) for each in found] == values
    earlier = make_trials(found[::2], [2], [])
    trials = make_trials(found[::-1], [1, 2], earlier)
    assert all(trial in trials for trial in earlier)
    assert len({trial.name.lower() for trial in trials}) == 2 * len(values)
    assert all(re.fullmatch(r"\d[\w.=+-]{,150}", trial.name, re.ASCII) for trial in trials)
