"""Locks on folders and files, which keep two commands off one run or plant. A kill releases them."""

import contextlib
import fcntl
import os
import time
from pathlib import Path

from alf_async.core.errors import ConfError

ENV_LOCK = ".env_lock"  # in a run's folder: the process that has the env open holds it
PLAYER_LOCK = "checkpoints"  # likewise: a player holds it too, which tells it from a trainer
PATIENCE_SECONDS = 0.5  # whoever only looks at a lock holds it for a moment


def take_lock(path: Path, patience: float = 0.0) -> int | None:
    """Returns a descriptor that holds the lock until it is closed, or None if another has it."""
    descriptor, give_up_at = os.open(path, os.O_RDONLY | os.O_NONBLOCK), time.monotonic() + patience
    while True:
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return descriptor
        if time.monotonic() >= give_up_at:
            os.close(descriptor)
            return None
        time.sleep(0.01)


def is_locked(path: Path) -> bool:
    try:
        descriptor = take_lock(path)
    except OSError:  # it is not there, or whoever uses it next will say what is wrong with it
        return False
    if descriptor is not None:
        os.close(descriptor)
    return descriptor is None


def sweep_of(run_dir: Path) -> Path | None:
    """Returns the folder of the sweep that the run belongs to, if any."""
    above = run_dir.resolve().parent
    return above if os.path.exists(above / "sweep.json") else None


def take_folder(folder: Path, purpose: str, patience: float = PATIENCE_SECONDS) -> int | None:
    """Locks a folder to write to, as `take_lock` does, and makes it if need be."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if not os.access(folder, os.W_OK):
            raise PermissionError(0, "it is not writable")
        return take_lock(folder, patience)
    except OSError as error:
        reason = "it is a file" if os.path.isfile(folder) else error.strerror
        raise ConfError(f"Cannot use {folder} {purpose}: {reason}. Choose another folder.") from None
