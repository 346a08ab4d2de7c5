"""The Panda of examples/panda_pick.py without its reward, and a script that marks its episodes."""

import contextlib
import sys
import threading
from pathlib import Path

import gymnasium as gym

import alf_async as alf
from alf_async.tools.control import ask

sys.path.append(str(Path(__file__).parents[1] / "examples"))

from panda_pick import make_panda

_REACTION_SECONDS = 0.2


class HiddenReward(gym.Wrapper):
    """Nothing that is learned from tells of a success, and the episode goes on after one.

    With a `marked_folder`, it marks each success there, and a failure after 2.5 s without one.
    In one episode of four, the cube then slips back to the floor before it is high enough.
    """

    def __init__(self, env: gym.Env, marked_folder: str | None) -> None:
        super().__init__(env)
        self._folder, self._episodes = marked_folder, 0

    def reset(self, **arguments):
        self._episodes, self._steps, self._is_marked = self._episodes + 1, 0, False
        return self.env.reset(**arguments)

    def step(self, action):
        cube = self.unwrapped.data.jnt("block").qpos
        if self._folder and self._episodes % 4 == 0 and cube[2] > 0.07:
            cube[1:3] = cube[1] + 0.06, 0.02
        observation, _, terminated, truncated, info = self.env.step(action)
        self._steps += 1
        is_lifted = info.pop("is_success")
        if self._folder and not self._is_marked and (is_lifted or self._steps == 25):
            self._is_marked = True
            threading.Timer(_REACTION_SECONDS, self._mark, ["success" if is_lifted else "failure"]).start()
        return observation, 0.0, terminated and not is_lifted, truncated, info | {"is_lifted": is_lifted}

    def _mark(self, word: str) -> None:
        with contextlib.suppress(alf.AlfError):  # The collection may be complete.
            ask(Path(self._folder), word, 10)


@alf.configurable
def make_marked_panda(marked_folder: str | None = None, is_hidden: bool = True) -> gym.Env:
    return HiddenReward(make_panda(), marked_folder) if is_hidden else make_panda()
