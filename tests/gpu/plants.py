"""Envs and parts for the confs of this folder's runs. They need no extra."""

import time

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from torch import nn

from alf_async import Observer, configurable


@configurable
class Pennies:
    """A parallel env in which the higher of two numbers wins."""

    possible_agents = ("left", "right")

    def observation_space(self, agent):
        return spaces.Box(0, 5, (1,))

    def action_space(self, agent):
        return spaces.Box(-1, 1, (1,))

    def _each(self, value):
        return dict.fromkeys(self.possible_agents, value)

    def reset(self, seed=None, options=None):
        self.agents, self._age = list(self.possible_agents), 0
        return self._each(np.float32([0])), self._each({})

    def step(self, actions):
        self._age += 1
        self.agents = self.agents if self._age < 5 else []
        lead = float(actions["left"][0] - actions["right"][0])
        seen, rewards = self._each(np.float32([self._age])), {"left": lead, "right": -lead}
        return seen, rewards, self._each(not self.agents), self._each(False), self._each({})

    def close(self):
        pass


@configurable
class Branching(nn.Module):
    """No graph can hold this encoder."""

    def __init__(self, space):
        super().__init__()
        self.output_size = space.shape[0]

    def forward(self, observation):
        return observation if observation.sum() > -1e9 else -observation


@configurable
class Noise(gym.Env):
    """It has HalfCheetah's spaces, and takes next to no time."""

    observation_space, action_space = spaces.Box(-np.inf, np.inf, (17,), np.float64), spaces.Box(-1, 1, (6,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.normal(size=17), {}

    def step(self, action):
        return self.np_random.normal(size=17), float(action[0]), False, False, {}


@configurable
class Stopwatch(Observer):
    """Prints the updates a second, from the end of the first `settling` ones, and then stops the run."""

    def __init__(self, settling, seconds):
        self._count, self._seconds, self._began = -settling, seconds, None

    def _now(self):
        if self.run.device.type == "cuda":
            torch.cuda.synchronize(self.run.device)
        return time.monotonic()

    def on_update(self, metrics):
        self._count += 1
        if self._count == 0:
            self._began = self._now()
        elif self._began and time.monotonic() > self._began + self._seconds:
            print(f"updates a second: {self._count / (self._now() - self._began)}", flush=True)
            self._began = None
            self.run.control.stop()
