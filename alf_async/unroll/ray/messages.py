"""What the trainer, the gateway and the relays tell each other. None of it holds a time of day."""

import ctypes
from typing import NamedTuple

from alf_async.core.errors import AlfError
from alf_async.unroll.realtime.mailbox import Mailbox
from alf_async.unroll.realtime.ring import Ring
from alf_async.unroll.realtime.watchdog import HURRY, STOP
from alf_async.unroll.status import Status

LogLine = tuple[int, str]  # a level of `logging`, and the text


class RemoteStatus(Status):
    """The gateway carries the trainer's fields to the relay, and the unroller's back."""

    _fields_ = (
        ("stop", ctypes.c_int32),  # as in Heartbeat
        ("beats", ctypes.c_int64),  # rises for as long as the trainer's process runs
    )

    def ask_to_stop(self, hurry: bool) -> None:
        self.stop: int = max(self.stop, HURRY if hurry else STOP)


class RelayHandshake(NamedTuple):
    """A relay's word that its env is open."""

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
    opened: RelayHandshake | None  # only once
    error: AlfError | None
    ended: bool


class GatewayNews(NamedTuple):
    """From the gateway to the trainer."""

    unroller: int
    log: list[LogLine]
    opened: tuple[bytes, Ring, Mailbox] | None = None
    error: AlfError | None = None
    ended: bool = False
