"""The env around a LeRobot robot."""

import contextlib
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np

from alf_async.config import configurable
from alf_async.core.errors import ConfError
from alf_async.core.spaces import Array, named_box
from alf_async.core.validation import PositiveFloat, PositiveInt, nearest
from alf_async.integrations.lerobot import devices
from alf_async.integrations.lerobot.takeover import Teleoperation
from alf_async.integrations.robot_env import Observation, Place, RobotEnv


@configurable
class LeRobotEnv(RobotEnv):
    """Observes `state`, a vector of the robot's numbers, and each camera by its name. It acts with a vector.

    Both vectors are in the order and the units of the robot's features, as in LeRobot's datasets.

    Args:
        robot: A dict of what LeRobot's commands take under `--robot`, a `RobotConfig`, or a function that
            builds a `Robot`.
        reward: `(observation, action, next_observation, info) -> reward`, as a `reward_function` is.
        reset: `(env) -> None`, which makes the scene ready. It may call `env.move_to(pose)`, and use
            `env.robot`.
        is_done: `(observation) -> bool`: whether the task has ended, as by a success.
        teleoperator: The same as `robot`, for the device with which a person takes over.
        episode_steps: The most steps in an episode.
        bounds: `{name: (low, high)}` for actions, in place of those from the calibration.
        rest_seconds: A takeover with a leader arm ends when that has been still for this long.
        convert_teleop: `(teleoperator's action, robot's readings) -> robot's action`, all LeRobot's dicts,
            for a device whose actions are not the robot's.
        torque_off_at_close: Lets the arm go limp at the end, three seconds after a warning.
        connect: With False, it only knows its spaces, and leaves the devices alone.
    """

    def __init__(
        self,
        robot: Any,
        reward: Callable[..., Any],
        reset: Callable[["LeRobotEnv"], Any] | None = None,
        is_done: Callable[[Observation], Any] | None = None,
        teleoperator: Any = None,
        episode_steps: PositiveInt = 300,
        bounds: Mapping[str, tuple[float, float]] | None = None,
        rest_seconds: PositiveFloat = 1.0,
        convert_teleop: Callable[..., Mapping[str, Any]] | None = None,
        torque_off_at_close: bool = False,
        connect: bool = True,
    ) -> None:
        super().__init__(reward, reset, is_done, episode_steps)
        self.robot = devices.build("robot", robot)
        self._describe(bounds or {})
        self._person: Teleoperation | None = None
        if not connect:
            return
        with contextlib.ExitStack() as opened:
            if teleoperator is not None:
                device = devices.build("teleoperator", teleoperator)
                if not convert_teleop:
                    devices.require_same_units(self.robot, device)
                opened.enter_context(devices.connected(device, "teleoperator", device.disconnect))
                actions = self.action_space, self.action_names, self._is_position
                self._person = Teleoperation(device, *actions, rest_seconds, convert_teleop)
            devices.keep_torque(self.robot)
            devices.warn_of_a_drop(f"As it is connected, {self.robot} may go limp for a moment")
            lets_go = torque_off_at_close or (
                isinstance(robot, Mapping) and robot.get(devices.TORQUE_SETTING) is True
            )
            disconnect = partial(devices.disconnect, self.robot, lets_go)
            opened.enter_context(devices.connected(self.robot, "robot", disconnect))
            for camera, name in devices.cameras_of(self.robot).items():
                opened.callback(devices.NewestFrame(name, camera).close)
            self._open = opened.pop_all()

    def _describe(self, bounds: Mapping[str, tuple[float, float]]) -> None:
        features = self.robot.observation_features
        names = list(self.robot.action_features)
        self._array_names = [name for name, kind in features.items() if isinstance(kind, tuple)]
        self.state_names = [name for name in features if name not in self._array_names]
        for name in bounds.keys() - names:
            raise ConfError(f"LeRobotEnv.bounds has {name!r}, which is no action.{nearest(name, names)}")
        calibrated = devices.calibrated_ranges(self.robot)
        ranges = {**calibrated, **bounds}
        if unknown := [name for name in names if not np.less(*ranges.get(name, (0, 0)))]:
            raise ConfError(
                f"The range of {unknown} is not known. Give it, rising, in LeRobotEnv.bounds, "
                "unless the robot only lacks its calibration. "
                f"{devices.calibration_advice(self.robot, 'robot')}"
            )
        state = named_box({name: calibrated.get(name, (-np.inf, np.inf)) for name in self.state_names})
        arrays = {name: _array_space(features[name]) for name in self._array_names}
        self.observation_space = gym.spaces.Dict({"state": state, **arrays})
        calm = [
            self._pose_place(name) if name.endswith(".pos") else np.clip(0, *ranges[name]) for name in names
        ]
        self._describe_actions({name: ranges[name] for name in names}, calm)

    def _pose_place(self, name: str) -> Place:
        if name not in self.state_names:
            raise ConfError(f"The robot takes {name} and does not report it, so it cannot be held still.")
        return "state", self.state_names.index(name)

    def safe_stop(self) -> None:
        if self._person:
            self._person.let_go()
        super().safe_stop()

    def _persons_command(self, before: Array) -> Array | None:
        command = self._person.command(before, self._readings) if self._person else None
        return None if command is None else command.clip(self.action_space.low, self.action_space.high)

    def _write(self, command: Array) -> Array:
        wanted = dict(zip(self.action_names, np.asarray(command, np.float64).tolist(), strict=True))
        sent = {**wanted, **(self.robot.send_action(dict(wanted)) or {})}
        return np.array([sent[name] for name in self.action_names])

    def _read(self, info: dict[str, Any]) -> Observation:
        events = self._person.events if self._person else {}
        if events.get("success") or events.get("terminate_episode"):
            info["is_success"] = bool(events.get("success"))
        self._readings = readings = self.robot.get_observation()
        arrays = {name: readings[name] for name in self._array_names}
        return {"state": np.array([readings[name] for name in self.state_names], np.float32), **arrays}


def _array_space(shape: tuple[int, ...]) -> gym.spaces.Box:
    is_picture = len(shape) == 3 and shape[2] == 3
    return gym.spaces.Box(0, 255, shape, np.uint8) if is_picture else gym.spaces.Box(-np.inf, np.inf, shape)
