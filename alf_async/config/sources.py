"""Finds conf files, decodes them however they were saved, and keeps what was read."""

import codecs
import contextlib
import dataclasses
import os
import re
from pathlib import Path

from alf_async.core.errors import ConfError
from alf_async.core.validation import nearest

SUFFIXES = (".gin", ".py")
_PACKAGE = Path(__file__).resolve().parents[1]
# UTF-32 comes first, because its little-endian mark starts with that of UTF-16.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


@dataclasses.dataclass
class Sources:
    """Everything that loading a conf took from the disk. What is in here is never looked up again."""

    texts: dict[str, str] = dataclasses.field(default_factory=dict)  # by absolute path
    includes: dict[str, dict[str, str]] = dataclasses.field(default_factory=dict)  # file, as written, path
    modules: dict[str, str] = dataclasses.field(default_factory=dict)  # imports that bind: name, path

    def text(self, path: str) -> str:
        if path not in self.texts:
            try:
                self.texts[path] = decode(Path(path).read_bytes())
            except OSError as error:
                raise ConfError(f"Cannot read {path}: {error.strerror}.") from None
            except UnicodeError:
                raise ConfError(f"{path} is not a text file. Save the conf as UTF-8 text.") from None
        return self.texts[path]

    def included_path(self, written: str, including: str) -> str:
        paths = self.includes.setdefault(including, {})
        if written not in paths:
            paths[written] = find(written, Path(including).parent)
        return paths[written]


def find(file_or_name: str, folder: Path) -> str:
    """The absolute path of a file as seen from `folder`, or else of the shipped conf of that name."""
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
    if not file_or_name.isprintable():
        raise ConfError(f"The path {file_or_name!r} has a control character. Write / between folders.")
    try:
        path.stat()
    except PermissionError as error:
        raise ConfError(f"Cannot read {path}: {error.strerror}.") from None
    except OSError:
        fix = nearest(path.name, _confs_in(path.parent)) or nearest(path.stem, names)
        raise ConfError(f"There is no conf {file_or_name!r} (looked for {path}).{fix}{listing}") from None
    raise ConfError(f"{path} is not a regular file. Save the conf as a .gin or .py file.")


def shipped_confs() -> dict[str, Path]:
    """The confs that come with the package, by file name and by stem. A stem prefers the .gin file."""
    in_wheel = _PACKAGE / "conf"
    folder = in_wheel if in_wheel.is_dir() else _PACKAGE.parent / "conf"
    paths = [folder / name for name in reversed(_confs_in(folder))]
    return {name: path for path in paths for name in (path.name, path.stem)}


def decode(data: bytes) -> str:
    """The text of a conf, with `\\n` line ends. Raises UnicodeError for what is not text."""
    if encoding := _wide_encoding(data):
        text = data.decode(encoding)
    else:
        # Line by line, since a UTF-8 file can gain a comment from an editor that writes something else.
        fallback = _declared_encoding(data) or "cp1252"
        text = "".join(_decode_line(line, fallback) for line in data.splitlines(keepends=True))
    text = re.sub(r"\r*\n|\r", "\n", text).rstrip("\x1a")  # DOS tools end a file with Ctrl-Z.
    if re.search(r"[\x00-\x08]", text):
        raise UnicodeError("control characters")
    return re.sub("(?m)^\ufeff+", "", text)  # Joined files have a byte-order mark on later lines too.


def _wide_encoding(data: bytes) -> str | None:
    for mark, encoding in _MARKS.items():
        if data.startswith(mark):
            return encoding
    if data.count(0) <= len(data) / 20:  # A stray zero byte is damage, not UTF-16.
        return None
    # Without a mark, the side that the zero bytes of ASCII characters are on tells the order.
    encoding = "utf-16-le" if data[1::2].count(0) > data[::2].count(0) else "utf-16-be"
    return encoding if re.search("[=#\n]", data.decode(encoding)) else None


def _declared_encoding(data: bytes) -> str | None:
    if declaration := re.match(rb"(?:.*\n)?[ \t]*#.*?coding[:=][ \t]*([-\w.]+)", data):
        with contextlib.suppress(LookupError):
            name = codecs.lookup(declaration[1].decode()).name
            return None if name.startswith("utf") else name
    return None


def _decode_line(line: bytes, fallback: str) -> str:
    try:
        return line.decode()
    except UnicodeDecodeError:
        return line.decode(fallback, errors="replace")


def _confs_in(folder: Path) -> list[str]:
    try:
        return sorted(name for name in os.listdir(folder) if name.endswith(SUFFIXES) and name[0] not in "_.")
    except OSError:
        return []
