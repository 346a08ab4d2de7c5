"""The file through which whatever drives a plant shows its newest rows to the watch command."""

import contextlib
import fcntl
import io
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from alf_async.core.layout import Rows
from alf_async.runs.files import write_atomically
from alf_async.runs.folder import is_locked

LIVE_FILE, _WATCH_LOCK = ".live", ".watch_lock"


class Live(NamedTuple):
    facts: dict[str, Any]
    rows: Rows  # the newest of each env that is shown


def write_live(root_dir: Path, live: Live) -> None:
    np.lib.format.write_array(file := io.BytesIO(), live.rows, (3, 0))
    write_atomically(
        root_dir / LIVE_FILE, f"{json.dumps(live.facts)}\n".encode() + file.getvalue(), durable=False
    )


def read_live(root_dir: Path) -> Live | None:
    try:
        with (root_dir / LIVE_FILE).open("rb") as file:
            return Live(json.loads(file.readline()), np.load(io.BytesIO(file.read()), max_header_size=10**7))
    except (OSError, ValueError, EOFError):
        return None


def modified(path: Path) -> float:
    with contextlib.suppress(OSError):
        return path.stat().st_mtime
    return 0


def is_last_word(root_dir: Path) -> bool:
    """Whether the file is newer than summary.json, as after a player."""
    return modified(root_dir / LIVE_FILE) >= modified(root_dir / "summary.json")


def is_watched(root_dir: Path) -> bool:
    """A run that nobody watches does not wear the disk with the file."""
    return is_locked(root_dir / _WATCH_LOCK)


@contextlib.contextmanager
def watching(root_dir: Path) -> Iterator[None]:
    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError):  # A folder that cannot be written is shown by its other files.
            held.callback(os.close, lock := os.open(root_dir / _WATCH_LOCK, os.O_RDONLY | os.O_CREAT, 0o644))
            fcntl.flock(lock, fcntl.LOCK_SH)
        yield
