"""What envs and policies may hand over, and what they may not."""

import re

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from unrollers import SyncUnroller

from alf_async import ConfError, UnrollerError

BOX = spaces.Box(-1, 1, (3,), np.float32)
PIXELS = spaces.Box(0, 255, (3,), np.uint8)


class Answering(gym.Env):
    """Gives one result at every step, and keeps the actions that it gets."""

    def __init__(self, observation_space=BOX, action_space=BOX, result=((0, 0, 0), 0.0, False, False)):
        self.observation_space, self.action_space = observation_space, action_space
        self._result, self.actions = result, []

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        self.actions.append(action)
        return *self._result, {}


def one_step(env, action, **options):
    """Returns the row that the step gave."""
    with SyncUnroller(
        lambda: env, torch.nn.Identity, lambda *_: action, max_env_steps=1, **options
    ) as unroller:
        unroller.update_parameter(torch.nn.Identity())
        rows = unroller.gather_unroll_results(2).rows
    return rows[1]


def write(space=BOX, observation=(0, 0, 0), reward=0.0, terminated=False, truncated=False):
    return one_step(Answering(space, BOX, (observation, reward, terminated, truncated)), np.zeros((1, 3)))


def act(space, action):
    one_step(env := Answering(BOX, space), action)
    return env.actions[0]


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
    with pytest.raises(UnrollerError, match=re.escape(message)):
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
@settings(max_examples=40)
@given(values=st.lists(st.floats() | st.integers(-9, 9), min_size=2, max_size=2), single=st.booleans())
def test_whatever_the_policy_gives_the_env_gets_a_legal_action_or_none(space, values, single):
    with np.errstate(over="ignore"):
        values = np.array([values], np.float32 if single else np.float64)
    env = Answering(BOX, space)
    try:
        one_step(env, values)
    except UnrollerError:
        assert env.actions == []
        return
    [action] = env.actions
    assert np.isfinite(values).all()
    assert np.isfinite(action).all()
    assert space.contains(action)


def test_a_box_action_is_clipped_and_a_discrete_one_is_a_plain_integer():
    assert act(BOX, np.float32([[-5, 0.5, 5]])).tolist() == [-1, 0.5, 1]
    assert type(act(spaces.Discrete(2, start=5), np.array([6]))) is int


def test_a_safe_action_must_be_in_the_space():
    one_step(env := Answering(), np.ones((1, 3)), safe_action=0)
    assert env.actions[-1].tolist() == [0, 0, 0]
    env = Answering(BOX, spaces.Dict(grip=spaces.Discrete(2)))
    one_step(env, {"grip": np.array([0])}, safe_action={"grip": 1})
    assert env.actions == [{"grip": 0}, {"grip": 1}]
    with pytest.raises(ConfError, match="safe_action is outside its space"):
        one_step(Answering(), np.ones((1, 3)), safe_action=[0, 0, 2])


def test_a_space_without_a_fixed_size_is_refused_by_name():
    with pytest.raises(ConfError, match="observation/words is Text"):
        write(spaces.Dict(words=spaces.Text(5)))
