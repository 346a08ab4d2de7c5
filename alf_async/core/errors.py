"""The errors whose message tells the user all that is needed, and the rules whose breach raises one."""

import copy
from collections.abc import Iterable
from typing import NamedTuple, Self


class AlfError(Exception):
    """Base of this package's errors."""

    def reworded(self, message: str) -> Self:
        error = copy.copy(self)
        error.args = (message,)
        return error


class ConfError(AlfError, ValueError):
    """A setting, space or folder that cannot work. Commands exit with code 2."""

    def __init__(self, *args: object, setting: str | None = None) -> None:
        """`setting` names the option or the conf's `Name.parameter`, so that a command can show its line."""
        super().__init__(*args)
        self.setting = setting


class UnrollerError(AlfError, RuntimeError):
    """The env or the policy failed, hung or died. The message holds its traceback or stack."""


class Stopped(UnrollerError):
    """An unroller was signalled, or asked to stop before it had started."""


class NodeLost(UnrollerError):
    """An unroller's Ray node died, or the link to it was down for too long."""


class WeightsError(AlfError, ValueError):
    """Weights that do not fit the acting policy or are not finite. The last good ones go on acting."""


class StorageError(AlfError):
    """The run's folder cannot take or give back what it should."""


def joined(first: AlfError | None, then: AlfError) -> AlfError:
    """Combines two errors into one. A signal, which may be expected, never hides a failure."""
    if first is None:
        return then
    return (then if isinstance(first, Stopped) else first).reworded(f"{first}\nThen: {then}")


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
