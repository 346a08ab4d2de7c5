"""The trainer's end of one unroller."""

import abc
from collections.abc import Sequence
from typing import Any

from alf_async.core.errors import AlfError
from alf_async.core.layout import Rows, join_rows
from alf_async.unroll.policy.weights import Slot, WeightsPacker
from alf_async.unroll.realtime.descriptors import Waitable
from alf_async.unroll.status import Handshake, Status


class Link(abc.ABC):
    """Takes rows from a tick and gives it weights. Subclasses say where the tick runs."""

    status: Status
    handshake: Handshake

    def __init__(self) -> None:
        self.connected = False  # the handshake has come
        self.ended = False  # the env is closed; rows may still be queued
        self.error: AlfError | None = None
        self._newest_weights: Slot | None = None
        # These rows were taken out of the ring, and so are older than those in it.
        self._set_aside: Rows | None = None

    def _connect(self, handshake: Handshake) -> None:
        self.handshake, self.connected = handshake, True
        self._packer = WeightsPacker(handshake.weights)

    def queued(self) -> int:
        return self.handshake.ring.unread() + (0 if self._set_aside is None else len(self._set_aside))

    def take(self, limit: int) -> Rows:
        if self._set_aside is None:
            return self.handshake.ring.take(limit).view(self.handshake.layout.dtype)
        older, rest = self._set_aside[:limit], self._set_aside[limit:]
        self._set_aside = rest if len(rest) else None
        return older if len(rest) else join_rows([older, self.take(limit - len(older))])

    def _set_queue_aside(self) -> None:
        """Empties the ring. Its rows can still be taken."""
        if self.handshake.ring.unread():
            self._set_aside = self.take(self.queued())

    def send_weights(self, source: Any, version: int) -> Slot:
        """Checks and packs `source`. Returns the bytes, which `send_packed` passes to other links."""
        self._newest_weights = self.handshake.mailbox.post(
            version, lambda slot: self._packer.pack(source, slot)
        )
        self.status.posted_version = version
        return self._newest_weights

    def send_packed(self, weights: Slot, version: int) -> None:
        self._newest_weights = self.handshake.mailbox.post(
            version, lambda slot: slot.__setitem__(..., weights)
        )
        self.status.posted_version = version

    @property
    def waitables(self) -> Sequence[Waitable]:
        """The descriptors that become readable when there is news other than rows."""
        return []

    @property
    def pid(self) -> int | None:
        """The id of the tick's process, while the tick runs in a process of its own on this machine."""
        return None

    @abc.abstractmethod
    def poll(self) -> None:
        """Brings `connected`, `ended` and `error` up to date."""

    @abc.abstractmethod
    def ask_to_stop(self, hurry: bool) -> None:
        """Asks the tick to stop. It only sets flags, so a signal handler may call it."""

    def release(self) -> None:
        """Lets go of the shared memory."""
        self._newest_weights = None
        for name in ("handshake", "_packer"):
            vars(self).pop(name, None)
        self.status = type(self.status).from_buffer_copy(self.status)
