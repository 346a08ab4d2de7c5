"""A robot that tips over while XQC's range opens, as the motor sees it."""

import numpy as np
import pytest

pytestmark = pytest.mark.system

MODULE = """
import gymnasium as gym, numpy as np

class Tipping(gym.Env):
    '''It pays for its command, and in the `tips` episodes next to nothing from step 200 on.

    In the `lies` episodes it is down from the start, and in the `wanders` ones it goes nowhere.
    '''

    observation_space = action_space = gym.spaces.Box(-1, 1, (1,))

    def __init__(self, tips=(), is_sparse=False, lies=(), wanders=()):
        self._lies, self._wanders = lies, wanders
        self._tips, self._noise, self._episodes = tips, 0.01 * (not is_sparse), -1
        self._log = open("motor", "a", buffering=1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._episodes, self._age = self._episodes + 1, 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        print(action[0], file=self._log)
        self._age += 1
        is_down = self._episodes in self._lies or (self._episodes in self._tips and self._age > 200)
        reward = (not is_down) * (1 + action[0]) + self._noise * self.np_random.normal()
        reward = (-1) ** self._age / 3 - 0.05 if self._episodes in self._wanders else reward
        return np.zeros(1, np.float32), reward, False, self._age == 400, {}

gym.register("Tipping-v0", Tipping)
"""


def largest_commands(runs, steps, **env):
    """Returns that of each episode. The range opens over 1,200 steps, from step 400."""
    (runs.folder / "tipping.py").write_text(MODULE)
    run = runs.train(
        "create_environment.env_name = 'tipping:Tipping-v0'",
        f"create_environment.env_kwargs = {env}",
        "TrainerConfig.algorithm_ctor = @XqcAlgorithm",
        "XqcAlgorithm.actor_hidden_sizes = (8,)",
        "XqcAlgorithm.critic_hidden_sizes = (8,)",
        async_unroll=False,
        unroll_step_interval=0,
        unroll_length=10,
        num_env_steps=steps,
        initial_collect_steps=400,
    ).finish()
    return np.abs(np.loadtxt(runs.folder / "motor")).reshape(-1, 400).max(1), run.output


def test_the_range_narrows_after_an_upset_and_opens_at_half_the_pace(runs):
    largest, output = largest_commands(runs, 3600, tips=[2], wanders=[0])
    # It tips at a reach of 0.64, goes back to 0.5, and gains 0.12 in each episode.
    assert largest[3] < 0.64 and largest[4] < 0.76 and largest[-1] > 0.9
    assert "goes back to 50%" in output


@pytest.mark.parametrize("env", [{"tips": [2], "is_sparse": True}, {"tips": [5]}], ids=["sparse", "open"])
def test_a_sparse_reward_or_a_range_that_is_open_already_loses_nothing(runs, env):
    largest, output = largest_commands(runs, 3600, **env)
    assert largest[3:].min() > 0.76 and "broke off" not in output


@pytest.mark.parametrize(("lies", "setbacks"), [([3, 4], 3), ([1, 3, 4], 0), ([0, 3], 0)])
def test_a_robot_that_starts_on_its_back_by_itself_keeps_its_range(runs, lies, setbacks):
    assert largest_commands(runs, 3600, tips=[2], lies=lies)[1].count("broke off") == setbacks


def test_a_task_whose_reward_always_ends_early_still_gets_the_whole_range(runs):
    largest, output = largest_commands(runs, 6000, tips=list(range(99)))
    assert output.count("broke off") == 3 and largest[-1] > 0.9
