"""What the envs of real robots share: a user's task, and a vector of commands that is held and stopped."""

import contextlib
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from alf_async.core.errors import ConfError
from alf_async.core.spaces import Array, named_box
from alf_async.core.validation import nearest

_MOVE_INTERVAL = 0.02  # seconds between the commands of `move_to`

Observation = dict[str, Array]
Place = tuple[str, int]  # a key of the observation, and an index into that vector


class RobotEnv(gym.Env[Any, Array]):
    """A subclass describes its spaces, opens its devices in `_open`, and has `_write` and `_read`."""

    def __init__(
        self,
        reward: Callable[..., Any],
        reset: Callable[..., Any] | None,
        is_done: Callable[[Observation], Any] | None,
        episode_steps: int,
    ) -> None:
        self._reward, self._reset, self._is_done, self._episode_steps = reward, reset, is_done, episode_steps
        self._command: Array | None = None  # the last that the robot was sent
        self._info: dict[str, Any] | None = None  # of a command that `act_now` has sent ahead of its step
        self._open, self._is_stopped = contextlib.ExitStack(), False

    def _describe_actions(self, ranges: Mapping[str, Sequence[float]], calm: Sequence[float | Place]) -> None:
        """A position is calm at the place where it is observed, and any other element at a number."""
        self.action_space: gym.spaces.Box = named_box(ranges)
        self.action_names = list(ranges)
        self._places = [each for each in calm if isinstance(each, tuple)]
        self._is_position = np.array([isinstance(each, tuple) for each in calm])
        self._at_rest = np.array([0 if isinstance(each, tuple) else each for each in calm], np.float32)
        if not self._places:  # Nothing need limit how fast a speed or a force changes.
            self.hold_action = None  # type: ignore[assignment, method-assign]

    def _write(self, command: Array) -> Array:
        """Sends the command, and returns what was really sent."""
        raise NotImplementedError

    def _read(self, info: dict[str, Any]) -> Observation:
        """Returns the newest readings. It may add to `info`."""
        raise NotImplementedError

    def _persons_command(self, before: Array) -> Array | None:
        return None

    def hold_action(self, observation: Observation) -> Array:
        action = self._at_rest.copy()
        action[self._is_position] = [observation[key][index] for key, index in self._places]
        return action

    def observe(self) -> Observation:
        """Returns the newest readings, for a `reset` function."""
        return self._read({})

    def send(self, command: Sequence[float] | Array) -> None:
        """Sends one command, within the action's bounds, for a `reset` function."""
        if self._is_stopped:
            raise RuntimeError("The robot was stopped in the middle of its reset.")
        self._send(np.clip(command, self.action_space.low, self.action_space.high))

    def move_to(self, pose: Mapping[str, float] | Sequence[float], seconds: float = 2.0) -> None:
        """Moves smoothly, for a `reset` function. A dict may name only some joints, and the others stay."""
        start = RobotEnv.hold_action(self, self.observe()) if self._command is None else self._command
        if isinstance(pose, Mapping):
            for name in pose.keys() - self.action_names:
                raise ConfError(
                    f"move_to was given {name!r}, which is no action.{nearest(name, self.action_names)}"
                )
            pose = [pose.get(name, now) for name, now in zip(self.action_names, start, strict=True)]
        goal = np.clip(pose, self.action_space.low, self.action_space.high)
        for share in np.linspace(0, 1, max(round(seconds / _MOVE_INTERVAL), 1) + 1)[1:]:
            self.send(start + (goal - start) * (1 - np.cos(np.pi * share)) / 2)
            time.sleep(_MOVE_INTERVAL)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Observation, dict[str, Any]]:
        super().reset(seed=seed)
        self.safe_stop()
        self._is_stopped = False
        if self._reset:
            self._reset(self)
        self._steps, self._observation = 0, self.observe()
        self._executed = RobotEnv.hold_action(self, self._observation)
        return self._observation, {}

    def act_now(self, action: Array) -> None:
        persons = self._persons_command(self._executed)
        self._executed = sent = self._send(action if persons is None else persons)
        key = "sent_action" if persons is None else "intervene_action"
        self._info = {} if persons is None and np.array_equal(sent, action) else {key: sent}

    def step(self, action: Array) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        if self._info is None:
            self.act_now(action)
        info, self._info = self._info or {}, None
        before, self._observation = self._observation, self._read(info)
        has_verdict = "is_success" in info  # from a person's button
        self._steps += 1
        reward = self._reward(before, self._executed.copy(), self._observation, info)
        is_done = has_verdict or self._has_ended(self._observation)
        return self._observation, reward, is_done, self._steps >= self._episode_steps, info

    def safe_stop(self) -> None:
        """Positions stay as they were last commanded, since the measured ones would let an arm sag."""
        self._info, self._is_stopped = None, True
        if not self._places:
            self._send(self._at_rest)
        elif self._command is not None and not self._is_position.all():
            self._send(np.where(self._is_position, self._command, self._at_rest))

    def close(self) -> None:
        self._open.close()

    def _has_ended(self, observation: Observation) -> bool:
        return bool(self._is_done and self._is_done(observation))

    def _send(self, command: Array) -> Array:
        self._command = np.array(self._write(command), np.float32)
        return self._command
