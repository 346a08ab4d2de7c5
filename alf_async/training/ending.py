"""How a launch ended."""

import contextlib
from collections.abc import Iterator

from alf_async.core.errors import ConfError, Stopped, WeightsError
from alf_async.training.signals import Signals, UpdateAbandoned

DONE, FAILED, REFUSED = 0, 1, 2


class Ending:
    """Collects what fails, so that one failure keeps nothing else from being stopped or saved."""

    def __init__(self, signals: Signals) -> None:
        self._signals = signals
        self._errors: list[BaseException] = []
        self.learner_is_stuck = False

    @contextlib.contextmanager
    def attempt(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if str(error) not in map(str, self._errors):
                self._errors.append(error)

    @property
    def failures(self) -> list[BaseException]:
        """Not what a signal to the trainer explains: a service manager sends one to every process."""
        expected = (Stopped, UpdateAbandoned) if self._signals.received else ()
        return [error for error in self._errors if not isinstance(error, expected)]

    @property
    def learner_can_be_saved(self) -> bool:
        return not (self.learner_is_stuck or any(isinstance(error, WeightsError) for error in self._errors))

    @property
    def was_refused(self) -> bool:
        return any(isinstance(error, ConfError) for error in self.failures[:1])

    @property
    def status(self) -> dict[str, str | None]:
        """For summary.json."""
        if failures := self.failures:
            return {"status": "failed", "cause": str(failures[0]) or type(failures[0]).__name__}
        received = self._signals.received
        return {"status": "stopped" if received else "done", "cause": received.name if received else None}

    @property
    def exit_code(self) -> int:
        if received := self._signals.received:
            return 128 + received
        return REFUSED if self.was_refused else FAILED if self.failures else DONE
