"""The bounded queue of results."""

import numpy as np
from numpy.typing import NDArray

from alf_async.unroll.realtime.descriptors import make_tally
from alf_async.unroll.realtime.memory import SharedBlock


class Ring:
    """A queue of fixed-size records in shared memory, from one writing process to one reading process.

    No call blocks. To wait, watch `filled` (the reader) or `freed` (the writer) with `wait_readable`.
    """

    def __init__(self, record_size: int, capacity: int, reserve: int = 0) -> None:
        """`reserve` records beyond `capacity` are kept back for the writer's last push."""
        self.capacity = capacity
        self.filled, self.freed = make_tally(), make_tally()
        self._record_size = record_size
        self._block = SharedBlock((capacity + reserve) * record_size)
        self._write_at, self._room = 0, capacity  # only the writer uses these
        self._read_at, self._unread = 0, 0  # only the reader uses these

    def room(self) -> int:
        self._room += self.freed.take()
        return self._room

    def has_room(self, count: int) -> bool:
        return self._room >= count or self.room() >= count

    def push(self, records: memoryview) -> None:
        """Appends whole records, given as bytes. Ask `has_room` first."""
        memory, start = self._block.memory, self._write_at
        end = start + len(records)
        if end <= len(memory):
            memory[start:end] = records
        else:
            end -= len(memory)
            memory[start:], memory[:end] = records[:-end], records[-end:]
        count = len(records) // self._record_size
        self._write_at = end
        self._room -= count
        self.filled.add(count)

    def unread(self) -> int:
        self._unread += self.filled.take()
        return self._unread

    def take(self, limit: int) -> NDArray[np.uint8]:
        """Removes up to `limit` of the oldest records, and returns a copy of their bytes."""
        count = min(self.unread(), limit)
        memory, start = self._block.memory, self._read_at
        records = np.empty(count * self._record_size, np.uint8)
        if count:
            before_wrap = min(len(records), len(memory) - start)
            records.data[:before_wrap] = memory[start : start + before_wrap]
            records.data[before_wrap:] = memory[: len(records) - before_wrap]
            self._read_at = (start + len(records)) % len(memory)
            self._unread -= count
            self.freed.add(count)
        return records
