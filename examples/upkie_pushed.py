"""Upkie, a wheeled biped, balances in PyBullet while it is pushed. It needs:

pip install upkie pybullet scipy loop-rate-limiters upkie-description
"""

import logging

import gymnasium as gym
import numpy as np
import upkie.envs
from upkie.utils.external_force import ExternalForce

import alf_async as alf

RATE = 200  # Hz, as on the robot


class Pushed(gym.Wrapper):
    """Pushes the torso for 0.1 s in every 2. A step earns up to 1, for staying upright and near the start."""

    def __init__(self, env, strongest_push):
        super().__init__(env)
        self._strongest_push, self._steps = strongest_push, 0

    def reset(self, **arguments):
        self._steps = 0
        self._push(0.0)
        return self.env.reset(**arguments)

    def step(self, action):
        self._steps += 1
        if self._steps % (2 * RATE) == RATE // 2:
            self._push(self.np_random.uniform(-1, 1) * self._strongest_push)
        elif self._steps % (2 * RATE) == RATE // 2 + RATE // 10:
            self._push(0.0)
        observation, _, has_fallen, truncated, _ = self.env.step(action)
        pitch, position, _, _ = observation
        reward = 0.5 * np.exp(-((pitch / 0.2) ** 2)) + 0.5 * np.exp(-(position**2))
        return observation, reward, has_fallen, truncated, {}

    def safe_stop(self):
        if self._steps:
            self.env.step(np.zeros(1, np.float32))

    def _push(self, newtons):
        self.unwrapped.backend.set_external_forces({"torso": ExternalForce([newtons, 0.0, 0.0])})


@alf.configurable
def make_upkie(strongest_push=20.0):
    upkie.envs.register()
    logging.getLogger("upkie").setLevel(logging.ERROR)  # it announces each fall
    env = gym.make("Upkie-PyBullet-Pendulum", frequency=RATE, gui=False, regulate_frequency=False)
    return gym.wrappers.TimeLimit(Pushed(env, strongest_push), 5 * RATE)


@alf.configurable
def balance(observation, pitch_gain=10.0):
    """The wheels' speed, in m/s. Upkie's own example has a pitch gain of 10."""
    pitch, position, _, speed = observation
    return np.array([pitch_gain * pitch + position + 0.1 * speed])


@alf.configurable
def is_tipping(observation):
    return abs(observation[0]) > 0.15  # radians; the detuned controller seldom recovers from much more
