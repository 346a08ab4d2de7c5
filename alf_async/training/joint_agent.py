"""The agent for an env of several agents: one member for each policy, and any pool of opponents."""

import functools
from collections.abc import Mapping

import torch

from alf_async.algorithms.algorithm import Algorithm, Progress
from alf_async.core.joint import PolicyAgents
from alf_async.core.spaces import Space
from alf_async.policy.joint import JointPolicy, by_policy
from alf_async.policy.players import OpponentPool, SelfPlayPolicy
from alf_async.policy.policy import Policy
from alf_async.training.agent import Agent
from alf_async.transformers.chain import TransformerChain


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
