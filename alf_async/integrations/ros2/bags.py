"""Reads a bag on the control period, as the env would have seen the same messages."""

import contextlib
import logging
import math
from collections import Counter, deque
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from rosbags.highlevel import AnyReader, AnyReaderError
from rosbags.rosbag2 import ReaderError

from alf_async.core.description import RATE_TOLERANCE
from alf_async.core.errors import ConfError
from alf_async.core.spaces import Array
from alf_async.integrations.robot_env import Observation
from alf_async.integrations.ros2.dds import PARTIAL_MESSAGES
from alf_async.integrations.ros2.topics import Reading, Topic, TopicError, as_info

_TOLD_SHARE = 0.1
_SNAP = 0.25  # of a period: a tick moves this far to meet a command


class Tick(NamedTuple):
    time: float
    observation: Observation
    action: Array
    info: dict[str, Any]


class Bag:
    """Times are those at which the recorder received each message, in seconds from the bag's start."""

    def __init__(self, path: Path, sensors: Mapping[str, Topic], command: Topic, interval: float) -> None:
        self._path, self._sensors, self._command, self._interval = path, sensors, command, interval
        if command.settings.write and not command.settings.read:
            raise ConfError(
                f"To read a bag, {command.setting} needs a function 'read' that undoes its 'write'."
            )
        with self._opened() as reader:
            found = {name: info.msgtype for name, info in reader.topics.items() if info.msgcount}
            self.most_ticks = int(reader.duration * 1e-9 / interval / (1 - RATE_TOLERANCE)) + 2
        for topic in (*sensors.values(), command):
            if topic.name not in found:
                raise ConfError(
                    f"{path} has no message on {topic.name}. It has {', '.join(found) or 'none at all'}."
                )
            if found[topic.name] != topic.type:
                raise ConfError(
                    f"In {path}, {topic.name} is a {found[topic.name]}, and the conf says {topic.type}."
                )

    @contextlib.contextmanager
    def _opened(self) -> Iterator[AnyReader]:
        try:
            with AnyReader([self._path], default_typestore=self._command.types.store) as reader:
                yield reader
        except (AnyReaderError, ReaderError, TopicError) as error:
            repair = (
                "" if isinstance(error, TopicError) else " If its recorder was killed, try: ros2 bag reindex"
            )
            raise ConfError(f"{self._path} cannot be read. {error}{repair}") from None

    def ticks(self) -> Iterator[Tick | float]:
        """A tick falls just before a command if one is near, so that this answers what the tick has seen.

        Once a topic is older than its timeout, a time stands in for the tick: the last that was still sound.
        """
        with self._opened() as reader, self._opened() as another:
            sensors, commands = _Replay(reader, self._sensors), _Replay(another, {"": self._command})
            due, reach, used = commands.next_time, _SNAP * self._interval, 0
            silences = Counter[str]()
            while due <= reader.duration * 1e-9 + reach:
                commands.advance(due)
                if commands.next_time - due < min(due - commands.last_time, reach):
                    commands.advance(commands.next_time)
                time = commands.last_time if due - commands.last_time < reach else due
                sensors.advance(time)
                observation, action = sensors.read(), commands.read()[""]
                if stale := [*sensors.stale(time), *commands.stale(time)]:
                    silences[max(stale, key=lambda reading: reading.age(time)).topic.name] += 1
                    yield time - max(reading.age(time) for reading in stale) + 2 * reach
                else:
                    used += 1
                    yield Tick(time, observation, action, as_info(sensors.ages(time)))
                slack = RATE_TOLERANCE * self._interval  # The ticks follow a controller whose clock drifts.
                due += self._interval + np.clip(time - due, -slack, slack)
            if not used:
                raise TopicError(" ".join(each.complaint(due) for each in stale))
            if (share := silences.total() / (silences.total() + used)) > _TOLD_SHARE:
                logging.getLogger("alf_async").warning(
                    "%.0f%% of %s is left out, mostly since %s was older than its 'timeout'.",
                    *(100 * share, self._path, silences.most_common(1)[0][0]),
                )


class _Replay:
    """Follows some topics of a bag up to a time, and never beyond it."""

    def __init__(self, reader: AnyReader, topics: Mapping[str, Topic]) -> None:
        self._reader, self._readings = reader, {key: Reading(topic) for key, topic in topics.items()}
        self._waiting: dict[str, deque[tuple[float, Any]]] = {
            topic.name: deque(maxlen=PARTIAL_MESSAGES) for topic in topics.values()
        }
        self._messages = reader.messages([each for each in reader.connections if each.topic in self._waiting])
        self._start, self.last_time = reader.start_time, -math.inf
        self._fetch()

    def _fetch(self) -> None:
        self._next: Any = next(self._messages, None)
        self.next_time = (self._next[1] - self._start) * 1e-9 if self._next else math.inf

    def advance(self, time: float) -> None:
        while self.next_time <= time:
            self._waiting[self._next[0].topic].append((self.next_time, self._next[2]))
            self.last_time = self.next_time
            self._fetch()

    def read(self) -> Observation:
        for reading in self._readings.values():
            reading.update(
                self._waiting[reading.topic.name], partial(self._reader.deserialize, typ=reading.topic.type)
            )
        for messages in self._waiting.values():
            messages.clear()
        return {key: each.values for key, each in self._readings.items()}

    def ages(self, time: float) -> dict[str, float]:
        return {key: reading.age(time) for key, reading in self._readings.items()}

    def stale(self, time: float) -> list[Reading]:
        return [each for each in self._readings.values() if each.age(time) > each.topic.timeout]
