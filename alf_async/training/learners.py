"""Chooses the learner for an algorithm."""

from typing import Any

import torch

from alf_async.algorithms.algorithm import OnPolicyAlgorithm
from alf_async.config.trainer_config import TrainerConfig
from alf_async.core.agent_rows import AgentRows
from alf_async.core.layout import Layout
from alf_async.replay.buffer import ReplayBuffer
from alf_async.training.agent import Agent, with_defaults
from alf_async.training.joint_agent import JointAgent
from alf_async.training.joint_learner import JointLearner
from alf_async.training.learner import Learner
from alf_async.training.off_policy import OffPolicyLearner
from alf_async.training.on_policy import OnPolicyLearner


def make_learner(
    agent: Agent,
    config: TrainerConfig,
    layout: Layout,
    num_sources: int,
    device: torch.device | str,
    seed: int,
    base: Any = None,
    memory_share: float = 1.0,
) -> Learner:
    """`agent` must be on `device` already. `num_sources` counts the envs of all unrollers.

    `base` is the unrollers' base_policy.
    """
    if isinstance(agent, JointAgent):
        splitters = {name: AgentRows(layout, name, own) for name, own in agent.agents.items()}
        # By what an env step adds to each, so that all replays reach equally far back.
        sizes = {
            name: len(each.acts_for) * ReplayBuffer.bytes_per_row(splitters[name].layout)
            for name, each in agent.members.items()
        }
        learners = {}
        for name, each in agent.members.items():
            own, sources = splitters[name].layout, num_sources * len(each.acts_for)
            share = sizes[name] / sum(sizes.values())
            learners[name] = make_learner(each, config, own, sources, device, seed, memory_share=share)
        return JointLearner(agent, splitters, learners)
    kind = OnPolicyLearner if isinstance(agent.algorithm, OnPolicyAlgorithm) else OffPolicyLearner
    config = with_defaults(config, agent.algorithm)
    return kind(agent, config, layout, num_sources, torch.device(device), seed, base, memory_share)
