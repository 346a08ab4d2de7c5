"""Whether this process has the terminal, and what is typed there."""

import contextlib
import os
import select
import time

from alf_async.realtime.prompts import keyboard

_STDIN, _STDERR = 0, 2


def _is_foreground(descriptor: int) -> bool | None:
    """None if that is not our terminal."""
    with contextlib.suppress(OSError):
        return os.tcgetpgrp(descriptor) == os.getpgrp()
    return None


def has_keyboard() -> bool:
    """False in the background too, where reading the terminal would freeze this process."""
    return bool(_is_foreground(_STDIN))


def is_in_background() -> bool:
    return _is_foreground(_STDERR) is False


def typed_lines(timeout: float) -> list[bytes]:
    """Whole lines need no change of the terminal's mode, which a kill would leave behind."""
    with contextlib.suppress(OSError):
        is_typed = has_keyboard() and select.select([_STDIN], [], [], timeout)[0]
        if is_typed and keyboard.acquire(timeout=timeout):
            try:  # asked again, since Ctrl-Z and `bg` may have come, or the env's prompt taken the line
                if has_keyboard() and select.select([_STDIN], [], [], 0)[0]:
                    return os.read(_STDIN, 4096).splitlines()
            finally:
                keyboard.release()
    if not has_keyboard():
        time.sleep(timeout)
    return []
