"""The process that is Ray's driver on the trainer's behalf.

Ray takes over signals, starts busy threads, and ends its driver when the cluster goes away. A trainer that
is kept out of that can always stop its plants and save.
"""

import contextlib
import ctypes
import queue
import threading
import time
from collections.abc import Sequence

from alf_async.backends.ray import cluster
from alf_async.backends.ray.messages import News, RemoteStatus
from alf_async.realtime.child_main import Parent
from alf_async.realtime.memory import SharedBlock
from alf_async.unroll.options import UnrollOptions
from alf_async.unroll.time_limits import activity

_LOOK_SECONDS = 0.05


def statuses_in(block: SharedBlock) -> list[RemoteStatus]:
    size = ctypes.sizeof(RemoteStatus)
    return [RemoteStatus.from_buffer(block.memory, start) for start in range(0, len(block.memory), size)]


def run_gateway(options: UnrollOptions, pickled_specs: Sequence[bytes], parent: Parent) -> None:
    watchdog, statuses = parent.watchdog, statuses_in(parent.shared)
    watchdog.begin(activity(options, b"connecting to Ray", "start_timeout", stopping=0))
    folder = cluster.connect(options.ray_address, options.node_names)
    from alf_async.backends.ray.feed import Feed  # it imports Ray, which `connect` has to do first

    leaving = activity(options, b"leaving Ray", "start_timeout", stopping=options.stop_timeout)
    watchdog.shutdown_steps = lambda: [(leaving, lambda: cluster.leave(folder))]
    news: queue.SimpleQueue[News] = queue.SimpleQueue()
    for index, (spec, status) in enumerate(zip(pickled_specs, statuses, strict=True)):
        feed = Feed(index, spec, options, status, news.put, parent.is_gone)
        threading.Thread(target=feed.run, daemon=True).start()

    relaying, running = activity(options, b"relaying", "start_timeout"), len(statuses)
    while running:
        watchdog.begin(relaying)
        if parent.wants_stop():
            for status in statuses:
                status.ask_to_stop(hurry=False)
        with contextlib.suppress(queue.Empty):
            parent.channel.send(item := news.get(timeout=_LOOK_SECONDS))
            running -= item.ended
        parent.channel.flush()
    while not (parent.channel.flush() or parent.is_gone()):
        watchdog.begin(relaying)
        time.sleep(_LOOK_SECONDS)
