"""Replaces readings that are not finite, such as a lidar's inf for a beam that hits nothing."""

from copy import deepcopy
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from alf_async.core.errors import ConfError
from alf_async.core.nest import Nest, Path, leaves_with_paths, path_name, pick
from alf_async.core.spaces import space_nest


class FiniteObservations(gym.ObservationWrapper[Any, Any, Any]):
    """A float that is infinite or beyond `limit` becomes the nearest bound of its space, or else `limit`.

    NaN becomes `nan`, or by default the reading before it.
    """

    def __init__(self, env: gym.Env[Any, Any], limit: float | None = None, nan: float | None = None) -> None:
        super().__init__(env)
        self._limit, self._nan = np.inf if limit is None else limit, nan
        self._ranges: dict[Path, tuple[Any, Any]] = {}
        for path, leaf in leaves_with_paths(space_nest(env.observation_space, "observation")):
            if isinstance(leaf, spaces.Box) and np.dtype(leaf.dtype).kind == "f":
                ends = np.clip(np.float64([leaf.low, leaf.high]), -self._limit, self._limit)  # type: ignore[arg-type]
                if (np.abs(ends) >= np.finfo(np.float32).max).any():
                    raise ConfError(
                        f"The space of {path_name('observation', path)} has no bounds, so FiniteObservations "
                        "needs a limit. Set FiniteObservations.limit to the largest true reading."
                    )
                self._ranges[path] = tuple(ends.astype(leaf.dtype))
        self._last = {path: np.clip(0, *ends) for path, ends in self._ranges.items()}

    def observation(self, observation: Nest) -> Nest:
        for path, (low, high) in self._ranges.items():
            values = np.asarray(pick(observation, path))
            is_wild = np.isinf(values) | (np.abs(values) > self._limit)
            values = np.where(is_wild, np.where(values > 0, high, low), values)
            values = np.where(np.isnan(values), self._last[path] if self._nan is None else self._nan, values)
            self._last[path] = deepcopy(values)
            observation = _replaced(observation, path, values)
        return observation


def _replaced(nest: Nest, path: Path, value: Any) -> Nest:
    """Returns a copy of `nest` with `value` at `path`. The env may still be using the original."""
    if not path:
        return value
    copy: Any = list(nest) if isinstance(path[0], int) and not isinstance(nest, dict) else dict(nest)
    copy[path[0]] = _replaced(nest[path[0]], path[1:], value)
    return tuple(copy) if isinstance(copy, list) else copy
