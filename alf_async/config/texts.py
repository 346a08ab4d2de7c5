"""Finds conf files, decodes them however they were saved, and keeps what was read."""

import dataclasses
import os
import re
from pathlib import Path

import charset_normalizer

from alf_async.config.errors import MOST_FILE_BYTES, TooLarge
from alf_async.core.errors import ConfError
from alf_async.core.validation import nearest

SUFFIXES = (".gin", ".py")
_PACKAGE = Path(__file__).resolve().parents[1]
# The last takes any bytes, so a comment in another encoding does no harm.
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252", "latin_1"]


@dataclasses.dataclass
class ConfTexts:
    """Everything that loading a conf took from the disk. What is in here is never looked up again.

    `texts` has each file's text by its absolute path. `includes` has, for each file, the path that each of
    its includes led to, by the name as it was written. `modules` has the path of each imported module that
    made bindings, by its name. `is_of_a_run` says that these are the copies that a run has saved.
    """

    texts: dict[str, str] = dataclasses.field(default_factory=dict)
    includes: dict[str, dict[str, str]] = dataclasses.field(default_factory=dict)
    modules: dict[str, str] = dataclasses.field(default_factory=dict)
    is_of_a_run: bool = dataclasses.field(default=False, compare=False)

    def text(self, path: str) -> str:
        if path not in self.texts:
            try:
                if os.path.getsize(path) > MOST_FILE_BYTES:
                    raise TooLarge(f"{path} is over {MOST_FILE_BYTES:,} bytes. Load its data from a file.")
                self.texts[path] = decode(Path(path).read_bytes())
            except OSError as error:
                raise ConfError(f"Cannot read {path}: {error.strerror}.") from None
            except UnicodeError:
                raise ConfError(f"{path} is not a text file. Save the conf as UTF-8 text.") from None
        return self.texts[path]

    def included_path(self, written: str, including: str) -> str:
        paths = self.includes.setdefault(including, {})
        if written not in paths:
            if self.is_of_a_run and not including.lower().endswith(".py"):
                raise ConfError(
                    f"The run has no copy of {written!r}, and nothing outside its folder is read."
                )
            paths[written] = find(written, Path(including).parent)
        return paths[written]


def find(file_or_name: str, folder: Path) -> str:
    """Returns the absolute path of a file as seen from `folder`, or else of the shipped conf of that name."""
    path = folder / os.path.expanduser(file_or_name)
    shipped = shipped_confs()
    if os.path.isfile(path):
        return os.path.realpath(path)
    if file_or_name in shipped:
        return str(shipped[file_or_name])
    names = sorted({conf.stem for conf in shipped.values()})
    listing = f" The shipped confs are: {', '.join(names)}." if names else ""
    if os.path.isdir(path):
        inside = ", ".join(_confs_in(path))
        raise ConfError(f"{path} is a folder. Name a .gin or .py file{f': {inside}' if inside else ''}.")
    fix = nearest(path.name, _confs_in(path.parent)) or nearest(path.stem, names)
    raise ConfError(f"There is no conf {file_or_name!r} (looked for a readable file {path}).{fix}{listing}")


def shipped_confs() -> dict[str, Path]:
    """Returns the confs that come with the package, by file name and by stem. A stem prefers a .gin file."""
    in_wheel = _PACKAGE / "conf"
    folder = in_wheel if in_wheel.is_dir() else _PACKAGE.parent / "conf"
    paths = [folder / name for name in reversed(_confs_in(folder))]
    return {name: path for path in paths for name in (path.name, path.stem)}


def decode(data: bytes) -> str:
    """Returns the text of a conf, with `\\n` line ends. Raises UnicodeError for what is not text."""
    # The library's statistics misread short texts in UTF-8, so it is given no sample to judge. It then goes
    # by the byte-order mark, and without one takes UTF-8 wherever that is valid.
    found = charset_normalizer.from_bytes(
        data, cp_isolation=_ENCODINGS, steps=1, chunk_size=0, preemptive_behaviour=False
    ).best()
    if found is None or re.search(r"[\x00-\x08]", text := str(found)):
        raise UnicodeError("it is not text")
    # Joined files have a byte-order mark on later lines too, and DOS tools end a file with Ctrl-Z.
    return re.sub(r"(?m)^\ufeff+|\x1a+\Z", "", re.sub(r"\r*\n|\r", "\n", text))


def _confs_in(folder: Path) -> list[str]:
    try:
        return sorted(name for name in os.listdir(folder) if name.endswith(SUFFIXES) and name[0] not in "_.")
    except OSError:
        return []
