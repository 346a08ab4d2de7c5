"""Ticks that run in the trainer's process, during a gather. They are the ones to debug with."""

import logging
import os
import time
from collections.abc import Callable, Sequence

from alf_async.realtime.child_main import explain
from alf_async.realtime.descriptors import Waitable
from alf_async.realtime.pacer import Clock
from alf_async.realtime.watchdog import IDLE, Heartbeat, Interrupted, Watchdog
from alf_async.unroll.build import build_tick
from alf_async.unroll.group import UnrollerGroup
from alf_async.unroll.link import Link
from alf_async.unroll.spec import UnrollSpec
from alf_async.unroll.status import Status
from alf_async.unroll.tick import State

_logger = logging.getLogger("alf_async")


class LocalLink(Link):
    def __init__(self, spec: UnrollSpec, clock: Clock) -> None:
        super().__init__()
        self._spec, self._clock = spec, clock
        self.status, self._heartbeat = Status(), Heartbeat()
        self._watchdog = Watchdog(self._heartbeat, self._report, self._abandon)

    def step(self, patience: float) -> None:
        """Advances the tick until it has queued rows, unless that means waiting for over `patience` s."""
        self._supervise(lambda: self._advance(self._clock.now() + patience))

    def obey(self) -> None:
        """Opens the envs, or takes weights, a pause or a stop, but takes no step."""
        self._supervise(self._tick.obey if self.connected else self._open)

    def _open(self) -> None:
        heartbeat = self._heartbeat
        self._tick, handshake = build_tick(
            self._spec, self.status, self._watchdog, lambda: heartbeat.stop != 0, self._clock
        )
        self._connect(handshake)

    def _advance(self, give_up_at: float) -> None:
        tick = self._tick
        while True:
            before = tick.state
            tick.advance()
            if tick.state in (State.IDLE, State.PAUSED, State.FINISHED):
                return
            is_waiting = tick.state is before
            if (self._clock.now() > give_up_at) if is_waiting else (tick.state is State.STEPPING):
                return

    def _supervise(self, work: Callable[[], None]) -> None:
        try:
            if not self._heartbeat.stop:
                work()
            self._watchdog.begin(IDLE)
        except Interrupted:
            self._heartbeat.ask_to_stop()
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            self._report(error)
        if self._heartbeat.stop or self.error or self._tick.state is State.FINISHED:
            self._watchdog.shut_down()
            self.ended = True

    def _report(self, error: BaseException) -> None:
        explained = explain(error, self._heartbeat.activity.decode())
        self.error = self.error.reworded(f"{self.error}\nThen: {explained}") if self.error else explained

    def _abandon(self) -> None:
        _logger.error("%s", self.error or "The env did not stop when it was interrupted.")
        os._exit(1)

    def poll(self) -> None:
        """There is nothing to find out: the tick moves only when it is called."""

    def ask_to_stop(self, hurry: bool) -> None:
        self._heartbeat.ask_to_stop(hurry)

    def release(self) -> None:
        super().release()
        for name in ("_tick", "_watchdog"):
            vars(self).pop(name, None)


class SyncGroup(UnrollerGroup):
    """With one seed and fixed weights, it gives the same steps as an async group."""

    def __init__(self, spec: UnrollSpec, clock: Clock) -> None:
        # A gather empties the queue before each tick, so the queue's settings do not apply.
        spec = spec.with_options(queue_size=None, on_full_queue="fail")
        self._local_links = [LocalLink(each, clock) for each in spec.for_each_unroller()]
        super().__init__(spec.options, self._local_links)

    def _wait(self, seconds: float, waitables: Sequence[Waitable] = ()) -> None:
        """Only a wait for rows takes steps."""
        deadline = time.monotonic() + seconds
        for link in self._local_links:
            if waitables and not link.ended:
                link.step(max(deadline - time.monotonic(), 0))
            elif not link.ended:
                link.obey()
