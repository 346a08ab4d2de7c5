"""Finds an env's `hold_action` and reads the pose with it, or tells from the spaces that it needs one."""

import contextlib
import math
import re
from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from alf_async.core.agents import ABSENT, AGENTS, agent_column, for_each_agent, own_spaces
from alf_async.core.errors import ConfError
from alf_async.core.layout import Layout, Rows
from alf_async.core.nest import Nest, Path, leaves_with_paths, map_nest, path_name
from alf_async.core.spaces import Array, Space, space_nest
from alf_async.core.steps import StepType
from alf_async.unroll.plant.actions import row_reader
from alf_async.unroll.plant.calm import CalmLeaf
from alf_async.unroll.plant.hooks import all_layers, batch_members, own_hook, workers_with, wrapper_chain
from alf_async.unroll.plant.joint_env import JointEnv
from alf_async.unroll.plant.pose_places import PosePlace, likely_places, place_with_same_bounds, pose_places
from alf_async.unroll.plant.route import changers_above, replace_method
from alf_async.unroll.plant.writer import BadValue, as_numbers, is_finite, leaf_writer, pick_leaf

# A first command lies within the bounds, so from a pose further outside them than this it would be a jump.
_OUTSIDE_SHARE = 0.03  # of the range; with the usual limit on change that makes 5%

# Bounds up to this size are taken for normalised ones, which say nothing of what an action means.
_NORMALISED = 1.5
_GENEROUS = 1e6  # From this size on, a bound only stands for none.
_ANGLES = (math.pi / 2, math.pi, 2 * math.pi, 90, 180, 360)
_TURN = 6.3  # a whole turn in radians, rounded up
_SERVO_COUNTS = 100  # per cent, degrees, an encoder's ticks or a pulse's microseconds
_POSITION_NAME = re.compile(r"(^|[._/])(q?pos|positions?|angles?)$", re.IGNORECASE)


# It takes a reader of the outermost observation and a number to add to the readings, and returns the action.
HoldMethod = Callable[[Callable[[], Nest], int], Nest]


# Finding the env's method


def has_hold_method(env: Any) -> bool:
    return any(
        own_hook(layer, "hold_action") or any(workers_with(layer, "hold_action")) for layer in all_layers(env)
    )


def keep_first_commands(layers: Sequence[Any], has_hold: bool) -> None:
    """Tells each ActionDelay and WallClock not to open an episode with zeros, which are not calm."""
    for layer in layers:
        if hasattr(type(layer), "keeps_first_command"):
            layer.keeps_first_command = True
        elif has_hold and any(workers_with(layer, "keeps_first_command")):
            raise ConfError(
                "An ActionDelay or a WallClock inside an AsyncVectorEnv cannot be told of the hold_action, "
                "and would open each episode with a jump. Give a factory of one env and set env_processes.",
                setting="hold_action",
            )


def hold_methods(env: Any, undo: contextlib.ExitStack) -> list[HoldMethod]:
    """Returns the `hold_action` method of each env of a batch.

    Each answers in the outermost wrapper's units. If that cannot be arranged, this raises ConfError.
    """
    if isinstance(env, gym.vector.VectorEnv):
        members = batch_members(innermost := wrapper_chain(env)[-1])
        if not members or changers_above(env, innermost) != []:
            raise _out_of_reach(env)
        return [method for member in members for method in hold_methods(member, undo)]
    for layer in all_layers(env):
        if hook := own_hook(layer, "hold_action"):
            return [_through_wrappers(env, layer, hook, undo)]
    raise _out_of_reach(env)


