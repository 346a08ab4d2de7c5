"""Hosts a slow policy, or a slow base, in a process that the unroller starts for it."""

import dataclasses
import math
from functools import partial

from alf_async.core.errors import Stopped, UnrollerError
from alf_async.core.layout import Layout
from alf_async.unroll.hosting import InlineHost
from alf_async.unroll.inference.chunks import ChunkRunner, with_committed
from alf_async.unroll.inference.remote import RemoteRunner, SeatRequest, VersionReader, request_seats
from alf_async.unroll.inference.service import spawn_service
from alf_async.unroll.inference.slow_base import OverSlowBase
from alf_async.unroll.process.channel import Channel, socket_pair
from alf_async.unroll.realtime.mailbox import Mailbox
from alf_async.unroll.realtime.pacer import Clock
from alf_async.unroll.realtime.watchdog import Activity, ShutdownStep
from alf_async.unroll.spec import Deadline, HostedPolicy, UnrollSpec
from alf_async.unroll.staging import Staging
from alf_async.unroll.status import Status

_EXIT_SECONDS = 1.0  # how long the process gets to finish an answer and to run its exit handlers
_CLOSING = Activity(b"ending the policy's process", 15.0, hurried=math.inf)


class BackgroundHost:
    """The PolicyHost that runs the policy in a process of its own, for which no tick waits."""

    def __init__(self, spec: UnrollSpec, status: Status, clock: Clock) -> None:
        self._options, self._status, self._clock = spec.options, status, clock
        self._child = spawn_service("policy's process", spec, capture_output=False)
        ours, theirs = socket_pair()
        self._child.channel.send(theirs)
        self._channel, self._messages = Channel.over(ours), list[Mailbox]()

    def build(self, bare: Layout, size: int) -> Layout:
        try:
            request = SeatRequest(with_committed(bare, self._options.chunk_length), size)
            self._grant = request_seats(self._channel, request, self._hear)
        except UnrollerError:
            self._end()  # its own error says more, and nothing is moving
            raise
        self._hear()
        return self._grant.with_recorded(bare)

    def connect(self, layout: Layout, staging: Staging, deadline: Deadline, seed: int) -> HostedPolicy:
        (runner, *others), grant = self.runners(layout, staging, deadline, seed), self._grant
        greedy, mailbox_reader = next(iter(others), None), VersionReader(self._status)
        (mailbox,) = self._messages
        return HostedPolicy(
            runner, greedy, lambda: None, mailbox_reader, mailbox, grant.weights, process=grant.process
        )

    def runners(self, layout: Layout, staging: Staging, deadline: Deadline, seed: int) -> list[ChunkRunner]:
        runners = [
            ChunkRunner(
                partial(RemoteRunner, seat, self._channel, deadline),
                *(layout, staging, self._options, self._status, self._clock, deadline),
            )
            for seat in self._grant.seats
        ]
        runners[0].start(seed)
        return runners

    @property
    def process(self) -> tuple[int, int]:
        return self._grant.process

    def shutdown_steps(self) -> list[ShutdownStep]:
        return [(_CLOSING, self._end)]

    def _hear(self) -> None:
        self._messages += self._child.poll()
        if self._child.ended:
            self._channel.peer_closed = True

    def _end(self) -> None:
        """Ends the policy's process, and raises its failure if it had one. Later calls do nothing."""
        if self._channel.fileno() < 0:
            return
        child = self._child
        self._channel.hang_up()
        child.poll()
        child.ask_to_stop()
        child.wait_for_end(_EXIT_SECONDS)
        child.kill()
        if child.error and not isinstance(child.error, Stopped):
            raise child.error


class SlowBaseHost:
    """The PolicyHost that runs the base policy in the background, and its correction in the tick."""

    def __init__(self, spec: UnrollSpec, status: Status, clock: Clock) -> None:
        self._correction = InlineHost(spec.with_options(base_policy=None), status, clock)
        self._base = BackgroundHost(spec, status, clock)
        self.shutdown_steps = self._base.shutdown_steps

    def build(self, bare: Layout, size: int) -> Layout:
        layout = self._correction.build(bare, size)
        self._base.build(dataclasses.replace(bare, has_base=False), size)
        return layout

    def connect(self, layout: Layout, staging: Staging, deadline: Deadline, seed: int) -> HostedPolicy:
        hosted = self._correction.connect(layout, staging, deadline, seed)
        (base,) = self._base.runners(layout, staging, deadline, seed)
        runner = OverSlowBase(base, hosted.runner, layout, staging.rows)
        greedy = hosted.greedy_runner and OverSlowBase(base, hosted.greedy_runner, layout, staging.rows)

        def update_base() -> None:
            if staging.ended:
                runner.show_base()

        return hosted._replace(
            runner=runner, greedy_runner=greedy, update_base=update_base, process=self._base.process
        )
