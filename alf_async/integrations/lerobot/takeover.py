"""Tells from a teleoperator when a person takes over, and what they command."""

import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from alf_async.core.errors import ConfError
from alf_async.core.spaces import Array

# These are shares of each element's range.
_DELIBERATE = 0.01  # A leader that has moved this far from where it rested is being moved.
_LARGEST_STEP = 0.1  # No hand is that fast, so more in one step is a glitch.

_CATCHING_UP = 0.5  # The follower makes up its gap to the leader by at most this share of its own motion.


class Teleoperation:
    """A person takes over by moving the leader, or by a button if the device has one.

    Positions follow the leader's changes, so a leader that stands elsewhere causes no jump.
    """

    def __init__(
        self,
        device: Any,
        space: spaces.Box,
        names: list[str],
        is_position: Array,
        rest_seconds: float,
        convert: Callable[..., Mapping[str, Any]] | None,
    ) -> None:
        self.device, self._names, self._is_position = device, names, is_position
        self._range, self._rest_seconds, self._convert = space.high - space.low, rest_seconds, convert
        self.events: dict[str, Any] = {}  # the device's buttons at the last step, by LeRobot's names
        self.let_go()

    def let_go(self) -> None:
        """Whatever the leader does until the next step, as during a reset or a pause, moves nothing."""
        self._last: Array | None = None
        self._moved_at = -np.inf

    def command(self, before: Array, readings: Mapping[str, Any]) -> Array | None:
        """Returns the person's command, or None if they leave it to the policy. `before` is the last one."""
        leader, now = self._read(readings), time.monotonic()
        if self._last is None:
            self._last = self._rested_at = leader
        step, self._last = leader - self._last, leader
        if (np.abs(leader - self._rested_at * self._is_position) > _DELIBERATE * self._range).any():
            self._rested_at, self._moved_at = leader, now
        if hasattr(self.device, "get_teleop_events"):
            self.events = {
                getattr(key, "value", key): on for key, on in self.device.get_teleop_events().items()
            }
        if not (
            self._has_keys_down
            or self.events.get("is_intervention", now - self._moved_at < self._rest_seconds)
        ):
            return None
        if self._convert and self.events:  # A pad's positions are made from the robot's own.
            step = leader - before
        followed = before + step.clip(-_LARGEST_STEP * self._range, _LARGEST_STEP * self._range)
        most = _CATCHING_UP * np.abs(followed - before)
        return np.where(self._is_position, followed + (leader - followed).clip(-most, most), leader)

    def _read(self, readings: Mapping[str, Any]) -> Array:
        action = self.device.get_action()
        # LeRobot 0.4.4's keyboard forgets its keys once they are read, and so never reports a takeover.
        is_keyboard = getattr(self.device, "name", "").startswith("keyboard")
        self._has_keys_down = is_keyboard and any(action[key] for key in action if key.startswith("delta_"))
        action = self._convert(action, readings) if self._convert else action
        if missing := [name for name in self._names if name not in action]:
            raise ConfError(
                f"The teleoperator gives {[*action]}, and the robot needs {missing} too. Give "
                "LeRobotEnv.convert_teleop, which makes the robot's action of that and the robot's readings."
            )
        return np.array([action[name] for name in self._names], np.float64)
