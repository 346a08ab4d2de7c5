"""PettingZoo envs that tests share. Spawned processes import them from here."""

import json
from pathlib import Path
from typing import ClassVar

import numpy as np
import torch
from fakes import misbehave
from gymnasium import spaces
from pettingzoo import ParallelEnv

from alf_async import AlgStep, Policy, configurable


@configurable
class Crew(ParallelEnv):
    """Each agent observes [the episode's step, its own number], and earns its action's first element.

    `stays` gives each agent the spans of steps for which it is there. With a `log`, each command is noted.
    """

    metadata: ClassVar = {"render_modes": ["rgb_array"]}
    render_mode = None

    def __init__(self, stays=None, wide=(), log=None, fault=""):
        self._stays = stays or {"red_0": [(0, 5)], "red_1": [(0, 5)]}
        self.possible_agents, self._wide, self._log, self._fault = list(self._stays), wide, log, fault
        self._steps = 0

    def observation_space(self, agent):
        return spaces.Box(-1000, 1000, (3 if agent in self._wide else 2,))

    def action_space(self, agent):
        return spaces.Box(-100, 100, (2 if agent in self._wide else 1,))

    def note(self, event, value=None):
        if self._log:
            with open(self._log, "a") as file:
                print(json.dumps([event, value]), file=file)

    def _observe(self, agents):
        return {
            agent: np.array(
                [self._age, self.possible_agents.index(agent), *[7] * (agent in self._wide)], "f4"
            )
            for agent in agents
        }

    def _present(self):
        return [agent for agent, spans in self._stays.items() if any(a <= self._age < b for a, b in spans)]

    def reset(self, seed=None, options=None):
        self.note("reset", seed)
        self._age = 0
        self.agents = self._present()
        return self._observe(self.agents), {agent: {} for agent in self.agents}

    def step(self, actions):
        self.note("step", {str(agent): action[0].item() for agent, action in actions.items()})
        assert set(actions) == set(self.agents)
        self._age, self._steps = self._age + 1, self._steps + 1
        if self._steps == 7:
            misbehave(self._fault)
        before, self.agents = self.agents, self._present()
        agents = list(dict.fromkeys([*before, *self.agents]))
        rewards = {agent: float(actions[agent][0]) if agent in before else 0.0 for agent in agents}
        left = {agent: agent not in self.agents for agent in agents}
        infos = {agent: {"number": self.possible_agents.index(agent)} for agent in agents}
        return self._observe(agents), rewards, left, dict.fromkeys(agents, False), infos

    def render(self):
        return np.full((16, 16, 3), 10 * self._age, np.uint8)

    def close(self):
        self.note("close")


@configurable
class StoppableCrew(Crew):
    def safe_stop(self):
        self.note("safe_stop")


def noted(log, event=None):
    entries = map(json.loads, Path(log).read_text().splitlines() if Path(log).exists() else [])
    return [value if event else (name, value) for name, value in entries if event in (None, name)]


class Counter(Policy):
    """Its action is its weight, plus the steps that it has taken in the agent's episode."""

    traceable = True

    def __init__(self, observation_space, action_space, value=0.0):
        super().__init__()
        self.value = torch.nn.Parameter(torch.full(action_space.shape, float(value)))

    def initial_state(self, batch_size):
        return torch.zeros(batch_size, 1)

    def rollout_step(self, time_step, state):
        return AlgStep(
            self.value + state, state + 1, {"before": time_step.prev_action, "id": time_step.env_id}
        )


def bid_high(observation):
    return [2.0]


def bid_by_side(observation, agent):
    return [5.0 if agent == "red_0" else -5.0]


class Rising:
    def reset(self):
        self._bid = -1

    def __call__(self, observation):
        self._bid += 1
        return [self._bid]
