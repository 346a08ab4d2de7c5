"""Follows transitions forward for n-step returns."""

from typing import NamedTuple

import numpy as np

from alf_async.core.spaces import Array
from alf_async.replay.buffer import Indices, ReplayBuffer


class Paths(NamedTuple):
    """Runs of up to n steps. Rewards are left unsummed, because transformers act on each one."""

    second: Indices  # [batch]: the rows after the first step, which hold its action
    last: Indices  # [batch]
    rewards: Array  # [n, batch]
    reward_weights: Array  # [n, batch]: powers of gamma, and 0 past the end of a path
    discount: Array  # [batch]: of the value at `last`


def follow(buffer: ReplayBuffer, starts: Indices, steps: int, gamma: float) -> Paths:
    """Walks from each start until `steps` are done, the episode ends or the next row is missing."""
    if steps == 1:  # beside a compiled update, the general walk would take 5% of the time
        second = buffer.successor(starts)
        rewards, discount = buffer.column("reward", second)[None], buffer.column("discount", second)
        return Paths(second, second, rewards, np.ones_like(rewards), np.float32(gamma) * discount)
    indices = np.empty((steps + 1, len(starts)), np.intp)
    indices[0] = starts
    for step in range(steps):
        indices[step + 1] = buffer.successor(indices[step])
    moved = indices[1:] != indices[:-1]
    powers = (gamma ** np.arange(steps + 1)).astype(np.float32)
    return Paths(
        second=indices[1],
        last=indices[-1],
        rewards=buffer.column("reward", indices[1:]),
        reward_weights=moved * powers[:-1, None],
        discount=powers[moved.sum(axis=0)] * buffer.column("discount", indices[-1]),
    )
