"""The task of so101.gin: from its home, the arm is to reach a pose as quickly as it can."""

import numpy as np

import alf_async as alf

HOME, GOAL = [0, -60, 60, 30, 0, 50], np.array([45, -10, 10, -10])  # degrees, and the gripper in percent


@alf.configurable
def is_there(observation):
    return np.abs(observation["state"][:4] - GOAL).max() < 8


@alf.configurable
def reach_reward(observation, action, next_observation, info):
    info["is_success"] = is_there(next_observation)
    return float(info["is_success"])


@alf.configurable
def go_home(env):
    env.move_to(HOME, seconds=1.5)
