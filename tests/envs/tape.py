import gymnasium as gym
import numpy as np
from gymnasium import spaces

DT = 0.01


class Tape(gym.Env):
    """Observes how many steps it has taken, pays 1 for each, and keeps their actions."""

    observation_space = spaces.Box(0, np.inf, ())
    action_space = spaces.Discrete(100)
    dt = DT

    def __init__(self, length=None, on_step=lambda: None):
        self.length, self.on_step, self.stops = length, on_step, 0

    def reset(self, *, seed=None, options=None):
        self.actions = []
        return 0, {}

    def step(self, action):
        self.on_step()
        self.actions.append(action)
        return len(self.actions), 1.0, len(self.actions) == self.length, False, {}

    def safe_stop(self):
        self.stops += 1
