"""The mapping between a topic and an array, which serves a live robot and a bag alike."""

import dataclasses
import math
import re
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any, Literal

import numpy as np
from gymnasium import spaces

from alf_async.core.errors import AlfError, ConfError
from alf_async.core.spaces import Array
from alf_async.core.validation import PositiveFloat, PositiveInt, checked, field_annotations, nearest
from alf_async.integrations.ros2.messages import MessageTypes, nearest_ranges, pixels

JOINT_STATE, _SCAN, _IMAGE = (f"sensor_msgs/msg/{name}" for name in ("JointState", "LaserScan", "Image"))
_OBSERVED = {
    JOINT_STATE: ("position", "velocity"),
    "sensor_msgs/msg/Imu": ("orientation", "angular_velocity", "linear_acceleration"),
    "nav_msgs/msg/Odometry": ("pose.pose", "twist.twist"),
}
_COMMANDED = {
    JOINT_STATE: ("position",),
    "geometry_msgs/msg/Twist": ("linear.x", "angular.z"),
    "geometry_msgs/msg/TwistStamped": ("twist.linear.x", "twist.angular.z"),
}
_TIMEOUT, _LONG_TIMEOUT = 0.2, 0.5  # seconds; the second is for scans, images and a bag's commands
_NAME = re.compile(r"(/[A-Za-z_][A-Za-z0-9_]*)+")


class TopicError(AlfError):
    """A topic is silent, or is not what the conf says."""


@dataclasses.dataclass(frozen=True)
class _Settings:
    """docs/reference/ros2.md explains them."""

    topic: str
    type: str
    fields: Sequence[str] | None = None
    joints: Sequence[str] | None = None
    shape: PositiveInt | Sequence[PositiveInt] | None = None
    timeout: PositiveFloat | None = None
    reliable: bool = False
    low: float | Sequence[float] = -math.inf
    high: float | Sequence[float] = math.inf
    calm: float | Literal["hold"] | Sequence[float | Literal["hold"]] | None = None
    constants: Mapping[str, Any] | None = None
    read: Callable[[Any], Any] | None = None
    write: Callable[[Array], Mapping[str, Any]] | None = None


class Topic:
    """`names` has one for each element of a vector, such as `elbow.position` or `linear.x`."""

    def __init__(
        self, setting: str, given: Mapping[str, Any], types: MessageTypes, is_command: bool = False
    ) -> None:
        known = field_annotations(_Settings)
        for key in given.keys() - known.keys():
            raise ConfError(
                f"{setting} has {key!r}, which is not one of {', '.join(known)}.{nearest(key, known)}"
            )
        if not given.keys() >= {"topic", "type"}:
            raise ConfError(f"{setting} needs a 'topic' and its 'type', as `ros2 topic list -t` shows them.")
        self.settings = own = _Settings(
            **{key: checked(f"{setting}[{key!r}]", given[key], known[key]) for key in given}
        )
        self.setting, self.types, self.type = setting, types, types.full_name(own.type)
        self.name = "/" + own.topic.removeprefix("/")
        if not _NAME.fullmatch(self.name):
            raise ConfError(
                f"{setting} has the topic {own.topic!r}. Give its full name, such as '/arm/joint_states'."
            )
        is_array = self.type in (_SCAN, _IMAGE) and not (own.fields or own.read)
        self.timeout = own.timeout or (_LONG_TIMEOUT if is_array or is_command else _TIMEOUT)
        self.joints, self._shape = (
            list(own.joints or ()),
            tuple(np.ravel(own.shape or ()).astype(int).tolist()),
        )
        self.is_by_name = bool(self.joints) and "name" in types.fields(self.type) and not own.read
        if self.type == JOINT_STATE and not self.joints:
            raise ConfError(
                f"{setting} needs 'joints', the names of those that it takes, since their order may change."
            )
        self._counts: dict[str, int] = {}
        if is_array or own.read or own.write:
            self._shape = self._shape or self._length("its array")
            self.names = self.joints or [str(index) for index in range(self._shape[0])]
        else:
            self._choose_fields(own.fields or (_COMMANDED if is_command else _OBSERVED).get(self.type))
        self._is_picture = is_array and self.type == _IMAGE and len(self._shape) == 3
        if is_array and self.type == _SCAN and len(self._shape) > 1:
            raise ConfError(f"The 'shape' of {setting} is a number of sectors.")
        if is_array and self.type == _IMAGE and not (len(self._shape) == 2 or self._shape[2:] == (3,)):
            raise ConfError(f"The 'shape' of {setting} is (height, width, 3), or (height, width) for depth.")

    def _length(self, what: str) -> tuple[int]:
        if not (self.joints or len(self._shape) == 1):
            raise ConfError(
                f"{self.setting} needs a 'shape' or 'joints', since the size of {what} is not fixed."
            )
        return (len(self.joints) or self._shape[0],)

    def _choose_fields(self, wanted: Sequence[str] | None) -> None:
        numbers, self.names = dict(self.types.numbers(self.type)), []
        for field in wanted or numbers:
            if not (paths := [path for path in numbers if f"{path}.".startswith(f"{field}.")]):
                raise ConfError(f"{self.setting} has the field {field!r}. Choose from: {', '.join(numbers)}.")
            for path in paths:
                self._counts[path] = count = numbers[path] or self._length(path)[0]
                if numbers[path] == 1:
                    self.names.append(path)
                elif count == len(self.joints):
                    self.names += [f"{joint}.{path}" for joint in self.joints]
                else:
                    self.names += [f"{path}[{index}]" for index in range(count)]
        self._shape = (len(self.names),)
        if not self.names:
            raise ConfError(
                f"{self.type} has no field of numbers. Give {self.setting} a function as 'read' or 'write'."
            )

    def for_each(self, key: str, default: Any = None) -> list[Any]:
        """Returns a setting with a value for each element."""
        value = default if (value := getattr(self.settings, key)) is None else value
        values = [value] * len(self.names) if np.isscalar(value) else list(value)
        if len(values) != len(self.names):
            raise ConfError(f"{self.setting}[{key!r}] needs one value, or one for each of {self.names}.")
        return values

    @property
    def space(self) -> spaces.Box:
        if self._is_picture:
            return spaces.Box(0, 255, self._shape, np.uint8)
        if len(self._shape) > 1:
            return spaces.Box(np.float32(self.settings.low), np.float32(self.settings.high), self._shape)  # type: ignore[arg-type]
        low, high = (np.array(self.for_each(key), np.float32) for key in ("low", "high"))
        return spaces.Box(low, high)

    def decode(self, message: Any) -> tuple[Array, Array]:
        """Returns the values, and whether the message has each. A JointState may have only some joints."""
        try:
            if self.is_by_name:
                return self._decode_by_name(message)
            if self.settings.read:
                values = np.asarray(self.settings.read(message), np.float32)
            elif self._counts:
                values = np.concatenate(
                    [_field(message, path, count) for path, count in self._counts.items()]
                )
            else:
                values = (
                    pixels(message, self._shape)
                    if self.type == _IMAGE
                    else nearest_ranges(message, *self._shape)
                )
            if values.shape != self._shape:
                raise ValueError(f"gives the shape {values.shape} instead of {self._shape}")
            return values, np.array(True)
        except ValueError as error:
            raise TopicError(f"The topic {self.name} {error}. Check {self.setting}.") from None

    def _decode_by_name(self, message: Any) -> tuple[Array, Array]:
        index = {name: place for place, name in enumerate(message.name)}
        places = np.array([index.get(joint, -1) for joint in self.joints])
        if (places < 0).all():
            return np.zeros(self._shape, np.float32), np.array(False)
        values = [_field(message, path, len(message.name))[places] for path in self._counts]
        return np.concatenate(values), np.tile(places >= 0, len(values))

    def encode(self, command: Array, nanoseconds: int) -> Any:
        """Returns the message. Its header, if it has one, gets that time."""
        values: dict[str, Any] = {"name": self.joints} if self.is_by_name else {}
        if "header" in self.types.fields(self.type):
            values["header.stamp.sec"], values["header.stamp.nanosec"] = divmod(nanoseconds, 10**9)
        if self.settings.write:
            values |= self.settings.write(command)
        else:
            values |= zip(self._counts, np.split(command, np.cumsum([*self._counts.values()])), strict=False)
        return self.types.build(self.type, {**values, **(self.settings.constants or {})})


