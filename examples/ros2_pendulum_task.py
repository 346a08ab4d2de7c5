"""The task of ros2_pendulum.gin: swing the pendulum up and hold it there, with Gymnasium's reward."""

import time

import numpy as np

import alf_async as alf


@alf.configurable
def upright_reward(observation, action, next_observation, info):
    sine, cosine = next_observation["gravity"]
    return -(np.arctan2(sine, cosine) ** 2 + 0.1 * next_observation["hinge"][0] ** 2 + 0.001 * action[0] ** 2)


@alf.configurable
def drop_anywhere(env):
    env.publish("/reset", "std_msgs/msg/Empty")
    time.sleep(0.02)  # until the robot has obeyed
