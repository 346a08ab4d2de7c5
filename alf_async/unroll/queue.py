"""The two ends of the result queue, and what an unroller does when the queue is full."""

import logging
import math
import sys
import time
from collections.abc import Sequence

import numpy as np

from alf_async.core.errors import UnrollerError
from alf_async.core.layout import Rows, join_rows
from alf_async.core.steps import StepType
from alf_async.unroll.link import Link
from alf_async.unroll.options import UnrollOptions, option_name
from alf_async.unroll.realtime.memory import available_memory, require_memory
from alf_async.unroll.realtime.ring import Ring
from alf_async.unroll.status import Status

_PACED_SECONDS = 30
_ASSUMED_INTERVAL = 0.001  # the step interval that is assumed for an env with its own clock
_MAX_DEFAULT_BYTES = 512_000_000
_LEAST_BATCHES = 4
_DROP_WARNING_SECONDS = 10

_logger = logging.getLogger("alf_async")


def queue_capacity(options: UnrollOptions, row_bytes: int, batch_size: int) -> int:
    if options.queue_size is not None:
        return max(options.queue_size, batch_size)
    rows = options.free_running_rows
    if options.is_real_time:
        rows = math.ceil(_PACED_SECONDS / (options.step_interval or _ASSUMED_INTERVAL)) * batch_size
    byte_cap = min(_MAX_DEFAULT_BYTES, available_memory() // (4 * options.num_unrollers))
    return max(min(rows, byte_cap // row_bytes), _LEAST_BATCHES * batch_size)


class RowSender:
    """The unroller's end of the queue. Its methods take rows, and the same rows as bytes."""

    def __init__(self, options: UnrollOptions, row_bytes: int, batch_size: int, status: Status) -> None:
        capacity = queue_capacity(options, row_bytes, batch_size)
        what, fix = f"A queue of {capacity:,} steps", f"Lower {option_name('queue_size')}."
        require_memory((capacity + batch_size) * row_bytes, what, fix, "queue_size")
        self.ring = Ring(row_bytes, capacity, reserve=batch_size)
        self._when_full = options.on_full_queue or ("drop" if options.is_real_time else "wait")
        self._status = status
        self._dropped_last: set[int] = set()  # the sources whose newest row was dropped

    def try_send(self, rows: Rows, data: memoryview) -> bool:
        """Sends or drops the rows, as `on_full_queue` says. Returns False if they have to wait for room."""
        if self.ring.has_room(len(rows)):
            self.send(rows, data)
        elif self._when_full == "drop":
            self._count_lost(rows)
            self._dropped_last.update(rows["source"].tolist())
        elif self._when_full == "fail":
            raise UnrollerError(
                f"The queue of {self.ring.capacity:,} steps is full. Gather more often, raise "
                f"{option_name('queue_size')}, or let a full queue drop or wait."
            )
        else:
            return False
        return True

    def send(self, rows: Rows, data: memoryview) -> None:
        """Sends even into a full queue, which has a reserve for the rows in hand at a pause or stop."""
        self.ring.push(data)
        if self._dropped_last:  # the step that led to each of these rows has lost its starting point
            orphans = rows[np.isin(rows["source"], list(self._dropped_last))]
            self._count_lost(orphans)
            self._dropped_last.difference_update(orphans["source"].tolist())

    def _count_lost(self, rows: Rows) -> None:
        self._status.dropped_steps += len(rows) - rows["step_type"].tolist().count(StepType.FIRST)


class RowReceiver:
    """The trainer's end of the queues of all unrollers."""

    def __init__(self, links: Sequence[Link]) -> None:
        self._links = links
        # These rows were put back, and so are older than those that the links have.
        self._held: list[Rows] = []
        self._drops_warned, self._warned_at = 0, -math.inf

    def queued(self) -> int:
        return sum(link.queued() for link in self._links) + sum(map(len, self._held))

    def put_back(self, parts: list[Rows]) -> None:
        self._held[:0] = parts

    def take(self, limit: int | None) -> Rows:
        limit = sys.maxsize if limit is None else limit
        if self._held:
            rows, self._held = join_rows(self._held), []
            self._held = [rows[limit:]] if len(rows) > limit else []
            return rows[:limit]
        if len(self._links) == 1:
            return self._links[0].take(limit)
        # Each link gets an equal share. The shortest queue goes first, so the others make up what it lacks.
        links = sorted(self._links, key=lambda link: link.queued())
        parts = []
        for left, link in zip(range(len(links), 0, -1), links, strict=True):
            parts.append(link.take(limit // left))
            limit -= len(parts[-1])
        return join_rows(parts)

    def warn_of_drops(self) -> None:
        dropped = sum(link.status.dropped_steps for link in self._links)
        if dropped > self._drops_warned and time.monotonic() > self._warned_at + _DROP_WARNING_SECONDS:
            self._drops_warned, self._warned_at = dropped, time.monotonic()
            _logger.warning(
                "The queue was full: %s steps dropped so far. Gather more often, or raise %s.",
                f"{dropped:,}",
                option_name("queue_size"),
            )
