"""Writing files so that a kill or a full disk leaves the old content or the new, never a part."""

import contextlib
import errno
import os
from collections.abc import Iterator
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
    """For files that other libraries read, which raise all kinds of errors for a damaged one."""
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
