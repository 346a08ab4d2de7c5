"""Finds the marked episodes among a run's stored rows, and changes a mark in place."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from alf_async.core.errors import ConfError
from alf_async.core.layout import Rows
from alf_async.core.marks import Mark, marks_of, with_mark
from alf_async.core.steps import StepType
from alf_async.runs.experience import StoredExperience
from alf_async.runs.files import writing

_NEWS = {
    Mark.SUCCESS: "is marked as a success",
    Mark.FAILURE: "is marked as a failure",
    Mark.NONE: "has no mark now",
}


STILL_RUNNING = "That episode has not ended there. To end the running one, mark it as it runs."


class End(NamedTuple):
    """Names the last row of an episode."""

    source: int
    time: float

    @classmethod
    def of(cls, row: np.void) -> "End":
        return cls(int(row["source"]), float(row["time"]))


def news_of(row: np.void) -> str:
    of_env = f" of env {row['source']}" * bool(row["source"])
    return f"The episode{of_env} that ended after {row['episode_length']:,} steps {_NEWS[row['mark']]}."


class StoredMarks:
    def __init__(self, root_dir: Path) -> None:
        self._stored = StoredExperience(root_dir)

    def _newest_first(self) -> Iterator[tuple[Path, Rows]]:
        return ((path, rows) for path in reversed(self._stored.paths) for rows in self._stored.read(path))

    def ends(self) -> Iterator[np.void]:
        """Yields the marked rows, newest first."""
        for _, rows in self._newest_first():
            yield from (rows[index] for index in np.flatnonzero(marks_of(rows))[::-1])

    def episode(self, end: End, most_rows: int = 100_000) -> list[np.void]:
        """Returns the episode's last row and those before it, backwards. They are read only when used."""
        found: list[np.void] = []
        for _, rows in self._newest_first():
            is_earlier = found or (rows["time"] == end.time).any()
            own: Any = (
                np.flatnonzero((rows["source"] == end.source) & (rows["time"] <= end.time))
                if is_earlier
                else []
            )
            for row in (rows[int(index)] for index in own[::-1]):
                if found and (row["sequence"] != found[-1]["sequence"] - 1 or len(found) == most_rows):
                    return found
                found.append(row)
                if row["step_type"] == StepType.FIRST:
                    return found
        return found

    def change(self, end: End, mark: Mark, is_reward: bool) -> Rows | None:
        """Returns the row as it is now, or None if it is not stored."""
        next_step_type = StepType.FIRST  # of the row that follows the end, from the same env
        for path, rows in self._newest_first():
            is_own = rows["source"] == end.source
            for index in np.flatnonzero(is_own & (rows["time"] > end.time))[:1]:
                next_step_type = rows["step_type"][index]
            for index in np.flatnonzero(is_own & (rows["time"] == end.time))[-1:]:
                if rows["step_type"][index] != StepType.LAST and next_step_type != StepType.FIRST:
                    raise ConfError(STILL_RUNNING)
                if "mark" not in (rows.dtype.names or ()):
                    raise ConfError(f"{path} was written before there were marks, and has no place for one.")
                with writing(path), path.open("r+b") as file:
                    row = with_mark(rows[index : index + 1], mark, is_reward)
                    offset = getattr(rows.base, "offset") + int(index) * rows.itemsize  # noqa: B009
                    os.pwrite(file.fileno(), row.tobytes(), offset)
                    os.fsync(file.fileno())
                return row
        return None
