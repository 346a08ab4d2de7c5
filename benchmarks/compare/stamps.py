"""Times that a contender's processes write and the command reads, through files in a trial's folder.

They are all on the monotonic clock, which the processes of a machine share.
"""

import functools
import mmap
import os
import time
from pathlib import Path

import numpy as np

FOLDER_VARIABLE = "COMPARE_FOLDER"
_CAPACITY = 20_000_000  # the file is sparse
_TOUCHED = 500_000  # more than any paced run notes, so that none of its ticks meets a page fault


class Stamps:
    """A list of floats that one process adds to. The file's first float is their count."""

    def __init__(self, path: Path) -> None:
        draft = path.with_suffix(".new")
        with open(draft, "w+b") as file:
            file.truncate(8 * _CAPACITY)
            memory = mmap.mmap(file.fileno(), 0)
        memory[: 8 * _TOUCHED] = bytes(8 * _TOUCHED)
        draft.rename(path)
        self._floats, self._count = memoryview(memory).cast("d"), 0

    def add(self, value: float) -> None:
        self._count += 1
        self._floats[self._count] = value
        self._floats[0] = self._count

    def add_now(self) -> None:
        self.add(time.monotonic())


def trial_folder() -> Path:
    return Path(os.environ[FOLDER_VARIABLE])


@functools.cache
def own_stamps(kind: str) -> Stamps:
    """This process's "steps", "updates" or "episodes". All of its envs share them."""
    return Stamps(trial_folder() / f"{kind}-{os.getpid()}.stamps")


def read_stamps(folder: Path, kind: str) -> dict[int, np.ndarray]:
    """Those of each process that has any, by its id. They are mapped, not copied."""
    found = {}
    for path in folder.glob(f"{kind}-*.stamps"):
        floats = np.memmap(path, np.float64, "r")
        if count := int(floats[0]):
            found[int(path.stem.removeprefix(f"{kind}-"))] = np.asarray(floats[1 : 1 + count])
    return found


def read_times(folder: Path, kind: str) -> np.ndarray:
    """Of all processes, in order."""
    return np.sort(np.concatenate([[], *read_stamps(folder, kind).values()]))


def shared_interval(folder: Path) -> memoryview:
    """One float: the seconds between the steps of a paced peer. It begins as 0, which runs free."""
    with open(folder / "interval", "a+b") as file:
        file.truncate(8)
        return memoryview(mmap.mmap(file.fileno(), 0)).cast("d")
