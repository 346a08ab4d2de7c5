"""Plants that take positions, and log each command beside the one before it and the pose."""

import json
import os
import time
from pathlib import Path
from typing import ClassVar

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from motors import claim

from alf_async import configurable

LOW, HIGH = np.float32([-100, 0]), np.float32([100, 180])
HOMES = np.float32([[70, 20], [-90, 150], [35, 90]])
SAG = 0.5


@configurable
class Arm(gym.Env):
    """Two servos, which close half of the gap at each step and hang SAG under their commands.

    It observes the steps of its episode and then the pose. With a `wheel`, a third element is a speed.
    A person moves the first joint during the steps in `helped`, and a `wall` stops that joint. A list
    gives the wall's place at each step of an episode.
    """

    observation_space = spaces.Box(-np.inf, np.inf, (3,), np.float32)

    def __init__(self, folder, episode=7, wheel=False, helped=(), wall=np.inf, fails_at=None):
        Path(folder).mkdir(exist_ok=True)
        self._number = claim(Path(folder))
        self._log = Path(folder) / f"motor{self._number}"
        self.action_space = spaces.Box(
            np.float32([*LOW, -5][: 2 + wheel]), np.float32([*HIGH, 5][: 2 + wheel])
        )
        self._episode, self._helped, self._wall, self._fails_at = episode, helped, wall, fails_at
        self._steps, self._resets = 0, self._number

    def _note(self, event, **values):
        with self._log.open("a") as file:
            values = {name: np.asarray(value).tolist() for name, value in values.items()}
            print(json.dumps({"event": event, "pid": os.getpid(), **values}), file=file)

    def _observe(self):
        return np.float32([self._age, *self._pose])

    def reset(self, *, seed=None, options=None):
        self._age, self._resets = 0, self._resets + 1
        self._pose = self._target = HOMES[self._resets % len(HOMES)].copy()
        self._note("reset")
        return self._observe(), {}

    def _command(self, action, event="command"):
        self._note(event, command=action[:2], before=self._target, pose=self._pose, wheel=action[2:].sum())
        self._target = np.float32(action[:2])

    def _command_in_step(self, action):
        self._command(action)

    def step(self, action):
        self._age, self._steps, info = self._age + 1, self._steps + 1, {}
        if self._steps == self._fails_at:
            raise OSError("The bus is down.")
        if self._steps in self._helped:
            info["intervene_action"] = np.float32([self._pose[0] * 0.8, self._target[1], *action[2:]])
            self._command(info["intervene_action"], "person")
        else:
            self._command_in_step(action)
        wall = np.take(self._wall, self._age - 1, mode="clip")
        self._pose = np.minimum((self._pose + self._target - SAG) / 2, [wall, np.inf])
        return self._observe(), -abs(float(self._pose[0])) / 100, False, self._age >= self._episode, info

    def close(self):
        self._note("close")


@configurable
class CountingArm(Arm):
    """It takes and gives whole numbers, as a servo's encoder does."""

    def __init__(self, folder, **arguments):
        super().__init__(folder, **arguments)
        self.action_space = spaces.Box(np.int32([-105, 0]), np.int32([105, 180]), dtype=np.int32)

    def _observe(self):
        return super()._observe().round()


class EarlyArm(Arm):
    def act_now(self, action):
        self._command(action)

    def _command_in_step(self, action):
        pass


class Holds:
    def hold_action(self, observation):
        return [*observation[1:], 0][: self.action_space.shape[0]]


@configurable
class HoldingArm(Holds, Arm):
    pass


class HoldingEarlyArm(Holds, EarlyArm):
    pass


@configurable
def pair_of_arms(folder, **arguments):
    """A PettingZoo env. The left arm ends after three steps, and stays listed."""
    from pettingzoo import ParallelEnv

    class Pair(ParallelEnv):
        metadata: ClassVar = {}
        possible_agents: ClassVar = ["arm_0", "arm_1"]

        def __init__(self):
            self._arms = {agent: Arm(folder, **arguments) for agent in self.possible_agents}

        def observation_space(self, agent):
            return self._arms[agent].observation_space

        def action_space(self, agent):
            return self._arms[agent].action_space

        def reset(self, seed=None, options=None):
            self.agents = list(self._arms)
            return {agent: arm.reset()[0] for agent, arm in self._arms.items()}, {}

        def step(self, actions):
            results = {agent: self._arms[agent].step(actions[agent]) for agent in self.agents}
            seen, rewards, ended, cut, infos = ({at: own[i] for at, own in results.items()} for i in range(5))
            self.agents = [] if cut["arm_1"] else self.agents
            return seen, rewards, ended | {"arm_0": seen["arm_0"][0] >= 3}, cut, infos

    return Pair()


@configurable
def hold(observation):
    return observation[1:]


def hold_with_wheel(observation):
    return [*observation[1:], 0]


@configurable
def towards_the_middle(observation):
    return [0, 90]


@configurable
def slow_plan(observation):
    """Twelve steps of one unit each, which take longer to plan than to carry out."""
    time.sleep(0.08)
    return observation[1:] + SAG + np.arange(1, 13)[:, None]


def events(folder):
    """For each motor."""
    return [[*map(json.loads, path.read_text().splitlines())] for path in sorted(Path(folder).glob("motor*"))]


def sent(folder, name):
    return np.array([each[name] for log in events(folder) for each in log if each["event"] == "command"])


def largest_share(folder, other="before"):
    """Of the range, between a command and the one before it, or the "pose"."""
    return (np.abs(sent(folder, "command") - sent(folder, other)) / (HIGH - LOW)).max()
