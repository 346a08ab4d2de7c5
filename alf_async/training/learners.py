"""Chooses the learner for an algorithm."""

from typing import Any

import torch

from alf_async.algorithms.algorithm import OnPolicyAlgorithm
from alf_async.config.trainer_config import TrainerConfig
from alf_async.core.layout import Layout
from alf_async.training.agent import Agent, with_defaults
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
) -> Learner:
    """`agent` must be on `device` already. `num_sources` counts the envs of all unrollers.

    `base` is the unrollers' base_policy.
    """
    kind = OnPolicyLearner if isinstance(agent.algorithm, OnPolicyAlgorithm) else OffPolicyLearner
    return kind(
        agent, with_defaults(config, agent.algorithm), layout, num_sources, torch.device(device), seed, base
    )
