"""How learn_in_real_time sets up its unroller."""

import random

import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import SAC

from alf_async.integrations.sb3 import _build_acting_policy
from alf_async.integrations.sb3.checks import check_options

BOX = spaces.Box(-1, 1, (1,))


def test_a_seeded_model_leaves_the_unrollers_generators_to_the_unrollers_seed():
    def draws(seed):
        for set_seed in (random.seed, np.random.seed, torch.manual_seed):
            set_seed(seed)
        policy = _build_acting_policy(
            lambda env: SAC("MlpPolicy", env, buffer_size=10, seed=0, device="cpu"), BOX, BOX, num_envs=1
        )
        return (
            random.random(),
            np.random.rand(),
            torch.rand(1).item(),
            policy.networks.action_space.sample()[0],
        )

    assert draws(1) == draws(1)
    assert all(one != other for one, other in zip(draws(1), draws(2), strict=True))


@pytest.mark.parametrize(
    ("options", "size"),
    [
        ({}, 8),
        ({"queue_size": 99}, 99),
        ({"step_interval": 0.01}, None),
        ({"has_own_clock": True}, None),
        ({"on_full_queue": "drop"}, None),
    ],
)
def test_an_env_that_waits_for_the_learner_gets_a_short_queue(options, size):
    assert check_options({"step_interval": 0, **options}).queue_size == size
