"""Chooses the learner for an algorithm, and finds out before the plant moves whether its device will do."""

import copy
import dataclasses
from typing import Any

import numpy as np
import torch

from alf_async.algorithms.algorithm import OffPolicyAlgorithm, OnPolicyAlgorithm
from alf_async.config.trainer_config import TrainerConfig
from alf_async.core.agents import AgentRows
from alf_async.core.errors import ConfError
from alf_async.core.layout import Layout
from alf_async.core.steps import StepType
from alf_async.training.agent.agent import Agent, JointAgent, with_defaults
from alf_async.training.learners.joint import JointLearner
from alf_async.training.learners.learner import Learner
from alf_async.training.learners.off_policy import OffPolicyLearner
from alf_async.training.learners.on_policy import OnPolicyLearner
from alf_async.training.learners.replay import ReplayBuffer

_SETTING = "TrainerConfig.device"
_EPISODE_ROWS = 16  # beyond those that one sample needs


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


def require_a_fit_device(agent: Agent, config: TrainerConfig, layout: Layout, device: torch.device) -> None:
    """It may lack a dtype, an operation or the memory. What fails on the CPU too is not its fault."""
    if isinstance(agent, JointAgent):
        for name, member in agent.members.items():
            require_a_fit_device(member, config, AgentRows(layout, name, agent.agents[name]).layout, device)
    elif device.type != "cpu" and (error := _failure(agent, config, layout, device)):  # noqa: SIM102
        if not _failure(agent, config, layout, torch.device("cpu")):
            raise ConfError(
                f"{_SETTING} is {str(device)!r}, which cannot run this conf: {error:.300} Try 'cpu'.",
                setting=_SETTING,
            )


def _failure(agent: Agent, config: TrainerConfig, layout: Layout, device: torch.device) -> str | None:
    """Of one update of a copy, on a made-up episode."""
    rows = layout.example(_EPISODE_ROWS + agent.transformers.history + (config.mini_batch_length or 0))
    rows["sequence"], rows["discount"] = np.arange(len(rows)), 1
    rows["step_type"] = np.where(rows["sequence"], StepType.MID, StepType.FIRST)
    is_off_policy = isinstance(agent.algorithm, OffPolicyAlgorithm)
    config = dataclasses.replace(config, initial_collect_steps=1, prior_data=(), unroll_length=len(rows))
    replay_rows = 2 * len(rows) if is_off_policy else None
    config = dataclasses.replace(config, reward_function=None, replay_buffer_length=replay_rows)
    try:
        with torch.random.fork_rng(devices=[]):
            learner = make_learner(copy.deepcopy(agent).to(device), config, layout, 1, device, seed=0)
            learner.add(rows)
            for value in next(learner.train(policy_version=0), {}).values():
                float(value)  # which waits for the device
    except Exception as error:
        return f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
    return None
