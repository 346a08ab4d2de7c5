"""Drops the operations that nothing needs, and joins assignments into loops that pass over memory once."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from alf_async.training.compiling.cpu.operations import (
    Assignment,
    Buffer,
    Operation,
    Product,
    TorchCall,
    View,
)


@dataclass(eq=False)
class Loop:
    """Assignments of one shape. A value that only they use stays in a register."""

    assignments: list[Assignment]
    reads: list[View] = field(default_factory=list)  # from memory
    writes: list[View] = field(default_factory=list)


Step: TypeAlias = Loop | Product | TorchCall


def fuse(operations: Sequence[Operation], results: Collection[Buffer]) -> list[Step]:
    steps = _Schedule(_needed(operations, results)).steps
    read_later = set(results)
    for step in reversed(steps):
        if isinstance(step, Loop):
            reads: dict[View, None] = {}
            writes: dict[View, None] = {}
            for assignment in step.assignments:
                reads |= dict.fromkeys(view for view in assignment.reads if view not in writes)
                writes[assignment.target] = None
            step.reads = list(reads)
            step.writes = [
                view for view in writes if view.buffer in read_later or not view.buffer.is_temporary
            ]
        read_later.update(view.buffer for view in step.reads)
    return steps


def _needed(operations: Sequence[Operation], results: Collection[Buffer]) -> list[Operation]:
    read_later, needed = set(results), []
    for operation in reversed(operations):
        # A draw that is not used still moves the generator on, as it does without compiling.
        is_random = isinstance(operation, TorchCall) and operation.is_random
        if is_random or any(v.buffer in read_later or not v.buffer.is_temporary for v in operation.writes):
            read_later.update(view.buffer for view in operation.reads)
            needed.append(operation)
    return needed[::-1]


class _Schedule:
    """An elementwise assignment waits until something needs it, and then goes into that one's loop if it can.

    A reduction does not wait, so that it joins the loop that makes its input.
    """

    def __init__(self, operations: Sequence[Operation]) -> None:
        self.steps: list[Step] = []
        self._order = {operation: index for index, operation in enumerate(operations)}
        self._step_of: dict[Operation, int] = {}
        # For each operation, the earlier ones that it must follow, and whether it may share their loop.
        self._follows: dict[Operation, dict[Operation, bool]] = {}
        accesses: defaultdict[Buffer, list[tuple[Operation, View, bool]]] = defaultdict(list)
        for operation in operations:
            own = [(view, False) for view in operation.reads] + [(view, True) for view in operation.writes]
            follows = self._follows[operation] = {}
            for view, writes in own:
                for earlier, earlier_view, wrote in accesses[view.buffer]:
                    if writes or wrote:
                        joins = _is_elementwise(earlier) and isinstance(operation, Assignment)
                        follows[earlier] = follows.get(earlier, joins) and view == earlier_view
            for view, writes in own:
                accesses[view.buffer].append((operation, view, writes))
        elementwise = [operation for operation in operations if _is_elementwise(operation)]
        for operation in [*(each for each in operations if not _is_elementwise(each)), *elementwise[::-1]]:
            self._place(operation)

    def _place(self, operation: Operation) -> None:
        pending = [operation]
        while pending:
            if pending[-1] in self._step_of:
                pending.pop()
                continue
            group, first = self._group(pending[-1])
            if first:
                pending.append(first)
            else:
                self._add(sorted(group, key=self._order.__getitem__))

    def _group(self, operation: Operation) -> tuple[set[Operation], Operation | None]:
        """Returns what waits and can share its loop, or else something that waits and must come first."""
        group, unvisited = {operation}, [operation]
        while unvisited:
            for earlier, joins in self._follows[unvisited.pop()].items():
                if earlier in self._step_of:
                    continue
                if not joins:
                    return group, earlier
                if earlier not in group:
                    group.add(earlier)
                    unvisited.append(earlier)
        return group, None

    def _add(self, group: list[Operation]) -> None:
        placed = [
            (self._step_of[earlier], joins)
            for operation in group
            for earlier, joins in self._follows[operation].items()
            if earlier in self._step_of
        ]
        last = max(placed, default=(-1, False))[0]
        assignments = [operation for operation in group if isinstance(operation, Assignment)]
        if placed and (last, False) not in placed and isinstance(loop := self.steps[last], Loop):
            loop.assignments += assignments
        else:
            last = len(self.steps)
            self.steps.append(Loop(assignments) if isinstance(group[0], Assignment) else group[0])
        self._step_of |= dict.fromkeys(group, last)


def _is_elementwise(operation: Operation) -> bool:
    return isinstance(operation, Assignment) and not operation.is_reduction
