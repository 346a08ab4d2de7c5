"""What a policy has earned by itself. Whatever ranks policies goes by this, and not by the plain return."""

import math
import statistics
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from alf_async.core.layout import Rows
from alf_async.core.safeguards import is_not_earned
from alf_async.core.spaces import Array
from alf_async.core.steps import StepType
from alf_async.training.own_figures import info_in

# Its `return`, its `info` at the end and whether it was `helped`, as plain values for a checkpoint.
# An episode in which the plant became unsafe or broke a limit counts as one with help.
Episode: TypeAlias = dict[str, Any]


class EpisodeFollower:
    """Follows the episodes in one stream of rows."""

    def __init__(self) -> None:
        # By source, for each episode under way that counts: its return at the first takeover, if any.
        self._open: dict[int, float | None] = {}

    def ended(self, rows: Rows, counts: Array | None = None) -> dict[int, Episode]:
        """Returns, by the index of its last row, each episode at whose first row `counts` was true."""
        step_types, is_helped, ended = rows["step_type"], is_not_earned(rows), {}
        for index in np.flatnonzero((step_types != StepType.MID) | is_helped).tolist():
            source = rows["source"].item(index)
            if step_types[index] == StepType.FIRST:
                self._open[source] = None
                if counts is not None and not counts[index]:
                    del self._open[source]
            elif source in self._open:
                if is_helped[index] and self._open[source] is None:
                    self._open[source] = rows["episode_return"].item(index) - rows["reward"].item(index)
                if step_types[index] == StepType.LAST:
                    ended[index] = episode_at(rows[index : index + 1], self._open.pop(source))
        return ended


def episode_at(last: Rows, before_takeover: float | None = None) -> Episode:
    total = last["episode_return"].item()
    earned = total if before_takeover is None else min(total, before_takeover)
    return {"return": earned, "info": info_in(last), "helped": before_takeover is not None}


def credited_return(episodes: Sequence[Episode]) -> float | None:
    return _credited([(each["return"], each["helped"]) for each in episodes])


def credited_info(episodes: Sequence[Episode]) -> dict[str, float]:
    keys = dict.fromkeys(key for each in episodes for key in each["info"])
    means = {
        key: _credited([(each["info"][key], each["helped"]) for each in episodes if key in each["info"]])
        for key in keys
    }
    return {key: mean for key, mean in means.items() if mean is not None}


def _credited(values: list[tuple[float, bool]]) -> float | None:
    """Returns the mean, or None if all had help. One with help counts no more than the worst without.

    To leave those out would flatter a policy that is helped whenever it is about to fail.
    """
    if not (alone := [value for value, is_helped in values if not is_helped]):
        return None
    mean = statistics.fmean(min(value, *alone) if is_helped else value for value, is_helped in values)
    return mean if math.isfinite(mean) else None
