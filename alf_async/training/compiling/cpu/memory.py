"""Gives the temporary buffers their places in one storage. Reusing them early keeps the work in the cache."""

from collections.abc import Collection, Sequence

import torch

from alf_async.training.compiling.cpu.fusion import Loop, Step
from alf_async.training.compiling.cpu.operations import Buffer

_CACHE_LINE = 64  # bytes


def share_memory(steps: Sequence[Step], results: Collection[Buffer]) -> None:
    uses = [*([view.buffer for view in step.reads + step.writes] for step in steps), list(results)]
    last_use = {buffer: index for index, buffers in enumerate(uses) for buffer in buffers}
    placed: set[Buffer] = set()
    alive: list[Buffer] = []
    for index, (step, buffers) in enumerate(zip([*steps, None], uses, strict=True)):
        alive = [buffer for buffer in alive if last_use[buffer] >= index]
        for buffer in buffers:
            if not buffer.is_temporary or buffer in placed:
                continue
            ending = [old for old in alive if last_use[old] == index and _can_overwrite(step, old, buffer)]
            if ending:
                buffer.offset = ending[0].offset
                alive.remove(ending[0])
            else:
                buffer.offset = _first_gap(alive, buffer.size)
            placed.add(buffer)
            alive.append(buffer)
    size = max((buffer.offset + buffer.size for buffer in placed), default=0)
    storage = torch.zeros(size, dtype=torch.uint8).untyped_storage()
    for buffer in placed:
        buffer.storage = storage


def _can_overwrite(step: Step | None, old: Buffer, new: Buffer) -> bool:
    """It can if a loop reads each element of the one just where it writes that of the other."""
    if not isinstance(step, Loop) or old.size != new.size or any(view.buffer is old for view in step.writes):
        return False
    if any(each.target.buffer is new and each.is_reduction for each in step.assignments):
        return False
    views = [view for view in step.reads + step.writes if view.buffer in (old, new)]
    return len({(view.dtype, view.start, view.strides) for view in views}) == 1


def _first_gap(alive: list[Buffer], size: int) -> int:
    start = 0
    for buffer in sorted(alive, key=lambda each: each.offset):
        if start + size <= buffer.offset:
            break
        start = max(start, -(-(buffer.offset + buffer.size) // _CACHE_LINE) * _CACHE_LINE)
    return start
