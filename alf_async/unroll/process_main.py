"""What a spawned unroller does from its start to its end."""

import contextlib
import dataclasses
import gc
import time
from functools import partial

import threadpoolctl
import torch

from alf_async.plant.outcome import records_in
from alf_async.realtime.child_main import Parent
from alf_async.realtime.cores import confine_to
from alf_async.realtime.pacer import POLL_SECONDS, Clock
from alf_async.realtime.tuning import ask_for_prompt_wakeups, lower_priority, tune_for_real_time
from alf_async.realtime.watchdog import Interrupted
from alf_async.unroll.build import build_tick
from alf_async.unroll.spec import UnrollSpec
from alf_async.unroll.status import Status
from alf_async.unroll.tick import State


def run_unroller(spec: UnrollSpec, parent: Parent) -> None:
    """However this ends, its caller then runs the tick's shutdown steps."""
    options = spec.options
    if options.cores is not None:
        confine_to(options.cores)
    if options.nice:
        lower_priority(options.nice)
    torch.set_num_threads(1)
    threadpoolctl.threadpool_limits(1)
    status_block, stop_records, *for_host = parent.shared
    spec = dataclasses.replace(spec, host=partial(spec.host, *for_host))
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
