"""Checks a file that the user has named for a command to write, before the work for it is done."""

import os
from pathlib import Path

from alf_async.core.errors import ConfError


def require_writable(path: Path) -> None:
    """The folders on the way need not exist yet, and none is made."""
    if os.path.isdir(path):
        raise ConfError(f"Cannot write {path}: it is a folder. Name a file.")
    if os.path.exists(path) and not os.access(path, os.W_OK):
        raise ConfError(f"Cannot write {path}: it is not writable. Choose another file.")
    folder = next(parent for parent in path.absolute().parents if os.path.exists(parent))
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise ConfError(f"Cannot write {path}: {folder} is no folder that you may write to. Choose another.")
