"""Builds the agent that the trainer's settings describe."""

from collections.abc import Sequence

import numpy as np

from alf_async.algorithms.algorithm import OffPolicyAlgorithm, OnPolicyAlgorithm, Task
from alf_async.config.trainer_config import TrainerConfig
from alf_async.core.agents import PolicyAgents, assign_policies
from alf_async.core.errors import ConfError
from alf_async.core.spaces import Space
from alf_async.training.agent.agent import UNNAMED, Agent, Member
from alf_async.training.agent.residual import ChainBesideBase, Residual
from alf_async.training.agent.steps import Steps
from alf_async.training.algorithm_defaults import is_learning
from alf_async.transformers.chain import TransformerChain
from alf_async.transformers.frozen import FrozenEncoder
from alf_async.unroll.plant.change_limit import Limits
from alf_async.unroll.policy.policy import Policy


def build_agent(
    config: TrainerConfig,
    observation_space: Space,
    action_space: Space,
    envs_per_unroller: int,
    steps: Limits | None = None,
) -> Agent:
    """Runs in the trainer, and again in each unroller. The spaces are the env's own.

    With `steps`, the algorithm gives changes of the last command up to those sizes.
    """
    agents = assign_policies(observation_space, action_space, config.unroll.agent_policies)
    policies = agents or {UNNAMED: PolicyAgents((), (), observation_space, action_space)}
    members = {
        name: _build_member(config, own, envs_per_unroller, _shared_steps(steps or {}, own.agents))
        for name, own in policies.items()
    }
    return Agent(members, agents, config.self_play_pool)


def _shared_steps(joint: Limits, agents: Sequence[str]) -> Limits:
    """Agents that share a policy take steps that each of them may."""
    if not agents:
        return joint
    paths = [path[1:] for path in joint if path[0] == agents[0]]
    return {path: np.min([joint[agent, *path] for agent in agents], axis=0) for path in paths}


def _build_member(config: TrainerConfig, own: PolicyAgents, envs_per_unroller: int, limits: Limits) -> Member:
    observation_space, action_space = own.observation_space, own.action_space
    assert config.algorithm_ctor is not None
    ctors = config.data_transformer_ctor or ()
    is_residual = config.unroll.base_policy is not None and is_learning(config)
    residual = Residual(action_space, config.unroll.residual_scale) if is_residual else None
    steps = Steps(action_space, limits) if limits else None
    source = config.frozen_encoder
    if frozen := None if source is None else FrozenEncoder(observation_space, source):
        observation_space = frozen.feature_space(observation_space)
    chain = ChainBesideBase if residual else TransformerChain
    transformers = chain(observation_space, ctors if isinstance(ctors, Sequence) else [ctors], action_space)
    learned = residual or steps
    task = Task(
        transformers.observation_space,
        learned.action_space if learned else action_space,
        config.unroll.num_unrollers,
        envs_per_unroller * (len(own.agents) or 1),
        config.unroll.step_interval,
    )
    algorithm = config.algorithm_ctor(task)
    name = type(algorithm).__name__
    if not isinstance(algorithm, OffPolicyAlgorithm | OnPolicyAlgorithm):
        raise ConfError(
            f"TrainerConfig.algorithm_ctor gave {name}, which is not an Algorithm that can be trained. "
            "Subclass OffPolicyAlgorithm or OnPolicyAlgorithm from alf_async.algorithms.",
            setting="TrainerConfig.algorithm_ctor",
        )
    if not isinstance(getattr(algorithm, "policy", None), Policy):
        raise ConfError(f"{name} has no Policy to act with. Its constructor must set self.policy to one.")
    if algorithm.obeys_action_mask:
        transformers.carry_legal_choices()
    return Member(config, algorithm, transformers, residual, frozen, steps, own.agents)
