"""What the trainer, the gateway and the relays tell each other. None of it holds a time of day."""

import ctypes
from typing import NamedTuple

from alf_async.core.errors import AlfError
from alf_async.unroll.realtime.mailbox import Mailbox
from alf_async.unroll.realtime.ring import Ring
from alf_async.unroll.realtime.watchdog import HURRY, STOP
from alf_async.unroll.status import Status

LogLine = tuple[int, str]  # a level of `logging`, and the text


class RayStatus(Status):
    """A Status whose requests the gateway carries to the relay, and whose counters it carries back."""

    _fields_ = (
        ("stop", ctypes.c_int32),  # 0, STOP or HURRY, as in Heartbeat
        ("beats", ctypes.c_int64),  # rises for as long as the trainer's process runs
    )

    def ask_to_stop(self, hurry: bool) -> None:
        self.stop: int = max(self.stop, HURRY if hurry else STOP)


class RelayHandshake(NamedTuple):
    """What a relay sends once its env is open."""

    pickled_handshake: bytes  # reading it needs torch, which the gateway does without
    row_bytes: int
    capacity: int
    weights_bytes: int


class RelayReport(NamedTuple):
    """A relay's answer to each exchange."""

    status: bytes  # a Status, as it was before the rows were taken
    rows: bytes
    has_more_rows: bool
    log: list[LogLine]
    opened: RelayHandshake | None  # only one report has it
    error: AlfError | None
    ended: bool


class GatewayNews(NamedTuple):
    """A message from the gateway to the trainer, about one unroller."""

    unroller: int
    log: list[LogLine]
    opened: tuple[bytes, Ring, Mailbox] | None = None
    error: AlfError | None = None
    ended: bool = False
