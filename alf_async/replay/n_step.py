"""Follows transitions forward for n-step returns."""

from typing import NamedTuple

import numpy as np

from alf_async.core.spaces import Array
from alf_async.replay.ring import Ring, Slots


class Paths(NamedTuple):
    """Runs of up to n steps. Rewards are left unsummed, because transformers act on each one."""

    second: Slots  # [batch]: the rows after the first step, which hold its action
    last: Slots  # [batch]
    rewards: Array  # [n, batch]
    reward_weights: Array  # [n, batch]: powers of gamma, and 0 past the end of a path
    discount: Array  # [batch]: of the value at `last`


def follow(ring: Ring, starts: Slots, steps: int, gamma: float) -> Paths:
    """Walks from each start until `steps` are done, the episode ends or the next row is missing."""
    if steps == 1:  # beside a compiled update, the general walk would take 5% of the time
        second = ring.successor(starts)
        rewards, discount = ring.column("reward", second)[None], ring.column("discount", second)
        return Paths(second, second, rewards, np.ones_like(rewards), np.float32(gamma) * discount)
    slots = np.empty((steps + 1, len(starts)), np.intp)
    slots[0] = starts
    for step in range(steps):
        slots[step + 1] = ring.successor(slots[step])
    moved = slots[1:] != slots[:-1]
    powers = (gamma ** np.arange(steps + 1)).astype(np.float32)
    return Paths(
        second=slots[1],
        last=slots[-1],
        rewards=ring.column("reward", slots[1:]),
        reward_weights=moved * powers[:-1, None],
        discount=powers[moved.sum(axis=0)] * ring.column("discount", slots[-1]),
    )
