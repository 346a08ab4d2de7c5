"""What a spawned unroller does from its start to its end."""

import gc

import threadpoolctl
import torch

from alf_async.realtime.child_main import Parent
from alf_async.realtime.cores import confine_to
from alf_async.realtime.pacer import Clock
from alf_async.realtime.tuning import ask_for_prompt_wakeups, lower_priority, tune_for_real_time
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
    assert parent.shared is not None
    status = Status.from_buffer(parent.shared.memory)
    tick, handshake = build_tick(spec, status, parent.watchdog, parent.wants_stop, Clock())
    if torch.cuda.is_initialized():
        status.gpu_bytes = sum(map(torch.cuda.memory_reserved, range(torch.cuda.device_count())))
    gc.freeze()  # a full collection of torch's objects takes as long as many ticks
    if options.is_real_time:
        ask_for_prompt_wakeups()
    if warning := tune_for_real_time(options.priority, options.lock_memory, parent.watchdog.thread_id):
        parent.send(warning)
    parent.send(handshake)
    while tick.state is not State.FINISHED:
        tick.advance()
