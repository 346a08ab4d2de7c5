"""A run's experience: every row that reached the trainer, in the order in which it came."""

import functools
import itertools
import json
import logging
import math
import re
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from alf_async.core.errors import StorageError
from alf_async.core.layout import Layout, Rows, join_rows
from alf_async.core.spaces import decode_space, describe_spaces, encode_space
from alf_async.core.transitions import NO_ROW, PredecessorFinder
from alf_async.core.versioned_json import DamagedFileError, read_versioned_json
from alf_async.runs.checkpoints import Checkpoints, decode_spaces
from alf_async.runs.files import BackgroundWriter, sync, write_atomically, writing
from alf_async.runs.segments import SegmentWriter, read_segment_and_loss
from alf_async.unroll.realtime.memory import describe_bytes

VERSION = 1
_SEGMENT_NAME = re.compile(r"(\d+)-(\d+)\.npy")  # its number, and the transitions that came before it
_SPACE_NAMES = ("observation_space", "action_space")
_INTERVALS = "step_intervals"  # Each is listed under the number of the first file that was taken at it.
_SEGMENT_BYTES = 64_000_000
_ROWS_THAT_SHOW_A_RATE = 200
_SEGMENTS_IN_BUDGET = 16  # at least, so that deleting one takes a small share

_logger = logging.getLogger("alf_async")


class StoredExperience:
    """Reads the experience of a run, also of one in progress, and changes nothing."""

    def __init__(self, root_dir: Path) -> None:
        self.folder = root_dir / "experience"
        self.paths = sorted(path for path in self.folder.glob("*.npy") if _SEGMENT_NAME.fullmatch(path.name))
        self.spaces: dict[str, str] | None = None  # as describe_spaces gives them
        self.lacks_manifest = False
        self.step_intervals: dict[int, float] = {}  # Earlier releases stored none.
        self._told: set[Path] = set()
        if self.paths:
            self._manifest = self._read_manifest()
            self.spaces, self.step_intervals = self._manifest["spaces"], self._manifest[_INTERVALS]

    def _read_manifest(self) -> dict[str, Any]:
        path = self.folder / "manifest.json"
        try:
            return read_versioned_json(self.folder, path, VERSION, _checked, "Restore it from a backup.")
        except DamagedFileError as error:
            if not (checkpoint := Checkpoints(self.folder.parent).read_newest()):
                raise
            _logger.warning(
                "%s cannot be read (%s). The spaces are taken from the checkpoint.", path, error.__cause__
            )
            self.lacks_manifest = True
            return _manifest(Layout(*decode_spaces(checkpoint)), {})

    def layout(self) -> Layout:
        """Returns the stored spaces, and so the columns that every segment has."""
        return _layout(self._manifest)

    def step_interval(self, path: Path) -> float | None:
        """Returns that of a file's steps. Where the manifest does not say, paced steps show it themselves."""
        if firsts := [first for first in self.step_intervals if first <= _numbers(path)[0]]:
            return self.step_intervals[max(firsts)]
        return next(map(_time_between_deadlines, self.read(path)), None)

    def read(self, path: Path) -> Iterator[Rows]:
        """Yields the file's rows, or nothing. What is wrong with it is told once."""
        try:
            rows, lost = read_segment_and_loss(path)
            if lost:
                self._tell(path, f"{path} is cut short: its last {lost:,} rows are lost.")
            yield self._with_known_columns(rows, path)
        except StorageError as error:
            self._tell(path, f"{error}. Going on without it.")

    def _with_known_columns(self, rows: Rows, path: Path) -> Rows:
        """Somebody may have edited the file."""
        for name in [name for name in self._columns.names or () if name != "mark"]:  # which came later
            found = rows.dtype[name] if name in (rows.dtype.names or ()) else None
            wanted = self._columns[name]
            if found is None or found.shape != wanted.shape or found.base.kind not in "biuf":
                raise StorageError(f"{path} lacks a column {name!r} of numbers in the shape {wanted.shape}")
        return rows

    @functools.cached_property
    def _columns(self) -> np.dtype[np.void]:
        return self.layout().dtype

    def _tell(self, path: Path, message: str) -> None:
        if path not in self._told:
            self._told.add(path)
            _logger.warning("%s", message)

    def tell_of_missing_files(self, transitions: int) -> None:
        """`transitions` is how many the run is known to have had."""
        numbers = [_numbers(path)[0] for path in self.paths]
        for before, after in itertools.pairwise(numbers):
            if after > before + 1:
                _logger.warning("%s lacks %08d-*.npy. Going on without its steps.", self.folder, before + 1)
        if numbers and numbers[0]:
            _logger.info(
                "%s begins at %s. The files before it were deleted.", self.folder, self.paths[0].name
            )
        if (missing := transitions - self.count_transitions()) > 0:
            _logger.warning(
                "%s lacks %s steps %s. They were deleted, or not saved. Going on without them.",
                *(self.folder, f"{missing:,}", f"in or after {self.paths[-1].name}" if numbers else "in all"),
            )

    def segments(self) -> Iterator[Rows]:
        """They come oldest first. Their columns may differ if the conf changed, so read them by name."""
        return (rows for _, rows in self.placed_segments())

    def newest_segments(self, row_count: int) -> Iterator[tuple[Path, Rows]]:
        """Yields the segments oldest first, but only as far back as that many rows reach."""
        paths: list[Path] = []
        skip = -row_count
        for path in reversed(self.paths):
            if skip >= 0:
                break
            paths.insert(0, path)
            skip += sum(map(len, self.read(path)))
        for path in paths:
            for rows in self.read(path):
                yield path, rows[max(skip, 0) :]
                skip = 0

    def rows_after(self, transitions: int) -> Iterator[Rows]:
        """Yields the rows that came once the run had had that many transitions."""
        begun = sum(_numbers(path)[1] <= transitions for path in self.paths)
        finder = PredecessorFinder()
        for path in self.paths[max(begun - 2, 0) :]:  # a file's first rows continue those of the one before
            for rows in self.read(path):
                counts = _numbers(path)[1] + (finder.find(rows) != NO_ROW).cumsum()
                yield rows[counts.searchsorted(transitions, "right") :]

    def placed_segments(self) -> Iterator[tuple[int, Rows]]:
        """Yields each segment that can be read, after the number of transitions that came before it."""
        for path in self.paths:
            for rows in self.read(path):
                yield _numbers(path)[1], rows

    def count_transitions(self) -> int:
        """Counts those of the whole run, including those that the disk budget has since deleted."""
        finder, count = PredecessorFinder(), 0
        for path in self.paths[-2:]:  # the newest one's first rows continue those of the one before
            count = _numbers(path)[1]
            count += sum(int((finder.find(rows) != NO_ROW).sum()) for rows in self.read(path))
        return count


