"""Reads from a folder that may be somebody else's."""

import os
from pathlib import Path

from alf_async.core.errors import ConfError


def read_within(folder: Path, path: Path) -> bytes:
    """Raises OSError if a `..` or a link leads out of `folder`, or to something that is no plain file."""
    real = Path(os.path.realpath(path))
    if not real.is_relative_to(os.path.realpath(folder)) or (real.exists() and not real.is_file()):
        raise PermissionError(f"{path} is not a file within {folder}")
    return real.read_bytes()


def refuse_links_out(folder: Path, *patterns: str) -> None:
    """Among the paths that match, and those within them."""
    for found in (path for pattern in patterns for path in folder.glob(pattern)):
        for path in [found, *found.glob("*")]:
            if not Path(os.path.realpath(path)).is_relative_to(os.path.realpath(folder)):
                raise ConfError(
                    f"{path} is a link that leads out of the run's folder, and is not followed. If you "
                    f"trust it, use a copy made with `cp -rL`."
                )
