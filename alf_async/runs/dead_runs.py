"""Corrects the summary.json of a run whose trainer has died.

It also runs as a script beside each trainer, and therefore imports only from the standard library.
"""

import contextlib
import fcntl
import json
import os
import subprocess
import sys
from pathlib import Path

LIVE_STATES = ("running", "paused")
CAUSE = "The trainer ended without a last word: it was killed, it crashed, or the machine went down."
_PLAIN_FILE = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK  # the folder may be somebody else's


def mark_if_dead(root_dir: Path, wait: bool = False) -> None:
    """Does nothing while the folder's lock is held, unless it is to `wait` for that."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError), contextlib.ExitStack() as held:
        held.callback(os.close, folder := os.open(root_dir, os.O_RDONLY))
        fcntl.flock(folder, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        held.callback(os.close, file := os.open(root_dir / "summary.json", _PLAIN_FILE))
        summary = json.loads(os.read(file, os.fstat(file).st_size))
        if summary["status"] in LIVE_STATES:
            (partial := root_dir / "summary.json.partial").unlink(missing_ok=True)
            partial.write_text(json.dumps(summary | {"status": "dead", "cause": CAUSE}, indent=2) + "\n")
            partial.replace(root_dir / "summary.json")


def watch_for_death(root_dir: Path) -> None:
    """Leaves a small process that sleeps until the lock is free. It is neither our child nor in our group."""
    command = ["/bin/sh", "-c", '"$@" >/dev/null 2>&1 &', "sh", sys.executable, "-I", "-S", __file__]
    subprocess.run(command, cwd=root_dir, stdin=subprocess.DEVNULL, start_new_session=True, check=False)


if __name__ == "__main__":
    mark_if_dead(Path(), wait=True)