class ExperienceWriter:
    """Appends rows to segments, and deletes the oldest segments to keep within a budget of bytes."""

    def __init__(
        self,
        stored: StoredExperience,
        layout: Layout,
        budget: float,
        spares: Callable[[Rows], bool] | None = None,
        step_interval: float | None = None,
    ) -> None:
        """Writes nothing before the first `flush`.

        A segment that `spares` is true of is never deleted, and lies outside the budget.
        """
        self._folder, self._layout, self._budget = stored.folder, layout, budget
        self._spares = spares
        self._full = deque((path, path.stat().st_size) for path in stored.paths)
        self._next_number = _numbers(stored.paths[-1])[0] + 1 if stored.paths else 0
        self._segment: SegmentWriter | None = None
        self._pending: list[Rows] = []
        self._transitions_before_pending = 0
        self._unsynced: set[Path] = set()
        self._syncer = BackgroundWriter()
        self._has_deleted, self._needs_manifest = False, stored.lacks_manifest or not stored.paths
        # A launch that was killed before its first file may have left an entry.
        self._intervals = {at: each for at, each in stored.step_intervals.items() if at < self._next_number}
        if step_interval is not None:
            self._intervals[self._next_number], self._needs_manifest = float(step_interval), True
        if stored.paths and not stored.lacks_manifest:
            self._layout = stored.layout()  # The first launch's bounds stay in the manifest.

    def add(self, rows: Rows, transitions_before: int) -> None:
        if not self._pending:
            self._transitions_before_pending = transitions_before
        self._pending.append(rows)

    def flush(self) -> None:
        """The rows then outlast a kill, and a moment later a power cut. On an error they stay pending."""
        if self._pending:
            if self._segment is None:
                self._segment = self._start_segment()
            self._segment.append(join_rows(self._pending))
            self._pending.clear()
            self._unsynced.add(self._segment.path)
            if self._segment.size >= min(_SEGMENT_BYTES, self._budget / _SEGMENTS_IN_BUDGET):
                self._finish_segment()
            self._keep_to_budget()
        if not self._syncer.is_busy():
            self._sync()

    def close(self) -> None:
        try:
            self.flush()
        finally:
            self._finish_segment()
            self._sync()
            self._syncer.wait()

    def _start_segment(self) -> SegmentWriter:
        with writing(self._folder):
            self._folder.mkdir(exist_ok=True)
        if self._needs_manifest:
            manifest = json.dumps(_manifest(self._layout, self._intervals), indent=2)
            write_atomically(self._folder / "manifest.json", manifest.encode())
            self._needs_manifest = False
        path = self._folder / f"{self._next_number:08d}-{self._transitions_before_pending}.npy"
        segment = SegmentWriter(path, self._pending[0].dtype)
        self._next_number += 1
        self._unsynced.add(self._folder)
        return segment

    def _finish_segment(self) -> None:
        if self._segment:
            self._segment.close()
            self._full.append((self._segment.path, self._segment.size))
            self._segment = None

    def _keep_to_budget(self) -> None:
        used = sum(size for _, size in self._full) + (self._segment.size if self._segment else 0)
        while used > self._budget and len(self._full) > 2:  # counting on a resume needs the newest two
            path, size = self._full.popleft()
            used -= size
            if self._is_spared(path):
                continue
            with writing(path):
                path.unlink(missing_ok=True)
            if not self._has_deleted:
                self._has_deleted = True
                _logger.warning(
                    "Stored experience has reached its budget of %s, so the oldest is being deleted. Raise "
                    "TrainerConfig.experience_budget_gb to keep more.",
                    describe_bytes(int(self._budget)),
                )

    def _is_spared(self, path: Path) -> bool:
        try:
            return self._spares is not None and self._spares(read_segment_and_loss(path)[0])
        except (StorageError, ValueError):  # nobody knows what a damaged file has cost
            return True

    def _sync(self) -> None:
        paths, self._unsynced = self._unsynced, set()

        def sync_all() -> None:
            for path in paths:
                with writing(path), suppress(FileNotFoundError):
                    sync(path)

        self._syncer.start(sync_all)


