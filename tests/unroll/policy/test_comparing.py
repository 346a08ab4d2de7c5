"""A runner that would answer otherwise than torch never acts."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from internal.unroll import TorchRunner
from torch import nn
from unrollers import SyncUnroller

from alf_async import AlgStep, Policy
from alf_async.algorithms import DqnAlgorithm, PpoAlgorithm, SacAlgorithm, Task, Td3Algorithm, XqcAlgorithm


class Grid(gym.Env):
    observation_space = gym.spaces.Box(-np.inf, np.inf, (3, 3))

    def __init__(self, action_space=gym.spaces.Box(-1e6, 1e6, (9,))):  # noqa: B008
        self.action_space, self._steps = action_space, 0

    def _shown(self):
        return np.arange(-4, 5, dtype=np.float32).reshape(3, 3) + self._steps

    def reset(self, *, seed=None, options=None):
        return self._shown(), {}

    def step(self, action):
        self._steps += 1
        return self._shown(), 0.0, False, False, {}


class Expression(Policy):
    def __init__(self, function, traceable):
        super().__init__()
        self._function, self.traceable = function, traceable
        self.gain = nn.Parameter(torch.zeros(1))

    def initial_state(self, batch_size):
        return torch.zeros(batch_size, 9)

    def recorded_state(self, state):
        return ()

    def rollout_step(self, time_step, state):
        action, state = self._function(self, time_step.observation, state)
        return AlgStep(action.reshape(1, 9), state)


def actions(function, traceable=True, runners=()):
    policy = Expression(function, traceable)
    with SyncUnroller(Grid, lambda: policy, runners=runners, seed=0) as unroller:
        assert policy.gain == policy.env_steps == 0
        unroller.update_parameter(Expression(function, traceable))
        return unroller.gather_transitions(3).action, unroller.backend, unroller.fallback_reason


@pytest.mark.parametrize(
    "function",
    [
        lambda _, x, state: (x[0, :, (2, 1, 0)], state),
        lambda _, x, state: (nn.functional.elu_(x.clone(), 1.0, 2.0), state),
        lambda _, x, state: (state, x.transpose(1, 2).contiguous().transpose(1, 2).reshape(1, 9)),
        lambda _, x, state: (state, x.flatten(1)),
        lambda _, x, state: (torch.bernoulli((x[0, :, (2, 1, 0)] > 0).float()), state),
    ],
)
def test_the_actions_are_torchs(function):
    np.testing.assert_allclose(actions(function)[0], actions(function, traceable=False)[0], rtol=1e-6)


FAULTS = {
    "action": lambda answer, policy: answer._replace(actions=[answer.actions[0][:, ::-1]]),
    "state": lambda answer, policy: answer._replace(recorded=[leaf * 1.01 for leaf in answer.recorded]),
    "once trained": lambda answer, policy: answer._replace(actions=[answer.actions[0] + policy.gain.numpy()]),
    "after warm-up": lambda answer, policy: answer._replace(
        actions=[answer.actions[0] + policy.env_steps.item()]
    ),
    None: lambda answer, policy: answer,
}


@pytest.mark.parametrize("fault", FAULTS)
def test_any_runner_is_compared_also_on_a_policy_that_draws_noise(fault):
    class Other(TorchRunner):
        name = "other"

        def poll(self, seconds):
            return FAULTS[fault](super().poll(seconds), self._call.policy)

    _, backend, reason = actions(lambda _, x, state: (x + torch.randn_like(x), x.flatten(1)), False, [Other])
    assert (backend, "than torch" in (reason or "")) == (("torch", True) if fault else ("other", False))


@pytest.mark.parametrize("algorithm", [XqcAlgorithm, SacAlgorithm, Td3Algorithm, DqnAlgorithm, PpoAlgorithm])
@pytest.mark.parametrize("greedy", [False, True])
def test_the_built_in_policies_pass(algorithm, greedy):
    space = gym.spaces.Discrete(4) if algorithm is DqnAlgorithm else gym.spaces.Box(-1, 1, (6,))
    make = lambda *spaces: algorithm(Task(*spaces)).policy  # noqa: E731
    with SyncUnroller(lambda: Grid(space), lambda a, b: make(a, b), greedy=greedy) as unroller:
        assert (unroller.backend, unroller.fallback_reason) == ("numba", None)
