"""What envs and policies may hand over, and what they may not."""

import re

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from internal.core import Layout

from alf_async import ConfError
from alf_async.unroll.plant.actions import checked_safe_action, row_reader
from alf_async.unroll.plant.calm import Calm
from alf_async.unroll.plant.gate import ActionGate
from alf_async.unroll.plant.writer import BadValue, RowWriter

BOX = spaces.Box(-1, 1, (3,), np.float32)
PIXELS = spaces.Box(0, 255, (3,), np.uint8)


def write(space=BOX, observation=(0, 0, 0), reward=0.0, terminated=False, truncated=False):
    layout = Layout(space, BOX)
    rows = layout.empty(1)
    RowWriter(layout, rows, 0).write_step(observation, reward, terminated, truncated, None)
    return rows[0]


def act(space, action):
    layout = Layout(BOX, space)
    rows = layout.empty(1)
    ActionGate(layout, rows, Calm(layout, len(rows))).admit([action])
    return row_reader(layout, rows, 0)()


@pytest.mark.parametrize(
    "observation",
    [np.array([1.0, 2, 3]), [1, 2, 3], torch.tensor([1.0, 2, 3]), np.array([3, 2, 1], ">f4")[::-1]],
)
@pytest.mark.parametrize("space", [BOX, PIXELS])
def test_an_observation_may_be_of_any_type_that_holds_its_values(space, observation):
    assert write(space, observation)["observation"].tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    "one", [1, True, np.float64(1), np.ones(1), np.ones((1, 1), bool), [1], torch.ones(1)]
)
def test_a_single_element_is_a_scalar(one):
    row = write(spaces.Discrete(2), one, reward=one, terminated=one)
    assert (row["observation"], row["reward"], row["step_type"], row["discount"]) == (1, 1, 2, 0)


@pytest.mark.parametrize(("terminated", "discount"), [(False, 1), (True, 0)])
def test_only_termination_zeroes_the_discount(terminated, discount):
    row = write(terminated=terminated, truncated=True)
    assert (row["step_type"], row["discount"]) == (2, discount)


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ({"observation": [0, np.nan, 0]}, "observation is not finite"),
        ({"observation": np.array([0, 1e300, 0])}, "observation is not finite"),
        ({"observation": np.zeros(1)}, "observation has shape (1,) instead of (3,)"),
        ({"observation": None}, "observation is not numeric"),
        ({"observation": [1, [2, 3]]}, "observation is not an array"),
        ({"space": PIXELS, "observation": [0, 300, 0]}, "does not fit its space's dtype uint8"),
        ({"space": PIXELS, "observation": [0, 0.5, 0]}, "does not fit its space's dtype uint8"),
        ({"space": spaces.Discrete(2, start=5), "observation": 1}, "outside its space"),
        (
            {"space": spaces.Dict(arm=spaces.Dict(q=BOX)), "observation": {"arm": {}}},
            "observation/arm/q is missing",
        ),
        ({"reward": float("inf")}, "reward is not finite"),
        ({"reward": 1e300}, "reward is not finite"),
        ({"reward": None}, "reward is not numeric"),
        ({"reward": [1, 2]}, "reward has shape (2,)"),
        ({"terminated": [True, False]}, "terminated has shape (2,)"),
        ({"truncated": "False"}, "truncated is not numeric"),
    ],
)
def test_a_bad_result_names_its_field(result, message):
    with pytest.raises(BadValue, match=re.escape(message)):
        write(**result)


@pytest.mark.parametrize(
    "space",
    [
        spaces.Box(np.float32([0.1, -7]), np.float32([0.3, np.inf])),
        spaces.Box(0.1, 0.3, (2,), np.float64),
        spaces.Box(-3, 3, (2,), np.int8),
        spaces.MultiDiscrete([2, 3], start=[5, -1]),
        spaces.MultiBinary(2),
    ],
)
@given(values=st.lists(st.floats() | st.integers(-9, 9), min_size=2, max_size=2), single=st.booleans())
def test_whatever_the_policy_gives_the_env_gets_a_legal_action_or_none(space, values, single):
    with np.errstate(over="ignore"):
        values = np.array([values], np.float32 if single else np.float64)
    try:
        action = act(space, values)
    except BadValue:
        return
    assert np.isfinite(values).all()
    assert np.isfinite(action).all()
    assert space.contains(action)


def test_a_box_action_is_clipped_and_a_discrete_one_is_a_plain_integer():
    assert act(BOX, np.float32([[-5, 0.5, 5]])).tolist() == [-1, 0.5, 1]
    assert type(act(spaces.Discrete(2, start=5), np.array([6]))) is int


def test_a_safe_action_must_be_in_the_space():
    assert checked_safe_action(0, BOX).tolist() == [0, 0, 0]
    assert checked_safe_action({"grip": 1}, spaces.Dict(grip=spaces.Discrete(2))) == {"grip": 1}
    with pytest.raises(ConfError, match="safe_action is outside its space"):
        checked_safe_action([0, 0, 2], BOX)


def test_a_space_without_a_fixed_size_is_refused_by_name():
    with pytest.raises(ConfError, match="observation/words is Text"):
        Layout(spaces.Dict(words=spaces.Text(5)), BOX).empty()
