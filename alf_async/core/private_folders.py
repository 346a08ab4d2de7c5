"""Folders for machine code. Whoever can write to one can run their own code as this user."""

import contextlib
import grp
import os
import pwd
import stat
from pathlib import Path


def cache_folder(name: str) -> Path:
    """The user's own, and never a run's folder."""
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "alf_async" / name


def private_folder(path: Path) -> Path:
    """Makes it, and returns it without links. Raises OSError if another user could put a file there."""
    real = Path(os.path.realpath(path))
    for folder in [*reversed(real.parents), real]:
        if not folder.exists():
            folder.mkdir(mode=0o700, exist_ok=True)
        facts, is_above = folder.lstat(), folder != real
        if facts.st_uid not in (os.geteuid(), *[0] * is_above) or not stat.S_ISDIR(facts.st_mode):
            raise PermissionError(f"{folder} is not a folder of yours")
        # In a sticky folder such as /tmp, others cannot replace what is ours.
        if _lets_others_write(facts) and not (is_above and facts.st_mode & stat.S_ISVTX):
            raise PermissionError(f"other users can write to {folder}")
    real.chmod(0o700)  # so that the modes of what a compiler makes within do not matter
    return real


def _lets_others_write(facts: os.stat_result) -> bool:
    if facts.st_mode & stat.S_IWOTH:
        return True
    with contextlib.suppress(KeyError):  # many systems give each user a group, and folders that it may write
        group, user = grp.getgrgid(facts.st_gid), pwd.getpwuid(os.geteuid())
        if (group.gr_gid, group.gr_name) == (user.pw_gid, user.pw_name) and {*group.gr_mem} <= {user.pw_name}:
            return False
    return bool(facts.st_mode & stat.S_IWGRP)
