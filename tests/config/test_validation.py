import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from internal.core import (
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    UnitFloat,
    check_fields,
    checked,
    nearest,
)

from alf_async import ConfError
from alf_async.config import Range

NESTED_PARTIAL = functools.partial(functools.partial(KeyError, "a"), "b")


@pytest.mark.parametrize(
    ("value", "annotation", "expected"),
    [
        (1e5, PositiveInt, 100_000),
        (2**63 + 1, int, 2**63 + 1),
        (0, NonNegativeFloat, 0.0),
        (1, UnitFloat, 1.0),
        (np.int64(3), int, 3),
        (np.float32(0.5), float, 0.5),
        (np.bool_(True), bool, True),
        (Path("a/b"), str, "a/b"),
        (None, PositiveInt | None, None),
        (2.0, int | float, 2.0),
        (2, float | int, 2),
        ("auto", PositiveFloat | Literal["auto"], "auto"),
        ([64, 1e2], tuple[PositiveInt, ...], (64, 100)),
        ((1, 2), list[float], [1.0, 2.0]),
        (np.array([1, 2]), Sequence[int], (1, 2)),
        ([[8, "relu"]], Sequence[tuple[int, str]], [(8, "relu")]),
        ({"a": 1}, Mapping[str, float], {"a": 1.0}),
        (len, Callable[[Any], int], len),
        (NESTED_PARTIAL, type[LookupError], NESTED_PARTIAL),
        ("anything", Any, "anything"),
        ("a/b", Path, "a/b"),
        ("a/b", int | Path, "a/b"),
    ],
)
def test_returns_the_cleaned_value(value, annotation, expected):
    assert repr(checked("x", value, annotation)) == repr(expected)


@pytest.mark.parametrize(
    ("value", "annotation", "said"),
    [
        (0, PositiveInt, "x must be a whole number > 0, not 0."),
        (-1, NonNegativeInt | None, ">= 0 or None"),
        (1.5, int, "whole number"),
        (True, int, "not True"),
        ("1e5", int, "without quotes"),
        (1.01, UnitFloat, ">= 0 and <= 1"),
        (1, Annotated[float, Range(below=1)], "< 1"),
        (-1, PositiveFloat | Path, "> 0"),
        (float("nan"), float, "finite"),
        (float("inf"), PositiveInt, "not inf"),
        (10**400, float, "finite"),
        ("False", bool, "Write False, without quotes."),
        (1, bool, "Write True."),
        ("None", int | None, "Write None"),
        (True, Literal[1, 2], "one of 1, 2"),
        ("dorp", Literal["drop", "wait"] | None, "Did you mean 'drop'?"),
        (64, Sequence[PositiveInt] | None, "(64,)"),
        ("ab", Sequence[str], "('ab',)"),
        ((64, 0), tuple[PositiveInt, ...] | None, "x[1] must be"),
        ((1, 2, 3), tuple[int, int], "of 2 values"),
        ({1: 2}, dict[str, int], "A key of x"),
        ({"a": "b"}, dict[str, int], "x['a']"),
        ("Sac", Callable, "@Sac"),
        (int, type[Exception], "a subclass of Exception, not int"),
    ],
)
def test_names_the_cause_and_the_fix(value, annotation, said):
    with pytest.raises(ConfError) as caught:
        checked("x", value, annotation)
    assert said in str(caught.value)


SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3)
VALUES = st.recursive(SCALARS, lambda inner: st.lists(inner, max_size=2) | st.tuples(inner), max_leaves=3)
ANNOTATIONS = [PositiveInt, UnitFloat | None, bool, tuple[float, ...], int | Sequence[int], Literal["a", 1]]


@settings(derandomize=True, deadline=None, database=None)
@given(VALUES, st.sampled_from(ANNOTATIONS))
def test_any_value_is_refused_or_cleaned_for_good(value, annotation):
    try:
        clean = checked("x", value, annotation)
    except ConfError as error:
        assert str(error).startswith("x")
    else:
        assert repr(checked("x", clean, annotation)) == repr(clean)


@dataclasses.dataclass(frozen=True)
class Settings:
    steps: "PositiveInt" = 1
    unresolved: "OnlyForTypeCheckers" = None  # noqa: F821

    def __post_init__(self):
        check_fields(self)


def test_check_fields_cleans_and_refuses_in_a_frozen_dataclass():
    assert repr(Settings(1e3, "kept")) == "Settings(steps=1000, unresolved='kept')"
    with pytest.raises(ConfError, match=r"Settings\.steps must be"):
        Settings(0)


def test_nearest_ignores_case_and_offers_nothing_far_off():
    assert nearest("SACALGORITM", ["SacAlgorithm", "Td3Algorithm"]) == " Did you mean 'SacAlgorithm'?"
    assert nearest("zebra", ["SacAlgorithm"]) == ""
