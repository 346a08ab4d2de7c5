"""Motors that log what reaches them, and wrappers as people write them."""

import os
from collections import deque
from pathlib import Path

import gymnasium as gym
import numpy as np
from fakes import Plant, PlantLog

LIMIT = 0.1


class Motor(Plant):
    """Has no hooks. It logs to a file of its own in `folder`, and only the first to open has the `fault`.

    A `strict` one, like rtgym, drops the command of an episode's last step and refuses any after it.
    """

    action_space = gym.spaces.Box(-1, 1, (1,), np.float32)
    safe_stop = None

    def __init__(self, folder, fault="", episode=4, strict=False):
        number = claim(Path(folder))
        self._strict, self._is_running = strict, False
        super().__init__(f"{folder}/motor{number}", episode + number % 2, "" if number else fault)

    def reset(self, **options):
        result = super().reset(**options)
        self._is_running = True
        return result

    def step(self, action):
        if self._strict and not self._is_running:
            raise RuntimeError("Call reset before step.")
        result = super().step(action)
        self._is_running = not result[3]
        if self._is_running or not self._strict:
            self._drive(action)
        return result

    def _drive(self, action):
        self._note("command", action[0])
        action += 0.5  # envs change their actions in place


class Braked:
    def safe_stop(self):
        self._call("safe_stop")


class Early:
    """`act_now` sends the command, and `step` only reads the sensors."""

    def act_now(self, action):
        self._call("act_now")
        Motor._drive(self, action)

    def _drive(self, action):
        pass


class BrakedMotor(Braked, Motor):
    pass


class EarlyMotor(Early, Motor):
    pass


class BrakedEarlyMotor(Braked, Early, Motor):
    pass


def claim(folder):
    number = 0
    while True:
        try:
            os.close(os.open(folder / f"motor{number}", os.O_CREAT | os.O_EXCL))
            return number
        except FileExistsError:
            number += 1


def motor_logs(folder):
    return [PlantLog(path) for path in sorted(Path(folder).glob("motor*"))]


def commands(log):
    return [value for *_, value in log.entries("command")]


class LimitInStep(gym.Wrapper):
    def step(self, action):
        return self.env.step(np.clip(action, -LIMIT, LIMIT))


class LimitAsAction(gym.ActionWrapper):
    def action(self, action):
        return action * np.float32(LIMIT)


class LimitThatForwards(LimitInStep):
    def __getattr__(self, name):
        return getattr(self.env, name)


class LimitInASubclass(gym.wrappers.TimeLimit):
    def __init__(self, env):
        super().__init__(env, 1000)

    def step(self, action):
        return super().step(np.clip(action, -LIMIT, LIMIT))


class Smooths(gym.Wrapper):
    """It takes note of a command only once the step has returned."""

    def reset(self, **options):
        self._held = np.full(1, 0.05, np.float32)
        return self.env.reset(**options)

    def step(self, action):
        held = 0.9 * self._held + 0.1 * action
        result = self.env.step(held.copy())
        self._held = held
        return result


class SmoothsAsAction(gym.ActionWrapper):
    _held = np.zeros(1, np.float32)

    def action(self, action):
        self._held = 0.5 * self._held + 0.5 * action
        return self._held.copy()


class Delays(gym.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self._on_the_way = deque(np.full((3, 1), 0.05, np.float32))

    def step(self, action):
        self._on_the_way.append(action.copy())
        return self.env.step(self._on_the_way.popleft())


class Ramps(gym.Wrapper):
    _held = np.zeros(1, np.float32)

    def step(self, action):
        self._held = self._held + np.clip(action - self._held, -0.02, 0.02)
        return self.env.step(self._held.copy())


class Refuses(gym.Wrapper):
    """A step after an episode's end, as Stable-Baselines3's Monitor does."""

    _needs_reset = True

    def reset(self, **options):
        self._needs_reset = False
        return self.env.reset(**options)

    def step(self, action):
        if self._needs_reset:
            raise RuntimeError("Tried to step an env that needs a reset")
        result = self.env.step(action)
        self._needs_reset = result[2] or result[3]
        return result


class Adapter(gym.Env):
    """Holds its env under another name."""

    def __init__(self, inner):
        self._inner = inner
        self.observation_space, self.action_space = inner.observation_space, inner.action_space

    def reset(self, **options):
        return self._inner.reset(**options)

    def step(self, action):
        return self._inner.step(action)

    def close(self):
        self._inner.close()


class Gripper(gym.Wrapper):
    """A second device, whose stop does not pass on."""

    def safe_stop(self):
        pass


LIMITS = [LimitInStep, LimitAsAction, LimitThatForwards, LimitInASubclass]
OTHERS = [Smooths, SmoothsAsAction, Delays, Ramps, Refuses, Adapter, gym.wrappers.RecordEpisodeStatistics]
