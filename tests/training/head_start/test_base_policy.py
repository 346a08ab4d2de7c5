"""What reaches the motor when a policy corrects a base."""

import functools

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from training.head_start.cues import Counting, Cue, controller
from unrollers import SyncUnroller

from alf_async import ConfError, StepType, UnrollerError


def unroll(output, steps=12, make_env=Cue, **options):
    """The policy always gives `output`."""
    envs, module = [], nn.Linear(1, 1)

    def open_env():
        envs.append(make_env())
        return envs[-1]

    def act(_, seen):
        return output(seen) if callable(output) else torch.full_like(seen["base_action"], output)

    options = {"base_policy": controller, "max_env_steps": steps, **options}
    unroll.envs = envs
    with SyncUnroller(open_env, lambda: module, act, **options) as unroller:
        unroller.update_parameter(module)
        return unroller.gather_unroll_results(10 * steps), envs


@settings(max_examples=15)
@given(st.floats(-1e6, 1e6, width=32), st.floats(0, 2))
def test_the_motor_never_gets_more_than_the_scale_allows(output, scale):
    _, [env] = unroll(output, steps=3, residual_scale=scale)
    for cue, command in env.commands:
        wanted = 12 + 0.5 * cue + np.clip(output, -1, 1) * scale * 2
        assert command == pytest.approx(np.clip(wanted, 10, 14), abs=1e-5)


def test_the_policy_and_the_learner_see_the_bases_action_also_at_an_episodes_end():
    results, [env] = unroll(
        lambda seen: seen["base_action"] - 12 - seen["observation"][:, :1], residual_scale=0.5
    )
    assert [command for _, command in env.commands] == [12] * 12
    step = results[:-1].columns.time_step
    assert (step.step_type == StepType.LAST).sum() == 2
    assert (step.observation["base_action"][:, 0] == 12 + 0.5 * step.observation["observation"][:, 0]).all()


@pytest.mark.parametrize(
    "base", [Counting, functools.partial(Counting), Counting()], ids=["class", "partial", "object"]
)
@pytest.mark.parametrize("is_vector", [False, True])
def test_each_env_has_a_controller_of_its_own_that_sees_each_row_once(base, is_vector):
    lengths = iter([2, 3])

    def make():
        return Cue(length=next(lengths))

    options = {"make_env": lambda: gym.vector.SyncVectorEnv([make] * 2)} if is_vector else {"make_env": make}
    results, _ = unroll(0.0, 20, base_policy=base, num_envs=2 - is_vector, **options)
    rows = results.rows[:-2]
    assert np.allclose(rows["base_action"][:, 0], 10.1 + rows["observation"][:, 1] / 10)


def test_limits_filters_and_takeovers_come_after_the_sum():
    options = {"max_action_change": 1.5, "action_filter": lambda _, action: np.minimum(action, 12.75)}
    results, [env] = unroll(
        1.0, 4, lambda: Cue(helped_at=3), base_policy=lambda _: [12], residual_scale=0.5, **options
    )
    assert [command for _, command in env.commands] == [11.5, 12.75, 12.75, 14]
    assert results.rows["prev_action"][1:, 0].tolist() == [11.5, 12.75, 12.75, 14]


@pytest.mark.parametrize(
    ("output", "base", "words"),
    [
        (np.inf, controller, "the policy's action is not finite"),
        (0.0, lambda _: [np.nan], "base_policy's action is not finite"),
        (0.0, lambda _: [1, 2], r"base_policy's action has shape \(2,\) instead of \(1,\)"),
        (0.0, lambda _: None, "base_policy's action is not numeric"),
        (lambda _: torch.zeros(1, 3), controller, r"correction has shape \(1, 3\)"),
    ],
)
def test_a_bad_part_never_reaches_the_motor(output, base, words):
    with pytest.raises(UnrollerError, match=words):
        unroll(output, base_policy=base)
    assert not unroll.envs[0].commands


def test_the_base_is_clipped_before_it_is_corrected():
    _, [env] = unroll(-1.0, 1, base_policy=lambda _: [100], residual_scale=0.25)
    assert env.commands[0][1] == 13.5


@pytest.mark.parametrize(
    "space", [spaces.Discrete(3), spaces.Box(-np.inf, 1, (1,)), spaces.Box(0, 5, (1,), int)]
)
def test_a_correction_needs_a_bounded_box_of_floats(space):
    with pytest.raises(ConfError, match="Box of floats with bounds"):
        unroll(0.0, make_env=lambda: gym.wrappers.TransformAction(Cue(), np.atleast_1d, space))


def test_a_scale_of_the_wrong_length_is_refused():
    with pytest.raises(ConfError, match="2 values, and the action 1"):
        unroll(0.0, residual_scale=[0.1, 0.2])