def _through_wrappers(
    env: Any, owner: Any, hook: Callable[..., Any], undo: contextlib.ExitStack
) -> HoldMethod:
    if joint := next((layer for layer in all_layers(env) if isinstance(layer, JointEnv)), None):
        if owner is not joint.env:  # PettingZoo's wrappers do not say what they change
            raise _out_of_reach(joint.env)
        return lambda read_observation, shift: hook(_shifted(read_observation(), shift))
    if (changers := changers_above(env, owner)) is None:
        raise _out_of_reach(env)
    rescalings: list[tuple[Any, Any]] = []  # the spaces on the two sides of each
    for wrapper, inner, _ in reversed(changers):
        if isinstance(wrapper, gym.wrappers.RescaleAction):
            rescalings.append((inner.action_space, wrapper.action_space))
        elif not (
            isinstance(wrapper, gym.wrappers.ClipAction) or hasattr(type(wrapper), "keeps_first_command")
        ):
            raise _out_of_reach(wrapper)

    newest: list[Nest] = [None]  # the owner's own observation, which a wrapper above it may change

    def noting(method: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        result = method(*arguments, **keywords)
        newest[0] = deepcopy(result[0])
        return result

    for name in ("reset", "step") if owner is not env else ():
        replace_method(owner, name, partial(noting, getattr(owner, name)), undo)

    def hold(read_observation: Callable[[], Nest], shift: int) -> Nest:
        action = hook(_shifted(read_observation() if owner is env else newest[0], shift))
        for inner, outer in rescalings:
            share = (np.asarray(action, np.float64) - inner.low) / (inner.high - inner.low)
            action = outer.low + share * (outer.high - outer.low)
        return action

    return hold


def _shifted(observation: Nest, shift: int) -> Nest:
    def moved(leaf: Any) -> Any:
        is_array = isinstance(leaf, np.ndarray) and leaf.dtype.kind in "fiu"
        return leaf + np.array(shift).astype(leaf.dtype) if is_array else leaf

    return map_nest(moved, observation) if shift else observation


def _out_of_reach(layer: Any) -> ConfError:
    return ConfError(
        f"The env has a hold_action method, but {type(layer).__name__} stands between it and the unroller, "
        "and may change its actions. Set hold_action (create_environment.hold_action in a conf) to a "
        "function from the outermost wrapper's observation to its action.",
        setting="hold_action",
    )


# Reading the pose


def require_fitting_places(setting: Nest, observation_space: Space, action_space: Space) -> None:
    if setting is not None and not callable(setting):
        for agent, own in own_spaces(observation_space, action_space).items():
            pose_places(_own_setting(setting, action_space, agent), *own)


def pose_readers(
    setting: Nest, methods: Sequence[HoldMethod], layout: Layout, rows: Rows, leaves: list[CalmLeaf]
) -> list[Callable[[], None]]:
    """Returns a reader for each env, or each agent of each env. The setting overrides the envs' `methods`."""
    return [
        _PoseReader(setting, methods[index] if setting is None else None, layout, rows, leaves, index, agent)
        for index in range(len(rows))
        for agent in own_spaces(layout.observation_space, layout.action_space)
    ]


class _PoseReader:
    """Reads the pose of one env or agent into its calm leaves at each call."""

    def __init__(
        self,
        setting: Nest,
        method: HoldMethod | None,
        layout: Layout,
        rows: Rows,
        leaves: list[CalmLeaf],
        index: int,
        agent: str | None,
    ) -> None:
        own, step_types = own_spaces(layout.observation_space, layout.action_space), rows["step_type"]
        if agent is not None:
            step_types = agent_column(rows, "step_type")[:, list(own).index(agent)]
        setting = _own_setting(setting, layout.action_space, agent)
        self._step_type, self._index, self._has_read = step_types[index, ...], index, False
        self._leaves = {
            leaf.path[agent is not None :]: leaf for leaf in leaves if agent in (None, *leaf.path[:1])
        }
        within = () if agent is None else (AGENTS, agent)
        read = row_reader(layout, rows, index, "observation", within)
        self._ask: Callable[[int], dict[Path, Any]]
        if method or callable(setting):
            hold = partial(method, read) if method else lambda shift: setting(_shifted(read(), shift))
            self._ask = lambda shift: self._by_path(hold(shift))
            return
        places, row = pose_places(setting, *own[agent]), rows[index : index + 1]
        observation = layout.view(row, "observation")  # not copied, since it may hold pictures
        for path, place in places.items():
            self._leaves[path].follows[index] = isinstance(place, PosePlace)
        self._ask = lambda _: {
            path: place._replace(path=within + place.path).take(observation)
            if isinstance(place, PosePlace)
            else place
            for path, place in places.items()
        }

    def _by_path(self, action: Nest) -> dict[Path, Any]:
        return {path: pick_leaf("hold_action's result", action, path) for path in self._leaves}

    def _find_positions(self) -> None:
        """Finds the elements that follow the plant, by asking about shifted readings.

        With real readings alone, a joint that is stuck would be taken for a constant, such as a speed.
        """
        with contextlib.suppress(Exception):  # they are made up, so the function need not take them
            above = deepcopy(self._ask(1))
            for path, below in self._ask(-1).items():
                self._leaves[path].follows[self._index] |= np.abs(np.subtract(above[path], below)) > 0

    def __call__(self) -> None:
        if (step_type := self._step_type.item()) == ABSENT:
            return
        if not self._has_read:
            self._find_positions()
        for path, value in self._ask(0).items():
            leaf, name = self._leaves[path], path_name("hold_action's result", path)
            pose = leaf.pose[self._index, ...]
            before = pose.copy()
            value = as_numbers(name, np.full(pose.shape, value) if np.isscalar(value) else value, pose.shape)
            if isinstance(leaf.space, spaces.Box):
                pose[...] = _within_bounds(name, value, leaf.space, step_type == StepType.FIRST)
            else:
                leaf_writer(name, leaf.space, pose)(value)
            if self._has_read:
                leaf.follows[self._index] |= pose != before
        self._has_read = True


def _own_setting(setting: Nest, action_space: Space, agent: str | None) -> Nest:
    if agent is None:
        return setting
    if agent not in (by_agent := for_each_agent(setting, action_space)):
        raise ConfError(
            f"hold_action is a dict by agent, and lacks {agent!r}. Add it.", setting="hold_action"
        )
    return by_agent[agent]


def _within_bounds(name: str, value: Array, space: spaces.Box, is_first: bool) -> Array:
    if not is_finite(value):
        raise BadValue(f"{name} is not finite: {value!r:.200}")
    pose = value.clip(space.low, space.high)
    if (
        is_first
        and (
            abs(value - pose.astype(np.float64))
            > _OUTSIDE_SHARE * (space.high - space.low.astype(np.float64))
        ).any()
    ):
        raise BadValue(
            f"{name} is {value!s:.200}, which is well outside the action space {space!s:.300}, so the first "
            "command would be a jump. Check that hold_action gives the pose in the action's units, and that "
            "the reset leaves the plant within the bounds."
        )
    return pose if space.dtype.kind == "f" else pose.round()


# Recognising a plant that takes positions


def refuse_joint_limits(observation_space: Space, action_space: Space) -> None:
    """Refuses actions that look like joint positions, in a run that would otherwise take 0 for calm."""
    for seen, acts in own_spaces(observation_space, action_space).values():
        if any(_looks_like_joints(path, leaf, seen) for path, leaf in leaves_with_paths(space_nest(acts))):
            raise ConfError(
                f"The actions look like joint positions: {acts!s:.400}\nA first command near 0 could throw "
                "the joints, so nothing has been moved. Say where the observation has the positions, or give "
                "a function of it. If this is the right place, add:\n"
                f"  {hold_line(observation_space, action_space)}\n"
                "If these actions are forces or speeds, add instead:\n  create_environment.safe_action = 0\n"
                "AsyncUnroller takes both as arguments."
            )


def hold_line(observation_space: Space, action_space: Space) -> str:
    """Returns a line for a conf that sets `hold_action` to the likely place of the pose."""
    by_agent = {
        agent: likely_places(*own) for agent, own in own_spaces(observation_space, action_space).items()
    }
    first, *others = by_agent.values()
    return (
        f"create_environment.hold_action = {by_agent if any(each != first for each in others) else first!r}"
    )


def _looks_like_joints(path: Path, leaf: Space, observation_space: Space) -> bool:
    if not (isinstance(leaf, spaces.Box) and leaf.low.size):
        return False
    low, high = leaf.low.ravel().astype(np.float64), leaf.high.ravel().astype(np.float64)
    if path and _POSITION_NAME.search(str(path[-1])):
        return True
    if not _NORMALISED < np.abs([low, high]).max() < _GENEROUS:
        return False
    # A motor pushes as hard one way as the other, while joints end wherever their parts meet.
    differ = len({*zip(low, high, strict=True)}) > 1
    is_uneven = differ and not np.allclose(low, -high)
    is_arm = differ and low.size >= 3 and high.max() <= _TURN  # in radians
    is_angular = np.isclose(high[:, None], _ANGLES, rtol=2e-3).any(1).all()
    is_counted = low.size >= 2 and low.min() >= 0 and high.min() >= _SERVO_COUNTS
    return bool(
        is_uneven or is_arm or is_angular or is_counted or place_with_same_bounds(observation_space, leaf)
    )
