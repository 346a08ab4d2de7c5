"""Writes files so that they outlast a kill, and turns the errors of files into clear messages."""

import contextlib
import errno
import os
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from alf_async.core.errors import AlfError, ConfError, StorageError

PARTIAL_SUFFIX = ".partial"


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns an OSError into a message that names the file and the fix."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise StorageError(
                f"The disk is full, so {path} cannot be written. What was stored so far is whole. Free some "
                "space, then run the same command to resume."
            ) from None
        raise StorageError(f"Cannot write {path}: {error.strerror or error}.") from None


@contextlib.contextmanager
def reading_foreign(what: str, advice: str = "") -> Iterator[None]:
    """Gives one error for a damaged file, for which other libraries raise errors of all kinds."""
    try:
        yield
    except AlfError:
        raise
    except Exception as error:
        raise ConfError(f"{what} cannot be read ({type(error).__name__}: {error}).{advice}") from None


def write_atomically(path: Path, data: bytes, durable: bool = True) -> None:
    """A `durable` file also outlasts a power cut, which means waiting for the disk."""
    partial = path.with_name(path.name + PARTIAL_SUFFIX)
    with writing(path):
        try:
            with partial.open("wb") as file:
                file.write(data)
                file.flush()
                if durable:
                    os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
        if durable:
            sync(path.parent)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class BackgroundWriter:
    """Runs one job at a time. A job's error is raised by the next call."""

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(1, "alf_async writer")
        self._job: Future[None] | None = None

    def is_busy(self) -> bool:
        if self._job and self._job.done():
            self.wait()
        return self._job is not None

    def start(self, job: Callable[[], None]) -> None:
        self.wait()
        self._job = self._executor.submit(job)

    def wait(self) -> None:
        job, self._job = self._job, None
        if job:
            job.result()


def require_writable(path: Path) -> None:
    """Checks a file before the work for it is done. Its folders need not exist yet, and none is made."""
    if os.path.isdir(path):
        raise ConfError(f"Cannot write {path}: it is a folder. Name a file.")
    if os.path.exists(path) and not os.access(path, os.W_OK):
        raise ConfError(f"Cannot write {path}: it is not writable. Choose another file.")
    folder = next(parent for parent in path.absolute().parents if os.path.exists(parent))
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise ConfError(f"Cannot write {path}: {folder} is no folder that you may write to. Choose another.")
