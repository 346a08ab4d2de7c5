"""Teaches a learner to stay out of unsafe states and within the stated limits, whatever its algorithm.

To the learner, an unsafe state ends the episode with a value below that of any other way to go on, so it
cannot lean on the fallback (Wagener et al. 2021). A violation is a chance of that same ending, so a policy
that is beyond a limit still gains by coming back soon (Chane-Sane et al. 2024). It is one stage of sampling,
so replay and the files keep what really happened.
"""

from collections.abc import Callable

import numpy as np
import torch

from alf_async.core.spaces import Array
from alf_async.training.learners.replay import Indices, Paths, ReplayBuffer

_VIOLATIONS_IN_A_FAILURE = 10
_MARGIN = 0.25  # of the range of the returns; XQC's bins reach just so far beyond them
_LONGEST_HORIZON = 1000  # in steps, since a gamma of 1 has none


class Failures:
    """Keeps the range of the discounted returns so far, which sets what a failure is worth."""

    COLUMNS = ("source", "unsafe", "violated")

    def __init__(self, gamma: float, transform_reward: Callable[[Array], torch.Tensor]) -> None:
        self._gamma, self._transform_reward = gamma, transform_reward
        self._fading = max(1 - gamma, 1 / _LONGEST_HORIZON)
        self._returns: dict[int, float] = {}  # by source
        self._lowest = self._highest = 0.0  # A termination is worth 0, and a failure must be worse.

    def observe(self, buffer: ReplayBuffer, indices: Indices) -> None:
        later = buffer.successor(indices)
        columns = (buffer.column(name, later).tolist() for name in ("reward", "discount", "source"))
        for reward, goes_on, source in zip(*columns, strict=True):
            total = reward + (1 - self._fading) * self._returns.get(source, 0.0)
            self._returns[source] = goes_on * total
            self._lowest, self._highest = min(self._lowest, total), max(self._highest, total)

    def value(self) -> torch.Tensor:
        """Returns [1], in the algorithm's units. It passes the transformers as a reward of every step."""
        value = self._lowest - (_MARGIN * (self._highest - self._lowest) or 1)
        return self._transform_reward(np.full(1, value * self._fading, np.float32)) / self._fading

    def cut(self, buffer: ReplayBuffer, starts: Indices, paths: Paths) -> tuple[Paths, Array]:
        """Returns the paths as far as they outlast failures, and the share [batch] of `value` for each."""
        rows, weights = starts, paths.reward_weights.copy()
        going_on, failed = np.ones(len(starts), np.float32), np.zeros(len(starts), np.float32)
        is_unsafe = buffer.column("unsafe", starts)
        for weight in weights:
            rows = buffer.successor(rows)
            is_unsafe |= buffer.column("unsafe", rows)
            chance = np.maximum(is_unsafe, buffer.column("violated", rows) / _VIOLATIONS_IN_A_FAILURE)
            chance *= weight > 0  # The path may have ended before this step.
            weight *= going_on
            failed += weight * chance
            going_on *= 1 - chance
        return paths._replace(reward_weights=weights, discount=paths.discount * going_on), failed
