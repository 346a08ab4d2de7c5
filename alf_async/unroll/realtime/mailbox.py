"""The newest-wins mailbox for weights."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from alf_async.unroll.realtime.descriptors import TokenPipe
from alf_async.unroll.realtime.memory import SharedBlock, require_memory

SLOTS = 3  # one in use by the reader, one waiting for it, one being filled


class Mailbox:
    """Passes whole slots of shared memory from a writer to a reader. Neither ever waits for the other.

    A slot belongs to whoever holds its token, so the reader can use its slot in place and never sees a
    half-written one. A token is `version * SLOTS + slot`.
    """

    def __init__(self, size: int) -> None:
        require_memory(SLOTS * size, "The mailbox for weights", "Use a smaller policy.")
        self._blocks = [SharedBlock(size) for _ in range(SLOTS)]
        self.posted, self._returned = TokenPipe(), TokenPipe()
        for slot in range(SLOTS):
            self._returned.put(slot)
        self._spare: int | None = None  # the writer's token
        self._in_use: int | None = None  # the reader's token

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "slots"}

    @cached_property
    def slots(self) -> list[NDArray[np.uint8]]:
        return [np.frombuffer(block.memory, np.uint8) for block in self._blocks]

    def post(self, version: int, fill: Callable[[NDArray[np.uint8]], object]) -> NDArray[np.uint8]:
        """Fills a slot, posts it in place of any that is uncollected, and returns it.

        If `fill` raises, nothing is posted.
        """
        while self._spare is None:
            self._spare = self._returned.take()
            if self._spare is None:  # the reader is in mid-swap, and holds two
                self._spare = self.posted.take()
        slot = self._spare % SLOTS
        fill(self.slots[slot])
        self._spare = self.posted.take()
        self.posted.put(version * SLOTS + slot)
        return self.slots[slot]

    def collect(self) -> tuple[int, int] | None:
        """Returns the version and slot number of a new post, if any. That frees the slot collected before."""
        token = self.posted.take()
        if token is None:
            return None
        if self._in_use is not None:
            self._returned.put(self._in_use)
        self._in_use = token
        return divmod(token, SLOTS)
