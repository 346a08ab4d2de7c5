"""Everything that learning changes, and how it is built: a member for each policy, and any opponents."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from alf_async.algorithms.algorithm import Algorithm, OffPolicyAlgorithm, OnPolicyAlgorithm, Progress, Task
from alf_async.config.trainer_config import TrainerConfig
from alf_async.core.agents import PolicyAgents, assign_policies
from alf_async.core.errors import ConfError
from alf_async.core.nest import Nest, Path, map_nest
from alf_async.core.spaces import Space
from alf_async.training.agent.residual import ChainBesideBase, PhasedPolicy, Residual
from alf_async.training.agent.stages import Stage, Stages
from alf_async.training.agent.steps import SteppingPolicy, Steps, is_mark
from alf_async.training.algorithm_defaults import is_learning, with_defaults
from alf_async.transformers.chain import TransformedPolicy, TransformerChain
from alf_async.transformers.frozen import EncodedPolicy, FrozenEncoder
from alf_async.unroll.plant.change_limit import Limits
from alf_async.unroll.policy.devices import upload
from alf_async.unroll.policy.joint import JointPolicy, OpponentPool, SelfPlayPolicy, by_policy
from alf_async.unroll.policy.policy import Policy

UNNAMED = ""  # This stands for the name of the only policy of an env without agents.


class Member(nn.Module):
    """One policy, with all that it needs to learn. The names of its submodules are keys of checkpoints."""

    def __init__(
        self,
        config: TrainerConfig,
        algorithm: Algorithm,
        transformers: TransformerChain,
        residual: Residual | None,
        frozen_encoder: FrozenEncoder | None,
        steps: Steps | None,
        acts_for: tuple[str, ...],
        action_space: Space,
    ) -> None:
        super().__init__()
        self.algorithm = algorithm
        self.transformers = transformers
        self.residual = residual
        self.frozen_encoder = frozen_encoder
        self.steps = steps
        self.acts_for = acts_for  # It is empty in an env without agents.
        self.action_space = action_space  # It is the algorithm's, and so may be of corrections or steps.
        self.rows_per_step = len(acts_for) or 1  # Each of its agents makes a row of one env's step.
        self.own_path: Path = ("observation",) if residual else ()  # to the env's part of what a policy sees
        self.stages = Stages(config, algorithm, residual)

    @functools.cached_property
    def policy(self) -> Policy:
        """It is made of the submodules, so it is not registered as another."""
        policy = self.algorithm.policy
        if self.residual or self.transformers.stages:
            policy = TransformedPolicy(self.transformers, policy)
        if self.residual:
            policy = PhasedPolicy(policy, self.residual)
        if self.steps:
            policy = SteppingPolicy(policy, self.steps, self.algorithm.smoothness)
        return EncodedPolicy(self.frozen_encoder, policy, self.own_path) if self.frozen_encoder else policy

    def start_around(self, calm_action: Nest) -> None:
        """The calm command is the whole env's, in its units. A correction or a step starts around 0."""
        own = calm_action[self.acts_for[0]] if self.acts_for else calm_action
        device = self.algorithm.policy.iteration.device
        batch = map_nest(lambda leaf: upload(np.array(leaf)[None], device), own)
        is_relative = self.residual or self.steps
        self.algorithm.start_around(map_nest(torch.zeros_like, batch) if is_relative else batch)

    def set_progress(self, iteration: int, progress: Progress) -> None:
        self.algorithm.policy.iteration.fill_(iteration)
        self.algorithm.policy.env_steps.fill_(progress.env_steps)
        self.stages.advance(progress)


class Agent(nn.Module):
    """Holds the members by the name of their policy. An env without agents has one, which is UNNAMED.

    Its `state_dict` has each tensor once. Named members lie under `algorithm.members`, and the parts of the
    unnamed one lie at the top. That is the layout of checkpoints, so reach the parts through `members`.
    """

    algorithm: nn.Module

    def __init__(
        self, members: Mapping[str, Member], agents: Mapping[str, PolicyAgents], pool_size: int
    ) -> None:
        super().__init__()
        self.members, self.agents = dict(members), agents
        self.residual: Residual | None = None  # An env with agents can have no base policy.
        if agents:
            self.algorithm = nn.ModuleDict({"members": by_policy(members)})
        else:
            for name, part in members[UNNAMED].named_children():
                setattr(self, name, part)
        self.learns = all(member.algorithm.learns for member in members.values())
        self.takes_steps = any(member.steps for member in members.values())
        # A named policy may sit out some of the run's updates, and follows its schedules by its own.
        self.own_updates = dict.fromkeys(agents, 0)
        self.pool = OpponentPool(self.current, pool_size) if agents and pool_size else None
        self.register_load_state_dict_pre_hook(_refuse_steps_as_positions)

    @functools.cached_property
    def current(self) -> Policy:
        """This acts through the members' policies, without any opponent."""
        policies = {name: member.policy for name, member in self.members.items()}
        return JointPolicy(policies, self.agents, self.takes_steps) if self.agents else policies[UNNAMED]

    @functools.cached_property
    def policy(self) -> Policy:
        """This is what the unroller runs."""
        return SelfPlayPolicy(self.current, self.pool) if self.pool else self.current

    @property
    def optimizers(self) -> dict[str, torch.optim.Optimizer]:
        return {
            with_policy_name(policy, name): optimizer
            for policy, member in self.members.items()
            for name, optimizer in member.algorithm.optimizers.items()
        }

    @property
    def stages(self) -> dict[str, set[Stage]]:
        return {name: member.stages.current for name, member in self.members.items()}

    @property
    def acts_by_learning(self) -> bool:
        return all(member.stages.acts_by_learning for member in self.members.values())

    def with_defaults(self, config: TrainerConfig) -> TrainerConfig:
        for member in self.members.values():
            config = with_defaults(config, member.algorithm)
        return config

    def start_around(self, calm_action: Nest) -> None:
        """A policy with a head start stays as it is."""
        for member in self.members.values():
            if not member.algorithm.has_head_start:
                member.start_around(calm_action)

    def set_progress(self, iteration: int, progress: Progress) -> None:
        for name, member in self.members.items():
            updates = self.own_updates.get(name, progress.updates)
            member.set_progress(iteration, progress._replace(updates=updates))


def with_policy_name(policy: str, key: str) -> str:
    """Returns the key under which a run has one policy's metric or optimizer."""
    return key if policy == UNNAMED else f"{policy}/{key}"


def _refuse_steps_as_positions(agent: Agent, stored: Mapping[str, Any], prefix: str, *_: object) -> None:
    has_steps = any(key.startswith(prefix) and is_mark(key) for key in stored)
    if has_steps and not agent.takes_steps:
        raise ConfError(
            "These weights have learned changes of the last command, and this module would send them as "
            "whole positions. Give their run as base_policy, or export it with python -m alf_async.export."
        )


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
    steps = Steps(action_space, limits, config.unroll.step_interval) if limits else None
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
    algorithm.corrects_a_base = is_residual
    if algorithm.obeys_action_mask:
        transformers.carry_legal_choices()
    return Member(config, algorithm, transformers, residual, frozen, steps, own.agents, task.action_space)
