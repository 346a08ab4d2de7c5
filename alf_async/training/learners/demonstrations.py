"""What others have shown the learner: prior data, and the takeovers of this run."""

from typing import TypeAlias

import numpy as np

from alf_async.training.learners.replay import Indices, ReplayBuffer

Draws: TypeAlias = list[tuple[ReplayBuffer, Indices]]


class Demonstrations:
    """They form one pool, as in HIL-SERL. A takeover is not copied: it is there while replay holds it."""

    def __init__(self, prior: ReplayBuffer, replay: ReplayBuffer) -> None:
        """In `prior`, as in replay, the column `intervened` marks the steps that somebody has shown."""
        self.prior, self._replay = prior, replay
        held = prior.held_indices()
        self.shown = held[prior.column("intervened", prior.successor(held))]
        self.has_idle = len(self.shown) < len(held)
        self._takeovers: Indices = np.zeros(0, np.intp)

    def note(self, added: Indices) -> None:
        """Call it with the new transitions whenever replay has taken rows."""
        takeovers = self._takeovers
        if len(takeovers) and self._replay.overwritten:
            takeovers = takeovers[self._replay.holds(takeovers) & ~np.isin(takeovers, added)]
        added = added[self._replay.column("intervened", self._replay.successor(added))]
        self._takeovers = np.append(takeovers, added) if len(added) else takeovers

    def draw(self, count: int, random: np.random.Generator) -> Draws:
        """Draws for the critics, which learn from an idle step what comes of it."""
        draws, count = self._draw_takeovers(count, self.prior.held, random)
        return [*draws, (self.prior, self.prior.draw(count, random))] if count else draws

    def draw_shown(self, count: int, random: np.random.Generator) -> Draws:
        """Draws for imitation, which would learn from an idle step to stand still."""
        if not self.has_idle:
            return self.draw(count, random)
        draws, count = self._draw_takeovers(count, len(self.shown), random)
        return [*draws, (self.prior, random.choice(self.shown, count))] if count else draws

    def _draw_takeovers(self, count: int, others: int, random: np.random.Generator) -> tuple[Draws, int]:
        """Draws their share of `count` beside that many other steps, and says how many are left."""
        takeovers = self._takeovers
        if len(takeovers) and (taken := random.binomial(count, len(takeovers) / (len(takeovers) + others))):
            return [(self._replay, random.choice(takeovers, taken))], count - taken
        return [], count
