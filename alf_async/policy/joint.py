"""The policy for an env of several agents: each agent's own policy, on a batch of envs and agents."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from alf_async.core.errors import ConfError
from alf_async.core.joint import AGENTS, STEPS, PolicyAgents
from alf_async.core.nest import Nest, leaves, map_nest
from alf_async.core.steps import AlgStep, StepType, TimeStep
from alf_async.policy.policy import Policy


def by_policy(modules: Mapping[str, nn.Module]) -> nn.ModuleDict:
    try:
        return nn.ModuleDict(modules)
    except KeyError as error:
        raise ConfError(
            f"torch refuses a policy's name ({error.args[0]}). Give it another in agent_policies.",
            setting="agent_policies",
        ) from None


def joined_weights(source: Any, policies: Mapping[str, PolicyAgents]) -> Any:
    """One state_dict, if `source` is a dict from each policy's name to its module or state_dict."""
    if not (policies and isinstance(source, Mapping) and source.keys() == policies.keys()):
        return source
    return {
        f"{name}.{key}" if len(source) > 1 else key: tensor
        for name, own in source.items()
        for key, tensor in (own.state_dict() if isinstance(own, nn.Module) else own).items()
    }


def choose(condition: Tensor, chosen: Tensor, other: Tensor) -> Tensor:
    """`condition` has the leading dimensions of the others."""
    return torch.where(
        condition.reshape(*condition.shape, *[1] * (other.ndim - condition.ndim)), chosen, other
    )


class CompositePolicy(Policy):
    """Acts through other policies, by whichever of the two methods it was asked."""

    def rollout_step(self, time_step: TimeStep, state: Nest) -> AlgStep:
        return self._step("rollout_step", time_step, state)

    def predict_step(self, time_step: TimeStep, state: Nest) -> AlgStep:
        return self._step("predict_step", time_step, state)

    def _step(self, method: str, time_step: TimeStep, state: Nest) -> AlgStep:
        raise NotImplementedError


class JointPolicy(CompositePolicy):
    """Its state and info are dicts by policy, with leaves of [envs, that policy's agents, ...].

    The batch never changes, so an absent agent is answered too. The gate discards that answer.
    """

    def __init__(
        self, policies: Mapping[str, Policy], agents: Mapping[str, PolicyAgents], has_hold: bool = False
    ) -> None:
        super().__init__()
        self._has_hold = has_hold
        self.policies = by_policy(policies)
        self._seated = {name: (policy, agents[name]) for name, policy in policies.items()}
        self.traceable = all(policy.traceable for policy in policies.values())

    def initial_state(self, batch_size: int) -> Nest:
        return {
            name: _by_env(policy.initial_state(batch_size * len(own.agents)), own)
            for name, (policy, own) in self._seated.items()
        }

    def recorded_state(self, state: Nest) -> Nest:
        return {
            name: _by_env(policy.recorded_state(_as_batch(state[name])), own)
            for name, (policy, own) in self._seated.items()
        }

    def _step(self, method: str, time_step: TimeStep, state: Nest) -> AlgStep:
        actions, states, infos = {}, {}, {}
        for name, (policy, own) in self._seated.items():
            seen, goes_on = _time_step_of(own, time_step, self._has_hold)
            step = getattr(policy, method)(seen, _as_batch(state[name]))
            output = _by_env(
                map_nest(lambda _, leaf: torch.as_tensor(leaf), seen.prev_action, step.output), own
            )
            for seat, agent in enumerate(own.agents):
                actions[agent] = map_nest(lambda leaf: leaf[:, seat], output)  # noqa: B023
            states[name] = _by_env(_unless_ended(policy, step.state, goes_on), own)
            infos[name] = _by_env(step.info, own)
        return AlgStep(actions, states, infos)


def _time_step_of(own: PolicyAgents, joint: TimeStep, has_hold: bool) -> tuple[TimeStep, Tensor]:
    """And whether each agent is in an episode that goes on."""

    def joined(parts: list[Nest]) -> Nest:
        return _as_batch(map_nest(lambda *each: torch.stack(each, dim=1), *parts))

    step_type, reward, discount = (
        joined([joint.observation[STEPS][field][:, index] for index in own.indices])
        for field in ("step_type", "reward", "discount")
    )
    has_acted, count = step_type > StepType.FIRST, len(own.agents)
    prev_action = joined([joint.prev_action[agent] for agent in own.agents])
    if not has_hold:  # otherwise the rows have the pose of an agent that has yet to act
        prev_action = map_nest(lambda leaf: choose(has_acted, leaf, torch.zeros_like(leaf)), prev_action)
    seen = TimeStep(
        step_type.clamp(min=StepType.FIRST),
        reward,
        discount,
        joined([joint.observation[AGENTS][agent] for agent in own.agents]),
        prev_action,
        joined([joint.env_id * count + seat for seat in range(count)]),
        joined([joint.env_info] * count),
    )
    return seen, (step_type >= StepType.FIRST) & (step_type < StepType.LAST)


def _unless_ended(policy: Policy, state: Nest, goes_on: Tensor) -> Nest:
    """Not only when the agent joins, since the state recorded with its first step must be the initial one."""
    if not leaves(state):
        return state
    return map_nest(lambda new, kept: choose(goes_on, kept, new), policy.initial_state(len(goes_on)), state)


def _as_batch(nest: Nest) -> Nest:
    return map_nest(lambda leaf: leaf.flatten(0, 1), nest)


def _by_env(nest: Nest, own: PolicyAgents) -> Nest:
    count = len(own.agents)
    return map_nest(lambda leaf: leaf.reshape(len(leaf) // count, count, *leaf.shape[1:]), nest)
