"""The plant that a policy was trained on, or a recording made on, and how today's plant differs from it."""

import logging
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

from alf_async.core.errors import ConfError
from alf_async.core.nest import leaves_with_paths, path_name
from alf_async.core.spaces import NO_BOUND, Space, describe_spaces, differences, space_nest

RATE_TOLERANCE = 0.02  # which lets 0.033 s pass for 30 Hz
_FACTOR_OF_OTHER_UNITS = 10  # between the widths of two ranges; no calibration moves a bound that far

_logger = logging.getLogger("alf_async")


@dataclass(frozen=True, eq=False)
class PlantDescription:
    """The spaces and the rate of a plant.

    Entries are matched by name. They are listed in the order in which a policy's networks take them.
    """

    observation_space: Space
    action_space: Space
    step_interval: float | None = None  # in seconds; 0 means running free, and None means unknown

    @classmethod
    def of(cls, layout: Any, step_interval: float | None = None) -> "PlantDescription":
        """Describes anything that has an `observation_space` and an `action_space`."""
        return cls(layout.observation_space, layout.action_space, step_interval)

    @property
    def entries(self) -> dict[str, str]:
        return describe_spaces(self.observation_space, self.action_space)

    def misfits(self, now: "PlantDescription", name: str = "the run") -> list[str]:
        """Returns a line for each entry that is missing, new, or of another kind."""
        return differences(self.entries, now.entries, name, "the env")

    def require_fit(
        self, now: "PlantDescription", name: str, fix: str, setting: str | None = None, kind: str = "the run"
    ) -> None:
        """Refuses other spaces and logs any other difference. `name` is the owner of this description."""
        if lines := self.misfits(now, kind):
            listing = "\n  ".join(lines)
            raise ConfError(f"The env's spaces do not fit {name}:\n  {listing}\n{fix}", setting=setting)
        self.tell_of_changes(now, name)

    def tell_of_changes(self, now: "PlantDescription", name: str) -> None:
        """Logs the changes that may be deliberate: another rate, or other bounds of a reading."""
        tell_of_rate(self.step_interval, now.step_interval, name)
        old, new, rescaled = _readings(self), _readings(now), self.rescaled(now)
        for entry, text in rescaled.items():
            _logger.warning("In %s, %s %s Are its units still the same?", name, entry, text)
        if moved := [
            entry
            for entry, box in new.items()
            if entry in old and entry not in rescaled and old[entry].shape == box.shape and old[entry] != box
        ]:
            _logger.warning("The bounds of %s differ from those in %s.", ", ".join(moved), name)

    def rescaled(self, now: "PlantDescription", only_wider: bool = False) -> dict[str, str]:
        """Finds the readings whose range has changed so much that their units have probably changed.

        Each entry's name maps to the end of a sentence that gives its old and new bounds.
        """
        old, found = _readings(self), {}
        for entry, box in _readings(now).items():
            if (was := old.get(entry)) is None or was.shape != box.shape:
                continue
            widths = np.array([np.subtract(each.high, each.low, dtype=float).ravel() for each in (was, box)])
            narrow, wide = widths if only_wider else np.sort(widths, 0)
            is_rescaled = (narrow > 0) & (wide < NO_BOUND) & (wide >= _FACTOR_OF_OTHER_UNITS * narrow)
            for at in np.flatnonzero(is_rescaled)[:1]:
                then, today = (f"{each.low.flat[at]:.4g} to {each.high.flat[at]:.4g}" for each in (was, box))
                found[entry] = f"has the bounds {then}, and in the env {today}."
        return found


def distinct_intervals(intervals: Iterable[float | None]) -> list[float | None]:
    """Keeps the first of those that stand for the same rate."""
    kept: list[float | None] = []
    for interval in intervals:
        if not any(is_same_rate(interval, each) for each in kept):
            kept.append(interval)
    return kept


def is_same_rate(one: float | None, other: float | None) -> bool:
    return one is other if one is None or other is None else math.isclose(one, other, rel_tol=RATE_TOLERANCE)


def tell_of_rates(own: Iterable[float | None], interval: float | None, name: str) -> None:
    """Does what `tell_of_rate` does for a recording whose launches may differ."""
    for each in (distinct := distinct_intervals(own)):
        tell_of_rate(each, interval, f"a part of {name}" if len(distinct) > 1 else name)


def tell_of_rate(own: float | None, interval: float | None, name: str) -> None:
    """Logs it if the run or recording `name` had another step interval, `own`, than today's `interval`."""
    if own is None and interval:
        _logger.info("The rate of %s is not known. These steps are taken at %s.", name, _rate(interval))
    if own is None or interval is None or is_same_rate(own, interval):
        return
    if own and interval:
        _logger.warning(
            "The steps of %s were taken at %s, and these are taken at %s, so an action has another "
            "effect. If that is not meant, set the step interval to %.6g.",
            *(name, _rate(own), _rate(interval), own),
        )
    else:
        _logger.info(
            "The steps of %s were taken %s, and these are taken %s. A step must stand for the same "
            "time in both.",
            *(name, *(f"at {_rate(each)}" if each else "with no step interval" for each in (own, interval))),
        )


def _rate(interval: float) -> str:
    return f"{1 / interval:.4g} Hz ({interval:.4g} s)"


def _readings(plant: PlantDescription) -> dict[str, spaces.Box]:
    """Returns the observation's float Boxes, whose bounds may change without making it another plant."""
    return {
        path_name("observation", path): leaf
        for path, leaf in leaves_with_paths(space_nest(plant.observation_space))
        if isinstance(leaf, spaces.Box) and np.dtype(leaf.dtype).kind == "f"
    }
