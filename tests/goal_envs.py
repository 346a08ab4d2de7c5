"""Envs with Gymnasium's goal interface."""

import abc
import itertools
import os

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from alf_async import configurable

_NAMES = itertools.count(1)


class Corridor(gym.Env):
    """A walk over whole numbers. Its `observation` names the step, and `history` has what happened."""

    action_space = spaces.Box(-1, 1, (1,))
    observation_space = spaces.Dict(
        {name: spaces.Box(-1e6, 1e6, (1,)) for name in ("observation", "achieved_goal", "desired_goal")}
    )

    def __init__(self, history=None, ends_at_goal=False, pit=None, miss=-1.0, goals=(1, 2), log=None):
        self.history = {} if history is None else history
        self.ends_at_goal, self.pit, self.miss, self.goals = ends_at_goal, pit, miss, goals
        if log:
            with open(log, "a") as file:
                file.write(f"{os.getpid()}\n")

    def compute_reward(self, achieved_goal, desired_goal, info):
        return self.miss + (np.abs(achieved_goal - desired_goal).sum(-1) < 0.5)

    @abc.abstractmethod
    def compute_terminated(self, achieved_goal, desired_goal, info):
        raise NotImplementedError  # as in the GoalEnv of gymnasium-robotics

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.goal, self.episode = 0, self.np_random.choice(self.goals), []
        return self.observe(), {}

    def observe(self):
        self.history[name := next(_NAMES)] = self.episode, len(self.episode)
        self.episode.append({"name": name, "place": self.place, "goal": self.goal})
        return {
            key: np.array([value], np.float32)
            for key, value in zip(self.observation_space, (self.place, self.goal, name), strict=True)
        }

    def step(self, action):
        self.place += int(self.np_random.integers(-1, 2))
        seen, info = self.observe(), {"cost": self.place % 3 / 8}
        reward = self.compute_reward(seen["achieved_goal"], seen["desired_goal"], info)
        ends = self.place == self.pit or (self.ends_at_goal and self.place == self.goal)
        return seen, float(reward), bool(ends), len(self.episode) > 8, info


class SaysWhereItEnds(Corridor):
    def compute_terminated(self, achieved_goal, desired_goal, info):
        return bool(self.ends_at_goal and np.linalg.norm(achieved_goal - desired_goal) < 0.5)


class Costly(Corridor):
    def compute_reward(self, achieved_goal, desired_goal, info):
        return super().compute_reward(achieved_goal, desired_goal, info) - info["cost"]


@configurable
class Bits(gym.Env):
    """Each action flips one bit. By chance, a goal is hardly ever reached."""

    def __init__(self, size=10):
        self.action_space = spaces.Discrete(size)
        self.observation_space = spaces.Dict(
            achieved_goal=spaces.MultiBinary(size), desired_goal=spaces.MultiBinary(size)
        )

    def compute_reward(self, achieved_goal, desired_goal, info):
        return (achieved_goal == desired_goal).all(-1).astype(float)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.bits, self.goal = self.np_random.integers(2, size=(2, self.action_space.n), dtype=np.int8)
        self.steps = 0
        return {"achieved_goal": self.bits.copy(), "desired_goal": self.goal}, {}

    def step(self, action):
        self.bits[action] ^= 1
        self.steps += 1
        reward = self.compute_reward(self.bits, self.goal, {})
        seen = {"achieved_goal": self.bits.copy(), "desired_goal": self.goal}
        return seen, reward, bool(reward), self.steps >= 2 * len(self.bits), {}


gym.register("Corridor-v0", Corridor)