def _checked(manifest: dict[str, Any]) -> dict[str, Any]:
    _ = _layout(manifest).dtype  # This raises for spaces that make no row.
    intervals = {int(first): float(each) for first, each in manifest.get(_INTERVALS, {}).items()}
    if not all(0 <= each < math.inf for each in intervals.values()):
        raise ValueError("a step interval is not a number of seconds")
    return manifest | {"spaces": dict(manifest["spaces"]), _INTERVALS: intervals}


def _layout(manifest: dict[str, Any]) -> Layout:
    return Layout(*(decode_space(manifest[name]) for name in _SPACE_NAMES))


def _manifest(layout: Layout, step_intervals: dict[int, float]) -> dict[str, Any]:
    spaces = {name: getattr(layout, name) for name in _SPACE_NAMES}
    encoded = {name: encode_space(space) for name, space in spaces.items()}
    return {"version": VERSION, "spaces": describe_spaces(**spaces), **encoded, _INTERVALS: step_intervals}


def _time_between_deadlines(segment: Rows) -> float | None:
    """Only a paced step is ever late. The ticks that one has missed are skipped before the next."""
    rows = segment[:_ROWS_THAT_SHOW_A_RATE]
    own = np.flatnonzero(rows["source"] == rows["source"][:1])
    sequence, step_time, late, missed = (
        rows[name][own] for name in ("sequence", "step_time", "lateness", "missed_ticks")
    )
    is_paced = (np.diff(sequence) == 1) & (step_time[1:] > 0) & (late[1:] > 0) & (late[:-1] > 0)
    gaps = (step_time[1:] - np.diff(late))[is_paced] / (1 + missed[:-1][is_paced])
    return float(f"{gap:.5g}") if len(gaps) and 0 < (gap := np.median(gaps)) < math.inf else None


def _numbers(path: Path) -> tuple[int, int]:
    number, transitions_before = path.stem.split("-")
    return int(number), int(transitions_before)
