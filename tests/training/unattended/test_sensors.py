"""Readings that are not finite, wild or recalibrated, and policies and infos that depend on real ones."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from fakes import Plant
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from habits import env_line
from hypothesis import given
from hypothesis import strategies as st
from internal.core import Layout
from torch import nn

from alf_async import AsyncUnroller, ConfError, UnrollerError
from alf_async.config.wrappers import FiniteObservations
from alf_async.training.learners.outliers import OutlierFilter


class Scripted(gym.Env):
    action_space = spaces.Discrete(3)

    def __init__(self, space, readings, info=None):
        self.observation_space, self._readings, self._info, self._at = space, readings, info, 0

    def reset(self, *, seed=None, options=None):
        return self._readings[0], {"value": self._info}

    def step(self, action):
        self._at = (self._at + 1) % len(self._readings)
        return self._readings[self._at], 0.0, False, False, {"value": self._info}


def rows_of(make_env, act=lambda module, observation: torch.zeros(len(observation), dtype=int), **options):
    with AsyncUnroller(make_env, nn.Identity, act, max_env_steps=4, **options) as unroller:
        unroller.update_parameter(nn.Identity())
        rows = unroller.gather_unroll_results(100).rows
        unroller.gather_unroll_results()
        return rows


@pytest.mark.system
def test_the_beam_that_is_not_finite_is_named():
    scan = np.where(np.arange(360) == 200, np.inf, 2).astype(np.float32)
    with pytest.raises(UnrollerError, match=r"element \[200\] is inf.*FiniteObservations"):
        rows_of(partial(Scripted, spaces.Box(0, np.inf, (360,)), [scan]))


def test_the_wrapper_replaces_only_what_is_wild():
    space = spaces.Dict(scan=spaces.Box(0, np.inf, (4,)), mode=spaces.Discrete(2))
    scans = [[1, 2, 3, -0.5], [np.inf, np.nan, 3e38, -np.inf]]
    readings = [{"scan": np.float32(scan), "mode": 1} for scan in scans]
    env = FiniteObservations(Scripted(space, readings), limit=30)
    assert env.reset()[0]["scan"].tolist() == scans[0]
    replaced = env.step(0)[0]
    assert (replaced["scan"].tolist(), replaced["mode"]) == ([30, 2, 30, 0], 1)
    assert np.isinf(readings[1]["scan"][0])
    with pytest.raises(ConfError, match=r"observation/scan has no bounds"):
        FiniteObservations(Scripted(space, readings))


@given(
    st.floats(1e-6, 1e15), st.sampled_from([1e4, 1e9, 1e20, np.nan]), st.integers(0, 49), st.integers(1, 50)
)
def test_a_wild_row_is_left_out_at_any_scale_and_no_other(scale, factor, at, piece):
    layout = Layout(Plant.observation_space, Plant.action_space)
    rows = layout.empty(50)
    rows["sequence"], rows["observation"] = range(50), scale * np.linspace(1, 3, 50)[:, None]
    rows["observation"][at, 1] = max(scale, 1e5) * factor
    outliers = OutlierFilter(layout)
    pieces = [rows[:1], *(rows[start : start + piece] for start in range(1, 50, piece))]
    kept = np.concatenate([outliers.of_the_env(each)["sequence"] for each in pieces])
    assert {*range(50)} - {*kept} == {at}


def test_a_lasting_change_of_scale_becomes_normal():
    layout = Layout(Plant.observation_space, Plant.action_space)
    rows, outliers = layout.empty(300), OutlierFilter(layout)
    rows["reward"][1:] = 1e12
    assert sum(len(outliers.of_the_env(rows[at : at + 1])) for at in range(300)) == 200


def test_a_folder_goes_on_after_a_huge_reading_and_a_recalibration(runs):
    lines = [
        env_line("Gripper"),
        "TrainerConfig.algorithm_ctor = @SacAlgorithm",
        "SacAlgorithm.actor_hidden_sizes = [8]",
    ]
    settings = {"initial_collect_steps": 40, "mini_batch_size": 64}
    first = runs.train(*lines, env={"glitch": 3e38, "reach": 1.571}, num_env_steps=60, **settings)
    assert first.process.wait(120) in (0, 1) and "observation[2]" in first.output
    second = runs.train(*lines, env={"reach": 1.572}, num_env_steps=160, **settings).finish()
    assert "00000000-0.npy is 3e+38" in second.output and "bounds of observation" in second.output
    assert second.summary["updates"] > 0


@pytest.mark.system
@pytest.mark.parametrize("needs", ["a mask", "a unit vector"])
def test_a_policy_that_needs_real_observations_starts(needs):
    def act(module, observation):
        assert needs == "a mask" or torch.allclose(observation.norm(dim=1), torch.tensor(1.0))
        return torch.distributions.Categorical(logits=observation.log()).sample()

    rows = rows_of(partial(Scripted, spaces.Box(0, 1, (3,)), [np.float32([0, 0, 1])]), act)
    assert rows["prev_action"][1:].tolist() == [2] * 4


@pytest.mark.system
def test_a_vector_envs_info_is_read_as_a_single_envs():
    values = [0, 0.5, True, np.float32(2.5), None]
    space, reading = spaces.Box(0, 1, (1,)), [np.float32([0])]
    for infos, expected in [
        (values, [0, 0.5, 1, 2.5, np.nan]),
        ([None, [3], np.ones((1, 1))], [np.nan, 3, 1]),
    ]:
        makers = [partial(Scripted, space, reading, info) for info in infos]
        rows = rows_of(partial(SyncVectorEnv, makers), info_keys=["value"])
        np.testing.assert_equal(rows["env_info/value"], np.resize(expected, len(rows)))
        assert len(rows) > len(infos)
