"""Trains a simulated SO-101 arm from the README's lines and one more, and measures its servos' commands.

usage: python benchmarks/first_commands.py

It needs so101-nexus, and takes a minute. The run is paused, resumed and stopped with the control command. It
exits with 1 if a command is further than 5% of a joint's range from the one before it or from the pose.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import gymnasium as gym
import numpy as np

import alf_async as alf

CONF = """
create_environment.env_name = 'so101_nexus.mujoco:MuJoCoTouch-v1'
TrainerConfig.algorithm_ctor = @XqcAlgorithm
TrainerConfig.async_unroll = True
TrainerConfig.unroll_step_interval = 0.02
TrainerConfig.num_env_steps = 100000
create_environment.hold_action = 'observation[0:6]'

import first_commands
create_environment.wrappers = [@LoggedServos]
"""
WARM_UP, PAUSE_AT, STOP_AT, LARGEST = 500, 1200, 2400, 0.05


class LoggedServos(gym.Wrapper):
    """Notes each step's age, and how far the simulator's targets are from those before and from the pose."""

    def reset(self, **options):
        self._age = 0
        return self.env.reset(**options)

    def step(self, action):
        data, space = self.unwrapped.data, self.action_space
        before, pose = data.ctrl[:6].copy(), data.qpos[:6].copy()
        result = self.env.step(action)
        shares = [
            (np.abs(data.ctrl[:6] - other) / (space.high - space.low)).max() for other in (before, pose)
        ]
        with open("servos.txt", "a") as file:
            print(self._age, *shares, file=file)
        self._age += 1
        return result


def main() -> None:
    os.environ["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).resolve().parent), *sys.path[1:]])
    os.chdir(tempfile.mkdtemp())
    Path("arm.gin").write_text(CONF)
    (log := Path("servos.txt")).touch()
    trainer = subprocess.Popen([sys.executable, "-m", "alf_async.train", "--conf=arm.gin", "--root_dir=run"])
    for steps, word in [(PAUSE_AT, "pause"), (0, "resume"), (STOP_AT, "stop")]:
        while log.read_text().count("\n") < steps and trainer.poll() is None:
            time.sleep(0.2)
        subprocess.run([sys.executable, "-m", "alf_async.control", "--root_dir=run", word], check=True)
    trainer.wait()
    ages, *_ = (table := np.loadtxt(log)).T
    parts = {
        "The warm-up": table[:WARM_UP],
        "While learning": table[WARM_UP:],
        f"The first command after each of {(ages == 0).sum()} resets, one after the pause": table[ages == 0],
        "The last command": table[-1:],
    }
    for name, rows in parts.items():
        print(f"{name}: {rows[:, 1].max():.1%} from the command before, {rows[:, 2].max():.1%} from the pose")
    sys.exit(int(table[:, 1:].max() > LARGEST))


if __name__ == "__main__":
    main()
else:
    alf.configurable(LoggedServos)
