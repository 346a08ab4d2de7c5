"""The form of the tables that say what a setting requires or excludes."""

from collections.abc import Iterable
from typing import NamedTuple

from alf_async.core.errors import ConfError


class Rule(NamedTuple):
    """One row of such a table, for the settings at hand."""

    setting: str  # A command points at the line of the conf that sets it.
    is_broken: object  # Only its truth matters.
    message: str  # It names the cause and the fix.


def enforce(rules: Iterable[Rule]) -> None:
    """Raises a ConfError for the first rule that is broken."""
    for rule in rules:
        if rule.is_broken:
            raise ConfError(rule.message, setting=rule.setting)
