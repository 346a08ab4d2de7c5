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

_MOVE_INTERVAL, _LATE_SECONDS = 0.02, 20  # between the commands of `move_to`, and beyond its time
_SAG = 0.05  # of its range: a joint under load stands up to this far from its command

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
        self._send_in_reset(np.clip(command, self.action_space.low, self.action_space.high))

    def _send_in_reset(self, command: Array) -> Array:
        if self._is_stopped:
            raise RuntimeError("The robot was stopped in the middle of its reset.")
        return self._send(command)

    def move_to(self, pose: Mapping[str, float] | Sequence[float], seconds: float = 2.0) -> None:
        """Moves smoothly, for a `reset` function. A dict may name only some joints, and the others stay.

        The way is not clipped, since it may begin outside the action's bounds.
        """
        start = self._standing(self.observe())
        goal = np.clip(self._as_vector(pose, start), self.action_space.low, self.action_space.high)
        count = max(round(seconds / _MOVE_INTERVAL), 1)
        for step in range(1, count + round(_LATE_SECONDS / _MOVE_INTERVAL)):
            share = (1 - np.cos(np.pi * min(step / count, 1))) / 2
            sent = self._send_in_reset(start + (goal - start) * share)
            time.sleep(_MOVE_INTERVAL)
            if step >= count and np.allclose(sent, goal, atol=1e-4):  # A driver's own limit may slow it.
                return
        raise RuntimeError(f"The robot has not reached {goal} in {seconds + _LATE_SECONDS:g} s. Is it stuck?")

    def _as_vector(self, pose: Mapping[str, float] | Sequence[float], start: Array) -> Sequence[float]:
        """A joint's name alone stands for its first element, which is its position."""
        names = self.action_names
        if not isinstance(pose, Mapping):
            if len(pose) != len(names):
                raise ConfError(f"move_to was given {len(pose)} values. Give one for each of {names}.")
            return pose
        vector = start.tolist()
        for key, value in pose.items():
            if not (
                places := [at for at, name in enumerate(names) if key in (name, name.rpartition(".")[0])]
            ):
                raise ConfError(f"move_to was given {key!r}, which is no action.{nearest(key, names)}")
            vector[places[0]] = value
        return vector

    def _standing(self, observation: Observation) -> Array:
        """Returns the calm command. A position is the last one sent, unless the joint is elsewhere."""
        pose = RobotEnv.hold_action(self, observation)
        if self._command is None:
            return pose
        is_near = np.abs(self._command - pose) < _SAG * (self.action_space.high - self.action_space.low)
        return np.where(self._is_position & is_near, self._command, pose)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Observation, dict[str, Any]]:
        super().reset(seed=seed)
        self.safe_stop()
        self._is_stopped = False
        if self._reset:
            self._reset(self)
        self._steps, self._observation = 0, self.observe()
        self._executed = RobotEnv.hold_action(self, self._observation)
        if self._reset and self._command is not None:  # It may have left a speed in force.
            self._command = self._standing(self._observation)
            self._send_calm()
        return self._observation, {}

    def act_now(self, action: Array) -> None:
        self._is_stopped = False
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
        self._info, self._is_stopped = None, True
        self._send_calm()

    def _send_calm(self) -> None:
        """Positions stay as they were last commanded, since the measured ones would let an arm sag."""
        if not self._places:
            self._send(self._at_rest)
        elif self._command is not None and not self._is_position.all():
            self._send(np.where(self._is_position, self._command, self._at_rest))

    def close(self) -> None:
        with self._open:
            if self._command is not None and not self._is_stopped:
                self.safe_stop()

    def _has_ended(self, observation: Observation) -> bool:
        return bool(self._is_done and self._is_done(observation))

    def _send(self, command: Array) -> Array:
        if not np.isfinite(command).all():
            raise ValueError(f"The command {command} is not finite, and was not sent. Check the readings.")
        self._command = np.array(self._write(command), np.float32)
        return self._command
