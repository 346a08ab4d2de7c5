"""A loaded conf as a value: it can be applied again, sent to another process and kept with a run."""

import copy
import dataclasses
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from alf_async.config.loader import LOADER
from alf_async.config.texts import ConfTexts, decode, find
from alf_async.core.errors import ConfError, StorageError
from alf_async.core.folders import read_within
from alf_async.core.versioned_json import read_versioned_json

VERSION = 1
_MANIFEST = "manifest.json"
_OVERRIDES = "overrides.txt"


def load_conf(file_or_name: str | os.PathLike[str], overrides: Iterable[str] = ()) -> "Conf":
    """Replace all bindings with those of a conf file or shipped conf, and of overrides in gin syntax."""
    path = find(os.fspath(file_or_name), Path.cwd())
    overrides = (overrides,) if isinstance(overrides, str) else tuple(overrides)
    kept = ConfTexts()
    LOADER.load(path, overrides, kept)
    return Conf(path, overrides, copy.deepcopy(kept))


@dataclasses.dataclass(frozen=True)
class Conf:
    """The text of a conf and of all that it includes, as it was when loaded, and the overrides."""

    path: str
    overrides: tuple[str, ...]
    kept: ConfTexts = dataclasses.field(repr=False, hash=False)

    @property
    def name(self) -> str:
        return Path(self.path).stem

    def apply(self) -> None:
        """Replace all bindings with this conf's, whatever has happened to its files since."""
        LOADER.load(self.path, self.overrides, copy.deepcopy(self.kept))

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Write readable copies to the next `folder/conf_NNN`, unless the newest has them. Return that."""
        folder = Path(folder)
        staging = folder / f".conf_{uuid.uuid4().hex}"
        try:
            saved = _saved_in(folder)
            newest = max(saved, default=0)
            if saved and self._is_saved_in(saved[newest]):
                return saved[newest]
            staging.mkdir(parents=True)
            for name, text in self._files().items():
                _write(staging / name, text)
            return staging.rename(folder / f"conf_{newest + 1:03d}")
        except OSError as error:
            raise StorageError(f"Cannot save the conf in {folder}: {error.strerror}.") from error
        finally:
            shutil.rmtree(staging, ignore_errors=True)

    @classmethod
    def load_saved(cls, folder: str | os.PathLike[str]) -> "Conf":
        """Return the conf last saved in `folder`. It is not applied."""
        saved = _saved_in(Path(folder))
        if not saved:
            raise ConfError(f"{folder} holds no saved conf. Name the folder of a run.")
        return _read(saved[max(saved)])

    def _is_saved_in(self, folder: Path) -> bool:
        try:
            return _read(folder) == self
        except ConfError:
            return False

    def _files(self) -> dict[str, str]:
        files = {_OVERRIDES: "".join(f"{override}\n" for override in self.overrides), _MANIFEST: ""}
        copies = {}
        for path, text in self.kept.texts.items():
            name = Path(path).name
            while name.lower() in map(str.lower, files):
                name = f"{len(files)}_{name}"
            copies[path], files[name] = name, text
        manifest = {
            "version": VERSION,
            "path": self.path,
            "overrides": self.overrides,
            "copies": copies,
            "includes": self.kept.includes,
            "modules": self.kept.modules,
        }
        return files | {_MANIFEST: json.dumps(manifest, indent=2) + "\n"}


def has_saved_conf(folder: Path) -> bool:
    return bool(_saved_in(folder))


def _saved_in(folder: Path) -> dict[int, Path]:
    numbered = ((re.fullmatch(r"conf_(\d+)", path.name), path) for path in folder.glob("conf_*"))
    return {int(found[1]): path for found, path in numbered if found}


def _write(path: Path, text: str) -> None:
    with path.open("wb") as file:
        file.write(text.encode(errors="backslashreplace"))
        file.flush()
        os.fsync(file.fileno())


def _read(folder: Path) -> Conf:
    def parse(manifest: dict[str, Any]) -> Conf:
        copies, includes, modules = (manifest[name] for name in ("copies", "includes", "modules"))
        texts = {path: decode(read_within(folder.parent, folder / name)) for path, name in copies.items()}
        included = [path for paths in includes.values() for path in paths.values()]
        if uncopied := {manifest["path"], *included, *modules.values()} - texts.keys():
            raise LookupError(f"it has no copy of {uncopied.pop()}")
        kept = ConfTexts(texts, includes, modules, is_of_a_run=True)
        return Conf(manifest["path"], tuple(manifest["overrides"]), kept)

    fix = f"Restore {folder}, or name the conf's file."
    return read_versioned_json(folder.parent, folder / _MANIFEST, VERSION, parse, fix)
