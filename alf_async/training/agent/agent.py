"""An algorithm with its data transformers, or one for each policy, and the trainer's defaults for it."""

import dataclasses
import functools
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from alf_async.algorithms.algorithm import Algorithm, OffPolicyAlgorithm, OnPolicyAlgorithm, Progress
from alf_async.config.trainer_config import TrainerConfig
from alf_async.core.agents import PolicyAgents
from alf_async.core.errors import ConfError
from alf_async.core.nest import Nest, Path, map_nest
from alf_async.core.spaces import Space
from alf_async.core.validation import nearest
from alf_async.training.agent.residual import PhasedPolicy, Residual
from alf_async.training.agent.steps import MARK, SteppingPolicy, Steps
from alf_async.transformers.chain import TransformedPolicy, TransformerChain
from alf_async.transformers.frozen import EncodedPolicy, FrozenEncoder
from alf_async.unroll.policy.joint import JointPolicy, OpponentPool, SelfPlayPolicy, by_policy
from alf_async.unroll.policy.policy import Policy

_GENERIC_DEFAULTS = {
    "unroll_length": 0,
    "initial_collect_steps": 1000,
    "mini_batch_size": 256,
    "mini_batch_length": 2,
    "num_updates_per_train_iter": 1,
    "priority_replay": False,
    "image_shift": 0.0,
}
_STEPS_AFTER_A_HEAD_START = 200  # before learning, so that the first few are not learned by heart


class Agent(nn.Module):
    """Everything that learning changes. Its `state_dict` holds each tensor once."""

    def __init__(
        self,
        algorithm: Algorithm,
        transformers: TransformerChain,
        residual: Residual | None = None,
        frozen_encoder: FrozenEncoder | None = None,
        steps: Steps | None = None,
    ) -> None:
        super().__init__()
        self.algorithm = algorithm
        self.transformers = transformers
        self.residual = residual
        self.frozen_encoder = frozen_encoder
        self.steps = steps
        self.own_path: Path = ("observation",) if residual else ()  # to the env's part of what a policy sees
        self.progress = Progress(env_steps=0, updates=0, fraction=0.0)
        self.acts_for: Sequence[str] = ()  # in an env of several agents
        self.register_load_state_dict_pre_hook(_refuse_steps_as_positions)

    @property
    def members(self) -> Mapping[str, "Agent"]:
        """Those that learn, by the name of their policy. The only one of an env without agents has none."""
        return {"": self}

    @property
    def first_member(self) -> "Agent":
        """All have the same kind of algorithm and of transformers."""
        return next(iter(self.members.values()))

    @functools.cached_property
    def policy(self) -> Policy:
        """What the unroller runs. It is made of the submodules, so it is not registered as another."""
        policy = self.algorithm.policy
        if self.residual or self.transformers.stages:
            policy = TransformedPolicy(self.transformers, policy)
        if self.residual:
            policy = PhasedPolicy(policy, self.residual)
        if self.steps:
            policy = SteppingPolicy(policy, self.steps)
        return EncodedPolicy(self.frozen_encoder, policy, self.own_path) if self.frozen_encoder else policy

    def start_around(self, calm_action: Nest) -> None:
        """The calm command is in the env's units. A correction or a step starts around 0."""
        for member in self.members.values():
            own = calm_action[member.acts_for[0]] if member.acts_for else calm_action
            device = member.algorithm.policy.iteration.device
            batch = map_nest(functools.partial(_as_batch, device=device), own)
            is_relative = member.residual or member.steps
            member.algorithm.start_around(map_nest(torch.zeros_like, batch) if is_relative else batch)

    def set_progress(self, iteration: int, progress: Progress) -> None:
        self.progress = progress
        policy = self.algorithm.policy
        policy.iteration.fill_(iteration)
        policy.env_steps.fill_(progress.env_steps)
        self.algorithm.follow_schedule(progress)
        if self.residual:
            self.residual.follow_schedule(progress, self.algorithm.is_trained(progress))


def _refuse_steps_as_positions(agent: Agent, stored: Mapping[str, Any], prefix: str, *_: object) -> None:
    if f"{prefix}steps.{MARK}" in stored and not agent.steps:
        raise ConfError(
            "These weights have learned changes of the last command, and this module would send them as "
            "whole positions. Give their run as base_policy, or export it with python -m alf_async.export."
        )


def _as_batch(leaf: Any, device: torch.device) -> torch.Tensor:
    return torch.as_tensor(leaf, device=device)[None]


