"""The record that holds one step. The queue, the files on disk and gathers all use it as it is."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from alf_async.core.errors import ConfError
from alf_async.core.nest import Nest, leaves_with_paths, map_with_path, path_name
from alf_async.core.safeguards import COLUMNS as _SAFEGUARDS
from alf_async.core.safeguards import InfoLimit
from alf_async.core.spaces import Space, bounds, space_nest, space_specs
from alf_async.core.steps import TimeStep

Rows: TypeAlias = NDArray[np.void]  # a structured array with a Layout's dtype

# Widest first, so that alignment needs no padding. docs/reference/storage.md says what each one means.
_SCALARS = {
    "sequence": np.int64,
    "policy_version": np.int64,
    "time": np.float64,
    "episode_return": np.float64,
    "episode_length": np.int32,
    "source": np.int32,
    "missed_ticks": np.int32,
    "reward": np.float32,
    "discount": np.float32,
    "lateness": np.float32,
    "step_time": np.float32,
    "env_step_time": np.float32,
    "policy_time": np.float32,
    "observation_age": np.float32,
    "step_type": np.int16,
    "intervened": np.bool_,
    "greedy": np.bool_,
    "mark": np.int8,
}


@dataclass(frozen=True, eq=False)
class Layout:
    """Gives each leaf of each nest a column, named by its path: `observation/arm/q`."""

    observation_space: Space
    action_space: Space
    # These three are nests of ArraySpec.
    env_info: Nest = field(default_factory=dict)
    policy_state: Nest = ()
    policy_info: Nest = ()
    has_base: bool = field(default=False, kw_only=True)
    # Whether the plant has a hold_action. If so, a FIRST row's prev_action is its pose. This adds no column.
    has_hold: bool = field(default=False, kw_only=True)
    # The pickled GoalRules of an env with goals. They add no column either, and are never stored.
    goal_rules: bytes = field(default=b"", kw_only=True, repr=False)
    # With either of these, the rows have the columns of core/safeguards.py.
    has_fallback: bool = field(default=False, kw_only=True)
    info_limits: dict[str, InfoLimit] = field(default_factory=dict, kw_only=True)

    @property
    def has_safeguards(self) -> bool:
        return self.has_fallback or bool(self.info_limits)

    @cached_property
    def specs(self) -> dict[str, Nest]:
        action = space_specs(self.action_space, "action")
        return {
            "observation": space_specs(self.observation_space, "observation"),
            # This group follows the observation, so that `seen` has the same bytes.
            "base_action": action if self.has_base else (),
            "prev_action": action,
            "env_info": self.env_info,
            "action": action,
            "policy_state": self.policy_state,
            "policy_info": self.policy_info,
        }

    @cached_property
    def dtype(self) -> np.dtype[np.void]:
        columns: dict[str, Any] = _SCALARS | (_SAFEGUARDS if self.has_safeguards else {})
        for group, specs in self.specs.items():
            for path, spec in leaves_with_paths(specs):
                name = path_name(group, path)
                if name in columns:
                    raise ConfError(f"Two entries would both be stored as {name!r}. Rename one of the keys.")
                columns[name] = (spec.dtype, spec.shape)
        return np.dtype(list(columns.items()), align=True)

    @cached_property
    def seen(self) -> "Layout":
        """The same record as a policy sees it, in which a base policy's action is part of the observation."""
        if not self.has_base:
            return self
        space = with_base_action(self.observation_space, self.action_space)
        return replace(self, observation_space=space, has_base=False)

    def as_seen(self, rows: Rows) -> Rows:
        return rows.view(self.seen.dtype) if self.has_base else rows

    def empty(self, count: int = 0) -> Rows:
        return np.zeros(count, self.dtype)

    def example(self, count: int) -> Rows:
        """Returns rows whose observations and actions are in their spaces, to try a policy on."""
        rows = self.empty(count)
        for group, space in [("observation", self.observation_space), ("prev_action", self.action_space)]:
            for path, leaf in leaves_with_paths(space_nest(space)):
                rows[path_name(group, path)] = np.clip(0, *bounds(leaf))
        return rows

    def view(self, rows: Rows, group: str) -> Nest:
        """Returns the columns of one group (a key of `specs`) as a nest of views into `rows`."""
        return map_with_path(lambda path, _: rows[path_name(group, path)], self.specs[group])

    def time_step(self, rows: Rows) -> TimeStep:
        return TimeStep(
            step_type=rows["step_type"],
            reward=rows["reward"],
            discount=rows["discount"],
            observation=self.view(rows, "observation"),
            prev_action=self.view(rows, "prev_action"),
            env_id=rows["source"],
            env_info=self.view(rows, "env_info"),
        )


def with_base_action(observation_space: Space, action_space: Space) -> Space:
    return spaces.Dict([("observation", observation_space), ("base_action", action_space)])


def join_rows(parts: list[Rows]) -> Rows:
    """Concatenates rows of one dtype as plain bytes; NumPy would go field by field and repack them."""
    if len(parts) == 1:
        return parts[0]
    dtype = parts[0].dtype
    return np.concatenate([part.view((np.void, dtype.itemsize)) for part in parts]).view(dtype)
