"""Pausing and resuming from the terminal."""

import contextlib
import os
import select

_STDIN = 0


def is_at_terminal() -> bool:
    """False in the background too, where reading the terminal would freeze this process."""
    with contextlib.suppress(OSError):
        return os.tcgetpgrp(_STDIN) == os.getpgrp()
    return False


def wants_pause(is_paused: bool) -> bool:
    """Reads the lines typed so far. Any line pauses, but only `r` resumes: a stray key must not move a robot.

    Whole lines need no change of the terminal's mode, which a kill would leave behind.
    """
    with contextlib.suppress(OSError):
        if is_at_terminal() and select.select([_STDIN], [], [], 0)[0]:
            for line in os.read(_STDIN, 4096).splitlines():
                is_paused = line.strip().lower() != b"r"
    return is_paused
