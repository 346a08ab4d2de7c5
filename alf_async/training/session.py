"""Drives a plant for one command, from the locks to the exit code.

`train`, `collect`, `check`, `play` and `match` differ in what they do while the plant moves, which is their
`SessionWork`. How the plant is reserved, opened, controlled, stopped and closed is the same for all.
"""

import contextlib
import logging
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Protocol, Self

from alf_async.core.errors import ConfError
from alf_async.core.shell import shell_line
from alf_async.runs.folder import (
    ENV_LOCK,
    PATIENCE_SECONDS,
    PLAYER_LOCK,
    RunFolder,
    is_locked,
    open_holding,
    read_summary,
    sweep_of,
    take_lock,
)
from alf_async.runs.requests import Asking, Inbox, wait_for_readers
from alf_async.training.control import Control, RequestListener
from alf_async.training.core_split import CoreSplit
from alf_async.training.ending import DONE, REFUSED, Ending
from alf_async.training.live_feed import LiveFeed
from alf_async.training.terminal.console import log_to_console
from alf_async.training.terminal.signals import Signals
from alf_async.unroll.group import UnrollerGroup
from alf_async.unroll.lifetime import ask_all_to_stop
from alf_async.unroll.plant.outcome import describe
from alf_async.unroll.process.child_main import end_descendants
from alf_async.unroll.spec import UnrollSpec
from alf_async.unroll.start import start_async, start_sync

_logger = logging.getLogger("alf_async")


class SessionWork(Protocol):
    """What a command does with its plant. The session calls each method once, in this order."""

    def drive(self) -> None:
        """Has the session open the plant, and moves it until the work is done or is to stop."""

    def finish(self) -> None:
        """Takes what it still needs from the unrollers, however `drive` ended. They are closed next."""

    def report(self) -> None:
        """Tells the user how it went, once every env is closed."""


