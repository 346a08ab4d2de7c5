"""Measures how hard each motor works, from the commands that the env was really given."""

import contextlib
import math
from typing import Any

import numpy as np
from gymnasium import spaces

from alf_async.core.layout import Layout, Rows, join_rows
from alf_async.core.nest import leaves_with_paths, path_name
from alf_async.core.spaces import NO_BOUND, Array, bounds, space_nest
from alf_async.core.steps import StepType
from alf_async.core.transitions import continues
from alf_async.unroll.options import UnrollOptions

RECENT_STEPS = 1000
_MOST_ENTRIES = 256  # summary.json is written each second.
_NEAR = 0.01  # A squashed action never quite reaches its bound, so this share of the range counts as there.
_TOTALS, _MEANS = ("reversals", "travel"), ("mean_size", "at_limit", "at_change_limit")


class MotorWork:
    """Takes one stream of rows, and sums them up for each entry of the action.

    A step's work is an array of [figures, entries], in the order of _TOTALS and _MEANS.
    """

    def __init__(self, layout: Layout, options: UnrollOptions) -> None:
        self._interval, self._has_own_clock = options.step_interval, options.has_own_clock
        limits = options.change_limits(layout.action_space, layout.has_hold)
        self._columns, self._names, facts = list[str](), list[str](), list[Array]()
        for path, leaf in leaves_with_paths(space_nest(layout.action_space)):
            self._columns.append(path_name("prev_action", path))
            places = map(list, np.ndindex(leaf.shape))
            self._names += [f"{path_name('action', path)}{place or ''}" for place in places]
            own = isinstance(leaf, spaces.Box), *bounds(leaf), limits.get(path, np.inf)
            facts.append(np.array(np.broadcast_arrays(*own), np.float64).reshape(len(own), -1))
        del self._names[_MOST_ENTRIES:]
        is_box, low, high, self._change_limit = np.hstack([np.zeros((4, 0)), *facts])[:, :_MOST_ENTRIES]
        self._is_box, size = is_box > 0, len(self._names)
        margin = _NEAR * np.where(high - low < NO_BOUND, high - low, 0)
        self._low, self._high = low + margin, high - margin

        columns = [(name, np.int64) for name in ("source", "sequence", "step_type", "place")]
        self._newest = np.zeros(0, [*columns, ("command", float, size), ("direction", float, size)])
        self._steps, self._seconds = 0, 0.0  # The seconds are NaN if the plant has no rate.
        self._sums = np.zeros((len(_TOTALS + _MEANS), size))
        self._recent_work, self._recent_seconds = np.zeros((0, *self._sums.shape)), np.zeros(0)

    def add(self, rows: Rows) -> None:
        if not len(rows):
            return
        is_step = rows["step_type"] != StepType.FIRST
        work, seconds = self._work(rows)[is_step], self._seconds_of(rows)[is_step]
        self._steps, self._seconds = self._steps + len(work), self._seconds + float(seconds.sum())
        self._sums += work.sum(0)
        own = np.flatnonzero(~rows["intervened"][is_step])[-RECENT_STEPS:]
        self._recent_work = np.concatenate([self._recent_work, work[own]])[-RECENT_STEPS:]
        self._recent_seconds = np.append(self._recent_seconds, seconds[own])[-RECENT_STEPS:]

    def _seconds_of(self, rows: Rows) -> Array:
        if self._has_own_clock and not self._interval:
            return rows["step_time"].astype(np.float64)
        return np.full(len(rows), self._interval or math.nan)

    def _work(self, rows: Rows) -> Array:
        """A change counts only between two steps of one episode, with none lost between them."""
        new = np.zeros(len(rows), self._newest.dtype)
        for name in ("source", "sequence", "step_type"):
            new[name] = rows[name]
        columns = [rows[name].reshape(len(rows), -1)[:, :_MOST_ENTRIES] for name in self._columns]
        new["place"] = np.arange(len(rows))
        new["command"] = np.hstack([np.zeros((len(rows), 0)), *columns])[:, :_MOST_ENTRIES]
        steps = join_rows([self._newest, new])
        steps = steps.take(steps["source"].argsort(kind="stable"))
        follows = continues(steps[:-1], steps[1:]) & (steps["step_type"][:-1] != StepType.FIRST)
        command, follows = steps["command"], np.append(False, follows)[:, None]
        change = np.diff(command, axis=0, prepend=command[:1]) * follows

        # A command that stands still keeps the direction of its last change.
        direction = np.where(follows, np.sign(change), steps["direction"])
        decided_at = np.where((change != 0) | ~follows, np.arange(len(steps))[:, None], 0)
        steps["direction"] = np.take_along_axis(direction, np.maximum.accumulate(decided_at), axis=0)
        reverses = change * np.roll(steps["direction"], 1, axis=0) < 0
        figures = [
            np.where(self._is_box, reverses, change != 0),
            np.abs(change),
            np.abs(command),
            (command <= self._low) | (command >= self._high),
            np.abs(change) >= (1 - _NEAR) * self._change_limit,
        ]
        work = np.stack(figures, axis=1).take(steps["place"].argsort()[len(self._newest) :], axis=0)
        self._newest = steps.compress(np.append(np.diff(steps["source"]) != 0, True))
        self._newest["place"] = -1
        return work

    def in_all(self) -> dict[str, Any] | None:
        """Returns the figures as summary.json has them, or None before the first step."""
        return self._figures(self._steps, self._seconds, self._sums)

    def recently(self) -> dict[str, Any] | None:
        """Returns those of the last RECENT_STEPS steps in which no person took over."""
        seconds = self._recent_seconds
        return self._figures(len(seconds), float(seconds.sum()), self._recent_work.sum(0))

    def _figures(self, steps: int, seconds: float, sums: Array) -> dict[str, Any] | None:
        if not steps:
            return None
        entries = {}
        for index, name in enumerate(self._names):
            reversals, travel, *others = sums[:, index].tolist()
            measured = {"travel": travel} | {
                key: each / steps for key, each in zip(_MEANS, others, strict=True)
            }
            if self._change_limit[index] == np.inf:
                del measured["at_change_limit"]
            entries[name] = {
                "reversals": round(reversals),
                "reversals_per_second": reversals / seconds if seconds > 0 else None,
                **(measured if self._is_box[index] else {}),  # The numbers of choices are only their names.
            }
        return {"steps": steps, "seconds": None if math.isnan(seconds) else seconds, "entries": entries}

    def go_on_from(self, stored: Any) -> None:
        """Takes what `in_all` gave in the launch before. If that is missing or damaged, it starts anew."""
        with contextlib.suppress(AttributeError, LookupError, OverflowError, TypeError, ValueError):
            steps, entries = int(stored["steps"]), [stored["entries"][name] for name in self._names]
            seconds = math.nan if stored["seconds"] is None else float(stored["seconds"])
            sums = np.array([[each.get(key, 0) for each in entries] for key in _TOTALS + _MEANS], np.float64)
            sums[len(_TOTALS) :] *= steps
            if steps > 0 and np.isfinite(sums).all() and not math.isinf(seconds):
                self._steps, self._seconds, self._sums = steps, seconds, sums
