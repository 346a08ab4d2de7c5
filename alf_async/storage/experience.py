"""A run's experience: every row that reached the trainer, in the order in which it came."""

import json
import logging
import re
import shutil
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from alf_async.core.errors import ConfError, StorageError
from alf_async.core.layout import Layout, Rows, join_rows
from alf_async.core.spaces import decode_space, describe_spaces, encode_space
from alf_async.core.transitions import NO_ROW, PredecessorFinder
from alf_async.realtime.memory import describe_bytes
from alf_async.storage.background import BackgroundWriter
from alf_async.storage.files import sync, write_atomically, writing
from alf_async.storage.segments import SegmentWriter, read_segment

VERSION = 1
_SEGMENT_NAME = re.compile(r"(\d+)-(\d+)\.npy")  # its number, and the transitions that came before it
_SPACE_NAMES = ("observation_space", "action_space")
_SEGMENT_BYTES = 64_000_000
_SEGMENTS_IN_BUDGET = 16  # at least, so that deleting one takes a small share

_logger = logging.getLogger("alf_async")


class StoredExperience:
    """Reads the experience of a run, also of one in progress, and changes nothing."""

    def __init__(self, root_dir: Path) -> None:
        self.folder = root_dir / "experience"
        self.paths = sorted(path for path in self.folder.glob("*.npy") if _SEGMENT_NAME.fullmatch(path.name))
        self.spaces: dict[str, str] | None = None  # as describe_spaces gives them
        if self.paths:
            manifest_path = self.folder / "manifest.json"
            try:
                manifest = json.loads(manifest_path.read_bytes())
                version, self.spaces = manifest["version"], manifest["spaces"]
                self._manifest = manifest
            except (OSError, ValueError, LookupError, TypeError) as error:
                raise ConfError(
                    f"{manifest_path} cannot be read ({error}). Restore it from a backup."
                ) from None
            if version > VERSION:
                raise ConfError(
                    f"{self.folder} has format {version}, from a newer alf_async. Upgrade to open it."
                )
        self._unreadable: set[Path] = set()

    def layout(self) -> Layout:
        """The stored spaces, and so the columns that every segment has."""
        try:
            return Layout(*(decode_space(self._manifest[name]) for name in _SPACE_NAMES))
        except (ValueError, LookupError, TypeError, AssertionError) as error:
            raise ConfError(
                f"The spaces in {self.folder / 'manifest.json'} cannot be read ({error!r}). "
                "Restore it from a backup."
            ) from None

    def _read(self, path: Path) -> Iterator[Rows]:
        try:
            if path not in self._unreadable:
                yield read_segment(path)
        except StorageError as error:
            self._unreadable.add(path)
            _logger.warning("%s. Going on without it.", error)

    def segments(self, newest_rows: int | None = None) -> Iterator[Rows]:
        """Oldest first. Their columns may differ if the conf changed, so read them by name."""
        paths, skip = self.paths, 0
        if newest_rows is not None:
            paths, skip = [], -newest_rows
            for path in reversed(self.paths):
                if skip >= 0:
                    break
                paths.insert(0, path)
                skip += sum(map(len, self._read(path)))
        for path in paths:
            for rows in self._read(path):
                yield rows[max(skip, 0) :]
                skip = 0

    def placed_segments(self) -> Iterator[tuple[int, Rows]]:
        """Each segment that can be read, after the number of transitions that came before it."""
        for path in self.paths:
            for rows in self._read(path):
                yield _numbers(path)[1], rows

    def count_transitions(self) -> int:
        """Of the whole run, including those that the disk budget has since deleted."""
        finder, count = PredecessorFinder(), 0
        for path in self.paths[-2:]:  # the newest one's first rows continue those of the one before
            count = _numbers(path)[1]
            count += sum(int((finder.find(rows) != NO_ROW).sum()) for rows in self._read(path))
        return count


class ExperienceWriter:
    """Appends rows to segments, and deletes the oldest segments to keep within a budget."""

    def __init__(self, stored: StoredExperience, layout: Layout, budget: int, rows_to_fit: int) -> None:
        """Refuses a disk that cannot take `rows_to_fit` rows. Writes nothing before the first `flush`."""
        self._folder, self._layout, self._budget = stored.folder, layout, budget
        self._full = deque((path, path.stat().st_size) for path in stored.paths)
        self._next_number = _numbers(stored.paths[-1])[0] + 1 if stored.paths else 0
        self._segment: SegmentWriter | None = None
        self._pending: list[Rows] = []
        self._transitions_before_pending = 0
        self._unsynced: set[Path] = set()
        self._syncer = BackgroundWriter()
        self._has_deleted = False

        needed = min(budget, rows_to_fit * layout.dtype.itemsize)
        room = shutil.disk_usage(self._folder.parent).free + sum(size for _, size in self._full)
        if needed > room:
            raise ConfError(
                f"The experience in replay needs {describe_bytes(needed)} on disk, and {self._folder.parent} "
                f"has room for {describe_bytes(room)}. Lower TrainerConfig.replay_buffer_length or "
                ".experience_budget_gb or, for a simulator, set .save_experience = False."
            )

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
            if self._segment.size >= min(_SEGMENT_BYTES, self._budget // _SEGMENTS_IN_BUDGET):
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
        if not self._full:
            spaces = {name: getattr(self._layout, name) for name in _SPACE_NAMES}
            encoded = {name: encode_space(space) for name, space in spaces.items()}
            manifest = json.dumps(
                {"version": VERSION, "spaces": describe_spaces(**spaces), **encoded}, indent=2
            )
            write_atomically(self._folder / "manifest.json", manifest.encode())
        path = self._folder / f"{self._next_number:08d}-{self._transitions_before_pending}.npy"
        segment = SegmentWriter(path, self._layout.dtype)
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
            with writing(path):
                path.unlink(missing_ok=True)
            used -= size
            if not self._has_deleted:
                self._has_deleted = True
                _logger.warning(
                    "Stored experience has reached its budget of %s, so the oldest is being deleted. Raise "
                    "TrainerConfig.experience_budget_gb to keep more.",
                    describe_bytes(self._budget),
                )

    def _sync(self) -> None:
        paths, self._unsynced = self._unsynced, set()

        def sync_all() -> None:
            for path in paths:
                with writing(path), suppress(FileNotFoundError):
                    sync(path)

        self._syncer.start(sync_all)


def _numbers(path: Path) -> tuple[int, int]:
    number, transitions_before = path.stem.split("-")
    return int(number), int(transitions_before)
