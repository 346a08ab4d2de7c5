"""What becomes of an env's `input()` or `getpass()`."""

import builtins
import getpass
import logging
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

ADVICE = "To wait for a person, watch a button, a pedal or a file."
_FUTILE_TRIES, _FUTILE_SECONDS = 200, 0.1

keyboard = threading.Lock()  # held by whoever is reading what is typed


class NoInput(BaseException):
    """Not an Exception, so that a loop which asks until it gets a valid answer lets it out."""


def watch_prompts() -> None:
    builtins.input, getpass.getpass = _watched(builtins.input), _watched(getpass.getpass)


def _watched(ask: Callable[..., str]) -> Callable[..., str]:
    failed_at = deque[float](maxlen=_FUTILE_TRIES)

    def watched(*arguments: Any, **keywords: Any) -> str:
        try:
            with keyboard:
                return ask(*arguments, **keywords)
        except (EOFError, OSError):  # nohup leaves a standard input that cannot be read
            caller = sys._getframe(1)
            place = f"{caller.f_code.co_filename}:{caller.f_lineno}"
            message = f"{place} asks for input, but this process has no standard input. {ADVICE}"
            if not failed_at:
                logging.getLogger("alf_async").warning("%s", message)
            failed_at.append(time.monotonic())
            if len(failed_at) == _FUTILE_TRIES and failed_at[-1] - failed_at[0] < _FUTILE_SECONDS:
                raise NoInput(message) from None
            raise

    return watched
