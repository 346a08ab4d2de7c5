"""Reads from a folder that may be somebody else's."""

import os
from pathlib import Path


def read_within(folder: Path, path: Path) -> bytes:
    """Raises OSError if a `..` or a link leads out of `folder`, or to something that is no plain file."""
    real = Path(os.path.realpath(path))
    if not real.is_relative_to(os.path.realpath(folder)) or (real.exists() and not real.is_file()):
        raise PermissionError(f"{path} is not a file within {folder}")
    return real.read_bytes()
