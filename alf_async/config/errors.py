"""Puts the place in a conf at the start of an error's message."""

import contextlib
from collections.abc import Iterator

from alf_async.core.errors import ConfError


class LocatedError(ConfError):
    """A ConfError whose message already starts with `file:line:` or names an override."""


@contextlib.contextmanager
def located(origin: str | None) -> Iterator[None]:
    """Blame `origin` for any ConfError raised inside that has no place yet."""
    try:
        yield
    except ConfError as error:
        if origin is None or isinstance(error, LocatedError):
            raise
        raise LocatedError(f"{origin}: {error}") from error.__cause__
