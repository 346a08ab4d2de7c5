"""Requests to a live run, as files in its folder. So only someone who may write there can make one.

Whoever asks holds a lock on the file. One without it was left by somebody who has gone, and is never obeyed.
"""

import contextlib
import json
import os
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from alf_async.core.shell import shell_line
from alf_async.runs.folder import is_locked, take_lock

WORDS = ("status", "pause", "resume", "checkpoint", "rollback", "stop", "success", "failure", "unmark")
_PREFIX = ".request-"
_READING_SECONDS = 2


class Reply(NamedTuple):
    is_done: bool
    text: str


class Asking(NamedTuple):
    """A request as it was heard, from a file or from the keyboard."""

    word: str
    argument: str
    answer: Callable[[bool, str], None]
    time: float  # by the monotonic clock


class Request(NamedTuple):
    path: Path

    @property
    def word(self) -> str:
        return self.path.suffix[1:]

    @property
    def argument(self) -> str:
        """It is empty once whoever asked has gone."""
        with contextlib.suppress(OSError):
            return self.path.read_text()
        return ""

    def answer(self, is_done: bool, text: str) -> None:
        with contextlib.suppress(OSError):  # whoever asked says that no answer came
            _publish(self.path.with_suffix(".answer"), json.dumps([is_done, text]))

    def read_answer(self) -> Reply | None:
        try:
            return Reply(*json.loads(self.path.with_suffix(".answer").read_bytes()))
        except (FileNotFoundError, ValueError):
            return None


@contextlib.contextmanager
def requesting(root_dir: Path, word: str, argument: str = "{}") -> Iterator[Request]:
    path = root_dir / f"{_PREFIX}{uuid.uuid4().hex}.{word}"
    with contextlib.ExitStack() as undo:
        for suffix in (".new", path.suffix, ".answer"):
            undo.callback(path.with_suffix(suffix).unlink, missing_ok=True)
        _publish(draft := path.with_suffix(".new"), argument)
        lock = take_lock(draft)
        assert lock is not None  # nobody else looks at a draft
        undo.callback(os.close, lock)
        draft.rename(path)
        yield Request(path)


def open_requests(root_dir: Path) -> list[Request]:
    """Returns them oldest first, and deletes those that nobody waits for."""
    found, names = [], []
    with contextlib.suppress(OSError):  # a command's own writes say what is wrong with its folder
        names = os.listdir(root_dir)
    for name in names:
        if name.startswith(_PREFIX) and (path := root_dir / name).suffix[1:] in WORDS:
            with contextlib.suppress(OSError):  # it has gone, or a player may not delete it
                if is_locked(path):
                    found.append((path.stat().st_mtime_ns, name))
                else:
                    path.with_suffix(".answer").unlink(missing_ok=True)
                    path.unlink()
    return [Request(root_dir / name) for _, name in sorted(found)]


class Inbox:
    """The requests in the folders that a command holds."""

    def __init__(self, folders: Sequence[Path]) -> None:
        self.folders, self._heard = folders, set[Request]()

    def _open(self) -> list[Request]:
        return [request for folder in self.folders for request in open_requests(folder)]

    def take_new(self) -> list[Request]:
        requests = self._open()
        heard, self._heard = self._heard, set(requests)
        return [request for request in requests if request not in heard]

    def answer_the_rest(self, is_orderly: bool, ending: str) -> None:
        """A command that leaves no summary.json tells here how it ended."""
        for request in self._open():
            request.answer(request.word == "status" or (request.word == "stop" and is_orderly), ending)


def wait_for_readers(root_dir: Path) -> None:
    """Before a folder is deleted, whoever has asked for something gets to read how its run ended."""
    give_up_at = time.monotonic() + _READING_SECONDS
    while open_requests(root_dir) and time.monotonic() < give_up_at:
        time.sleep(0.02)


def command_for(root_dir: Path, word: str) -> str:
    return shell_line("python", "-m", "alf_async.control", "--root_dir", root_dir, word)


def _publish(path: Path, text: str) -> None:
    """The other side may be another user."""
    with path.open("x") as file:
        os.fchmod(file.fileno(), 0o644)
        file.write(text)