def _field(message: Any, path: str, count: int) -> Array:
    values = np.array(reduce(getattr, path.split("."), message), np.float32, ndmin=1)
    if len(values) != count:
        raise ValueError(f"has {len(values)} values in {path} instead of {count}")
    return values


def as_info(ages: Mapping[str, float]) -> dict[str, Any]:
    return {f"{key}_age": max(age, 0.0) for key, age in ages.items()}


class Reading:
    """The newest values of a topic, and the time at which each was new, in seconds."""

    def __init__(self, topic: Topic) -> None:
        self.topic, space = topic, topic.space
        self.values = np.zeros(space.shape, space.dtype)
        self._times = np.full(space.shape if topic.is_by_name else (), -np.inf)
        self._stamps = np.zeros(self._times.shape, np.int64)
        self._other_joints: set[str] = set()
        self._is_frozen = False

    def update(self, arrivals: Sequence[tuple[float, Any]], deserialize: Callable[[Any], Any]) -> None:
        """Takes times and raw messages, oldest first, and decodes no more of them than it needs."""
        lacking = np.ones(self._times.shape, bool)
        for time, raw in reversed(arrivals):
            message = deserialize(raw)
            values, has = self.topic.decode(message)
            stamp = (
                message.header.stamp.sec * 10**9 + message.header.stamp.nanosec
                if hasattr(message, "header")
                else 0
            )
            # A driver whose device has hung may go on sending its last reading.
            is_new = (taken := has & lacking) & ((stamp != self._stamps) | (stamp == 0))
            self._is_frozen = bool(taken.any() and not is_new.any())
            self.values = np.where(taken, values, self.values)
            self._times, self._stamps = (
                np.where(is_new, time, self._times),
                np.where(taken, stamp, self._stamps),
            )
            if not (lacking := lacking & ~has).any():
                return
            self._other_joints.update(message.name)

    def age(self, now: float) -> float:
        return now - float(self._times.min())

    def complaint(self, now: float) -> str:
        """Says what is too old."""
        topic, age = self.topic, self.age(now)
        is_old = np.ravel(now - self._times > topic.timeout)
        since = f" for {age:.2f} s, and its timeout is {topic.timeout:g} s" if age < math.inf else ""
        if self._is_frozen:
            return f"The topic {topic.name} has repeated the same time stamp{since}."
        if topic.is_by_name and self._other_joints and (not is_old.all() or not since):
            joints = [joint for joint, old in zip(topic.joints, is_old, strict=False) if old]
            others = sorted(self._other_joints)
            return f"The topic {topic.name} has not had the joints {joints}{since}. It has had {others}."
        return f"The topic {topic.name} has been silent{since}."
