"""How a session ended: its failures, its status and its exit code."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from typing import Any

from alf_async.core.errors import AlfError, ConfError, Stopped, WeightsError
from alf_async.training.control import Control
from alf_async.training.terminal.signals import Signals, UpdateAbandoned
from alf_async.unroll.plant.outcome import Outcome, summary_names

DONE, FAILED, REFUSED = 0, 1, 2

_logger = logging.getLogger("alf_async")


class Ending:
    """Collects what fails, so that one failure keeps nothing else from being stopped or saved."""

    def __init__(self, signals: Signals) -> None:
        self._signals = signals
        self._errors: list[BaseException] = []
        self.learner_is_stuck = False
        self.outcomes: Callable[[], list[Outcome]] = list  # There are none before an unroller starts.
        self.control: Control | None = None

    @contextlib.contextmanager
    def attempt(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if str(error) not in map(str, self._errors):
                self._errors.append(error)

    @property
    def failures(self) -> list[BaseException]:
        """Leaves out what a signal explains, since a service manager sends one to every process."""
        expected = (Stopped, UpdateAbandoned) if self._signals.received else ()
        return [error for error in self._errors if not isinstance(error, expected)]

    def log_failures(self, subject: str, word_conf_error: Callable[[ConfError], str] = str) -> None:
        """Our own errors say it all. Any other is shown with its traceback, as a failure of `subject`."""
        for failure in self.failures:
            if isinstance(failure, AlfError):
                _logger.error("%s", word_conf_error(failure) if isinstance(failure, ConfError) else failure)
            else:
                _logger.error("%s failed.", subject, exc_info=failure)

    @property
    def interruption(self) -> str | None:
        """Names the signal or the command that has cut the session short."""
        if received := self._signals.received:
            return received.name
        return self.control.interrupted_by if self.control else None

    @property
    def learner_can_be_saved(self) -> bool:
        return not (self.learner_is_stuck or any(isinstance(error, WeightsError) for error in self._errors))

    @property
    def was_refused(self) -> bool:
        """A refusal promises that nothing has moved. Later on, a wrong conf is a failure like any other."""
        may_have_moved = self.control is not None and self.control.may_have_moved
        return not may_have_moved and any(isinstance(error, ConfError) for error in self.failures[:1])

    @property
    def has_failed_to_stop(self) -> bool:
        return any(outcome.may_be_moving for outcome in self.outcomes())

    @property
    def status(self) -> dict[str, Any]:
        """Gives the entries of summary.json that say how the run ended."""
        status, cause = "stopped" if self.interruption else "done", self.interruption
        if failures := self.failures:
            status, cause = "failed", str(failures[0]) or type(failures[0]).__name__
        is_signalled = any(isinstance(error, Stopped) for error in failures)
        stopped_by = self.interruption or ("a signal to an unroller" if is_signalled else None)
        plants = summary_names(self.outcomes())
        return {"status": status, "cause": cause, "stopped_by": stopped_by, "plants": plants}

    @property
    def exit_code(self) -> int:
        """A service manager takes a signal's code for a clean stop, so that is not for a failed one."""
        if self.failures and self.has_failed_to_stop:
            return FAILED
        if received := self._signals.received:
            return 128 + received
        return REFUSED if self.was_refused else FAILED if self.failures else DONE
