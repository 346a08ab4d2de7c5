"""Reads the JSON files that carry the version of their format, and refuses a newer or a damaged one."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from alf_async.core.errors import ConfError
from alf_async.core.folders import read_within

T = TypeVar("T")

# What reading and parsing raise for a file that anybody may have edited. gymnasium's spaces assert.
_DAMAGE = (OSError, ValueError, LookupError, TypeError, AttributeError, AssertionError, RecursionError)


class DamagedFileError(ConfError):
    """A stored file is missing, or does not hold what its format says. Its `__cause__` tells which."""


class NewerFormatError(ConfError):
    """A stored file was written by a later release."""


def require_known_version(path: Path, version: int, newest: int) -> None:
    if version > newest:
        raise NewerFormatError(
            f"{path} has format {version}, from a newer alf_async. Upgrade alf_async to open it."
        )


def read_versioned_json(
    folder: Path, path: Path, newest: int, parse: Callable[[dict[str, Any]], T], fix: str = "Restore it."
) -> T:
    """Returns what `parse` makes of the file's entries other than `version`.

    An error in `parse` counts as damage, as does a link that leads out of `folder`. `fix` is the sentence
    that tells the user what to do about damage.
    """
    try:
        entries = dict(json.loads(read_within(folder, path)))
        require_known_version(path, entries.pop("version", 1), newest)
        return parse(entries)
    except NewerFormatError:
        raise
    except _DAMAGE as error:
        raise DamagedFileError(f"{path} is damaged ({type(error).__name__}: {error}). {fix}") from error
