"""Finds the entries of a recording whose values do not suit the env's bounds, as in other units."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from gymnasium import spaces

from alf_async.core.layout import Layout, Rows
from alf_async.core.nest import leaves_with_paths, path_name
from alf_async.core.spaces import Array, is_image, space_nest
from alf_async.core.steps import StepType
from alf_async.unroll.plant.writer import BadValue

# A value is far if it lies further outside the bounds than those are apart. Sensors overshoot and glitch, so
# an element is reported only if more than this share of its values are far.
_MOST_FAR_SHARE = 0.1
_DEGREES = 45, 720  # The further bound of an angle in degrees lies in this range.
# An action beyond its bounds by up to this share of its range is clipped, as the env would do.
_OVERSHOOT = 0.1


def clip_action(name: str, action: Array, box: spaces.Box) -> None:
    """Clips one action or several in place, and raises BadValue for one that is far outside."""
    clipped, width = action.clip(box.low, box.high), box.high.astype(float) - box.low
    if (is_far := np.abs(action - clipped.astype(float)) > _OVERSHOOT * width + 1e-6).any():
        raise BadValue(f"{name} is {action[is_far][0]:.6g}, far outside {box}. Is it in other units?")
    action[...] = clipped


class Finding(NamedTuple):
    """A column whose values are far outside `box`, and a sentence that says so."""

    column: str
    box: spaces.Box
    text: str

    def has_same_space_in(self, layout: Layout) -> bool:
        return _boxes(layout).get(self.column) == self.box


class UnitCheck:
    """Takes the rows of one recording, and compares their values with the env's bounds."""

    def __init__(self, layout: Layout) -> None:
        self._tallies = {
            column: _BoundsTally(box)
            for column, box in _boxes(layout).items()
            if box.dtype != np.uint8 and (box.bounded_below & box.bounded_above).any()
        }

    def add(self, rows: Rows) -> None:
        for column, tally in self._tallies.items():
            is_action = column.startswith("prev_")
            tally.add(rows[column][rows["step_type"] != StepType.FIRST] if is_action else rows[column])

    def findings(self) -> Iterator[Finding]:
        for column, tally in self._tallies.items():
            if text := tally.describe(column.removeprefix("prev_")):
                yield Finding(column, tally.box, text)

    def doubts(self) -> Iterator[str]:
        """Yields a sentence for each entry that looks like radians where the env may have degrees.

        Values that fit within the bounds prove nothing, so these are no ground for a refusal.
        """
        for column, tally in self._tallies.items():
            if text := tally.describe_as_radians(column.removeprefix("prev_")):
                yield text


class _BoundsTally:
    def __init__(self, box: spaces.Box) -> None:
        self.box, self._rows = box, 0
        self._low, self._high = (bound.astype(np.float64).ravel() for bound in (box.low, box.high))
        with np.errstate(over="ignore"):
            margin = np.where(self._low < self._high, self._high - self._low, np.inf)
            self._least, self._most = self._low - margin, self._high + margin
        self._far, self._example = np.zeros(box.low.size, np.int64), np.zeros(box.low.size)
        reach = np.maximum(abs(self._low), abs(self._high))
        self._may_be_degrees = np.flatnonzero((reach >= _DEGREES[0]) & (reach <= _DEGREES[1]))
        if is_image(box) or np.dtype(box.dtype).kind != "f":
            self._may_be_degrees = self._may_be_degrees[:0]
        self._largest_angle = 0.0

    def add(self, values: Array) -> None:
        values = values.reshape(len(values), len(self._far))
        self._rows += len(values)
        self._largest_angle = abs(values[:, self._may_be_degrees]).max(initial=self._largest_angle)
        if (is_far := (values < self._least) | (values > self._most)).any():
            first = values[is_far.argmax(0), np.arange(len(self._far))]
            self._example = np.where(self._far, self._example, first)
            self._far += is_far.sum(0)

    def describe(self, name: str) -> str | None:
        """Says which values are far outside the bounds, or returns None if the units may be the env's.

        A picture is judged as a whole, since single pixels may be dead.
        """
        at, is_picture = int(self._far.argmax()), is_image(self.box)
        far = self._far.mean() if is_picture else self._far[at]
        if far <= max(_MOST_FAR_SHARE * self._rows, 1):
            return None
        if len(self._far) > 1 and not is_picture:
            name += str([int(index) for index in np.unravel_index(at, self.box.shape)])
        return (
            f"{far / self._rows:.0%} of the values of {name}, such as {self._example[at]:.4g}, are far "
            f"outside the env's bounds of {self._low[at]:.4g} to {self._high[at]:.4g}."
        )

    def describe_as_radians(self, name: str) -> str | None:
        if not 0 < self._largest_angle <= 2 * np.pi:
            return None
        at = self._may_be_degrees[0]
        return (
            f"{name} stays within {self._largest_angle:.3g} of 0 where the env's bounds are as wide as "
            f"{self._low[at]:.4g} to {self._high[at]:.4g}."
        )


def _boxes(layout: Layout) -> dict[str, spaces.Box]:
    """Returns the Box spaces of the observation and the action, by the column that holds each."""
    return {
        path_name(group, path): leaf
        for group, space in [("observation", layout.observation_space), ("prev_action", layout.action_space)]
        for path, leaf in leaves_with_paths(space_nest(space))
        if isinstance(leaf, spaces.Box)
    }
