"""The policies for an env of several agents: each agent's own, and the players that a seating gives them."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, Final

import torch
from torch import Tensor, nn

from alf_async.core.agents import ABSENT, AGENTS, CURRENT, STEPS, PolicyAgents
from alf_async.core.errors import ConfError
from alf_async.core.nest import Nest, leaves, map_nest
from alf_async.core.steps import AlgStep, StepType, TimeStep
from alf_async.unroll.policy.policy import CompositePolicy, Policy, checked_step

NEWEST_IN_POOL: Final = CURRENT + 1  # the number of that opponent, which the older ones follow


def by_policy(modules: Mapping[str, nn.Module]) -> nn.ModuleDict:
    try:
        return nn.ModuleDict(modules)
    except KeyError as error:
        raise ConfError(
            f"torch refuses a policy's name ({error.args[0]}). Give it another in agent_policies.",
            setting="agent_policies",
        ) from None


def joined_weights(source: Any, policies: Mapping[str, PolicyAgents]) -> Any:
    """Returns one state_dict if `source` is a dict from each policy's name to its module or state_dict."""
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

    def step(self, method: str, time_step: TimeStep, state: Nest) -> AlgStep:
        actions, states, infos = {}, {}, {}
        for name, (policy, own) in self._seated.items():
            seen, goes_on = _time_step_of(own, time_step, self._has_hold)
            step = checked_step(policy, method, seen, _as_batch(state[name]))
            output = _by_env(
                map_nest(lambda _, leaf: torch.as_tensor(leaf), seen.prev_action, step.output), own
            )
            for seat, agent in enumerate(own.agents):
                actions[agent] = map_nest(lambda leaf: leaf[:, seat], output)  # noqa: B023
            states[name] = _by_env(_unless_ended(policy, step.state, goes_on), own)
            infos[name] = _by_env(step.info, own)
        return AlgStep(actions, states, infos)


def _time_step_of(own: PolicyAgents, joint: TimeStep, has_hold: bool) -> tuple[TimeStep, Tensor]:
    """Returns the agents' steps as one batch, and whether each is in an episode that goes on."""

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
    """An agent waits in the initial state, since that must be what is recorded with its first step."""
    if not leaves(state):
        return state
    return map_nest(lambda new, kept: choose(goes_on, kept, new), policy.initial_state(len(goes_on)), state)


def _as_batch(nest: Nest) -> Nest:
    return map_nest(lambda leaf: leaf.flatten(0, 1), nest)


def _by_env(nest: Nest, own: PolicyAgents) -> Nest:
    count = len(own.agents)
    return map_nest(lambda leaf: leaf.reshape(len(leaf) // count, count, *leaf.shape[1:]), nest)


def step_of_players(
    players: Sequence[Policy], method: str, seating: Tensor, time_step: TimeStep, states: Sequence[Nest]
) -> AlgStep:
    """`seating` is [envs, agents], of indices into `players`. The info is that of the first player.

    Only those that have an agent are run, and each sees the others' agents as absent.
    """
    actions, states, info = dict(time_step.prev_action), list(states), ()
    observation = time_step.observation
    for number in seating.unique().tolist():
        is_own = seating == number
        steps = {**observation[STEPS], "step_type": observation[STEPS]["step_type"].where(is_own, ABSENT)}
        seen = time_step._replace(observation={**observation, STEPS: steps})
        output, states[number], own_info = checked_step(players[number], method, seen, states[number])
        for index, agent in enumerate(observation[AGENTS]):
            actions[agent] = map_nest(
                lambda other, own: choose(is_own[:, index], own.reshape(other.shape), other),  # noqa: B023
                actions[agent],
                output[agent],
            )
        info = info if number else own_info
    return AlgStep(actions, tuple(states), info)


class OpponentPool(nn.Module):
    """Holds the `size` newest of the versions that were added, and has one place more for the next.

    So a version that has just left the pool stays as it is for the episodes that have drawn it.
    """

    added: Tensor

    def __init__(self, policy: Policy, size: int) -> None:
        super().__init__()
        self.size = size
        self.versions = nn.ModuleList(copy.deepcopy(policy) for _ in range(size + 1)).requires_grad_(False)
        self.register_buffer("added", torch.tensor(0))

    def add(self, policy: Policy) -> None:
        self.versions[int(self.added) % len(self.versions)].load_state_dict(policy.state_dict())
        self.added += 1

    def place_of(self, age: Tensor, added: Tensor) -> Tensor:
        """Finds a version as of `added` additions. An age beyond the pool starts again from the newest."""
        return (added - 1 - age % added.clamp(1, self.size)) % len(self.versions)


class SelfPlayPolicy(CompositePolicy):
    """Its state is how many versions the pool had had as the episode began, and each player's own state."""

    def __init__(self, current: Policy, pool: OpponentPool) -> None:
        super().__init__()
        self.current, self.pool = current, pool
        self._players: list[Policy] = [current, *pool.versions]

    def initial_state(self, batch_size: int) -> Nest:
        unknown = torch.full((batch_size, 1), -1, device=self.iteration.device)
        return unknown, tuple(player.initial_state(batch_size) for player in self._players)

    def recorded_state(self, state: Nest) -> Nest:
        return self.current.recorded_state(state[1][0])

    def step(self, method: str, time_step: TimeStep, state: Nest) -> AlgStep:
        added = torch.where(state[0] < 0, self.pool.added, state[0])
        age = time_step.observation[STEPS]["player"] - NEWEST_IN_POOL
        seating = torch.where((age >= 0) & (added > 0), 1 + self.pool.place_of(age, added), 0)
        step = step_of_players(self._players, method, seating, time_step, state[1])
        return step._replace(state=(added, step.state))
