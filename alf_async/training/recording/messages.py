"""What the env's process sends to the writer: the settings, and then messages through a ring of bytes."""

import enum
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from alf_async.core.spaces import Array
from alf_async.unroll.realtime.ring import Ring

RING_BYTES = 64_000_000  # This holds three seconds of 500 x 500 frames.

_HEADER = struct.Struct("=BdQII")  # kind, seconds, bytes that follow, and a frame's width and channels


@dataclass(frozen=True)
class RecordingSettings:
    """Says what to record, and where. Times are in seconds.

    Paths are absolute, and on the machine that opens the env.
    """

    frame_rate: float  # the most frames for each second of the plant
    is_real_time: bool  # In real time, a frame is dropped if the writer has no room for it.
    patience: float  # Off the clock, a step waits at most this long for the writer.
    stop_patience: float  # `close` waits at most this long for the writer.
    cores: Sequence[int]  # In a real-time run, the writer is confined to these.

    folder: Path | None = None  # It gets a folder for each episode.
    file: Path | None = None  # It gets all episodes as one video.
    window_owner: int | None = None  # A window opens, and closing it sends this process id a Ctrl-C.

    step_interval: float = 0.0  # A render that takes longer than a paced env's interval gets a warning.
    interval: int = 1  # The first episode is recorded, and each whose number this divides.
    episodes_before: int = 0
    most_episodes: int | None = None  # Recording ends after this many whole episodes.
    at_plant_speed: bool = False  # It slows an unpaced env down to the speed of its video.
    is_required: bool = False  # A failure then raises, though only before control begins or after it ends.


class MessageKind(enum.IntEnum):
    BEGIN = 0  # the episode's number and the dtype of its rows, pickled
    STEP = 1  # one row
    FRAME = 2
    END = 3  # how the episode ended and how many frames were dropped, pickled
    QUIT = 4


class Message(NamedTuple):
    kind: MessageKind
    seconds: float  # the plant's time since the episode began
    data: Array  # It is uint8, and a frame has the shape [height, width, channels].


class Sender:
    """Puts messages of any size into the ring, in order, and never blocks.

    A frame that does not fit is refused, and any other message is held back until it fits.
    """

    def __init__(self, capacity: int = RING_BYTES) -> None:
        self.ring = Ring(1, capacity)
        self.held_back = bytearray()

    def send(self, kind: MessageKind, seconds: float = 0.0, data: bytes = b"") -> None:
        self.held_back += _HEADER.pack(kind, seconds, len(data), 0, 0) + data
        self.flush()

    def flush(self) -> bool:
        """Sends as much of what was held back as fits, and returns whether that was all."""
        while self.held_back:
            count = min(len(self.held_back), self.ring.capacity // 4)
            if not self.ring.has_room(count):
                return False
            self.ring.push(memoryview(self.held_back[:count]))
            del self.held_back[:count]
        return True

    def has_room_for(self, frame_bytes: int) -> bool:
        return self.flush() and self.ring.has_room(_HEADER.size + frame_bytes)

    def send_frame(self, seconds: float, frame: Array) -> bool:
        if not self.has_room_for(frame.nbytes):
            return False
        self.ring.push(memoryview(_HEADER.pack(MessageKind.FRAME, seconds, frame.nbytes, *frame.shape[1:])))
        self.ring.push(frame.reshape(-1).data)
        return True


def receive(ring: Ring) -> Iterator[Message | None]:
    """Yields the messages in the ring without end, and None whenever no whole message is there."""
    while True:
        while ring.unread() < _HEADER.size:
            yield None
        kind, seconds, size, width, channels = _HEADER.unpack(ring.take(_HEADER.size).data)
        while ring.unread() < size:
            yield None
        data: Array = ring.take(size) if size else np.zeros(0, np.uint8)
        yield Message(MessageKind(kind), seconds, data.reshape(-1, width, channels) if width else data)
