"""The unroller replays these policies in NumPy. They must stay within what it can record."""

import copy

import numpy as np
import pytest
from algorithms.off_policy_support import VECTOR, build, random_batch, sample
from gymnasium import spaces
from internal.core import Layout, map_nest
from unrollers import Runner

from alf_async.algorithms import DqnAlgorithm, SacAlgorithm, Td3Algorithm, XqcAlgorithm

NESTED = spaces.Dict(
    joints=spaces.Box(-1, 1, (2, 2), np.float64),
    memory=spaces.Box(0, 255, (4,), np.uint8),
    switches=spaces.Tuple([spaces.Discrete(3, start=1), spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(2)]),
)
BOXES = [
    spaces.Box(10, 14, (2,)),
    spaces.Box(np.array([[1.0, 0.0]]), np.array([[1.0, 2.0]]), dtype=np.float64),
    spaces.Box(0, 9, (), np.int32),
]
DISCRETES = [spaces.Discrete(2), spaces.MultiDiscrete([2, 3], start=[4, 0])]


def runner(algorithm, observation_space, action_space, greedy, traceable=True):
    layout = Layout(observation_space, action_space)
    step = layout.time_step(layout.empty(4))
    map_nest(lambda to, values: np.copyto(to, values.numpy()), step.observation, sample(observation_space, 4))
    policy = copy.deepcopy(algorithm.policy)
    policy.traceable = traceable
    return Runner(policy, step, greedy=greedy)


@pytest.mark.parametrize("observation_space", [VECTOR, NESTED], ids=["vector", "nested"])
@pytest.mark.parametrize(
    ("ctor", "space"),
    [
        *((ctor, space) for ctor in (XqcAlgorithm, SacAlgorithm, Td3Algorithm) for space in BOXES),
        *((ctor, space) for ctor in (XqcAlgorithm, SacAlgorithm, DqnAlgorithm) for space in DISCRETES),
    ],
)
def test_acts_in_numpy_as_in_torch(ctor, space, observation_space):
    algorithm = build(ctor, space, observation_space, unrollers=(2, 2))
    algorithm.update(random_batch(space, observation_space))
    exploring, greedy = (runner(algorithm, observation_space, space, flag) for flag in (False, True))
    assert (exploring.fallback_reason, greedy.fallback_reason) == (None, None)

    [expected], _ = runner(algorithm, observation_space, space, True, traceable=False).step()
    np.testing.assert_allclose(greedy.step()[0][0], expected, rtol=1e-5)
    actions = np.array([exploring.step()[0][0].copy() for _ in range(20)])
    assert all(space.contains(np.asarray(action)) for action in actions[:, 0])
    assert len(np.unique(actions[:, 0], axis=0)) > 1