def with_defaults(config: TrainerConfig, algorithm_or_ctor: Any) -> TrainerConfig:
    """Fills in the settings left at None, and refuses those that the algorithm cannot work with.

    Only an instance is sure to know its defaults, so pass the conf's own settings again once there is one.
    """
    algorithm = _unwrapped(algorithm_or_ctor)
    kind = algorithm if isinstance(algorithm, type) else type(algorithm)
    defaults: Mapping[str, Any] = {**_GENERIC_DEFAULTS, **getattr(algorithm, "trainer_defaults", {})}
    settings = [field.name for field in dataclasses.fields(config)]
    for name in defaults.keys() - settings:
        raise ConfError(
            f"{kind.__name__}.trainer_defaults has {name!r}, which is not a setting of TrainerConfig."
            + nearest(name, settings)
        )
    if (config.init_from or config.pretrain_updates) and issubclass(kind, OffPolicyAlgorithm):
        warm_up = min(defaults["initial_collect_steps"], _STEPS_AFTER_A_HEAD_START)
        defaults = {**defaults, "initial_collect_steps": warm_up}
    missing = {name: value for name, value in defaults.items() if getattr(config, name) is None}
    config = dataclasses.replace(config, **missing)
    _check_combinations(config, kind)
    return config


def is_learning(config: TrainerConfig) -> bool:
    return getattr(config.algorithm_ctor, "learns", True)


def is_on_policy(config: TrainerConfig) -> bool:
    """As far as can be told before the algorithm is built: a function that builds one hides its class."""
    kind = _unwrapped(config.algorithm_ctor)
    return (
        issubclass(kind, OnPolicyAlgorithm) if isinstance(kind, type) else config.max_policy_lag is not None
    )


def _unwrapped(ctor: Any) -> Any:
    """The class behind partials and decorators, where there is one."""
    while not hasattr(ctor, "trainer_defaults"):
        inner = ctor.func if isinstance(ctor, functools.partial) else inspect.unwrap(ctor)
        if inner is ctor:
            break
        ctor = inner
    return ctor


def _check_combinations(config: TrainerConfig, kind: type) -> None:
    if issubclass(kind, OnPolicyAlgorithm) and config.priority_replay:
        raise ConfError(
            f"{kind.__name__} is on-policy and has no replay. Unset TrainerConfig.priority_replay.",
            setting="TrainerConfig.priority_replay",
        )
    if issubclass(kind, OnPolicyAlgorithm) and config.unroll.base_policy is not None:
        raise ConfError(
            f"{kind.__name__} is on-policy, and cannot learn a correction that is phased in. Unset "
            "TrainerConfig.base_policy, or use XqcAlgorithm, SacAlgorithm or Td3Algorithm.",
            setting="base_policy",
        )
    if issubclass(kind, OffPolicyAlgorithm):
        if config.pretrain_updates and kind.imitation_loss is OffPolicyAlgorithm.imitation_loss:
            raise ConfError(
                f"TrainerConfig.pretrain_updates needs {kind.__name__} to define imitation_loss(batch).",
                setting="TrainerConfig.pretrain_updates",
            )
        if config.priority_replay_initial == "td_error" and kind.td_error is OffPolicyAlgorithm.td_error:
            raise ConfError(
                f"TrainerConfig.priority_replay_initial = 'td_error' needs {kind.__name__} to define "
                "td_error(batch), as DqnAlgorithm does.",
                setting="TrainerConfig.priority_replay_initial",
            )
        if config.mini_batch_length == 1:
            raise ConfError(
                f"TrainerConfig.mini_batch_length is 1, but {kind.__name__} needs two rows for a transition. "
                "Set it to n + 1 for n-step returns.",
                setting="TrainerConfig.mini_batch_length",
            )
        if config.max_policy_lag is not None:
            raise ConfError(
                f"{kind.__name__} is off-policy and learns from steps of any age. "
                "Unset TrainerConfig.max_policy_lag.",
                setting="TrainerConfig.max_policy_lag",
            )


class _Members(Algorithm):
    """Lets a checkpoint treat them as one algorithm."""

    def __init__(self, members: Mapping[str, Agent]) -> None:
        super().__init__()
        self.members, self._members = by_policy(members), dict(members)

    def make_optimizers(self) -> dict[str, torch.optim.Optimizer]:
        return {
            f"{policy}/{name}": optimizer
            for policy, member in self._members.items()
            for name, optimizer in member.algorithm.optimizers.items()
        }


class JointAgent(Agent):
    def __init__(
        self, members: Mapping[str, Agent], agents: Mapping[str, PolicyAgents], space: Space, pool_size: int
    ) -> None:
        super().__init__(_Members(members), TransformerChain(space, ()))
        self._members, self.agents = dict(members), agents
        self.updates = dict.fromkeys(members, 0)  # each warms up and follows its schedules by its own
        self.pool = OpponentPool(self.current, pool_size) if pool_size else None

    @property
    def members(self) -> Mapping[str, Agent]:
        return self._members

    @functools.cached_property
    def current(self) -> Policy:
        """The members' policies, without any opponent."""
        policies = {name: member.policy for name, member in self._members.items()}
        return JointPolicy(policies, self.agents, any(member.steps for member in self._members.values()))

    @functools.cached_property
    def policy(self) -> Policy:
        return SelfPlayPolicy(self.current, self.pool) if self.pool else self.current

    def set_progress(self, iteration: int, progress: Progress) -> None:
        self.progress = progress
        for name, member in self._members.items():
            member.set_progress(iteration, progress._replace(updates=self.updates[name]))
