"""An env with something to see, and an algorithm that shows which rewards it is taught."""

import gymnasium as gym
import numpy as np
from fake_policies import CountingAlgorithm
from fakes import Plant
from gymnasium import spaces

import alf_async as alf

MARKUP = '=1+1,"<img src=x onerror=document.title=1>&amp;'


class Slide(Plant):
    """A block slides to the right by itself, and reaches the edge after 100 steps."""

    action_space = spaces.Box(-100, 100, (1,), np.float32)

    def __init__(self, key="place", **settings):
        self._key = key
        self.observation_space = spaces.Dict(
            {key: spaces.Box(0, 1, (1,)), "front": spaces.Box(0, 255, (24, 32, 3), np.uint8)}
        )
        super().__init__(**settings)

    def _observe(self):
        place, picture = min(self._age / 100, 1), np.full((24, 32, 3), 40, np.uint8)
        picture[8:16, (left := round(24 * place)) : left + 8] = 255, 160, 0
        return {self._key: np.float32([place]), "front": picture}

    def step(self, action):
        self._steps, self._age = self._steps + 1, self._age + 1
        self._call("step", action[0])
        return self._observe(), 0.5, False, self._age >= self._episode, {"age": self._age}


@alf.configurable
def is_at_step_30(observation):
    return abs(next(value for key, value in observation.items() if key != "front")[0] - 0.3) < 0.005


@alf.configurable
def steady(observation):
    return [-50.0]


@alf.configurable
class RewardTeller(CountingAlgorithm):
    """Whenever that changes, it prints the rewards and discounts that a hundred updates have seen."""

    gamma = 0.5

    def __init__(self, task):
        super().__init__(task)
        self._batches, self._told = [], None

    def update(self, batch):
        self._batches.append(batch)
        if len(self._batches) == 100:
            pairs = {
                pair
                for each in self._batches
                for pair in zip(each.reward.tolist(), each.discount.abs().tolist(), strict=True)
            }
            self._batches = []
            if pairs != self._told:
                self._told = pairs
                print("Taught:", sorted(pairs), flush=True)
        return super().update(batch)


gym.register("Slide-v0", Slide)
