"""Turns episodes that are given as arrays into rows, and writes a user's own as prior data."""

import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sized
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from alf_async.core.description import PlantDescription
from alf_async.core.errors import ConfError
from alf_async.core.layout import Layout, Rows
from alf_async.core.nest import Nest, leaves_with_paths, path_name
from alf_async.core.spaces import Space, space_nest
from alf_async.core.steps import StepType
from alf_async.core.validation import NonNegativeFloat, checked, nearest
from alf_async.runs.datasets.exporting import staged
from alf_async.runs.datasets.units import clip_action
from alf_async.runs.experience import ExperienceWriter, StoredExperience
from alf_async.unroll.plant.writer import BadValue, as_numbers, is_finite, leaf_writer, pick_leaf

_FIELDS = ("observation", "action", "reward", "terminated")


def episode_rows(layout: Layout, observation: Nest, action: Nest, reward: Any, terminated: Any) -> Rows:
    """Each argument has a value for each step, and `observation` one more. It raises BadValue."""
    steps = len(reward)
    rows = layout.empty(steps + 1)
    groups = [
        ("observation", layout.observation_space, observation, rows),
        ("prev_action", layout.action_space, action, rows[1:]),
    ]
    for group, space, values, target in groups:
        field = group.removeprefix("prev_")
        for path, leaf in leaves_with_paths(space_nest(space)):
            name, column = path_name(field, path), target[path_name(group, path)]
            # Nested values may also come step by step, as a list of what the env gave.
            is_by_step = path and isinstance(values, list) and _is_one_step(values[0], space)
            given = (
                [pick_leaf(field, each, path) for each in values]
                if is_by_step
                else pick_leaf(field, values, path)
            )
            leaf_writer(name, leaf, column)(_with_shape(name, given, column.shape))
    with np.errstate(over="ignore"):
        rows["reward"][1:] = _with_shape("reward", reward, (steps,))
    if not is_finite(rows["reward"]):
        raise BadValue(f"reward is not finite in step {np.isfinite(rows['reward']).argmin() - 1}")
    has_ended = np.append(False, _with_shape("terminated", terminated, (steps,))) != 0
    rows["discount"] = ~has_ended
    # Some datasets go on after a termination. No return may be summed across it.
    rows["step_type"] = np.where(has_ended, StepType.LAST, StepType.MID)
    rows["step_type"][[-1, 0]] = StepType.LAST, StepType.FIRST
    rows["episode_length"], rows["episode_return"] = np.arange(steps + 1), rows["reward"].cumsum(dtype=float)
    return rows


def _is_one_step(value: Any, space: Space) -> bool:
    return isinstance(value, Mapping if isinstance(space_nest(space), Mapping) else tuple)


def _with_shape(name: str, values: Any, shape: tuple[int, ...]) -> Any:
    """A single number for each step may come with or without an axis of its own."""
    try:
        found = np.shape(values)
    except ValueError:
        raise BadValue(f"{name} has steps of different shapes") from None
    if found[:1] != shape[:1]:
        rule = "T + 1 observations, the last one after the last action, for T actions and T rewards"
        count = f"{found[0]:,} entries" if found else "a single value"
        raise BadValue(f"{name} has {count} instead of {shape[0]:,}. An episode needs {rule}")
    values = as_numbers(name, values, found)
    return (
        values.reshape(shape)
        if values.size == shape[0] == math.prod(shape)
        else as_numbers(name, values, shape)
    )


def write_episodes(
    folder: str | os.PathLike[str],
    episodes: Iterable[Mapping[str, Any]],
    *,
    observation_space: Space,
    action_space: Space,
    step_interval: float,
) -> None:
    """Writes a new folder that `TrainerConfig.prior_data` can name. It appears whole or not at all.

    Args:
        episodes: Dicts of `observation` (T + 1 of them), `action` (T), `reward` (T) and `terminated`, which
            says whether the task ended there by itself. Only one of them is in memory at a time.
        step_interval: The seconds between two steps, or 0 if they were not paced.
    """
    folder, layout = Path(folder).expanduser(), Layout(observation_space, action_space)
    interval, _ = checked("step_interval", step_interval, NonNegativeFloat), layout.dtype
    if isinstance(episodes, Mapping):
        raise ConfError("write_episodes takes several episodes. Put a single one into a list.")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise ConfError(
            f"{folder} exists, and nothing is replaced. Choose a new folder; prior_data takes a list."
        )
    with staged(folder) as staging:
        writer = ExperienceWriter(StoredExperience(staging), layout, math.inf, step_interval=interval)
        steps = 0
        try:
            for rows in _numbered_rows(layout, episodes, "Nothing was written."):
                writer.add(rows, steps)
                writer.flush()
                steps += len(rows) - 1
        finally:
            writer.close()
        if not steps:
            raise ConfError("write_episodes was given no episode. Has the generator been used up?")
        if folder.exists():
            folder.rmdir()


class RecordedByEnv:
    """A log that the env reads itself, as Ros2Env does a bag, with its method `read_log`."""

    def __init__(self, env: Any, path: Path, interval: float) -> None:
        self._read, self._path = lambda: env.read_log(path, interval), path
        self.plant, self.step_intervals = PlantDescription.of(env), list[float | None]([interval])
        self.row_count = self._read()[0]  # at most

    def chunks(self) -> Iterator[Rows]:
        layout = Layout(self.plant.observation_space, self.plant.action_space)
        return _numbered_rows(layout, self._read()[1], f"That is in {self._path}.")


def _numbered_rows(layout: Layout, episodes: Iterable[Mapping[str, Any]], remark: str) -> Iterator[Rows]:
    count = 0
    for index, episode in enumerate(episodes):
        rows = _checked_rows(layout, episode, index, remark)
        rows["sequence"], count = count + np.arange(len(rows)), count + len(rows)
        yield rows


def _checked_rows(layout: Layout, episode: Mapping[str, Any], index: int, remark: str) -> Rows:
    try:
        if not isinstance(episode, Mapping):
            raise BadValue(f"a {type(episode).__name__} stands in place of a dict of {', '.join(_FIELDS)}")
        for field in (field for field in _FIELDS if field not in episode):
            similar = nearest(field, map(str, episode)).replace("Did you mean", "Is it").rstrip("?")
            raise BadValue(f"{field} is missing{f'.{similar}? If so, rename that' * bool(similar)}")
        observation, action, reward, terminated = (episode[field] for field in _FIELDS)
        if not (isinstance(reward, Sized) and getattr(reward, "ndim", 1) != 0 and len(reward)):
            raise BadValue("reward holds no steps. Give one for each action, or zeros if there are none")
        if np.ndim(terminated) == 0:
            terminated = np.append(np.zeros(len(reward) - 1), as_numbers("terminated", terminated, ()))
        if not is_finite(_with_shape("terminated", terminated, (len(reward),)).astype(float)):
            raise BadValue("terminated is not finite. Give True or False")
        rows = episode_rows(layout, observation, action, reward, terminated)
        for path, leaf in leaves_with_paths(space_nest(layout.action_space)):
            if isinstance(leaf, spaces.Box):
                clip_action(path_name("action", path), rows[path_name("prev_action", path)][1:], leaf)
        return rows
    except BadValue as error:
        cause = str(error).partition(" If the sensor")[0].rstrip(".")
        raise ConfError(f"In episode {index}, counted from 0, {cause}. {remark}") from None