class Session:
    """A context manager that holds the locks. A ConfError that leaves it before anything is open refuses."""

    control: Control  # It exists once `open_plant` has returned.

    def __init__(self, signals: Signals) -> None:
        self._signals, self.ending, self.console = signals, Ending(signals), log_to_console()
        self.exit_code = DONE
        self.unroller: UnrollerGroup | None = None
        self.helpers: dict[str, UnrollerGroup] = {}  # These are the unrollers of other envs, by name.
        self._held = contextlib.ExitStack()
        self._own_folder: RunFolder | None = None
        self._env_locks: list[Path] = []
        self._inbox = Inbox([])
        self._listener: RequestListener | None = None
        self._feed: LiveFeed | None = None
        self._has_env_in_process = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        with self._held:
            if is_refusal := isinstance(error, ConfError) and self.unroller is None:
                _logger.error("%s", error)
                self.exit_code = REFUSED
        return is_refusal

    # Locks

    def take_folder(self, path: Path) -> RunFolder:
        """Locks the folder of a run that this session writes to."""
        self._own_folder = folder = self._held.enter_context(contextlib.closing(RunFolder(path)))
        self._env_locks, self._inbox = [folder.env_lock], Inbox([folder.path])
        return folder

    def take_temporary_folder(self, prefix: str) -> RunFolder:
        """Makes and locks a folder that is deleted at the end, even after a signal."""
        self._signals.on_stop = ask_all_to_stop  # Until this is set, a signal ends the process at once.
        path = Path(self._held.enter_context(tempfile.TemporaryDirectory(prefix=prefix)))
        self._held.callback(wait_for_readers, path)
        return self.take_folder(path)

    def borrow_folders(self, root_dirs: Sequence[Path], is_real_time: bool) -> None:
        """Keeps every other command off the plant of runs that this session only reads."""
        self._inbox = Inbox(self._held.enter_context(sole_use_of(root_dirs, is_real_time)))
        self._env_locks = [root_dir.absolute() / ENV_LOCK for root_dir in root_dirs]
        self._held.callback(self._answer_the_rest)

    def _answer_the_rest(self) -> None:
        """A borrowed folder's summary.json is of the training, so the control command is answered instead."""
        ending, status = self.ending, self.ending.status
        lines = [f"The player has ended, with the status {status['status']}."]
        lines += [f"Cause: {status['cause']}"] if status["cause"] else []
        lines += [describe(outcomes)] if (outcomes := ending.outcomes()) else []
        self._inbox.answer_the_rest(not (ending.failures or ending.has_failed_to_stop), "\n".join(lines))

    # Opening

    def open_plant(
        self,
        spec: UnrollSpec,
        is_async: bool = True,
        cores: CoreSplit | None = None,
        meanwhile: Callable[[], object] = tuple,
    ) -> UnrollerGroup:
        """Returns when the envs are open. They do not move before they get weights.

        A session that learns gives `cores`. `meanwhile` is called while the unrollers' processes start.
        """
        options = spec.options
        if self._own_folder:
            self._own_folder.wait_for_old_envs(options.step_timeout + 2 * options.stop_timeout)
        if cores:
            cores.limit_threads(options.is_real_time)
        self._signals.on_stop = ask_all_to_stop
        if cores and options.nodes and not options.ray_address:  # A local Ray stays on the learner's cores.
            cores.confine_learner(options.is_real_time)
        self._has_env_in_process = not is_async
        self.unroller = unroller = (start_async if is_async else start_sync)(self._holding_env_locks(spec))
        self.ending.outcomes = unroller.outcomes
        meanwhile()
        unroller.wait_until_open()
        if cores:
            cores.confine_learner(options.is_real_time)
        self.control = self.ending.control = Control(unroller, self._signals)
        return unroller

    def open_helper(self, name: str, spec: UnrollSpec) -> UnrollerGroup:
        """Opens another env, as for evaluation. Signals stop it, and it is closed along with the plant."""
        self.helpers[name] = start_async(self._holding_env_locks(spec)).wait_until_open()
        return self.helpers[name]

    def _holding_env_locks(self, spec: UnrollSpec) -> UnrollSpec:
        for env_lock in self._env_locks:
            spec = spec.with_env_opener(open_holding, env_lock)
        return spec

    # The control command

    def hear_requests(
        self,
        subject: str,
        progress: Callable[[], str],
        on_request: Callable[[Asking], None],
        played: list[list[float]] | None = None,
    ) -> LiveFeed:
        """From now on it obeys the requests in the locked folders, and shows the plant to their watchers.

        The arguments are a RequestListener's and a LiveFeed's. Give the rows to the feed that it returns.
        """
        self._listener = RequestListener(self._inbox, self.control, subject, progress, on_request)
        assert self.unroller
        self._feed = LiveFeed(self._inbox.folders, self.control, self.unroller, progress, played)
        return self._feed

    def stop_hearing_requests(self) -> None:
        if self._listener:
            self._listener.close()

    # Running and ending

    def run(self, work: SessionWork) -> None:
        """Whatever the work raises, the plant is stopped and closed, and `exit_code` is set."""
        self._signals.on_stuck_update = partial(self._end_without_the_learner, work)
        with self.ending.attempt():
            work.drive()
        self._end(work)

    def _end_without_the_learner(self, work: SessionWork) -> int:
        """The signals' thread calls this, since the main thread will never get there."""
        _logger.warning("The update is stuck in native code, so the last checkpoint stays as it is.")
        self.ending.learner_is_stuck = True
        self._end(work)
        return self.exit_code

    def _end(self, work: SessionWork) -> None:
        if self.ending.failures:
            if self.unroller:
                self.unroller.abort()
            ask_all_to_stop(hurry=False)
        with self.ending.attempt():
            work.finish()
        self.stop_hearing_requests()
        for unroller in filter(None, [self.unroller, *self.helpers.values()]):
            with self.ending.attempt():
                unroller.close()
        if self._has_env_in_process:
            end_descendants()  # No unroller's process is there to end those that the env has started.
        if self._feed:
            self._feed.end(self.ending.status["cause"])
        work.report()
        self.exit_code = self.ending.exit_code


@contextlib.contextmanager
def sole_use_of(root_dirs: Sequence[Path], is_real_time: bool) -> Iterator[list[Path]]:
    """Locks the folders of the runs and their sweeps, and gives them. That needs no right to write."""
    runs = list(dict.fromkeys(each.resolve() for each in root_dirs))
    drivers = dict.fromkeys(runs, "A trainer")
    for run in runs:
        if (sweep := sweep_of(run)) and (is_real_time or _had_a_clock(run)):
            drivers[sweep] = "A sweep"  # Its other runs drive the same plant.
    with contextlib.ExitStack() as held:
        for folder, driver in drivers.items():
            if (lock := take_lock(folder, PATIENCE_SECONDS)) is None:
                raise ConfError(
                    f"{driver} or a player is using the env of {folder}, and a plant must have only one "
                    "driver. Stop it first. If the env is a simulator, copy the run's conf_* and checkpoints "
                    "to another folder and play that."
                )
            held.callback(os.close, lock)
        for run in runs:
            if is_locked(env_lock := run / ENV_LOCK):  # An unroller outlives its killed parent.
                raise ConfError(
                    f"The last run in {run} still has the env open. "
                    f"`{shell_line('fuser', env_lock)}` names its process."
                )
            with contextlib.suppress(FileNotFoundError):  # The checkpoint may lie in another of its folders.
                if (lock := take_lock(run / PLAYER_LOCK, PATIENCE_SECONDS)) is not None:
                    held.callback(os.close, lock)
        yield list(drivers)


def _had_a_clock(run: Path) -> bool:
    summary = read_summary(run)
    return bool(summary.get("rate_asked") or summary.get("has_own_clock"))
