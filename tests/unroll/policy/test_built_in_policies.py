"""Every built-in policy with vector observations acts in NumPy or compiled, and as it would in torch."""

import copy
import itertools
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from internal.core import Layout, leaves, space_nest
from internal.training import TransformedPolicy, TransformerChain
from internal.unroll import WeightsLayout, WeightsPacker
from unrollers import Runner

from alf_async.algorithms import DqnAlgorithm, PpoAlgorithm, SacAlgorithm, Task, Td3Algorithm
from alf_async.transformers import FrameStacker, ObservationNormalizer, RewardNormalizer
from alf_async.unroll.policy.compiled.runner import make_compiled_runner
from alf_async.unroll.policy.numpy_replay.runner import make_numpy_runner
from alf_async.unroll.policy.numpy_replay.values import Noise

VECTOR = spaces.Box(-3, 3, (5,))
NESTED = spaces.Dict(
    joints=spaces.Box(-3, 3, (2, 2), np.float64),
    levels=spaces.Box(0, 255, (2,), np.uint8),
    modes=spaces.Tuple([spaces.Discrete(3, start=1), spaces.MultiDiscrete([2, 4]), spaces.MultiBinary(2)]),
)
BOX = spaces.Box(-2, 2, (2,))
INTEGER_BOX = spaces.Box(np.array([[0, 3], [-5, 1]]), np.array([[9, 3], [5, 2]]), dtype=np.int32)
DISCRETE = spaces.Discrete(3)
MULTI_DISCRETE = spaces.MultiDiscrete([2, 4], start=[1, -1])
MIXED = spaces.Dict(arm=BOX, tools=spaces.Tuple([MULTI_DISCRETE, spaces.MultiBinary(2)]))

ALGORITHMS = [
    *itertools.product([SacAlgorithm], [BOX, INTEGER_BOX, DISCRETE, MULTI_DISCRETE]),
    *itertools.product([Td3Algorithm], [BOX]),
    *itertools.product([partial(DqnAlgorithm, initial_epsilon=0.4)], [DISCRETE, MULTI_DISCRETE]),
    *itertools.product([PpoAlgorithm], [BOX, DISCRETE, MIXED]),
    (partial(PpoAlgorithm, recurrent="gru"), BOX),
    (partial(PpoAlgorithm, recurrent="lstm"), MULTI_DISCRETE),
]


@pytest.fixture
def noise(monkeypatch):
    """Makes both backends draw noise that depends only on its kind, its shape and `noise["step"]`."""
    clock = {"step": 0}

    def draw(method, shape, dtype):
        return getattr(np.random.default_rng([clock["step"], *shape]), method)(shape).astype(dtype)

    def draw_like(method, tensor):
        return torch.from_numpy(draw(method, tensor.shape, tensor.numpy().dtype))

    def fake_in_torch():
        monkeypatch.setattr(torch, "randn_like", partial(draw_like, "standard_normal"))
        monkeypatch.setattr(torch, "rand_like", partial(draw_like, "random"))

    monkeypatch.setattr(
        Noise, "stream", lambda n, _: (draw(n.method, n.shape, n.dtype) for _ in itertools.count())
    )
    return clock, fake_in_torch


@pytest.mark.parametrize("greedy", [False, True])
@pytest.mark.parametrize(
    ("observation_space", "transformers", "envs"),
    [(VECTOR, [], 1), (NESTED, [ObservationNormalizer, FrameStacker, RewardNormalizer], 3)],
)
@pytest.mark.parametrize(("algorithm", "action_space"), ALGORITHMS)
def test_numpy_acts_as_torch_does(
    algorithm, action_space, observation_space, transformers, envs, greedy, noise
):
    def build(seed):
        torch.manual_seed(seed)
        chain = TransformerChain(observation_space, transformers)
        policy = algorithm(Task(chain.observation_space, action_space, num_unrollers=envs)).policy
        return TransformedPolicy(chain, policy) if transformers else policy

    layout = Layout(observation_space, action_space)
    time_step = layout.time_step(layout.empty(envs))
    time_step.env_id[:] = range(envs)
    policy, twin = build(0), build(0)
    twin.traceable = False
    weights = WeightsLayout.of(policy)
    slots = [np.zeros(weights.nbytes, np.uint8) for _ in range(2)]
    for seed, slot in enumerate(slots, start=1):
        WeightsPacker(weights).pack(build(seed), slot)
    in_numpy, in_torch = (Runner(one, time_step, slots, greedy=greedy) for one in (policy, twin))
    assert (in_numpy.fallback_reason, in_numpy.backend, in_torch.backend) == (None, "numpy", "torch")

    compiled = Runner(
        build(0), time_step, slots, greedy=greedy, factories=[make_compiled_runner, make_numpy_runner]
    )
    if observation_space is VECTOR and (action_space is BOX or (action_space is DISCRETE and greedy)):
        assert compiled.backend == "numba"

    clock, fake_in_torch = noise
    fake_in_torch()
    observation_space = copy.deepcopy(observation_space)
    observation_space.seed(0)
    for clock["step"] in range(12):
        time_step.step_type[:] = (clock["step"] + np.arange(envs)) % 5 != 0
        for column, space in zip(
            leaves(time_step.observation), leaves(space_nest(observation_space)), strict=True
        ):
            column[:] = [space.sample() for _ in range(envs)]
        for runner in (in_numpy, in_torch, compiled):
            runner.use_weights(clock["step"] % 2)
            runner.reset_state(np.flatnonzero(time_step.step_type == 0))
        expected = in_torch.step()
        for runner in (in_numpy, compiled):
            torch.testing.assert_close(runner.step(), expected, rtol=1e-4, atol=1e-5)
