"""Holds what a preflight measured, and what follows from it for other rates."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from alf_async.config.trainer_config import TrainerConfig
from alf_async.core.layout import Rows
from alf_async.core.spaces import Array

MISSED_LIMIT = 0.01  # A rate holds while a smaller share of its ticks is missed.
COLUMNS = (
    "source",
    "sequence",
    "time",
    "missed_ticks",
    "lateness",
    "step_time",
    "env_step_time",
    "policy_time",
    "observation_age",
)
_INTERVAL_RANGE_SECONDS = (1e-6, 1e3)
_BISECTIONS = 14


@dataclass(frozen=True)
class Measurement:
    config: TrainerConfig
    steps: Rows  # It has the COLUMNS of each env step.
    seconds: float
    updates: int
    dropped_steps: int = 0
    envs_per_unroller: int = 1
    backend: str = "numpy"
    fallback_reason: str | None = None
    has_own_clock: bool = False
    stand_in: bool = False
    steps_without_action: int = 0

    @property
    def interval(self) -> float:
        return self.config.unroll.step_interval

    @cached_property
    def ticks(self) -> Rows:
        """Gives one unroller's after another's. Its envs share each tick, so the first stands for all."""
        ticks = self.steps[self.steps["source"] % self.envs_per_unroller == 0]
        return ticks[ticks["source"].argsort(kind="stable")]

    @property
    def missed(self) -> int:
        return int(self.ticks["missed_ticks"].sum())

    @property
    def due(self) -> int:
        return len(self.ticks) + self.missed

    @property
    def holds(self) -> bool:
        return self.missed < MISSED_LIMIT * self.due

    @cached_property
    def work(self) -> Array:
        return self.ticks["env_step_time"].astype(float) + self.ticks["policy_time"]

    @cached_property
    def hold_ups(self) -> Array:
        """Gives the part of each tick's lateness that the work of the tick before does not explain."""
        ticks = self.ticks
        overruns = (ticks["lateness"] + self.work - (1 + ticks["missed_ticks"]) * self.interval).clip(min=0)
        follows = (np.diff(ticks["source"]) == 0) & (np.diff(ticks["sequence"]) == 1)
        return (ticks["lateness"] - np.append(0, overruns[:-1] * follows)).clip(min=0)

    @cached_property
    def highest_rate(self) -> float:
        """It is in Hz, rounded down to two digits, and never at odds with the verdict on the conf's rate."""
        if self.holds and not self.config.async_unroll:
            return 1 / self.interval  # The updates between the ticks would need room too, and were not timed.
        shortest, longest = _INTERVAL_RANGE_SECONDS
        fails, holds = (shortest, self.interval) if self.holds else (self.interval, longest)
        for _ in range(_BISECTIONS):
            middle = math.sqrt(fails * holds)
            if missed_share(middle, self.work, self.hold_ups) < MISSED_LIMIT:
                holds = middle
            else:
                fails = middle
        unit = 10.0 ** (math.floor(math.log10(1 / holds)) - 1)
        return max(1 / holds // unit * unit, 1 / self.interval if self.holds else 0)


def missed_share(interval: float, work: Array, hold_ups: Array) -> float:
    """Plays ticks through by the pacer's rule: a late one skips the deadlines within half an interval."""
    missed, overrun = 0, 0.0
    for duration, hold_up in zip(work.tolist(), hold_ups.tolist(), strict=True):
        lateness = overrun + hold_up
        skipped = int(lateness / interval + 0.5)
        missed += skipped
        overrun = max(lateness + duration - (1 + skipped) * interval, 0.0)
    return missed / (missed + len(work))
