"""A task that is learned in seconds: the best action is 12 + the cue. Also controllers for it."""

import os

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from internal.config import TrainerConfig
from internal.core import ArraySpec, Layout
from internal.training import build_agent, learner_for
from runs.recordings import record

import alf_async as alf
from alf_async import StepType


class Cue(gym.Env):
    """Observes [cue, age]. Its motor notes each command beside the cue. Every third episode is a success."""

    observation_space = spaces.Box(-10, 10, (2,), np.float32)
    action_space = spaces.Box(10, 14, (1,), np.float32)

    def __init__(self, log=None, length=5, helped_at=None):
        self._log = os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT) if log else None
        self._length, self._helped_at, self._episodes, self.commands = length, helped_at, 0, []

    def _observe(self):
        self._cue = self.np_random.choice([-1.0, 1.0])
        return np.float32([self._cue, self._age])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._age, self._episodes = 0, self._episodes + 1
        return self._observe(), {}

    def step(self, action):
        info = {"is_success": self._episodes % 3 == 0, "heat": 2.0 * self._age}
        if self._age == self._helped_at:
            info["intervene_action"] = action = np.float32([14])
        self.commands.append((self._cue, float(action[0])))
        if self._log:
            os.write(self._log, f"{self._cue} {action[0]}\n".encode())
        reward, self._age = 1 - abs(action[0] - 12 - self._cue) / 2, self._age + 1
        return self._observe(), reward, False, self._age == self._length, info


gym.register("Cue-v0", Cue)


@alf.configurable
def controller(observation, gain=0.5):
    return [12 + gain * observation[0]]


class Counting:
    """Shows how many observations it has had in this episode."""

    def reset(self):
        self._seen = 0

    def __call__(self, observation):
        self._seen += 1
        return [10 + self._seen / 10]


def layout_of(has_base=False, info=(), action_space=Cue.action_space):
    specs = {key: ArraySpec((), np.dtype(np.float64)) for key in info}
    return Layout(Cue.observation_space, action_space, specs, has_base=has_base)


def episodes(layout, count, act=lambda cue: 12 + cue, length=5, source=0):
    """Rows as an unroller gives them."""
    rows = layout.empty(count * (length + 1))
    age = np.arange(len(rows)) % (length + 1)
    cue = np.random.default_rng(source).choice([-1, 1], len(rows))
    rows["observation"], rows["sequence"], rows["discount"] = np.stack([cue, age], 1), np.arange(len(rows)), 1
    rows["step_type"] = np.select([age == 0, age == length], [StepType.FIRST, StepType.LAST], StepType.MID)
    rows["prev_action"][age > 0] = np.reshape(act(np.roll(cue, 1)), (-1, *layout.action_space.shape))[age > 0]
    rows["reward"], rows["source"], rows["episode_return"] = age > 0, source, age
    if layout.has_base:
        rows["base_action"][:, 0] = 12 + 0.5 * cue
    return rows


def store(folder, layout, rows):
    return str(record(folder, [rows], layout))


def build(ctor, layout, **settings):
    settings = {"initial_collect_steps": 0, "mini_batch_size": 32, "replay_buffer_length": 1000, **settings}
    config = TrainerConfig(algorithm_ctor=ctor, **settings)
    agent = build_agent(config, layout.observation_space, layout.action_space, 1)
    return agent, learner_for(agent, config, layout, base=config.unroll.base_policy)
