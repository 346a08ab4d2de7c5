"""Chooses the learner for an algorithm, and finds out before the plant moves whether its device will do."""

import copy
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from alf_async.algorithms.algorithm import OffPolicyAlgorithm, OnPolicyAlgorithm
from alf_async.config.trainer_config import TrainerConfig
from alf_async.core.agents import AgentRows
from alf_async.core.errors import ConfError
from alf_async.core.layout import Layout, Rows
from alf_async.core.steps import StepType
from alf_async.training.agent.agent import UNNAMED, Agent, Member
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
) -> Learner:
    """`agent` must be on `device` already. `num_sources` counts the envs of all unrollers.

    `base` is the unrollers' base_policy.
    """
    config, device = agent.with_defaults(config), torch.device(device)
    layouts, splitters = _own_rows(agent, layout)
    # Memory is shared by what an env step adds to each replay, so that all reach equally far back.
    sizes = {
        name: member.rows_per_step * ReplayBuffer.bytes_per_row(layouts[name])
        for name, member in agent.members.items()
    }
    learners = {}
    for name, member in agent.members.items():
        sources, share = num_sources * member.rows_per_step, sizes[name] / sum(sizes.values())
        learners[name] = _class_for(member)(member, config, layouts[name], sources, device, seed, base, share)
    return Learner(agent, learners, splitters)


def _own_rows(agent: Agent, layout: Layout) -> tuple[dict[str, Layout], Mapping[str, Callable[[Rows], Rows]]]:
    """Returns for each policy the layout of its rows, and the function that takes them from the env's."""
    if not agent.agents:
        return {UNNAMED: layout}, {UNNAMED: lambda rows: rows}
    splitters = {name: AgentRows(layout, name, own) for name, own in agent.agents.items()}
    return {name: splitter.layout for name, splitter in splitters.items()}, splitters


def _class_for(member: Member) -> type[OnPolicyLearner | OffPolicyLearner]:
    return OnPolicyLearner if isinstance(member.algorithm, OnPolicyAlgorithm) else OffPolicyLearner


def require_a_fit_device(agent: Agent, config: TrainerConfig, layout: Layout, device: torch.device) -> None:
    """A device may lack a dtype, an operation or the memory. What fails on the CPU too is not its fault."""
    if device.type == "cpu":
        return
    for name, own in _own_rows(agent, layout)[0].items():
        member = agent.members[name]
        error = _failure(member, config, own, device)
        if error and not _failure(member, config, own, torch.device("cpu")):
            raise ConfError(
                f"{_SETTING} is {str(device)!r}, which cannot run this conf: {error:.300} Try 'cpu'.",
                setting=_SETTING,
            )


def _failure(member: Member, config: TrainerConfig, layout: Layout, device: torch.device) -> str | None:
    """Updates a copy once, on a made-up episode, and returns what went wrong."""
    rows = layout.example(_EPISODE_ROWS + member.transformers.history + (config.mini_batch_length or 0))
    rows["sequence"], rows["discount"] = np.arange(len(rows)), 1
    rows["step_type"] = np.where(rows["sequence"], StepType.MID, StepType.FIRST)
    is_off_policy = isinstance(member.algorithm, OffPolicyAlgorithm)
    config = dataclasses.replace(config, initial_collect_steps=1, prior_data=(), unroll_length=len(rows))
    replay_rows = 2 * len(rows) if is_off_policy else None
    config = dataclasses.replace(config, reward_function=None, replay_buffer_length=replay_rows)
    try:
        with torch.random.fork_rng(devices=[]):
            learner = _class_for(member)(copy.deepcopy(member).to(device), config, layout, 1, device, 0, None)
            learner.add(rows)
            for value in next(learner.train(policy_version=0), {}).values():
                float(value)  # This waits for the device.
    except Exception as error:
        return f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
    return None
