"""A run's root_dir: the locks that keep two commands off it or its plant, its log and summary.json."""

import contextlib
import fcntl
import json
import logging
import os
import time
from collections.abc import Callable
from pathlib import Path, PosixPath
from typing import Any, BinaryIO

from alf_async.core.errors import ConfError
from alf_async.core.folders import from_start
from alf_async.core.shell import shell_line
from alf_async.core.versioned_json import DamagedFileError, read_versioned_json
from alf_async.runs.files import PARTIAL_SUFFIX, write_atomically, writing
from alf_async.unroll.process.output import outlets

ENV_LOCK = ".env_lock"  # in a run's folder: the process that has the env open holds it
PLAYER_LOCK = "checkpoints"  # likewise: a player holds it too, which tells it from a trainer
PATIENCE_SECONDS = 0.5  # whoever only looks at a lock holds it for a moment
_SUMMARY_VERSION = 1
_RESERVE_BYTES = 2_000_000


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


def new_root_dir(conf_name: str) -> Path:
    """Makes a dated folder under runs/ that no other run has."""
    name = f"{conf_name}-{time.strftime('%Y%m%d-%H%M%S')}"
    for attempt in range(1, 1000):
        path = from_start("runs") / (name if attempt == 1 else f"{name}-{attempt}")
        try:
            path.mkdir(parents=True)
        except FileExistsError:
            continue
        except OSError:
            break
        return path
    raise ConfError(f"Cannot make {path.absolute()}. Give a folder that you can write to as --root_dir.")


def read_summary(root_dir: Path) -> dict[str, Any]:
    """Returns nothing for one that is missing or damaged, since the run's other files can stand in for it."""
    try:
        return read_versioned_json(root_dir, root_dir / "summary.json", _SUMMARY_VERSION, dict)
    except DamagedFileError:
        return {}


class RunFolder:
    """Locks the folder, but leaves it untouched until `begin`: the run may yet be refused."""

    def __init__(self, path: Path) -> None:
        self.begun, self.env_lock = False, path.absolute() / ENV_LOCK
        if (lock := take_folder(path, "as root_dir")) is None:
            raise ConfError(f"Another trainer is running in {path}. Stop it, or choose another root_dir.")
        self._lock, self.path = lock, _following(path.absolute(), lambda: self._lock)
        self._reserve = self.path / ".reserve"
        # The lock would live on in any process that an env forks, even after this one is killed.
        os.register_at_fork(after_in_child=self._close_lock)
        self._log = _RunLog()
        outlets.append(self._log)

    def wait_for_old_envs(self, seconds: float) -> None:
        """The unroller of a killed trainer may still be stopping the plant, and must be left to finish."""
        give_up_at, said = time.monotonic() + seconds, False
        with writing(self.env_lock), self.env_lock.open("a"):  # which makes it
            while is_locked(self.env_lock):
                if time.monotonic() > give_up_at:
                    raise ConfError(
                        f"A process of the last run in {self.path} still has the env open. "
                        f"`{shell_line('fuser', self.env_lock)}` names it."
                    )
                if not said:
                    said = True
                    logging.getLogger("alf_async").info("Waiting for the last run's env to close.")
                time.sleep(0.05)

    def begin(self, reserve_bytes: int = 0) -> None:
        if self.begun:
            return
        self.begun = True
        with writing(self.path):
            self._log.open(self.path / "train.log")
            for pattern in ("", "checkpoints/", "experience/"):
                for leftover in self.path.glob(f"{pattern}*{PARTIAL_SUFFIX}"):
                    leftover.unlink()
            self._reserve.write_bytes(bytes(_RESERVE_BYTES + reserve_bytes))

    def reserve_to_come(self, reserve_bytes: int) -> int:
        """Returns the bytes that `begin` will take from the disk. A killed run has left its reserve."""
        left = self._reserve.stat().st_size if self._reserve.is_file() else 0
        return max(_RESERVE_BYTES + reserve_bytes - left, 0)

    def release_reserve(self) -> None:
        """Frees the room kept back so that a run on a full disk can write its last rows and checkpoint."""
        self._reserve.unlink(missing_ok=True)

    def write_summary(self, summary: dict[str, Any]) -> None:
        text = json.dumps({"version": _SUMMARY_VERSION, **summary}, indent=2, allow_nan=False)
        write_atomically(self.path / "summary.json", f"{text}\n".encode(), durable=False)

    def close(self) -> None:
        outlets[:] = [outlet for outlet in outlets if outlet is not self._log]
        with contextlib.suppress(OSError):
            if self._log.file:
                self.release_reserve()
                self._log.file.close()
            elif set(os.listdir(self.path)) <= {self.env_lock.name}:
                self.env_lock.unlink(missing_ok=True)
                self.path.rmdir()
        self._close_lock()

    def _close_lock(self) -> None:
        if self._lock >= 0:
            os.close(self._lock)
            self._lock = -1


def open_holding(env_lock: Path, env_factory: Callable[[], Any]) -> Any:
    """Opens an env, and shares the lock for as long as this process lives."""
    with contextlib.suppress(FileNotFoundError, PermissionError):  # on a Ray node, its resource is the lock
        fcntl.flock(os.open(env_lock, os.O_RDONLY), fcntl.LOCK_SH)
    return env_factory()


def _following(path: Path, descriptor: Callable[[], int]) -> Path:
    """Returns a path that leads to the open folder even if that is moved, as do all paths made from it."""
    root, real = str(path), os.path.realpath(path)

    class Following(PosixPath):
        def __str__(self) -> str:
            text = super().__str__()
            with contextlib.suppress(OSError):  # this is not Linux, or the run is over
                if (
                    f"{text}/".startswith(f"{root}/")
                    and (now := os.readlink(f"/proc/self/fd/{descriptor()}")) != real
                ):
                    return now + text.removeprefix(root)
            return text

        def __reduce__(self) -> tuple[Any, ...]:
            return Path, (str(self),)

    return Following(path)


class _RunLog(logging.Handler):
    """Holds the lines until it has a file."""

    def __init__(self) -> None:
        super().__init__()
        self.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        self.file: BinaryIO | None = None
        self._held = b""

    def open(self, path: Path) -> None:
        self.file = path.open("ab", buffering=0)
        self.file.write(self._held)

    def emit(self, record: logging.LogRecord) -> None:
        line = f"{self.format(record)}\n".encode(errors="backslashreplace")
        if not self.file:
            self._held += line
            return
        with contextlib.suppress(OSError):  # a full disk is reported once, by the run's other writes
            self.file.write(line)
