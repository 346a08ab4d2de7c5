"""Sizes of a conf that are past any real use. They are refused before they can exhaust time or memory."""

from typing import Any

from alf_async.core.errors import ConfError

MOST_FILE_BYTES = 2_000_000
MOST_INCLUDES = 1000  # a file counts each time that it is included
MOST_STATEMENTS = 10_000  # of gin
MOST_MACRO_USES = 300  # settings with a macro, and overrides; each is placed again after every other
MOST_LEVELS = 50  # of includes, of macros and of brackets
MOST_VALUES = 200_000  # in one setting, with its macros written out


class TooLarge(ConfError):
    pass


class Budget:
    def __init__(self, most: int, what: str) -> None:
        self._left, self._message = most, f"There are over {most:,} {what}, which is the limit. Use fewer."

    def spend(self, count: int = 1) -> None:
        self._left -= count
        if self._left < 0:
            raise TooLarge(self._message)


def value_budget() -> Budget:
    return Budget(MOST_VALUES, "values in this setting")


def require_shallow(levels: int, what: str) -> None:
    if levels > MOST_LEVELS:
        raise TooLarge(f"{what} are nested over {MOST_LEVELS} deep, which is the limit. Flatten them.")


def require_modest(value: Any) -> None:
    """Without recursion, since a Python conf's list may hold itself."""
    budget, pending = value_budget(), [(value, 1)]
    while pending:
        value, level = pending.pop()
        if type(value) in (list, tuple, dict):
            require_shallow(level, "Lists, tuples and dicts")
            budget.spend(len(value))
            pending += [(item, level + 1) for item in (value.values() if type(value) is dict else value)]
