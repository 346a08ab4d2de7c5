"""A pendulum that does not wait, and a planner for it that thinks for 50 to 250 ms, as a large model would.

The planner is scripted. It plays the controller of swing_up.py through a model, which is 20% too light.
"""

import time

import gymnasium as gym
import numpy as np
from swing_up import swing_up

import alf_async as alf
from alf_async.envs.wall_clock import WallClock

DT = 0.01  # seconds


class StartsHanging(gym.Wrapper):
    def reset(self, **arguments):
        _, info = self.env.reset(**arguments)
        angle = np.pi + self.np_random.uniform(-0.2, 0.2)
        self.unwrapped.state = np.array([angle, 0.0])
        return np.array([np.cos(angle), np.sin(angle), 0], np.float32), info


@alf.configurable
def make_pendulum():
    env = StartsHanging(gym.make("Pendulum-v1", max_episode_steps=800))
    env.unwrapped.dt, env.unwrapped.m = DT, 1.25
    return WallClock(env)


def predict(angle, speed, torque):
    speed = np.clip(speed + (15 * np.sin(angle) + 3 * torque) * DT, -8, 8)
    return angle + speed * DT, speed


@alf.configurable
def slow_planner(observation, committed=None, seconds=(0.05, 0.25)):
    """A chunk if the run asks for chunks, and otherwise one action."""
    time.sleep(np.random.uniform(*seconds))
    if committed is None:
        return swing_up(observation)
    angle, speed, chunk = np.arctan2(observation[1], observation[0]), observation[2], []
    for step, (torque,) in enumerate(committed.actions):
        if step >= committed.delay:  # the steps before this will probably be over when the answer comes
            torque = np.clip(swing_up([np.cos(angle), np.sin(angle), speed])[0], -2, 2)
        angle, speed = predict(angle, speed, torque)
        chunk.append([torque])
    return chunk
