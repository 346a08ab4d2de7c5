"""A tick in a spawned process: what that process does, and the link that starts, watches and restarts it."""

import contextlib
import ctypes
import dataclasses
import gc
import logging
import time
from collections.abc import Sequence
from functools import partial
from typing import Any

import psutil
import threadpoolctl
import torch

from alf_async.core.errors import ConfError, UnrollerError, joined
from alf_async.unroll.build import build_tick
from alf_async.unroll.guard import Guard
from alf_async.unroll.hosting import InlineHost
from alf_async.unroll.link import Link
from alf_async.unroll.plant.outcome import Outcome, describe, records_in
from alf_async.unroll.process.child import Child
from alf_async.unroll.process.child_main import Parent
from alf_async.unroll.realtime.descriptors import Waitable
from alf_async.unroll.realtime.machine import (
    ask_for_prompt_wakeups,
    confine_to,
    lower_priority,
    tune_for_real_time,
)
from alf_async.unroll.realtime.memory import SharedBlock
from alf_async.unroll.realtime.pacer import POLL_SECONDS, Clock
from alf_async.unroll.realtime.watchdog import Interrupted
from alf_async.unroll.spec import UnrollSpec
from alf_async.unroll.status import Handshake, Status
from alf_async.unroll.tick import State
from alf_async.unroll.time_limits import activity

_logger = logging.getLogger("alf_async")


def run_unroller(spec: UnrollSpec, parent: Parent) -> None:
    """Runs in the unroller's process until the tick ends. The caller then runs the shutdown steps."""
    options = spec.options
    if options.cores is not None:
        confine_to(options.cores)
    if options.nice:
        lower_priority(options.nice)
    torch.set_num_threads(1)
    threadpoolctl.threadpool_limits(1)
    status_block, stop_records, *for_host = parent.shared
    spec = dataclasses.replace(spec, host=partial(spec.host or InlineHost, *for_host))
    status, record = Status.from_buffer(status_block.memory), records_in(stop_records)[0]
    while not record.is_guarded:
        if parent.wants_stop():
            return
        time.sleep(POLL_SECONDS)
    tick, handshake = build_tick(spec, status, stop_records, parent.watchdog, parent.wants_stop, Clock())
    if torch.cuda.is_initialized():
        status.gpu_bytes = sum(map(torch.cuda.memory_reserved, range(torch.cuda.device_count())))
    gc.freeze()  # a full collection of torch's objects takes as long as many ticks
    if options.is_real_time:
        ask_for_prompt_wakeups()
    if warning := tune_for_real_time(options.priority, options.lock_memory, parent.watchdog.thread_id):
        parent.send(warning)
    parent.send(handshake)
    with contextlib.suppress(Interrupted):
        while tick.state is not State.FINISHED:
            tick.advance()
    record.is_orderly = not (parent.failures or parent.is_gone() or status.run_has_failed)


class ProcessLink(Link):
    """The link to a tick in a spawned process. It restarts that process as `max_restarts` allows."""

    def __init__(self, spec: UnrollSpec) -> None:
        super().__init__()
        self._spec, self._name = spec, spec.options.unroller_name(spec.index)
        self._status_block = SharedBlock(ctypes.sizeof(Status))  # outlives restarts, and so do the counters
        self.status = Status.from_buffer(self._status_block.memory)
        self._workers: list[psutil.Process] = []
        self._stopping = False
        self._spawn()

    def _spawn(self) -> None:
        start = activity(self._spec.options, b"starting", "start_timeout")
        self._guard = Guard(self._spec)
        shared = self._status_block, self._guard.block, *self._shared_with_host()
        self._child = Child(self._name, partial(run_unroller, self._spec), start, shared)
        try:
            self._guard.start()
        except BaseException:
            self._child.ask_to_stop()
            raise

    def _shared_with_host(self) -> tuple[Any, ...]:
        """Returns the first arguments of the spec's `host`, which cannot be pickled with the spec."""
        return ()

    @property
    def waitables(self) -> Sequence[Waitable]:
        return [] if self.ended else self._child.waitables

    @property
    def pid(self) -> int | None:
        return None if self.ended else self._child.pid

    def ask_to_stop(self, hurry: bool) -> None:
        self._stopping = True
        if not self.ended:
            self._child.ask_to_stop(hurry)

    def lease(self, until: float) -> None:
        """Makes the tick stop by itself at the monotonic time `until`, even if this process is frozen."""
        self._child.heartbeat.lease = until

    def poll(self) -> None:
        if self.ended:
            return
        child = self._child
        for message in child.poll():
            if isinstance(message, str):
                if self._spec.index == self._spec.restarts == 0:  # the others would say the same
                    _logger.warning("%s", message)
            elif self.connected:
                self._reconnect(message)
            else:
                self._connect(message)
        # Env workers outlive a killed unroller, for as long as they take to stop.
        ended = child.ended and not any(map(_is_running, self._workers))
        guard_error = self._guard.poll(ended)
        ended = ended and self._guard.ended
        # An outcome from before a restart stands until the new process opens its envs.
        self.status.outcome = self._guard.outcome or self.status.outcome
        if guard_error or not (child.error and self._may_restart()):
            error = joined(child.error, guard_error) if guard_error else child.error
            self.error, self.ended = error or self.error, ended
        elif ended:
            self._restart()

    def _connect(self, handshake: Handshake) -> None:
        super()._connect(handshake)
        with contextlib.suppress(psutil.NoSuchProcess):
            self._workers = [psutil.Process(pid) for pid in handshake.worker_pids]

    def _may_restart(self) -> bool:
        """Refuses a restart if the unroller never worked, has done its steps, or was meant to stop."""
        spec = self._spec
        meant = self._stopping or self._child.signalled or isinstance(self._child.error, ConfError)
        if meant or not self.connected or spec.restarts >= spec.options.max_restarts:
            return False
        return self.status.env_steps < spec.step_budget(self.handshake.num_envs) + self.status.extra_steps

    def _restart(self) -> None:
        self._spec = spec = dataclasses.replace(self._spec, restarts=self._spec.restarts + 1)
        fate, most = describe([Outcome(self.status.outcome)]), spec.options.max_restarts
        _logger.warning("%s\n%s Restart %d of %d.", self._child.error, fate, spec.restarts, most)
        self.status.acting_version, self.status.paused = 0, False
        self._spawn()

    def _reconnect(self, handshake: Handshake) -> None:
        if (
            handshake.layout.dtype != self.handshake.layout.dtype
            or handshake.weights != self.handshake.weights
        ):
            self.error = UnrollerError(
                "After the restart, the env has other spaces or the policy other weights."
            )
            self.ask_to_stop(hurry=False)
            return
        self._set_queue_aside()
        self._connect(handshake)
        if self._newest_weights is not None:
            self.send_packed(self._newest_weights, self.status.posted_version)

    def release(self) -> None:
        super().release()
        for name in ("_status_block", "_child", "_guard"):
            vars(self).pop(name, None)


def _is_running(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
