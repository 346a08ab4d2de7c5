"""The errors that refuse a conf: one names the line at fault, and one says that the conf is too large."""

import contextlib
from collections.abc import Iterator
from typing import Any

from alf_async.core.errors import ConfError

# These sizes are past any real use. A conf beyond one is refused before it can exhaust time or memory.
MOST_FILE_BYTES = 2_000_000
MOST_INCLUDES = 1000  # A file counts each time that it is included.
MOST_STATEMENTS = 10_000  # Only statements in gin count.
MOST_MACRO_USES = 300  # Overrides count too. Each of these settings is placed again after every other.
MOST_LEVELS = 50  # Includes, macros and brackets may each be nested this deep.
MOST_VALUES = 200_000  # One setting may hold this many, once its macros are written out.


class LocatedError(ConfError):
    """A ConfError whose message already starts with `file:line:` or names an override."""


@contextlib.contextmanager
def located(origin: str | None) -> Iterator[None]:
    """Puts `origin` at the start of any ConfError raised inside that names no place yet."""
    try:
        yield
    except ConfError as error:
        if origin is None or isinstance(error, LocatedError):
            raise
        raise LocatedError(f"{origin}: {error}") from error.__cause__


class TooLarge(ConfError):
    """A conf exceeds one of the sizes above."""


class Budget:
    """Counts something that a conf may have only `most` of, and raises TooLarge beyond that."""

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
    """Refuses a value that is too large or too deep. It does not recurse, as a list may hold itself."""
    budget, pending = value_budget(), [(value, 1)]
    while pending:
        value, level = pending.pop()
        if type(value) in (list, tuple, dict):
            require_shallow(level, "Lists, tuples and dicts")
            budget.spend(len(value))
            pending += [(item, level + 1) for item in (value.values() if type(value) is dict else value)]
