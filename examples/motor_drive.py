"""A DC motor's current follows a moving target, under a PI controller. It needs:

pip install gym-electric-motor
"""

import gym_electric_motor as gem
import gymnasium as gym
import numpy as np

import alf_async as alf

STEPS = 200  # in an episode, which is 20 ms of the motor's time


class Drive(gym.Env):
    """Observes speed, current and the current's error, as shares of their limits. The action is the voltage.

    From episode `changes_at` on, the motor's constants are multiplied by the `changes`. Each episode's
    target follows from `seed` and its number, so two controllers can be given the very same task.
    """

    observation_space, action_space = gym.spaces.Box(-2, 2, (3,)), gym.spaces.Box(-1, 1, (1,))

    def __init__(self, seed, changes_at, changes):
        self._env = gem.make("Cont-CC-PermExDc-v0", visualization=()).unwrapped
        self._seed, self._changes_at, self._changes, self._episodes = seed, changes_at, changes, 0

    def reset(self, *, seed=None, options=None):
        if self._episodes == self._changes_at:
            motor = self._env.physical_system.electrical_motor
            for name, factor in self._changes.items():
                motor.motor_parameter[name] *= factor
            motor._update_model()
        self._episodes += 1
        return self._observe(self._env.reset(seed=100_000 * self._seed + self._episodes)[0]), {}

    def step(self, action):
        seen, reward, has_tripped, _, _ = self._env.step(action)
        observation = self._observe(seen)
        return observation, float(reward), bool(has_tripped), False, {"current": observation[1]}

    def _observe(self, seen):
        (speed, _, current, *_), (target,) = seen
        return np.float32([speed, current, target - current])


@alf.configurable
def make_drive(seed=0, changes_at=None, changes=None):
    return gym.wrappers.TimeLimit(Drive(seed, changes_at, changes), STEPS)


@alf.configurable
class PiController:
    def reset(self):
        self._summed = 0.0

    def __call__(self, observation):
        speed, _, error = observation
        self._summed += error
        return [1.1 * speed + 0.4 * error + 0.04 * self._summed]
