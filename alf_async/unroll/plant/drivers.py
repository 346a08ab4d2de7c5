"""Translates between the rows and what an env factory has returned: one env, or a gymnasium VectorEnv."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Protocol

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from alf_async.core.errors import ConfError
from alf_async.core.layout import Layout, Rows
from alf_async.core.nest import Nest, leaves_with_paths, map_nest, path_name
from alf_async.core.safeguards import InfoLimit
from alf_async.core.spaces import Array, Space, space_nest
from alf_async.core.steps import StepType
from alf_async.unroll.plant.actions import Takeover, batch_reader, nest_reader
from alf_async.unroll.plant.hooks import autoreset_mode
from alf_async.unroll.plant.route import Route
from alf_async.unroll.plant.writer import (
    RESET_RESULT,
    STEP_RESULT,
    BadValue,
    RowWriter,
    as_numbers,
    is_finite,
    leaf_writer,
    pick_leaf,
    unpack,
    write_info,
)


class Driver(Protocol):
    """Translates for a single env or a VectorEnv. It sends no command itself: the plant does."""

    env: Any
    size: int
    observation_space: Space  # of one env
    action_space: Space
    resets_on_step: bool
    route: Route
    is_in_call: bool  # it stays True after a call that has failed
    read_action: Callable[[], Nest]  # reads the action from the rows, in the form that the env takes

    def attach(self, layout: Layout, rows: Rows) -> None: ...

    def reset(self, seeds: Mapping[int, int | None]) -> Any: ...

    def write_reset(self, result: Any, indices: list[int]) -> None: ...

    def write_step(self, result: Any) -> None: ...

    def for_all(self, action: Nest) -> Nest:
        """Returns the command that gives every env this action."""

    def ended(self) -> Array:
        """Returns, for each env, whether its last step ended an episode."""

    def forget(self) -> None:
        """Drops what was kept for the next call, since a stop has come between."""


class SingleEnvDriver:
    """The Driver for one gymnasium env."""

    size, resets_on_step, is_in_call = 1, False, False

    def __init__(self, env: Any) -> None:
        for name in ("observation_space", "action_space", "reset", "step"):
            if not hasattr(env, name):
                raise ConfError(
                    f"The env factory returned {env!r:.200}, which has no {name}. Return a gymnasium env."
                )
        self.env, self.route = env, Route(env)
        self.observation_space, self.action_space = env.observation_space, env.action_space

    def attach(self, layout: Layout, rows: Rows) -> None:
        self._rows = rows
        self.read_action = nest_reader(space_nest(self.action_space), layout.view(rows, "action"), 0)
        self._writer, self._takeover = RowWriter(layout, rows, 0), Takeover(layout, rows, 0)

    def reset(self, seeds: Mapping[int, int | None]) -> Any:
        return self.env.reset() if seeds[0] is None else self.env.reset(seed=seeds[0])

    def write_reset(self, result: Any, indices: list[int]) -> None:
        self._writer.write_reset(*unpack(result, "env.reset", RESET_RESULT))

    def write_step(self, result: Any) -> None:
        self._writer.write_step(*unpack(result, "env.step", STEP_RESULT))
        self._takeover.note(result[-1])

    def for_all(self, action: Nest) -> Nest:
        return action

    def ended(self) -> Array:
        return np.equal(self._rows["step_type"], StepType.LAST)

    def forget(self) -> None:
        self.route.forget()


class VectorEnvDriver:
    """The Driver for a gymnasium VectorEnv, in any of its autoreset modes."""

    def __init__(self, env: VectorEnv[Any, Any, Any], asked_size: int) -> None:
        if asked_size not in (1, env.num_envs):
            raise ConfError(
                f"The factory made a VectorEnv of {env.num_envs} envs, but {asked_size} were asked for. "
                "A VectorEnv sets the number itself, so leave num_parallel_environments out.",
                setting="num_envs",
            )
        self.env, self.size = env, env.num_envs
        self.observation_space, self.action_space = env.single_observation_space, env.single_action_space
        self._mode = autoreset_mode(env)
        self.resets_on_step = self._mode == AutoresetMode.NEXT_STEP
        self.route, self.is_in_call = Route(env), False
        self._already_reset: tuple[Nest, Any] | None = None  # SAME_STEP: the results, kept for `reset`

    def attach(self, layout: Layout, rows: Rows) -> None:
        self._rows, self._info, self._limits = rows, layout.view(rows, "env_info"), layout.info_limits
        self.read_action = batch_reader(space_nest(self.action_space), layout.view(rows, "action"))
        self._row_writers = [RowWriter(layout, rows, index) for index in range(self.size)]
        self._takeovers = [Takeover(layout, rows, index) for index in range(self.size)]
        _keep_fractions(self.env.unwrapped, list(self._info))
        self._observation_writers = []
        for path, space in leaves_with_paths(space_nest(self.observation_space)):
            name = path_name("observation", path)
            self._observation_writers.append((path, leaf_writer(name, space, rows[name])))

    def reset(self, seeds: Mapping[int, int | None]) -> Any:
        kept, self._already_reset = self._already_reset, None
        if kept and np.flatnonzero(self.ended()).tolist() == list(seeds):
            return kept
        if len(seeds) == self.size:
            return self.env.reset(seed=seeds[0])  # native vector envs seed all their envs from one integer
        return self.env.reset(options={"reset_mask": np.isin(np.arange(self.size), list(seeds))})

    def write_reset(self, result: Any, indices: list[int]) -> None:
        observation, info = unpack(result, "env.reset", RESET_RESULT)
        for index in indices:
            one = map_nest(lambda leaf: leaf[index], observation)  # noqa: B023
            self._row_writers[index].write_reset(one, _info_of(info, index))

    def write_step(self, result: Any) -> None:
        observation, reward, terminated, truncated, info = unpack(result, "env.step", STEP_RESULT)
        rows, shape = self._rows, (self.size,)
        for path, write in self._observation_writers:
            write(pick_leaf("observation", observation, path))
        terminated = _flags("terminated", terminated, self.size)
        ended = terminated | _flags("truncated", truncated, self.size)
        with np.errstate(over="ignore"):
            rows["reward"] = as_numbers("reward", np.ravel(reward), shape)
        if not is_finite(rows["reward"]):
            raise BadValue(f"reward is not finite in float32: {reward!r:.200}")
        going_on = np.where(rows["step_type"] == StepType.LAST, StepType.FIRST, StepType.MID)
        rows["step_type"], rows["discount"] = np.where(ended, StepType.LAST, going_on), ~terminated
        for key, column in self._info.items():
            _write_infos(key, info, column, self._limits.get(key))
        rows["intervened"] = False
        if isinstance(info, list) or any(key in info for key in Takeover.KEYS):
            for index in np.flatnonzero(rows["step_type"] != StepType.FIRST).tolist():
                self._takeovers[index].note(_info_of(info, index, Takeover.KEYS))
        if self._mode == AutoresetMode.SAME_STEP and ended.any():
            self._already_reset = (observation, info)
            for index in np.flatnonzero(ended).tolist():
                final_info = _info_of(info.get("final_info", {}), index)
                self._row_writers[index].write_step(
                    info["final_obs"][index], rows["reward"][index], terminated[index], True, final_info
                )
                self._takeovers[index].note(final_info)

    def for_all(self, action: Nest) -> Nest:
        return map_nest(lambda leaf: np.stack([leaf] * self.size), action)

    def ended(self) -> Array:
        return np.equal(self._rows["step_type"], StepType.LAST)

    def forget(self) -> None:
        self._already_reset = None
        self.route.forget()


def _flags(name: str, values: Any, count: int) -> Array:
    numbers = as_numbers(name, np.ravel(values), (count,))
    if numbers.dtype.kind == "f" and not is_finite(numbers):
        raise BadValue(f"{name} is {values!r:.200} instead of True or False")
    return numbers.astype(bool)


def _write_infos(key: str, info: Any, column: Array, limit: InfoLimit | None) -> None:
    values = info.get(key) if isinstance(info, Mapping) else None
    if isinstance(values, np.ndarray) and values.shape == column.shape and values.dtype.kind in "biuf":
        column[...] = values
        column[np.logical_not(info.get(f"_{key}", True))] = np.nan
        return
    for index in range(len(column)):
        own = _info_of(info, index, [key]).get(key)
        write_info(key, own, column[index, ...], limit)


def _info_of(info: Any, index: int, keys: Iterable[str] | None = None) -> dict[str, Any]:
    """Returns one env's part of a vector env's `info`, where the mask `_key` says which envs gave `key`."""
    if isinstance(info, list):  # as after DictInfoToList
        return info[index]
    return {
        key: _share(info[key], index)
        for key in (info if keys is None else keys)
        if key in info and (f"_{key}" not in info or info[f"_{key}"][index])
    }


def _share(value: Any, index: int) -> Any:
    """Returns one env's entry of a value. A value without an entry for each env holds for them all."""
    if isinstance(value, Mapping):
        return _info_of(value, index)
    is_batch = isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0
    return value[index] if is_batch and index < len(value) else value


def _keep_fractions(env: Any, keys: list[str]) -> None:
    """Makes a vector env collect these entries of `info` as floats.

    gymnasium gives a key the first env's type, so after that env's 0, another's 0.5 would become 0.
    """
    if keys and (add_info := getattr(env, "_add_info", None)):

        def add_as_floats(infos: Any, info: Any, index: int) -> Any:
            numbers = {
                key: info[key] for key in keys if isinstance(info.get(key), int | np.number | np.bool_)
            }
            return add_info(infos, info | {key: float(value) for key, value in numbers.items()}, index)

        env._add_info = add_as_floats
