"""One process holds the weights and answers all unrollers of a group. The trainer starts and watches it."""

import dataclasses
import math
import time
from collections.abc import Iterator, Sequence
from typing import Any

from alf_async.core.errors import joined
from alf_async.core.layout import Layout
from alf_async.unroll.inference.remote import RemoteRunner, SeatRequest, VersionReader, request_seats
from alf_async.unroll.inference.service import spawn_service
from alf_async.unroll.plant.base_actions import BaseActions
from alf_async.unroll.policy.weights import Slot
from alf_async.unroll.process.channel import Channel, socket_pair
from alf_async.unroll.realtime.descriptors import Descriptor, Waitable
from alf_async.unroll.realtime.mailbox import Mailbox
from alf_async.unroll.realtime.pacer import Clock
from alf_async.unroll.realtime.watchdog import ShutdownStep
from alf_async.unroll.spawned import ProcessLink
from alf_async.unroll.spec import Deadline, HostedPolicy, UnrollSpec
from alf_async.unroll.staging import Staging
from alf_async.unroll.status import Handshake, Status

_EXIT_SECONDS = 4.0


class ServedHost:
    """The PolicyHost of an unroller whose policy runs in the server."""

    def __init__(self, line: Descriptor, spec: UnrollSpec, status: Status, clock: Clock) -> None:
        self._channel, self._options, self._status = Channel.over(line), spec.options, status

    def build(self, bare: Layout, size: int) -> Layout:
        self._grant = request_seats(self._channel, SeatRequest(bare, size))
        return self._grant.with_recorded(bare)

    def connect(self, layout: Layout, staging: Staging, deadline: Deadline, seed: int) -> HostedPolicy:
        rows, grant = staging.rows, self._grant
        time_step = layout.seen.time_step(layout.as_seen(rows))
        runner, *others = (
            RemoteRunner(seat, self._channel, deadline, time_step, rows["policy_version"])
            for seat in grant.seats
        )
        runner.start(seed)
        base = BaseActions(self._options.base_policy, layout, rows, staging.calm)
        greedy, mailbox_reader = next(iter(others), None), VersionReader(self._status)
        mailbox = Mailbox(0)  # the link puts the server's in its place
        return HostedPolicy(
            runner, greedy, base.update, mailbox_reader, mailbox, grant.weights, process=grant.process
        )

    def shutdown_steps(self) -> list[ShutdownStep]:
        return []


class Server:
    """The trainer's end of the server's process, which it ends once no unroller needs it."""

    def __init__(self, spec: UnrollSpec) -> None:
        self.child = spawn_service("policy server", spec, capture_output=True)
        self.mailbox: Mailbox | None = None
        self.links: list[ServedLink] = []
        self._killed_at = math.inf

    @property
    def is_lost(self) -> bool:
        return bool(self.child.ended or self.child.error or self.child.channel.peer_closed)

    @property
    def is_needed(self) -> bool:
        return any(link.needs_server for link in self.links)

    def poll(self) -> None:
        self.mailbox = next(iter(self.child.poll()), self.mailbox)
        if not self.is_needed:
            self.child.ask_to_stop()
            self._killed_at = min(self._killed_at, time.monotonic() + _EXIT_SECONDS)
            if time.monotonic() > self._killed_at:
                self.child.kill()
        elif self.is_lost:  # a paused unroller would not notice
            for link in self.links:
                link.status.run_has_failed = True
                link.ask_to_stop(hurry=False)


class ServedLink(ProcessLink):
    """The link to an unroller that uses the server.

    The last link to end waits for the server to end too, and puts any failure of the server before those of
    the links.
    """

    def __init__(self, spec: UnrollSpec, server: Server) -> None:
        self._server, self.needs_server = server, True
        super().__init__(dataclasses.replace(spec, host=ServedHost))  # type: ignore[arg-type]
        server.links.append(self)

    def _shared_with_host(self) -> tuple[Any, ...]:
        ours, theirs = socket_pair()
        self._server.child.channel.send(ours)
        return (theirs,)

    @property
    def waitables(self) -> Sequence[Waitable]:
        return [] if self.ended else [*super().waitables, *self._server.child.waitables]

    def poll(self) -> None:
        if self.ended:
            return
        server = self._server
        server.poll()
        if self.needs_server:
            super().poll()
            self.needs_server = not self.ended
        if not server.is_needed:
            self.ended = server.child.ended
            for link in server.links if self.ended and server.child.error else []:
                link.error = joined(server.child.error, link.error) if link.error else server.child.error

    def _connect(self, handshake: Handshake) -> None:
        self._server.poll()  # it has sent its mailbox before its first grant
        assert self._server.mailbox is not None
        super()._connect(handshake._replace(mailbox=self._server.mailbox))

    def _may_restart(self) -> bool:
        return not self._server.is_lost and super()._may_restart()

    def send_packed(self, weights: Slot, version: int) -> None:
        """Only notes the version, since the first link has put the weights into the shared mailbox."""
        self.status.posted_version = version

    def release(self) -> None:
        super().release()
        del self._server


def served_links(specs: Sequence[UnrollSpec]) -> Iterator[ServedLink]:
    server = Server(specs[0])
    try:
        for spec in specs:
            yield ServedLink(spec, server)
    finally:
        if not server.links:  # so nothing else would end it
            server.child.kill()
