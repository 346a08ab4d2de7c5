"""used_levels.txt: the level seeds that a run has handed out, one on each line after the version's."""

import os
from collections.abc import Iterable
from pathlib import Path

from alf_async.core.errors import ConfError
from alf_async.core.folders import read_within
from alf_async.runs.files import write_atomically, writing

_HEAD = b"version 1"


class UsedLevels:
    def __init__(self, root_dir: Path) -> None:
        self._path = root_dir / "used_levels.txt"

    def read(self) -> frozenset[int]:
        if not os.path.lexists(self._path):
            return frozenset()
        try:
            # A last line without its end was being written at a kill, and its seed was never handed out.
            head, *seeds, _ = read_within(self._path.parent, self._path).split(b"\n")
            if head.strip() != _HEAD:
                raise ValueError(f"it begins with {head!r:.40}")
            return frozenset(int(seed) for seed in seeds if seed.strip())
        except (OSError, ValueError) as error:
            raise ConfError(
                f"{self._path} cannot be read ({error}), so levels might be played twice. If it is from a "
                "newer alf_async, upgrade. Otherwise restore it, or delete it to start the pool anew."
            ) from None

    def replace(self, seeds: Iterable[int]) -> None:
        write_atomically(self._path, _HEAD + b"\n" + _lines(seeds))

    def add(self, seeds: Iterable[int]) -> None:
        """They are on the disk when it returns."""
        with writing(self._path), self._path.open("ab") as file:
            file.write(_lines(seeds))
            file.flush()
            os.fsync(file.fileno())


def _lines(seeds: Iterable[int]) -> bytes:
    return "".join(f"{seed}\n" for seed in seeds).encode()
