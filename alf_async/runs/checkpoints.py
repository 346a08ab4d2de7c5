"""Checkpoints are `torch.save` files that end in a checksum, since torch silently loads damaged tensors.

torch is imported only when one is read or written, so that the report and the exports of experience, which
seldom need one, start quickly.
"""

import hashlib
import io
import itertools
import json
import logging
import pickle
from pathlib import Path
from typing import Any

from alf_async.core.agents import SpacesByAgent, agent_names
from alf_async.core.errors import ConfError, StorageError
from alf_async.core.spaces import Space, decode_space, encode_space
from alf_async.core.versioned_json import require_known_version
from alf_async.runs.files import BackgroundWriter, write_atomically, writing

VERSION = 2  # the first had no `limits`, and its policies all gave whole actions
BEST = "best.pt"
_DIGEST_LENGTH = 64  # SHA-256 in hexadecimal

_logger = logging.getLogger("alf_async")


def encode(state: dict[str, Any]) -> bytes:
    import torch

    buffer = io.BytesIO()
    torch.save({"version": VERSION, **state}, buffer)
    # The file is a zip archive, whose last field is the length of a comment. The checksum is that comment.
    body = buffer.getvalue()[:-2] + _DIGEST_LENGTH.to_bytes(2, "little")
    return body + hashlib.sha256(body).hexdigest().encode()


def read_checkpoint(path: Path) -> dict[str, Any]:
    """Raises StorageError if the file is damaged. Tensors come back on the CPU."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise StorageError(f"{path} cannot be read: {error.strerror}") from None
    if hashlib.sha256(memoryview(data)[:-_DIGEST_LENGTH]).hexdigest().encode() != data[-_DIGEST_LENGTH:]:
        raise StorageError(f"{path} is damaged: its checksum does not match")
    try:
        state = _load(data)
    except pickle.UnpicklingError:
        raise ConfError(f"{path} holds more than tensors and plain values, so it is not opened.") from None
    require_known_version(path, state["version"], VERSION)
    return state


def _load(data: bytes) -> dict[str, Any]:
    import torch

    state: dict[str, Any] = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    return state


def encode_spaces(observation_space: Space, action_space: Space) -> dict[str, str]:
    """Returns the entry of a checkpoint from which a policy can be built without opening its env."""
    return {"spaces_json": json.dumps([encode_space(observation_space), encode_space(action_space)])}


def decode_spaces(checkpoint: dict[str, Any]) -> list[Space]:
    """Returns the observation space and the action space."""
    seen, acts = (decode_space(each) for each in json.loads(checkpoint["spaces_json"]))
    return [seen, SpacesByAgent(list(acts.items())) if agent_names(seen) else acts]  # type: ignore[attr-defined]


class Checkpoints:
    """The folder of a run's newest checkpoints, named by env step, its best one, and those asked for."""

    def __init__(self, root_dir: Path, keep: int = 1) -> None:
        self.folder = root_dir / "checkpoints"
        self._keep = keep
        self._damaged: list[Path] = []
        self._loadable = False
        self._interim: Path | None = None
        self._writer = BackgroundWriter()

    def paths(self, kind: str = "step") -> dict[int, Path]:
        """Returns the files by env step, oldest first."""
        numbered = [path for path in self.folder.glob(f"{kind}-*.pt") if path.stem[5:].isdigit()]
        return dict(sorted((int(path.stem[5:]), path) for path in numbered))

    def read_newest(self) -> dict[str, Any] | None:
        """Returns the newest that is whole, or None in a new run. It changes nothing on the disk."""
        for path in [*reversed(self.paths().values()), *self.folder.glob(BEST)]:
            try:
                return read_checkpoint(path)
            except StorageError as error:
                _logger.warning("%s. Falling back to the checkpoint before it.", error)
                self._damaged.append(path)
        if self._damaged:
            raise ConfError(
                f"Every checkpoint in {self.folder} is damaged. Restore one from a backup, or move that "
                "folder away to train a new policy on the stored experience."
            )
        return None

    def read_chosen(self, choice: str | None) -> dict[str, Any]:
        """`choice` is what a user typed: an env step, "best", or nothing for the newest."""
        if choice is None and (newest := self.read_newest()):
            return newest
        try:
            return read_checkpoint(self.chosen(choice))
        except StorageError as error:
            raise ConfError(f"{error}. Choose another from: {', '.join(self._by_name())}.") from None

    def _by_name(self) -> dict[str, Path]:
        numbered = self.paths() | self.paths("kept")
        best = {"best": self.folder / BEST} if (self.folder / BEST).exists() else {}
        return {str(step): numbered[step] for step in sorted(numbered)} | best

    def chosen(self, choice: str | None) -> Path:
        paths = self._by_name()
        if choice is None or not paths:
            raise ConfError(f"There is no checkpoint in {self.folder}. Name the folder of a trained run.")
        digits = choice.replace(",", "")  # as the log writes it, or with zeros as in a file's name
        name = str(int(digits)) if digits.isdecimal() else choice
        if name not in paths:
            raise ConfError(f"{self.folder} has no checkpoint {choice!r}. Choose from: {', '.join(paths)}.")
        return paths[name]

    def is_busy(self) -> bool:
        return self._writer.is_busy()

    def save(self, state: dict[str, Any], env_steps: int, is_best: bool, is_interim: bool = False) -> Path:
        """Copies `state` now, and writes it in the background. `wait` returns once it is written.

        An interim one pushes no other out, and gives way to the next.
        """
        data, path = encode(state), self.folder / f"step-{env_steps:012d}.pt"
        if not self._loadable:
            _require_loadable(data)
            self._loadable = True
        self._writer.start(lambda: self._write(data, path, is_best, is_interim))
        return path

    def keep(self, saved: Path) -> Path:
        """Copies the checkpoint that `save` is writing to a file that nothing deletes or replaces."""
        self.wait()
        # During a pause, learning goes on at one env step.
        names = (f"kept-{saved.stem[5:]}{f'-{count}' * (count > 1)}.pt" for count in itertools.count(1))
        path = next(path for name in names if not (path := self.folder / name).exists())
        write_atomically(path, saved.read_bytes())
        return path

    def replace_newest(self, state: dict[str, Any]) -> None:
        """No run may be using the folder meanwhile."""
        write_atomically(list(self.paths().values())[-1], encode(state))

    def wait(self) -> None:
        self._writer.wait()

    def _write(self, data: bytes, path: Path, is_best: bool, is_interim: bool) -> None:
        with writing(self.folder):
            self.folder.mkdir(exist_ok=True)
            while self._damaged:  # kept for inspection, but out of the rotation
                damaged = self._damaged.pop()
                damaged.replace(damaged.with_suffix(".damaged"))
            is_new = path == self._interim or not path.exists()
            write_atomically(path, data)
            if self._interim not in (None, path):
                self._interim.unlink(missing_ok=True)
            self._interim = path if is_interim and is_new else None
            if is_best:
                write_atomically(self.folder / BEST, data)
            for old in list(self.paths().values())[: -self._keep - bool(self._interim)]:
                old.unlink()


def _require_loadable(data: bytes) -> None:
    """torch saves anything, and would refuse it only on the day of the resume."""
    try:
        _load(data)
    except pickle.UnpicklingError as error:
        culprit = next((line.strip() for line in str(error).splitlines() if "Unsupported" in line), "")
        raise ConfError(
            "The algorithm's state_dict and optimizers may hold only tensors and plain Python values, or its "
            f"checkpoints would not load. {culprit[:200]}"
        ) from None
