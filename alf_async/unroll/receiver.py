"""The trainer's end of the result queues."""

import logging
import math
import sys
import time
from collections.abc import Sequence

from alf_async.core.layout import Rows, join_rows
from alf_async.unroll.link import Link
from alf_async.unroll.options import option_name

_DROP_WARNING_SECONDS = 10

_logger = logging.getLogger("alf_async")


class RowReceiver:
    def __init__(self, links: Sequence[Link]) -> None:
        self._links = links
        self._held: list[Rows] = []  # put back, and so older than what the links have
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
        # Equal shares, the shortest queue first, so that what it cannot supply falls to the others.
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
