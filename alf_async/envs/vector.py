"""A user's own gymnasium VectorEnv, in any autoreset mode."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, VectorEnv

from alf_async.core.errors import ConfError
from alf_async.core.layout import Layout
from alf_async.core.nest import Nest, leaves_with_paths, map_nest, path_name
from alf_async.core.spaces import Array, space_nest
from alf_async.core.steps import StepType
from alf_async.envs.actions import Takeover, checked_safe_action
from alf_async.envs.activities import EnvActivities
from alf_async.envs.batch import STEP_RESULT
from alf_async.envs.hooks import find_safe_stop
from alf_async.envs.writer import BadValue, RowWriter, as_numbers, is_finite, leaf_writer, pick_leaf, unpack
from alf_async.realtime.memory import SharedBlock
from alf_async.realtime.watchdog import ShutdownStep


class VectorEnvs:
    def __init__(self, env: VectorEnv[Any, Any, Any]) -> None:
        self._env = env
        self.observation_space, self.action_space = env.single_observation_space, env.single_action_space
        self.size = env.num_envs
        self._mode = AutoresetMode(env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        self.resets_on_step = self._mode == AutoresetMode.NEXT_STEP
        self._safe_action: Nest | None = None
        self.acts_early = callable(getattr(env, "act_now", None))
        self._stop_hooks = _find_stop_hooks(env)
        self._started = False
        self._already_reset: tuple[Nest, Any] | None = None  # SAME_STEP: the results, kept for `reset`

    def configure(self, num_envs: int, safe_action: Nest | None) -> None:
        if num_envs not in (1, self.size):
            raise ConfError(
                f"The factory made a VectorEnv of {self.size} envs, but {num_envs} were asked for. "
                "A VectorEnv sets the number itself, so leave num_parallel_environments out."
            )
        if safe_action is not None:
            action = checked_safe_action(safe_action, self.action_space)
            self._safe_action = map_nest(lambda leaf: np.stack([leaf] * self.size), action)

    def attach(self, layout: Layout, rows: SharedBlock, first_row: int = 0) -> None:
        self._rows = np.frombuffer(rows.memory, layout.dtype)
        self._actions, self._info = layout.view(self._rows, "action"), layout.view(self._rows, "env_info")
        self._row_writers = [RowWriter(layout, self._rows, index) for index in range(self.size)]
        self._takeovers = [Takeover(layout, self._rows, index) for index in range(self.size)]
        self._observation_writers = []
        for path, space in leaves_with_paths(space_nest(self.observation_space)):
            name = path_name("observation", path)
            self._observation_writers.append((path, leaf_writer(name, space, self._rows[name])))

    def reset(self, seeds: Mapping[int, int | None]) -> None:
        ended = np.flatnonzero(self._rows["step_type"] == StepType.LAST).tolist()
        if self._already_reset is not None and ended == list(seeds):
            observation, info = self._already_reset
        elif len(seeds) == self.size:
            # Native vector envs take one integer, from which they seed all their envs.
            observation, info = unpack(self._env.reset(seed=seeds[0]), "env.reset", "observation", "info")
        else:
            mask = np.isin(np.arange(self.size), list(seeds))
            observation, info = self._env.reset(options={"reset_mask": mask})
        self._started, self._already_reset = True, None
        for index in seeds:
            one = map_nest(lambda leaf: leaf[index], observation)  # noqa: B023
            self._row_writers[index].write_reset(one, _info_of(info, index))

    def step(self) -> None:
        result = self._env.step(map_nest(np.array, self._actions))
        observation, reward, terminated, truncated, info = unpack(result, "env.step", *STEP_RESULT)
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
            column[...] = np.nan
            if key in info:
                present = info.get(f"_{key}", slice(None))
                column[present] = as_numbers(f"info[{key!r}]", info[key], column.shape)[present]
        rows["intervened"] = False
        if Takeover.KEY in info:
            for index, takeover in enumerate(self._takeovers):
                takeover.note(_info_of(info, index))
        if self._mode == AutoresetMode.SAME_STEP and ended.any():
            self._already_reset = (observation, info)
            for index in np.flatnonzero(ended).tolist():
                final_info = _info_of(info.get("final_info", {}), index)
                self._row_writers[index].write_step(
                    info["final_obs"][index], rows["reward"][index], terminated[index], True, final_info
                )
                self._takeovers[index].note(final_info)

    def act_now(self) -> None:
        self._env.act_now(map_nest(np.array, self._actions))  # type: ignore[attr-defined]

    def safe_stops(self) -> Sequence[Callable[[], object]]:
        sends_action = self._safe_action is not None and self._started
        return [self._send_safe_action] * sends_action + self._stop_hooks

    def _send_safe_action(self) -> None:
        if self.acts_early:
            self._env.act_now(self._safe_action)  # type: ignore[attr-defined]
            return
        if self.resets_on_step and (self._rows["step_type"] == StepType.LAST).any():
            self._env.step(self._safe_action)  # an env that has ended only resets, and ignores the action
        self._env.step(self._safe_action)

    def shutdown_steps(self, activities: EnvActivities) -> list[ShutdownStep]:
        return [
            *((activities.safe_stop, stop) for stop in self.safe_stops()),
            (activities.close, self._env.close),
        ]


def _find_stop_hooks(env: VectorEnv[Any, Any, Any]) -> list[Callable[[], object]]:
    if hook := find_safe_stop(env):
        return [hook]
    inner = env.unwrapped
    if not isinstance(inner, AsyncVectorEnv):
        return [hook for hook in map(find_safe_stop, getattr(inner, "envs", [])) if hook]
    has_hook = inner.call("has_wrapper_attr", "safe_stop")  # calling what a worker lacks would kill it
    if any(has_hook):
        logging.getLogger("alf_async").warning(
            "An AsyncVectorEnv passes safe_stop on only if all its envs have one, and none has failed. For "
            "hardware, give a factory of one env and set env_processes."
        )
    return [lambda: inner.call("safe_stop")] if all(has_hook) else []


def _flags(name: str, values: Any, count: int) -> Array:
    numbers = as_numbers(name, np.ravel(values), (count,))
    if numbers.dtype.kind == "f" and not is_finite(numbers):
        raise BadValue(f"{name} is {values!r:.200} instead of True or False")
    return numbers.astype(bool)


def _info_of(info: Mapping[str, Any], index: int) -> dict[str, Any]:
    """One env's part of a vector env's `info`, where the mask `_key` says which envs gave `key`."""
    return {
        key: _info_of(value, index) if isinstance(value, Mapping) else value[index]
        for key, value in info.items()
        if isinstance(value, Mapping | np.ndarray | list)
        and (f"_{key}" not in info or info[f"_{key}"][index])
    }
