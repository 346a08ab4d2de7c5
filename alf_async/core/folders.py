"""Where a command's paths start, and which folders are safe to read from or to load code from."""

import contextlib
import grp
import os
import pwd
import stat
from pathlib import Path

from alf_async.core.errors import ConfError


class StartFolder:
    """The working directory in which a command was started, which an env may later change."""

    path: str | None = None  # None under the plain API, where the process is the user's


def from_start(path: str | os.PathLike[str]) -> Path:
    """Expands `~`, and takes a relative path from the folder in which the command was started."""
    return Path(StartFolder.path or os.getcwd(), os.path.expanduser(path))


# Reading a run's folder, which may come from someone else


def read_within(folder: Path, path: Path) -> bytes:
    """Reads a file. Raises OSError if a `..` or a link leads out of `folder`, or to no plain file."""
    real = Path(os.path.realpath(path))
    if not real.is_relative_to(os.path.realpath(folder)) or (real.exists() and not real.is_file()):
        raise PermissionError(f"{path} is not a file within {folder}")
    return real.read_bytes()


def refuse_links_out(folder: Path, *patterns: str) -> None:
    """Raises ConfError if a path that matches, or an entry directly in it, leads out of `folder`."""
    for found in (path for pattern in patterns for path in folder.glob(pattern)):
        for path in [found, *found.glob("*")]:
            if not Path(os.path.realpath(path)).is_relative_to(os.path.realpath(folder)):
                raise ConfError(
                    f"{path} is a link that leads out of the run's folder, and is not followed. If you "
                    f"trust it, use a copy made with `cp -rL`."
                )


# Folders for compiled code


def cache_folder(name: str) -> Path:
    """Returns a folder in the user's own cache. It is never in a run's folder, which others may have made."""
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "alf_async" / name


def private_folder(path: Path) -> Path:
    """Makes a folder and returns its real path. Raises OSError if another user could put a file there."""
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
