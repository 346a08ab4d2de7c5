"""The env around ROS 2 topics."""

import logging
import math
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from alf_async.config import configurable
from alf_async.core.errors import ConfError
from alf_async.core.spaces import Array
from alf_async.core.validation import NonNegativeInt, PositiveFloat, PositiveInt
from alf_async.integrations.robot_env import Observation, Place, RobotEnv
from alf_async.integrations.ros2.bags import Bag, Tick
from alf_async.integrations.ros2.dds import Domain, Publication, Subscription
from alf_async.integrations.ros2.messages import MessageTypes
from alf_async.integrations.ros2.topics import JOINT_STATE, Topic, TopicError, as_info

_POLL_SECONDS = 0.001
_CALM_AT_ZERO = [
    f"geometry_msgs/msg/{name}{form}" for name in ("Twist", "Wrench") for form in ("", "Stamped")
]

_logger = logging.getLogger("alf_async")


@configurable
class Ros2Env(RobotEnv):
    """Observes the newest message of some topics, and acts by publishing on one.

    Args:
        observations: A dict of settings for each key of the observation, such as `{'imu': {'topic': '/imu',
            'type': 'Imu'}}`. docs/reference/ros2.md lists them.
        action: The same for the topic of commands, with their bounds as `low` and `high`.
        reward: `(observation, action, next_observation, info) -> reward`, as a `reward_function` is.
        reset: `(env) -> None`, which makes the scene ready. It may call the env's `observe`, `send`,
            `move_to` and `publish`.
        is_done: `(observation) -> bool`: whether the task has ended, as by a success or a fall.
        episode_steps: The most steps in an episode.
        message_files: The paths of your own types, such as `my_package/msg/Grip.msg`.
        domain: The default is ROS_DOMAIN_ID, or 0.
        discovery_seconds: How long a topic may take to appear, and to send a message after a reset.
        connect: With False, it only knows its spaces, and leaves the network alone.
    """

    def __init__(
        self,
        observations: Mapping[str, Mapping[str, Any]],
        action: Mapping[str, Any],
        reward: Callable[..., Any],
        reset: Callable[["Ros2Env"], Any] | None = None,
        is_done: Callable[[Observation], Any] | None = None,
        episode_steps: PositiveInt = 500,
        message_files: Sequence[str] = (),
        domain: NonNegativeInt | None = None,
        discovery_seconds: PositiveFloat = 10.0,
        connect: bool = True,
    ) -> None:
        super().__init__(reward, reset, is_done, episode_steps)
        self._types = types = MessageTypes(message_files)
        self._sensors = {
            key: Topic(f"Ros2Env.observations[{key!r}]", each, types) for key, each in observations.items()
        }
        self._action, self._patience = (
            Topic("Ros2Env.action", action, types, is_command=True),
            discovery_seconds,
        )
        self.observation_space = gym.spaces.Dict({key: topic.space for key, topic in self._sensors.items()})
        self._describe_command(self._action)
        self._subscriptions: dict[str, Subscription] = {}
        self._publications: dict[str, Publication] = {}
        if connect:
            self._domain = Domain(
                int(os.environ.get("ROS_DOMAIN_ID") or 0) if domain is None else domain, types
            )
            self._subscriptions = {
                key: Subscription(self._domain, topic) for key, topic in self._sensors.items()
            }
            self._publication(self._action.name, self._action.type)
            self.observe()

    def _describe_command(self, topic: Topic) -> None:
        ranges = dict(
            zip(topic.names, zip(topic.for_each("low"), topic.for_each("high"), strict=True), strict=True)
        )
        if not all(-math.inf < low < high < math.inf for low, high in ranges.values()):
            raise ConfError(
                f"Ros2Env.action needs the bounds of {topic.names}, as 'low' and a higher 'high'."
            )
        if topic.settings.read and not topic.settings.write:
            raise ConfError("Ros2Env.action has a function 'read', and so needs one to 'write' too.")
        is_plain = topic.type in (JOINT_STATE, *_CALM_AT_ZERO) and not topic.settings.write
        if topic.settings.calm is None and not is_plain:
            raise ConfError(
                "The settings do not tell what a stop must send. In Ros2Env.action, give 'calm': 0 for "
                "speeds or forces, or 'calm': 'hold' with their 'joints' for positions."
            )
        calm = topic.for_each("calm", ["hold" if name.endswith(".position") else 0 for name in topic.names])
        for name, value in zip(topic.names, calm, strict=True):
            if value != "hold" and not ranges[name][0] <= value <= ranges[name][1]:
                raise ConfError(
                    f"In Ros2Env.action, {name} is calm at {value}, outside its bounds. Set 'calm'."
                )
        places = [
            self._pose_place(name) if value == "hold" else value
            for name, value in zip(topic.names, calm, strict=True)
        ]
        self._describe_actions(ranges, places)

    def _pose_place(self, name: str) -> Place:
        joint = name if name in self._action.joints else name.rpartition(".")[0]
        for key, topic in self._sensors.items():
            if f"{joint}.position" in topic.names:
                return key, topic.names.index(f"{joint}.position")
        raise ConfError(
            f"To hold {name} of Ros2Env.action, its 'joints' must name it, and a JointState among the "
            "observations must have its position."
        )

    def _wait(self, complaints: Callable[[], Sequence[Callable[[], str]]]) -> None:
        deadline = time.monotonic() + self._patience
        while found := complaints():
            if time.monotonic() > deadline:
                raise TopicError(" ".join(complaint() for complaint in found))
            time.sleep(_POLL_SECONDS)

    def _publication(self, name: str, type_name: str) -> Publication:
        if name not in self._publications:
            publication = Publication(self._domain, name, type_name)
            self._wait(lambda: [] if publication.is_heard else [publication.complaint])
            self._publications[name] = publication
        return self._publications[name]

    def publish(self, topic: str, message_type: str, fields: Mapping[str, Any] | None = None) -> None:
        """Publishes one message, for a `reset` function. A key of `fields` may be a path with dots."""
        name = self._types.full_name(message_type)
        publication = self._publication("/" + topic.removeprefix("/"), name)
        publication.publish(self._types.build(name, fields or {}))
        publication.wait_until_received()

    def observe(self) -> Observation:
        """Waits for a message on each topic that was sent after this call."""
        for subscription in self._subscriptions.values():
            subscription.start_afresh()
        began, has_calmed = time.monotonic(), False

        def older() -> list[Callable[[], str]]:
            nonlocal has_calmed
            late = [key for key, age in self._poll(began).items() if age > 0]
            is_silent = any(time.monotonic() - began > self._sensors[key].timeout for key in late)
            if is_silent and self._command is not None and not has_calmed:  # A reset may be driving.
                has_calmed = True
                self._send_calm()
            return [*map(self._complaint, late)]

        self._wait(older)
        return self._values()

    def _complaint(self, key: str) -> Callable[[], str]:
        return lambda: self._subscriptions[key].complaint(time.monotonic())

    def _poll(self, now: float) -> dict[str, float]:
        """Returns the age of each reading."""
        for subscription in self._subscriptions.values():
            subscription.poll()
        return {key: each.reading.age(now) for key, each in self._subscriptions.items()}

    def _values(self) -> Observation:
        return {key: each.reading.values for key, each in self._subscriptions.items()}

    def _read(self, info: dict[str, Any]) -> Observation:
        ages = self._poll(time.monotonic())
        stale = [self._complaint(key) for key, age in ages.items() if age > self._sensors[key].timeout]
        if not (commands := self._publications[self._action.name]).is_heard:
            stale.append(commands.complaint)
        if stale:
            self.safe_stop()  # before the time that it takes to find the cause
            raise TopicError(" ".join(complaint() for complaint in stale))
        info |= as_info(ages)
        return self._values()

    def _write(self, command: Array) -> Array:
        self._publications[self._action.name].publish(
            self._action.encode(np.asarray(command), time.time_ns())
        )
        return command

    def close(self) -> None:
        super().close()
        commands = self._publications.get(self._action.name)
        if commands and not (commands.is_heard and commands.wait_until_received()):
            _logger.warning(
                "No subscriber of %s has confirmed the last command. Check the robot.", self._action.name
            )
        self._subscriptions, self._publications = {}, {}
        vars(self).pop("_domain", None)  # DDS closes an entity when nothing refers to it.

    def read_log(self, path: Path, step_interval: float) -> tuple[int, Iterator[dict[str, Any]]]:
        """Returns the most rows that a bag can give, and its episodes as `write_episodes` takes them."""
        bag = Bag(path, self._sensors, self._action, step_interval)
        return bag.most_ticks + bag.most_ticks // self._episode_steps, self._episodes(bag)

    def _episodes(self, bag: Bag) -> Iterator[dict[str, Any]]:
        ticks: list[Tick] = []
        for tick in bag.ticks():
            if not isinstance(tick, Tick):
                yield from self._episode([each for each in ticks if each.time <= tick], False)
                ticks = []
                continue
            ticks.append(tick)
            if (has_ended := self._has_ended(tick.observation)) or len(ticks) > self._episode_steps:
                yield from self._episode(ticks, has_ended)
                ticks = [] if has_ended else [tick]
        yield from self._episode(ticks, False)

    def _episode(self, ticks: list[Tick], terminated: bool) -> Iterator[dict[str, Any]]:
        if len(ticks) > 1:
            seen, actions = [tick.observation for tick in ticks], [tick.action for tick in ticks[:-1]]
            infos = [tick.info for tick in ticks[1:]]
            rewards = [self._reward(*step) for step in zip(seen, actions, seen[1:], infos, strict=False)]
            yield {"observation": seen, "action": actions, "reward": rewards, "terminated": terminated}
