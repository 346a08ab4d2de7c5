"""An actor in a spawned process."""

import contextlib
import ctypes
import dataclasses
import gc
import logging
from collections.abc import Sequence
from functools import partial

import psutil
import threadpoolctl
import torch

from alf_async.core.errors import ConfError, UnrollerError
from alf_async.realtime.child import Child
from alf_async.realtime.child_main import Parent
from alf_async.realtime.cores import confine_to
from alf_async.realtime.descriptors import Waitable
from alf_async.realtime.memory import SharedBlock
from alf_async.realtime.pacer import Clock
from alf_async.realtime.tuning import ask_for_prompt_wakeups, lower_priority, tune_for_real_time
from alf_async.unroll.actor import Actor
from alf_async.unroll.link import Link
from alf_async.unroll.options import UnrollJob
from alf_async.unroll.status import Handshake, Status

_logger = logging.getLogger("alf_async")


class ProcessLink(Link):
    def __init__(self, job: UnrollJob) -> None:
        super().__init__()
        self._job, self._name = job, job.options.unroller_name(job.index)
        self._status_block = SharedBlock(ctypes.sizeof(Status))  # outlives restarts, and so do the counters
        self.status = Status.from_buffer(self._status_block.memory)
        self._workers: list[psutil.Process] = []
        self._stopping = False
        self._spawn()

    def _spawn(self) -> None:
        main = partial(_run_actor, self._job)
        self._child = Child(self._name, main, self._job.options.start_timeout, self._status_block)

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
        """The actor stops by itself at that monotonic time, even if this process is frozen."""
        self._child.pulse.lease = until

    def poll(self) -> None:
        if self.ended:
            return
        child = self._child
        for message in child.poll():
            if isinstance(message, str):
                if self._job.index == self._job.restarts == 0:  # the others would say the same
                    _logger.warning("%s", message)
            elif self.connected:
                self._reconnect(message)
            else:
                self._connect(message)
        # Env workers outlive a killed unroller, for as long as they take to stop.
        ended = child.ended and not any(map(_is_running, self._workers))
        if not (child.error and self._may_restart()):
            self.error, self.ended = child.error or self.error, ended
        elif ended:
            self._restart()

    def _connect(self, handshake: Handshake) -> None:
        super()._connect(handshake)
        with contextlib.suppress(psutil.NoSuchProcess):
            self._workers = [psutil.Process(pid) for pid in handshake.worker_pids]

    def _may_restart(self) -> bool:
        """Not if it never worked, if its work is done, or if someone meant it to stop."""
        job, meant = (
            self._job,
            self._stopping or self._child.signalled or isinstance(self._child.error, ConfError),
        )
        if meant or not self.connected or job.restarts >= job.options.max_restarts:
            return False
        return self.status.env_steps < job.step_budget(self.handshake.num_envs) + self.status.extra_steps

    def _restart(self) -> None:
        self._job = job = dataclasses.replace(self._job, restarts=self._job.restarts + 1)
        _logger.warning("%s\nRestart %d of %d.", self._child.error, job.restarts, job.options.max_restarts)
        self.status.acting_version, self.status.paused = 0, False
        self._spawn()

    def _reconnect(self, handshake: Handshake) -> None:
        if (handshake.layout.dtype, handshake.weights) != (
            self.handshake.layout.dtype,
            self.handshake.weights,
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
        for name in ("_status_block", "_child"):
            vars(self).pop(name, None)


def _is_running(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _run_actor(job: UnrollJob, parent: Parent) -> None:
    """The main function of the spawned process."""
    if job.options.cores is not None:
        confine_to(job.options.cores)
    if job.options.nice:
        lower_priority(job.options.nice)
    torch.set_num_threads(1)
    threadpoolctl.threadpool_limits(1)
    assert parent.shared is not None
    status = Status.from_buffer(parent.shared.memory)
    actor = Actor(job, status, parent.watchdog, parent.wants_stop, Clock())
    handshake = actor.open()
    if torch.cuda.is_initialized():
        status.gpu_bytes = sum(map(torch.cuda.memory_reserved, range(torch.cuda.device_count())))
    gc.freeze()  # a full collection of torch's objects takes as long as many ticks
    if job.options.is_real_time:
        ask_for_prompt_wakeups()
    if warning := tune_for_real_time(
        job.options.priority, job.options.lock_memory, parent.watchdog.thread_id
    ):
        parent.send(warning)
    parent.send(handshake)
    while not actor.finished:
        actor.advance()
