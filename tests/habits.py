"""Plants with the habits of real driver code and real sensors."""

import argparse
import contextlib
import getpass
import logging.config
import os
import signal
import threading

import gymnasium as gym
import numpy as np
from absl import flags
from fakes import Plant
from gymnasium import spaces

flags.DEFINE_string("arm_port", "left", "")


class Selfish(Plant):
    """Has every habit that should simply work."""

    def __init__(self, **arguments):
        logging.config.dictConfig({"version": 1, "root": {"level": "CRITICAL", "handlers": []}})
        logging.disable()
        os.chdir("assets")
        assert (argparse.ArgumentParser().parse_args(), flags.FLAGS.arm_port) == (
            argparse.Namespace(),
            "left",
        )
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        threading.Thread(target=threading.Event().wait, name="camera reader").start()
        super().__init__(**arguments)

    def step(self, action):
        for number in (signal.SIGTERM, signal.SIGALRM, signal.SIGPIPE):
            signal.signal(number, signal.SIG_DFL)
        os.kill(os.getpid(), signal.SIGPIPE)  # as a write to a closed socket does
        return super().step(action)


class Demanding(Plant):
    def __init__(self, **arguments):
        parser = argparse.ArgumentParser()
        parser.add_argument("--port", required=True)
        parser.parse_args()


class Asking(Plant):
    def step(self, action):
        while True:
            try:
                return input("Score: ")
            except Exception:
                logging.warning("That is no score. " * 100)


class Secretive(Plant):
    def step(self, action):
        while True:
            with contextlib.suppress(EOFError):
                return getpass.getpass()


class Chatty(Plant):
    def step(self, action):
        print("The motor is humming. " * 200)
        return super().step(action)


class Gripper(Plant):
    """Every second episode is a success. One reading can be wild, and the bounds come from a calibration."""

    action_space = spaces.Box(-1, 1, (1,), np.float32)

    def __init__(self, glitch=0.0, reach=np.inf, **arguments):
        super().__init__(**arguments)
        self._glitch, self.observation_space = glitch, spaces.Box(-reach, reach, (3,), np.float32)

    def step(self, action):
        observation, *rest, _ = super().step(action)
        observation[2] += self._glitch * (self._steps == 30)
        is_success = self._steps % (2 * self._episode) == 0
        return observation, *rest, {"is_success": is_success, "heat": [40.0, 60.0]}


for each in (Selfish, Demanding, Asking, Secretive, Chatty, Gripper):
    gym.register(f"{each.__name__}-v0", each)


def env_line(name):
    return f"create_environment.env_name = 'habits:{name}-v0'"
