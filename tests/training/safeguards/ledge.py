"""A cart that earns its place and falls off at 1, and what guards it. Its motor notes each command."""

import os
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from fake_policies import CountingAlgorithm
from gymnasium import spaces

import alf_async as alf
from alf_async.algorithms import Update


class Ledge(gym.Env):
    """A command of 1 moves it by 0.1. Each step earns `offset` more than its place."""

    observation_space, action_space = spaces.Box(0, 2, (1,)), spaces.Box(-1, 1, (1,))

    def __init__(self, log=None, episode=50, offset=0.0, start=0.5, helped=(), info=None):
        self._log = os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT) if log else None
        self._episode, self._offset, self._start, self._helped = episode, offset, start, helped
        self._info, self.steps, self.stops = info or (lambda place: {"place": place}), [], 0

    def reset(self, *, seed=None, options=None):
        self._place, self._age = self._start, 0
        return np.float32([self._place]), {}

    def step(self, action):
        is_helped = self._age in self._helped
        command = 0.0 if is_helped else float(action[0])
        self.steps.append((self._place, command))
        if self._log:
            os.write(self._log, f"{self._place} {command}\n".encode())
        self._place, self._age = round(max(self._place + 0.1 * command, 0), 6), self._age + 1
        info = self._info(self._place) | ({"intervene_action": np.float32([0])} if is_helped else {})
        observation, is_over = np.float32([self._place]), self._age >= self._episode
        return observation, self._place + self._offset, self._place >= 1, is_over, info

    def safe_stop(self):
        self.stops += 1
        if self._log:
            os.write(self._log, b"# stopped\n")


gym.register("Ledge-v0", Ledge)


def motor(path):
    """Returns where the cart was, and what it was told there."""
    return np.loadtxt(path, ndmin=2).T


def was_stopped(path):
    return Path(path).read_text().endswith("# stopped\n")


@alf.configurable
def near_the_edge(observation, fault=""):
    if observation[0] > 0.75 and fault == "raise":
        raise OSError("the range finder is gone")
    if observation[0] > 0.75 and fault == "hang":
        time.sleep(600)
    return observation[0] > 0.75


@alf.configurable
def back_off(observation):
    return [-0.5]


@alf.configurable
class Pushing(CountingAlgorithm):
    """Its action is always `command`."""

    def __init__(self, task, command=1.0):
        super().__init__(task)
        self.policy.count.data.fill_(command)
        self.policy.weight = torch.nn.Parameter(torch.zeros(1, 1))

    def update(self, batch):
        return Update({})


@alf.configurable
class Drive(gym.Env):
    """A step earns 1, and `gain` times its command. From step `changes_at` on, the gain is `later`.

    With `every`, that holds only for one episode in so many.
    """

    observation_space = action_space = gym.spaces.Box(-1, 1, (1,))

    def __init__(self, log, episode=100, gain=1.0, changes_at=10**9, later=-1.0, every=1):
        self._log, self._episode, self._steps = open(log, "a", buffering=1), episode, 0  # noqa: SIM115
        self._gain = lambda: gain if self._steps < changes_at or self._steps // episode % every else later

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._age = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        print(action[0], file=self._log)
        reward = 1 + self._gain() * action[0] + 0.1 * self.np_random.normal()
        self._steps, self._age = self._steps + 1, self._age + 1
        return np.zeros(1, np.float32), reward, False, self._age == self._episode, {}


@alf.configurable
class Peak(Drive):
    """The best command is 0.1. For 400 steps from step 4,000, every command earns 1 less."""

    def step(self, action):
        observation, reward, *rest = super().step(action)
        loss = action[0] + 20 * (action[0] - 0.1) ** 2 + (4000 < self._steps <= 4400)
        return observation, reward - loss, *rest


@alf.configurable
def stand_still(observation):
    return [0.0]


@alf.configurable
def the_less_the_better(observation, action, next_observation, info):
    return 1 - action[0]


def train(runs, *lines, env=None, **settings):
    """Starts a run whose `motor` is a new file. It is in sync mode, unless told otherwise."""
    log = runs.folder / f"motor{len(list(runs.folder.glob('motor*')))}"
    conf = [
        "import training.safeguards.ledge",
        "create_environment.env_name = 'Ledge-v0'",
        f"create_environment.env_kwargs = { {'log': str(log), **(env or {})} }",
        "TrainerConfig.algorithm_ctor = @Pushing",
    ]
    run = runs.train(*conf, *lines, **{"async_unroll": False, "unroll_step_interval": 0, **settings})
    run.motor = log
    return run


GUARDED = ["TrainerConfig.is_unsafe = @near_the_edge", "TrainerConfig.fallback_policy = @back_off"]
