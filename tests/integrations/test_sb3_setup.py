"""How learn_in_real_time sets up its unroller."""

import random
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from integrations.test_sb3_recipes import EachStep, small
from stable_baselines3 import SAC

from alf_async.integrations.sb3 import learn_in_real_time

pytestmark = pytest.mark.system


def test_a_seeded_model_leaves_the_unrollers_generators_to_the_unrollers_seed():
    def make_env():
        def draw(_):
            return np.float32([random.random(), np.random.rand(), torch.rand(1).item()])

        return gym.wrappers.TransformObservation(gym.make("Pendulum-v1"), draw, gym.spaces.Box(0, 1, (3,)))

    def draws(seed):
        model = learn_in_real_time(
            make_env, lambda env: SAC("MlpPolicy", env, buffer_size=10, seed=0), 1, step_interval=0, seed=seed
        )
        return [*model.replay_buffer.observations[0, 0], *model.replay_buffer.actions[0, 0]]

    first = draws(1)
    assert first == draws(1)
    assert all(one != other for one, other in zip(first, draws(2), strict=True))


@pytest.mark.parametrize(
    ("options", "size"),
    [
        ({}, 8),
        ({"queue_size": 99}, 99),
        ({"step_interval": 0.01}, 3000),
        ({"has_own_clock": True, "step_interval": 0.01}, 3000),
        ({"on_full_queue": "drop"}, 256),
    ],
)
def test_an_env_that_waits_for_the_learner_gets_a_short_queue(options, size):
    seen = []
    look = EachStep(lambda callback: seen.append(callback.training_env.unroller.stats().queue_capacity))
    model = small(SAC, gym.make("Pendulum-v1"))
    learn_in_real_time(
        partial(gym.make, "Pendulum-v1"), model, 1, callback=look, **{"step_interval": 0, **options}
    )
    assert seen == [size]
