"""Rare messages between a process and its child: the job, the handshake and failures."""

import contextlib
import io
import os
import pickle
import socket
import struct
import time
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

import cloudpickle

from alf_async.unroll.realtime.descriptors import Descriptor, wait_readable
from alf_async.unroll.realtime.pacer import POLL_SECONDS

_LENGTH = struct.Struct("!Q")
_MAX_DESCRIPTORS = 64
_FLUSH_SECONDS = 0.001


def socket_pair() -> tuple[Descriptor, Descriptor]:
    """Returns the two ends of a Channel between two other processes."""
    one, other = socket.socketpair()
    return Descriptor(one.detach()), Descriptor(other.detach())


class Channel:
    """Carries pickled objects, and the Descriptors in them, over a Unix socket.

    Only the `wait_` methods block, and their callers say when to give up. So a peer that freezes or dies in
    mid-message cannot hang this side.
    """

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        connection.set_inheritable(False)
        self._socket = connection
        self._outbox: deque[tuple[memoryview, list[Descriptor]]] = deque()
        self._inbox = bytearray()
        self._received_descriptors: deque[Descriptor] = deque()
        self.peer_closed = False

    @classmethod
    def over(cls, end: Descriptor) -> "Channel":
        channel = cls(connection := socket.socket(fileno=os.dup(end.fileno())))
        weakref.finalize(channel, connection.close)
        return channel

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, message: object) -> None:
        payload = io.BytesIO()
        pickler = _Pickler(payload)
        pickler.dump(message)
        self._outbox.append((memoryview(_LENGTH.pack(payload.tell()) + payload.getvalue()), pickler.found))
        self.flush()

    def flush(self) -> bool:
        """Sends what the socket takes now, and returns whether nothing is left to send."""
        while self._outbox:
            data, descriptors = self._outbox[0]
            try:
                if descriptors:
                    sent = socket.send_fds(self._socket, [data], [each.fileno() for each in descriptors])
                else:
                    sent = self._socket.send(data)
            except BlockingIOError:
                return False
            except ConnectionError:
                sent = len(data)
            self._outbox[0] = (data[sent:], [])
            if sent == len(data):
                self._outbox.popleft()
        return True

    def receive(self) -> Any:
        """Returns the next whole message, or None."""
        self.flush()
        self._read()
        if len(self._inbox) < _LENGTH.size:
            return None
        end = _LENGTH.size + _LENGTH.unpack_from(self._inbox)[0]
        if len(self._inbox) < end:
            return None
        payload, self._inbox = self._inbox[_LENGTH.size : end], self._inbox[end:]
        return _Unpickler(io.BytesIO(payload), self._received_descriptors).load()

    def wait_for_message(self, gives_up: Callable[[], bool], meanwhile: Callable[[], object] = tuple) -> Any:
        """Returns the next message, or None once `gives_up`. `meanwhile` is called at each look."""
        while (message := self.receive()) is None:
            meanwhile()
            if gives_up():
                break
            wait_readable([self], POLL_SECONDS)
        return message

    def wait_until_sent(self, gives_up: Callable[[], bool], meanwhile: Callable[[], object] = tuple) -> None:
        while not (self.flush() or gives_up()):
            meanwhile()
            time.sleep(_FLUSH_SECONDS)

    def _read(self) -> None:
        while not self.peer_closed:
            try:
                data, numbers, _, _ = socket.recv_fds(self._socket, 65536, _MAX_DESCRIPTORS)
            except BlockingIOError:
                return
            except ConnectionError:
                data, numbers = b"", []
            self.peer_closed = not data
            self._inbox += data
            self._received_descriptors.extend(map(Descriptor, numbers))

    def hang_up(self) -> None:
        """Closes so that the peer sees it, even if there are other copies of this end."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self.close()

    def close(self) -> None:
        self._socket.close()
        self._outbox.clear()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.found: list[Descriptor] = []

    def persistent_id(self, value: object) -> str | None:
        if not isinstance(value, Descriptor):
            return None
        self.found.append(value)
        return "descriptor"


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, descriptors: deque[Descriptor]) -> None:
        super().__init__(file)
        self._descriptors = descriptors

    def persistent_load(self, _: str) -> Descriptor:
        return self._descriptors.popleft()
