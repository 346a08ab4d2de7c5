"""Draws a share of each batch from the states in which things go well, and those that begin episodes.

A state is chosen by what came before it, never by what followed, so what an action leads to stays unbiased.
"""

import numpy as np

from alf_async.training.learners.replay import Indices, ReplayBuffer

COLUMNS = ("episode_length",)
_STARTS = 0.2  # of the focus; the rest goes by the reward that led to the state
_RIVALS = 10  # Each such state is the best of this many.


def draw_with_focus(
    buffer: ReplayBuffer, count: int, share: float, random: np.random.Generator, fresh: int | None = None
) -> Indices:
    """With `fresh`, only so many of the newest rows are drawn from."""
    starts, focused = round(count * share * _STARTS), round(count * share)
    tries = count + focused * (_RIVALS - 1)
    drawn = buffer.draw(tries, random) if fresh is None else buffer.draw_newest(tries, fresh, random)
    if not focused:
        return drawn
    rivals = drawn[: focused * _RIVALS].reshape(focused, _RIVALS)
    earliest = buffer.column("episode_length", rivals[:starts]).argmin(1)
    best = buffer.column("reward", rivals[starts:]).argmax(1)
    return np.append(rivals[np.arange(focused), np.append(earliest, best)], drawn[focused * _RIVALS :])
