"""What the rows say of the floor, the fallback and the stated limits, for the tick and the trainer alike."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from alf_async.core.errors import ConfError
from alf_async.core.spaces import Array
from alf_async.core.steps import StepType

# Only a run with `is_unsafe` or `info_limits` has these. docs/reference/storage.md says what each one means.
COLUMNS = {"fallback_steps": np.int32, "unsafe": np.bool_, "violated": np.bool_}
RECORDED_SHARE = "residual_share"  # what a correction records with each action


class InfoLimit(NamedTuple):
    """The range of one entry of `info`. Both ends are within it, and may be infinite."""

    low: Array
    high: Array
    text: str  # the range as it was stated

    def is_broken_by(self, values: Array) -> Array:
        """Takes [rows, ...] and returns [rows]. A value that is missing, and so NaN, is never within."""
        is_within = (self.low <= values) & (values <= self.high) & np.isfinite(values)
        return np.asarray(~is_within.all(axis=tuple(range(1, values.ndim))))

    def worst_of(self, values: Array) -> Array:
        """Returns the element that is furthest out, or else nearest to an end. NaN is the worst."""
        with np.errstate(invalid="ignore"):
            return values.ravel()[np.maximum(self.low - values, values - self.high).argmax()]


def read_info_limits(setting: Mapping[str, Any] | None) -> dict[str, InfoLimit]:
    return {key: _read_limit(key, ends) for key, ends in (setting or {}).items()}


def _read_limit(key: str, ends: Any) -> InfoLimit:
    try:
        low, high = ends
        pair = np.broadcast_arrays(-np.inf if low is None else low, np.inf if high is None else high)
        is_range = all(each.dtype.kind in "iuf" for each in pair) and np.less_equal(*pair).all()
    except (TypeError, ValueError):
        is_range = False
    if not is_range:
        raise ConfError(
            f"info_limits has {ends!r:.100} for {key!r}. Give (low, high), with the lower first. Each is a "
            "number, a list with one for each element, or None for no end.",
            setting="info_limits",
        )
    low, high = (each.astype(np.float64) for each in pair)
    # A reading that is clipped to an end in float32 lies on it.
    with np.errstate(over="ignore"):
        lowest, highest = np.minimum(low, low.astype(np.float32)), np.maximum(high, high.astype(np.float32))
    return InfoLimit(lowest, highest, f"{low.tolist()} to {high.tolist()}")


def violations(rows: Array, limits: Mapping[str, InfoLimit]) -> dict[str, Array]:
    """Returns, for each key that the rows have, whether the step into each row broke its limit."""
    is_step, names = rows["step_type"] != StepType.FIRST, rows.dtype.names or ()
    return {
        key: limit.is_broken_by(rows[name]) & is_step
        for key, limit in limits.items()
        if (name := f"env_info/{key}") in names
    }


def is_handover(rows: Array) -> Array:
    """Returns whether the fallback took the plant over at each row."""
    has_column = "fallback_steps" in (rows.dtype.names or ())
    return rows["fallback_steps"] == 1 if has_column else np.zeros(len(rows), bool)


def recorded_shares(rows: Array, otherwise: float = 1) -> Array:
    """Returns the share of the correction in each row's action, or `otherwise` if there is no correction."""
    names = (name for name in rows.dtype.names or () if name.startswith("policy_info/"))
    name = next((name for name in names if name.endswith(RECORDED_SHARE)), None)
    return rows[name] if name else np.full(len(rows), otherwise)


def is_not_earned(rows: Array) -> Array:
    """Returns whether the step into each row was a person's, became unsafe or broke a limit.

    What an episode earns from there on is not to the policy's credit.
    """
    if "unsafe" not in (rows.dtype.names or ()):
        return rows["intervened"]
    return rows["intervened"] | rows["violated"] | (rows["unsafe"] & (rows["step_type"] != StepType.FIRST))
