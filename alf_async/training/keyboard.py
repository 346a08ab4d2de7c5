"""What is typed at the terminal during a run."""

import contextlib
import os
import select

_STDIN = 0


def is_at_terminal() -> bool:
    """False in the background too, where reading the terminal would freeze this process."""
    with contextlib.suppress(OSError):
        return os.tcgetpgrp(_STDIN) == os.getpgrp()
    return False


def typed_lines() -> list[bytes]:
    """Whole lines need no change of the terminal's mode, which a kill would leave behind."""
    with contextlib.suppress(OSError):
        if is_at_terminal() and select.select([_STDIN], [], [], 0)[0]:
            return os.read(_STDIN, 4096).splitlines()
    return []
