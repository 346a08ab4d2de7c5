"""What a gather returns."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, overload

import numpy as np

from alf_async.core.layout import Layout, Rows
from alf_async.core.nest import map_nest
from alf_async.core.steps import AlgStep, UnrollResult


class UnrollResults(Sequence[UnrollResult]):
    """A sequence of UnrollResult that holds arrays, and builds an object only for a step that is indexed.

    It owns its memory, so it stays valid after later gathers and after `close()`.
    """

    def __init__(self, layout: Layout, rows: Rows) -> None:
        self._layout = layout
        self.rows = rows  # a structured array: rows["observation/arm"] is a column

    @cached_property
    def columns(self) -> UnrollResult:
        """One UnrollResult whose leaves are contiguous arrays [len(self), ...]."""
        layout, rows = self._layout.seen, self._layout.as_seen(self.rows)
        views = UnrollResult(
            layout.time_step(rows),
            AlgStep(layout.view(rows, "action"), (), layout.view(rows, "policy_info")),
            layout.view(rows, "policy_state"),
            *(rows[name] for name in UnrollResult._fields[3:]),
        )
        return map_nest(np.array, views)

    def __len__(self) -> int:
        return len(self.rows)

    @overload
    def __getitem__(self, index: int) -> UnrollResult: ...
    @overload
    def __getitem__(self, index: slice) -> "UnrollResults": ...
    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return UnrollResults(self._layout, self.rows[index])
        return map_nest(lambda column: column[index], self.columns)

    def __repr__(self) -> str:
        return f"UnrollResults({len(self)} rows)"
