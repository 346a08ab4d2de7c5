"""What every kind of unroller promises. Each is started once and taken through its whole life."""

import time
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from fake_policies import Constant, Noisy
from fakes import Plant
from unrollers import SyncUnroller

from alf_async import AsyncUnroller, UnrollerError, WeightsError

KINDS = {
    "sync": SyncUnroller,
    "async": AsyncUnroller,
    "grouped": partial(AsyncUnroller, num_unrollers=2, num_envs=2),
    "env processes": partial(AsyncUnroller, num_envs=2, env_processes=True),
    "background": partial(AsyncUnroller, inference="background"),
    "server": partial(AsyncUnroller, inference="server", num_unrollers=2, num_envs=2),
    "ray": partial(AsyncUnroller, nodes="robot_a"),
}


@pytest.mark.parametrize(
    "kind", [*list(KINDS)[:4], *(pytest.param(kind, marks=pytest.mark.system) for kind in list(KINDS)[4:])]
)
def test_from_start_to_close(kind, log, request):
    if kind == "ray":
        request.getfixturevalue("offline")
    path = log.path
    unroller = KINDS[kind](lambda: Plant(path, episode=5), Constant, queue_size=8)
    with unroller:
        envs = unroller.num_envs
        assert unroller.action_space == Plant.action_space
        assert len(unroller.gather_unroll_results(1, timeout=0.05)) == 0
        with pytest.raises(UnrollerError, match="before update_parameter"):
            unroller.gather_unroll_results(1)
        unroller.pause()
        unroller.resume()
        assert log.events() == ["open"] * envs

        assert unroller.update_parameter(Constant(1)) == 1
        gathered = [unroller.gather_transitions(count) for count in (1, 7, 40 * envs)]
        assert [len(each.reward) for each in gathered] == [1, 7, 40 * envs]

        with pytest.raises(WeightsError, match="'value'"):
            unroller.update_parameter(Constant(np.nan))
        with pytest.raises(WeightsError, match="'weight'"):
            unroller.update_parameter(torch.nn.Linear(1, 1))

        unroller.pause()
        assert log.events().count("safe_stop") == envs
        assert unroller.update_parameter(Constant(2).state_dict(), wait=True) == 2
        gathered.append(unroller.gather_transitions())
        steps = len(log.times())
        time.sleep(0.05)
        assert log.actions().tolist() == [1] * steps
        unroller.resume()
        gathered.append(unroller.gather_transitions(20))
        assert set(gathered[-1].action[:, 0]) == {2}

        unroller.stop()
        log.assert_stopped_safely()
        gathered.append(unroller.gather_transitions(10_000))
        assert unroller.finished

    before, _, reward, after, terminated, truncated = map(np.concatenate, zip(*gathered, strict=True))
    assert len(reward) == len(log.times()) == unroller.stats().env_steps
    assert (after[:, :2] - before[:, :2] == 1).all()
    assert (truncated == (after[:, 1] == 5)).all()
    assert not terminated.any()
    unroller.close()
    for call in (unroller.gather_unroll_results, unroller.get_queue_size, unroller.pause):
        with pytest.raises(UnrollerError, match="closed"):
            call()


def test_sync_and_async_give_identical_steps():
    weights, runs = Noisy(), []
    make = lambda: gym.wrappers.TransformReward(Plant(), lambda reward: reward + np.random.rand())  # noqa: E731
    for kind in (SyncUnroller, AsyncUnroller):
        with kind(make, Noisy, num_envs=2, seed=3, max_env_steps=199) as unroller:
            unroller.update_parameter(weights)
            runs.append(unroller.gather_unroll_results(1000).columns)
        assert unroller.stats().env_steps == 200
    np.testing.assert_equal(runs[0][:3], runs[1][:3])
    assert len(np.unique(runs[0].policy_step.output)) > 190
