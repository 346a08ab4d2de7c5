"""Ticks that run in the trainer's process, during a gather. They are the ones to debug with."""

import logging
import os
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial

from alf_async.core.errors import UnrollerError, joined
from alf_async.unroll.build import build_tick
from alf_async.unroll.group import UnrollerGroup
from alf_async.unroll.guard import Guard
from alf_async.unroll.link import Link
from alf_async.unroll.plant.outcome import describe
from alf_async.unroll.process.child_main import explain
from alf_async.unroll.process.exits import ExitTrap
from alf_async.unroll.realtime.descriptors import Waitable
from alf_async.unroll.realtime.pacer import POLL_SECONDS, Clock
from alf_async.unroll.realtime.watchdog import IDLE, Activity, Heartbeat, Interrupted, ShutdownStep, Watchdog
from alf_async.unroll.spec import UnrollSpec
from alf_async.unroll.status import Status
from alf_async.unroll.tick import State

_SAVING = Activity(b"saving", 600, hurried=600)

_logger = logging.getLogger("alf_async")


class LocalLink(Link):
    """The link to a tick in this process, which moves only while `step` or `obey` is called."""

    def __init__(self, spec: UnrollSpec, clock: Clock) -> None:
        super().__init__()
        self._spec, self._clock = spec, clock
        self.status, self._heartbeat = Status(), Heartbeat()
        self._watchdog = Watchdog(self._heartbeat, self._report, self._abandon)
        self._guard, self._is_shut_down = Guard(spec), False
        self._told_of_guard = ""  # a second guard's failure is appended to the first's
        self._guard.start()
        self.before_closing: Callable[[], None] = lambda: None
        self._exit_trap = ExitTrap(self._on_native_exit)

    def step(self, patience: float) -> None:
        """Advances the tick until it has queued rows, unless that means waiting for over `patience` s."""
        self._supervise(lambda: self._advance(self._clock.now() + patience))

    def obey(self) -> None:
        """Opens the envs, or takes weights, a pause or a stop, but takes no step."""
        self._supervise(self._tick.obey if self.connected else self._open)

    def _open(self) -> None:
        heartbeat = self._heartbeat
        while not self._guard.records[0].is_guarded:
            if heartbeat.stop or self._guard.poll(False):
                raise Interrupted
            time.sleep(POLL_SECONDS)
        self._tick, handshake = build_tick(
            self._spec,
            self.status,
            self._guard.block,
            self._watchdog,
            lambda: heartbeat.stop != 0,
            self._clock,
        )
        self._watchdog.shutdown_steps = partial(self._with_saving, self._watchdog.shutdown_steps)
        self._connect(handshake)

    def _with_saving(self, shutdown_steps: Callable[[], Iterable[ShutdownStep]]) -> list[ShutdownStep]:
        steps, closing = list(shutdown_steps()), self._tick.plant.activities.close.name
        at = next(
            (index for index, (activity, _) in enumerate(steps) if activity.name == closing), len(steps)
        )
        return [*steps[:at], *[(_SAVING, self.before_closing)] * (not self.error), *steps[at:]]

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
        if self._is_shut_down:
            time.sleep(POLL_SECONDS)  # the guard has yet to end
            return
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
            self._guard.records[0].is_orderly = not (self.error or self.status.run_has_failed)
            self._watchdog.shut_down()
            self._exit_trap.remove()
            self._is_shut_down = True
            self.poll()

    def _report(self, error: BaseException) -> None:
        self.error = joined(self.error, explain(error, self._heartbeat.activity.decode()))

    def _on_native_exit(self) -> None:
        self._report(
            UnrollerError(f"Native code ended the process during {self._heartbeat.activity.decode()}.")
        )
        self._abandon()

    def _abandon(self) -> None:
        cause = self.error or "The env did not stop when it was interrupted."
        _logger.error("%s\n%s", cause, describe([self._guard.outcome]))
        os._exit(1)

    def poll(self) -> None:
        """Collects what the guard has done. The tick needs no polling, since it moves only when called."""
        error = self._guard.poll(self._is_shut_down)
        if error and self._guard.ended and (news := str(error).removeprefix(self._told_of_guard)):
            self._told_of_guard = str(error)
            self.error = joined(self.error, error.reworded(news.removeprefix("\nThen: ")))
        self.status.outcome, self.ended = self._guard.outcome, self._is_shut_down and self._guard.ended

    def ask_to_stop(self, hurry: bool) -> None:
        self._heartbeat.ask_to_stop(hurry)

    def release(self) -> None:
        super().release()
        for name in ("_tick", "_watchdog"):
            vars(self).pop(name, None)


class SyncGroup(UnrollerGroup):
    """A group whose ticks run during a gather.

    With one seed and fixed weights, its steps match async ones.
    """

    def __init__(self, spec: UnrollSpec, clock: Clock) -> None:
        # A gather empties the queue before each tick, so the queue's settings do not apply.
        spec = spec.with_options(queue_size=None, on_full_queue="fail")
        self._local_links = [LocalLink(each, clock) for each in spec.for_each_unroller()]
        super().__init__(spec.options, self._local_links)

    def call_before_closing(self, call: Callable[[], None]) -> None:
        if len(self._local_links) == 1 and not self.options.env_processes:  # or a stop would wait for it
            self._local_links[0].before_closing = call

    def _wait(self, seconds: float, waitables: Sequence[Waitable] = ()) -> None:
        """Advances the ticks instead of waiting. They take steps only if the caller is waiting for rows."""
        deadline = time.monotonic() + seconds
        for link in self._local_links:
            if waitables and not link.ended:
                link.step(max(deadline - time.monotonic(), 0))
            elif not link.ended:
                link.obey()
