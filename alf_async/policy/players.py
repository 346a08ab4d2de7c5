"""Several joint policies in one env, each for the agents that the episode's seating gives it."""

import copy
from collections.abc import Sequence
from typing import Final

import torch
from torch import Tensor, nn

from alf_async.core.joint import ABSENT, AGENTS, CURRENT, STEPS
from alf_async.core.nest import Nest, map_nest
from alf_async.core.steps import AlgStep, TimeStep
from alf_async.policy.joint import CompositePolicy, choose
from alf_async.policy.policy import Policy

NEWEST_IN_POOL: Final = CURRENT + 1  # the number of that opponent, which the older ones follow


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
        output, states[number], own_info = getattr(players[number], method)(seen, states[number])
        for index, agent in enumerate(observation[AGENTS]):
            actions[agent] = map_nest(
                lambda other, own: choose(is_own[:, index], own.reshape(other.shape), other),  # noqa: B023
                actions[agent],
                output[agent],
            )
        info = info if number else own_info
    return AlgStep(actions, tuple(states), info)


class OpponentPool(nn.Module):
    """The `size` newest of the versions that were added. It has one place more, for the next version.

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
        """When that many had been added. An age beyond those in the pool starts again from the newest."""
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

    def _step(self, method: str, time_step: TimeStep, state: Nest) -> AlgStep:
        added = torch.where(state[0] < 0, self.pool.added, state[0])
        age = time_step.observation[STEPS]["player"] - NEWEST_IN_POOL
        seating = torch.where((age >= 0) & (added > 0), 1 + self.pool.place_of(age, added), 0)
        step = step_of_players(self._players, method, seating, time_step, state[1])
        return step._replace(state=(added, step.state))
