"""What others have shown the learner: prior data, and the takeovers of this run."""

from typing import TypeAlias

import numpy as np

from alf_async.replay.buffer import Indices, ReplayBuffer

Draws: TypeAlias = list[tuple[ReplayBuffer, Indices]]


class Demonstrations:
    """One pool, as in HIL-SERL. A takeover is not copied: it is in the pool while replay holds it."""

    def __init__(self, prior: ReplayBuffer, replay: ReplayBuffer) -> None:
        self.prior, self._replay = prior, replay
        self._takeovers: Indices = np.zeros(0, np.intp)

    def note(self, added: Indices) -> None:
        """Call it with the new transitions whenever replay has taken rows."""
        takeovers = self._takeovers
        if len(takeovers) and self._replay.overwritten:
            takeovers = takeovers[self._replay.holds(takeovers) & ~np.isin(takeovers, added)]
        added = added[self._replay.column("intervened", self._replay.successor(added))]
        self._takeovers = np.append(takeovers, added) if len(added) else takeovers

    def draw(self, count: int, random: np.random.Generator) -> Draws:
        takeovers, draws = self._takeovers, Draws()
        if len(takeovers) and (
            taken := random.binomial(count, len(takeovers) / (len(takeovers) + self.prior.held))
        ):
            draws.append((self._replay, random.choice(takeovers, taken)))
            count -= taken
        return [*draws, (self.prior, self.prior.draw(count, random))] if count else draws
