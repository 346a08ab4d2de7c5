"""The folder in which a command was typed. A conf or an env may since have changed the current one."""

import os
from pathlib import Path


class Command:
    folder: str | None = None  # None under the plain API, where the process is the user's


def from_start(path: str | os.PathLike[str]) -> Path:
    """A path as the user meant it."""
    return Path(Command.folder or os.getcwd(), os.path.expanduser(path))
