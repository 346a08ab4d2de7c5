"""The reward and the `info_keys`, as means over steps and over episodes' ends, and each policy's return."""

import statistics
from collections import deque
from collections.abc import Mapping

import numpy as np

from alf_async.core.agents import LEARNER, PolicyAgents, agent_column
from alf_async.core.layout import Rows
from alf_async.core.spaces import Array
from alf_async.core.steps import StepType

REWARD = "reward/step_mean"
_PREFIX = "env_info/"
_MOST_CURVES = 16  # of one key; a larger array gets one curve, of its mean


class OwnFigures:
    """Values that are absent or not finite are left out of a mean."""

    def __init__(self, episodes: int, policies: Mapping[str, PolicyAgents]) -> None:
        self._episodes = episodes  # how many of the newest count
        self._sums: dict[str, Array] = {}  # by column: [sum and count, curves], since `take_step_means`
        self._ends: dict[str, deque[Array]] = {}
        self._indices = {name: list(own.indices) for name, own in policies.items()}
        self._returns = {name: deque[float](maxlen=episodes * len(at)) for name, at in self._indices.items()}

    def add_steps(self, rows: Rows) -> None:
        is_step = rows["step_type"] != StepType.FIRST
        for column in ["reward", *_info_columns(rows)]:
            self._sums[column] = self._sums.get(column, 0) + _sum_and_count(_curves(rows[column][is_step]))
        for name, indices in self._indices.items():
            step_type, player, total = (
                agent_column(rows, field)[:, indices] for field in ("step_type", "player", "episode_return")
            )
            self._returns[name].extend(total[(step_type == StepType.LAST) & (player == LEARNER)].tolist())

    def add_ends(self, rows: Rows) -> None:
        for column in _info_columns(rows):
            ends = _curves(rows[column][rows["step_type"] == StepType.LAST])
            self._ends.setdefault(column, deque(maxlen=self._episodes)).extend(ends)

    def take_step_means(self) -> dict[str, float]:
        """Returns the means by TensorBoard's tag, and starts new ones."""
        sums, self._sums = self._sums, {}
        return {
            REWARD if column == "reward" else f"info/{name}/step_mean": mean
            for column, each in sums.items()
            for name, mean in _means(column, each).items()
        }

    def at_episode_ends(self) -> dict[str, float]:
        """Returns the means by the key in `info`."""
        return {
            name: mean
            for column, ends in self._ends.items()
            if ends
            for name, mean in _means(column, _sum_and_count(np.array(ends))).items()
        }

    def policy_returns(self) -> dict[str, float]:
        """Returns for each policy the mean over its agents' own episodes."""
        return {name: statistics.fmean(returns) for name, returns in self._returns.items() if returns}

    def take_scalars(self) -> dict[str, float]:
        ends = {f"info/{name}/episode_end": mean for name, mean in self.at_episode_ends().items()}
        returns = {f"policy_return/{name}": mean for name, mean in self.policy_returns().items()}
        return self.take_step_means() | ends | returns


def info_in(rows: Rows) -> dict[str, float]:
    """Returns the means over these rows, by key."""
    return {
        name: mean
        for column in _info_columns(rows)
        for name, mean in _means(column, _sum_and_count(_curves(rows[column]))).items()
    }


def _info_columns(rows: Rows) -> list[str]:
    return [name for name in rows.dtype.names or () if name.startswith(_PREFIX)]


def _curves(values: Array) -> Array:
    """Returns [rows, curves]."""
    flat = values.reshape(len(values), int(np.prod(values.shape[1:]))).astype(np.float64)
    return flat if flat.shape[1] <= _MOST_CURVES else flat.mean(1, keepdims=True)


def _sum_and_count(values: Array) -> Array:
    is_known = np.isfinite(values)
    return np.array([values.sum(0, where=is_known), is_known.sum(0)])


def _means(column: str, sum_and_count: Array) -> dict[str, float]:
    key, (sums, counts) = column.removeprefix(_PREFIX), sum_and_count
    names = [key] if len(sums) == 1 else [f"{key}_{index}" for index in range(len(sums))]
    return {
        name: float(total / count)
        for name, total, count in zip(names, sums, counts, strict=True)
        if count and abs(total) < np.inf
    }
