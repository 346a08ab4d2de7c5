"""Runs PPO on real envs in this process, with weights that can be made to lag."""

import copy
import functools
from collections import deque

import numpy as np
import torch
from internal.config import TrainerConfig
from internal.core import Layout, leaves, map_nest
from internal.training import build_agent, learner_for
from internal.unroll import probe

from alf_async import StepType
from alf_async.algorithms import PpoAlgorithm, Progress


def tensors(arrays):
    return map_nest(lambda array: torch.tensor(array.copy()), arrays)


class Session:
    def __init__(self, make_env, count=8, lag=0, seed=0, device="cpu", ppo=(), **settings):
        torch.manual_seed(seed)
        self.envs = [make_env() for _ in range(count)]
        for index, env in enumerate(self.envs):
            env.reset(seed=1000 * seed + index)
        spaces = self.envs[0].observation_space, self.envs[0].action_space
        config = TrainerConfig(algorithm_ctor=functools.partial(PpoAlgorithm, **dict(ppo)), **settings)
        self.agent = build_agent(config, *spaces, count)
        self.actor = copy.deepcopy(self.agent.policy)
        bare = Layout(*spaces)
        self.layout = Layout(*spaces, {}, *probe(self.actor, bare.time_step(bare.empty(count)), False))
        self.learner = learner_for(self.agent.to(device), config, self.layout, count, device, seed)
        self.sent = deque(maxlen=lag + 1)
        self.returns = []
        self.state = self.actor.initial_state(count)
        self.rows = self.layout.empty(count)
        self.rows["source"], self.rows["step_type"] = range(count), StepType.LAST

    @torch.no_grad()
    def tick(self):
        rows, view = self.rows, functools.partial(self.layout.view, self.rows)
        observations, actions = view("observation"), view("action")
        rows["sequence"] += 1
        for index, env in enumerate(self.envs):
            row = rows[index]
            if row["step_type"] == StepType.LAST:
                observation, _ = env.reset()
                row["step_type"], row["episode_return"], row["reward"], row["discount"] = (
                    StepType.FIRST,
                    0,
                    0,
                    1,
                )
                for leaf in leaves(self.state):
                    leaf[index] = 0
            else:
                action = map_nest(lambda column: column[index], actions)  # noqa: B023
                observation, row["reward"], terminated, truncated, _ = env.step(action)
                row["step_type"] = StepType.LAST if terminated or truncated else StepType.MID
                row["discount"] = not terminated
                row["episode_return"] += row["reward"]
            map_nest(lambda column, value: column.__setitem__(index, value), observations, observation)  # noqa: B023
        self.returns += rows["episode_return"][rows["step_type"] == StepType.LAST].tolist()
        map_nest(np.copyto, view("prev_action"), actions)
        step = self.actor.rollout_step(tensors(self.layout.time_step(rows)), self.state)
        recorded = self.actor.recorded_state(self.state)
        for group, nest in [("action", step.output), ("policy_state", recorded), ("policy_info", step.info)]:
            map_nest(lambda column, tensor: np.copyto(column, tensor.numpy()), view(group), nest)
        self.state = step.state
        self.learner.add(rows)

    def iterate(self, fraction=0.0):
        """Gathers a rollout, learns from it and returns the metrics of each gradient step."""
        self.sent.append(
            {name: value.cpu().clone() for name, value in self.agent.policy.state_dict().items()}
        )
        self.actor.load_state_dict(self.sent[0])
        while not self.learner.ready:
            self.tick()
        self.agent.set_progress(0, Progress(0, 0, fraction))
        return list(self.learner.train(1))

    def train(self, iterations):
        """Returns the mean return of the last 50 episodes."""
        for iteration in range(iterations):
            self.iterate(iteration / iterations)
        return np.mean(self.returns[-50:])
