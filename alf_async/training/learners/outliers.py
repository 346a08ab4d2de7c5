"""Keeps rows from the learner on which it would diverge: a sensor's wild reading, or a damaged file's."""

import logging

import numpy as np

from alf_async.core.layout import Layout, Rows, join_rows
from alf_async.core.nest import leaves_with_paths, path_name
from alf_async.core.spaces import Array, bounds, space_nest

# A value is wild if it is above the first, and the second times as large as any before it in its column.
_HARMLESS, _JUMP = 1e8, 1e3
_UNUSABLE = 1e19  # its square does not fit float32
_NEW_NORMAL_ROWS = 100  # so many wild ones in a row are the column's true scale
_FIRST_ROWS = 5  # so many tell whether a large first value is wild
_MOST_SOURCES = 2**24


def is_wild(value: float, usual: float) -> bool:
    return abs(value) > max(_HARMLESS, _JUMP * abs(usual))


class OutlierFilter:
    """No transition spans a row that is left out, since its sequence number is then missing."""

    def __init__(self, layout: Layout) -> None:
        self._choices: dict[str, tuple[Array | float, Array | float]] = {}
        self._limits = {"reward": 0.0}  # by column of floats; 0 until it has had rows
        for group, space in [("observation", layout.observation_space), ("prev_action", layout.action_space)]:
            for path, leaf in leaves_with_paths(space_nest(space)):
                if leaf.dtype.kind == "f":
                    self._limits[path_name(group, path)] = 0.0
                elif not hasattr(leaf, "low"):  # a Box's bounds are not binding
                    self._choices[path_name(group, path)] = bounds(leaf)
        self._choices |= {"step_type": (0, 2), "discount": (0, 1), "source": (0, _MOST_SOURCES)}
        self._streaks = dict.fromkeys(self._limits, 0)
        self._told: set[tuple[str, str]] = set()
        self._undecided: list[Rows] = []

    def of_the_env(self, rows: Rows) -> Rows:
        """The first few come back later, if one of them is large."""
        if not any(self._limits.values()):
            rows, self._undecided = join_rows([*self._undecided, rows]), []
            sizes = (np.abs(rows[name]).max(initial=0) for name in self._limits)
            if len(rows) < _FIRST_ROWS and max(sizes) > _HARMLESS:
                self._undecided = [rows.copy()]
                return rows[:0]
        return self._without(rows, {name: self._wild(name, rows[name]) for name in self._limits}, "the env")

    def of_a_file(self, rows: Rows, name: str) -> Rows:
        """Nothing has checked these since they were stored."""
        faults = {column: self._wild(column, rows[column]) for column in self._limits}
        for column, (low, high) in self._choices.items():
            is_outside = ~((low <= rows[column]) & (rows[column] <= high)).reshape(len(rows), -1).all(1)
            faults[column] = (
                np.where(rows["step_type"] == 0, not column.startswith("prev_"), True) & is_outside
            )
        return self._without(rows, faults, name)

    def of_rewards(self, rows: Rows, origin: str) -> Rows:
        """Checks rewards that were computed after the rows had been checked."""
        return self._without(rows, {"reward": self._wild("reward", rows["reward"])}, origin)

    def _wild(self, column: str, values: Array) -> Array | None:
        if not values.size:
            return None
        if (peak := float(np.abs(values).max())) < min(self._limits[column], _UNUSABLE):
            self._limits[column], self._streaks[column] = max(self._limits[column], _JUMP * peak), 0
            return None
        sizes = np.abs(values).reshape(len(values), -1).max(1).astype(np.float64)
        usable = sizes <= _UNUSABLE  # and so not NaN
        if not self._limits[column] or self._streaks[column] >= _NEW_NORMAL_ROWS:
            self._limits[column] = max(_HARMLESS, _JUMP * np.median(np.where(usable, sizes, 0)))
        is_tame = usable & (sizes <= self._limits[column])
        self._limits[column] = max(self._limits[column], _JUMP * sizes.max(initial=0, where=is_tame))
        self._streaks[column] = 0 if is_tame.any() else self._streaks[column] + len(sizes)
        return None if is_tame.all() else ~is_tame

    def _without(self, rows: Rows, faults: dict[str, Array | None], origin: str) -> Rows:
        found = {column: flags for column, flags in faults.items() if flags is not None and flags.any()}
        for column, flags in found.items():
            if (origin, column) not in self._told:
                self._told.add((origin, column))
                values = np.ravel(rows[column][flags.argmax()])
                at = int(np.nan_to_num(np.abs(values), nan=np.inf).argmax())
                logging.getLogger("alf_async").warning(
                    "%s%s from %s is %g, which cannot be learned from. Steps with such values are left "
                    "out of learning.",
                    *(column, f"[{at}]" * (len(values) > 1), origin, values[at]),
                )
        return rows[~np.any([*found.values()], axis=0)] if found else rows
