"""A plant with two cameras, and frozen encoders for it."""

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from torch import nn

from alf_async import configurable

SEEN = spaces.Dict(
    front=spaces.Box(0, 255, (16, 24, 3), np.uint8),
    joints=spaces.Box(-1, 1, (2,)),
    wrist=spaces.Box(0, 1, (1, 12, 12)),
)
HAND = spaces.Dict(arm=spaces.Box(-1, 1, (2,)), gripper=spaces.Discrete(3))


class TwoCameras(gym.Env):
    observation_space, action_space = SEEN, HAND

    def reset(self, *, seed=None, options=None):
        self._age = 0
        return SEEN.sample(), {}

    def step(self, action):
        assert HAND.contains(action)
        self._age += 1
        return SEEN.sample(), 1.0, False, self._age == 10, {}


gym.register("TwoCameras-v0", TwoCameras)


class Counted(nn.Module):
    """Adds a byte to a file for each frame that is not blank."""

    def __init__(self, gain=1.0, log=None):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Dropout(0.5))
        self.gain, self._log = nn.Parameter(torch.tensor(gain)), log

    def forward(self, frames):
        if self._log:
            with open(self._log, "ab") as file:
                file.write(b"." * int(frames.flatten(1).any(1).sum()))
        return self.layers(frames) * self.gain


@configurable
def counted(gain=1.0, log=None):
    return Counted(gain, log)
