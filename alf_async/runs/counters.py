"""The figures that run on across resumes."""

import math
import statistics
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from alf_async.core.layout import Rows
from alf_async.core.marks import marks_of, successes
from alf_async.core.safeguards import InfoLimit, is_handover, violations
from alf_async.core.steps import StepType

RECENT_EPISODES = 10


@dataclass
class Counters:
    """Plain values, so that a checkpoint can hold them."""

    seed: int
    transitions: int = 0
    dropped_steps: int = 0
    missed_ticks: int = 0
    updates: int = 0
    iterations: int = 0
    episodes: int = 0
    seconds: float = 0.0
    recent_returns: list[float] = field(default_factory=list)
    recent_lengths: list[int] = field(default_factory=list)
    # The source and the time of each of their last rows, and whether it was a success, or None.
    recent_ends: list[list[Any]] = field(default_factory=list)
    has_marks: bool = False
    best_return: float | None = None  # of one episode
    best_length: int | None = None  # the longest episode
    best_checkpoint_return: float | None = None
    collapses: int = 0  # the times that an earlier policy was put back
    rollbacks: int = 0  # the times that somebody asked for that
    floor: dict[str, Any] = field(default_factory=dict)  # as a FloorKeeper gives it
    handovers: int = 0  # to the fallback
    violations: dict[str, int] = field(default_factory=dict)  # by the key in `info`
    constant_bits: int = 0  # the action's elements that are no positions, as plant/calm.py makes them
    eval_return: float | None = None
    # As credit.py has them: the recent episodes that a learned policy began, and the last evaluation's.
    own_episodes: list[dict[str, Any]] = field(default_factory=list)
    own_eval_episodes: list[dict[str, Any]] = field(default_factory=list)

    @property
    def env_steps(self) -> int:
        """Steps still in the queue count once they arrive."""
        return self.transitions + self.dropped_steps

    @property
    def mean_return(self) -> float | None:
        return statistics.fmean(self.recent_returns) if self.recent_returns else None

    @property
    def success_rate(self) -> float | None:
        """Once episodes have verdicts, one without any is no success."""
        verdicts = [verdict for *_, verdict in self.recent_ends]
        is_known = verdicts and (self.has_marks or {*verdicts} != {None})
        return statistics.fmean(map(bool, verdicts)) if is_known else None

    def change_mark(self, row: Rows) -> None:
        self.has_marks, (new,) = True, _ends(row)
        for age, old in enumerate(reversed(self.recent_ends), 1):
            if old[:2] == new[:2]:
                self.recent_ends[-age], self.recent_returns[-age] = new, row["episode_return"].item()

    def note_safeguards(self, rows: Rows, limits: dict[str, InfoLimit]) -> None:
        self.handovers += int(is_handover(rows).sum())
        new = {key: int(is_broken.sum()) for key, is_broken in violations(rows, limits).items()}
        self.violations = self.violations | {key: self.violations.get(key, 0) + new[key] for key in new}

    def note_episodes(self, rows: Rows) -> int:
        """Returns how many episodes of training end in `rows`."""
        ended = np.flatnonzero((rows["step_type"] == StepType.LAST) & ~rows["greedy"])
        if not len(ended):
            return 0
        returns, lengths = rows["episode_return"][ended].tolist(), rows["episode_length"][ended].tolist()
        self.recent_returns = (self.recent_returns + returns)[-RECENT_EPISODES:]
        self.recent_lengths = (self.recent_lengths + lengths)[-RECENT_EPISODES:]
        newest = rows.take(ended[-RECENT_EPISODES:])
        self.recent_ends = (self.recent_ends + _ends(newest))[-RECENT_EPISODES:]
        self.has_marks |= bool(marks_of(newest).any())
        self.best_return = max(returns if self.best_return is None else [self.best_return, *returns])
        self.best_length = max(self.best_length or 0, *lengths)
        return len(returns)


def _ends(rows: Rows) -> list[list[Any]]:
    verdicts = [None if math.isnan(each) else each > 0 for each in successes(rows).tolist()]
    return [[*end, verdict] for end, verdict in zip(rows[["source", "time"]].tolist(), verdicts, strict=True)]
