"""Plays a trained policy through the unroller that trained it, and so with the same clock and safety."""

import contextlib
import dataclasses
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

from alf_async.core.errors import AlfError, ConfError
from alf_async.core.layout import Rows
from alf_async.core.shell import shell_line
from alf_async.core.steps import StepType
from alf_async.runs.folder import open_holding, read_summary
from alf_async.runs.locks import ENV_LOCK, PATIENCE_SECONDS, PLAYER_LOCK, is_locked, sweep_of, take_lock
from alf_async.runs.requests import Inbox
from alf_async.tools.trained_run import TrainedRun
from alf_async.training.conf_checks import check_environment
from alf_async.training.control import Control, Listener
from alf_async.training.ending import Ending
from alf_async.training.observers.recording import EpisodeRecording
from alf_async.training.terminal.console import log_to_console
from alf_async.training.terminal.signals import Signals
from alf_async.training.wording import pace
from alf_async.unroll.group import UnrollerGroup
from alf_async.unroll.lifetime import ask_all_to_stop
from alf_async.unroll.plant.outcome import describe, is_worth_telling
from alf_async.unroll.realtime.machine import usable_cores
from alf_async.unroll.spec import UnrollSpec
from alf_async.unroll.start import start_async

_GATHER_SECONDS = 0.1

_logger = logging.getLogger("alf_async")


@contextlib.contextmanager
def sole_use_of(root_dirs: Sequence[Path], is_real_time: bool) -> Iterator[list[Path]]:
    """Takes the locks of the runs' trainers and sweeps, which needs no right to write. Gives the folders."""
    runs = list(dict.fromkeys(each.resolve() for each in root_dirs))
    drivers = dict.fromkeys(runs, "A trainer")
    for run in runs:
        if (sweep := sweep_of(run)) and (is_real_time or _had_a_clock(run)):
            drivers[sweep] = "A sweep"  # its other runs drive the same plant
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
            if is_locked(env_lock := run / ENV_LOCK):  # an unroller outlives its killed parent
                raise ConfError(
                    f"The last run in {run} still has the env open. "
                    f"`{shell_line('fuser', env_lock)}` names its process."
                )
            with contextlib.suppress(FileNotFoundError):  # the checkpoint may lie in another of its folders
                if (lock := take_lock(run / PLAYER_LOCK, PATIENCE_SECONDS)) is not None:
                    held.callback(os.close, lock)
        yield list(drivers)


def _had_a_clock(run: Path) -> bool:
    summary = read_summary(run)
    return bool(summary.get("rate_asked") or summary.get("has_own_clock"))


@dataclasses.dataclass(frozen=True)
class PlayRequest:
    """The flags that `play` and `match` share, which docs/reference/commands.md lists."""

    rate: float | None = None
    sample: bool = False
    window: bool = False
    record_file: Path | None = None
    record_dir: Path | None = None


class Show(Protocol):
    """What is played, and what is told of it."""

    run: TrainedRun  # whose conf gives the env
    root_dirs: list[Path]  # of all the runs that take part
    num_episodes: int

    def adapt_spec(self, spec: UnrollSpec) -> UnrollSpec: ...

    def begin(self, unroller: UnrollerGroup, manner: str) -> Any:
        """Once the env is open. Returns the weights to act with."""

    def note(self, rows: Rows) -> None: ...

    def conclude(self) -> None: ...


class Player:
    def __init__(self, request: PlayRequest, signals: Signals) -> None:
        self._request, self._signals = request, signals
        self._steps = self._episodes = 0
        log_to_console()

    def run(self, prepare: Callable[[], Show]) -> int:
        """Returns the exit code."""
        ending, unroller, show = Ending(self._signals), None, None
        with contextlib.ExitStack() as held:
            with ending.attempt():
                show = prepare()
                is_real_time = show.run.run_conf.is_real_time  # as trained, whatever --rate makes of it
                spec = self._spec(show)
                inbox = Inbox(held.enter_context(sole_use_of(show.root_dirs, is_real_time)))
                held.callback(_answer_the_rest, inbox, ending)
                self._signals.on_stop = ask_all_to_stop
                unroller = start_async(spec)
                ending.outcomes = unroller.outcomes
                self._play(show, unroller.wait_until_open(), inbox, ending)
            if unroller:
                with ending.attempt():
                    unroller.close()
        if show:
            show.conclude()
        self._report(unroller, ending)
        return ending.exit_code

    def _spec(self, show: Show) -> UnrollSpec:
        request, run_conf = self._request, show.run.run_conf
        check_environment(run_conf.environment)
        trained, changes = run_conf.trainer.unroll, dict[str, Any](num_unrollers=1)
        if nodes := trained.nodes:
            if request.window:
                raise ConfError("The env runs on a Ray node, so there can be no window. Use --record_file.")
            changes.update(
                unroll_nodes=nodes if isinstance(nodes, str) else nodes[0], unroll_on_lost_node="fail"
            )
        elif not {*(trained.cores or ())} & {*usable_cores()}:  # it was trained on another machine
            changes.update(unroll_cores=None)
        run_conf.trainer = dataclasses.replace(run_conf.trainer, **changes)
        spec = show.adapt_spec(run_conf.spec())
        for root_dir in show.root_dirs:
            spec = spec.with_env_opener(open_holding, root_dir.absolute() / ENV_LOCK)
        spec = spec.with_options(max_env_steps=None, max_episodes=show.num_episodes, max_restarts=0)
        spec = spec.with_options(num_envs=1, env_processes=False, queue_size=None, on_full_queue=None)
        spec = spec.with_options(greedy=not request.sample, greedy_episodes=False)
        if request.rate is not None:
            if spec.options.has_own_clock:
                raise ConfError("This env has its own clock, which sets the rate. Leave --rate out.")
            spec = spec.with_options(step_interval=1 / request.rate if request.rate else 0.0)
            if trained.max_action_change is not None and spec.options.step_interval < trained.step_interval:
                _logger.warning(
                    "TrainerConfig.unroll_max_action_change is a limit for each step, so above the trained "
                    "%s Hz the action may change faster than it could in training.",
                    f"{1 / trained.step_interval:,.6g}",
                )
        if not (request.window or request.record_file or request.record_dir):
            return spec
        return EpisodeRecording(
            run_conf.trainer,
            folder=request.record_dir,
            file=request.record_file,
            window_owner=os.getpid() if request.window else None,
            most_episodes=show.num_episodes,
            at_plant_speed=request.window and request.rate is None,
            is_required=True,
        ).adapt_spec(spec)

    def _play(self, show: Show, unroller: UnrollerGroup, inbox: Inbox, ending: Ending) -> None:
        manner = f"{'sampling' if self._request.sample else 'greedy'}, {pace(unroller.options)}"
        weights, control = show.begin(unroller, manner), Control(unroller, self._signals)
        ending.control = control
        control.listen()
        listener = Listener(
            inbox,
            control,
            unroller,
            "The player",
            lambda: f"steps {self._steps:,} | episodes {self._episodes:,} of {show.num_episodes:,}",
            lambda request: request.answer(False, "A player has the folder, and it has nothing to save."),
        )
        with contextlib.closing(listener):
            if not control.is_stopping:
                unroller.update_parameter(weights)
            self._follow(show, unroller, control)

    def _follow(self, show: Show, unroller: UnrollerGroup, control: Control) -> None:
        while not unroller.finished:
            if self._signals.suspend_wanted:
                with control.suspending():
                    pass  # there is nothing to store
            control.announce()
            rows = unroller.gather_unroll_results(timeout=_GATHER_SECONDS).rows
            rows = rows[rows["source"] == 0]  # of all a VectorEnv's, the short episodes would end first
            self._steps += int((rows["step_type"] != StepType.FIRST).sum())
            self._episodes += int((rows["step_type"] == StepType.LAST).sum())
            show.note(rows)

    def _report(self, unroller: UnrollerGroup | None, ending: Ending) -> None:
        if unroller and ending.control and (stats := unroller.stats()).missed_ticks:
            _logger.info("Missed ticks: %s in %s steps.", f"{stats.missed_ticks:,}", f"{stats.env_steps:,}")
        for failure in ending.failures:
            if isinstance(failure, AlfError):
                _logger.error("%s", failure)
            else:
                _logger.error("The player failed.", exc_info=failure)
        if (
            unroller
            and not ending.failures
            and is_worth_telling(ending.outcomes(), unroller.options.is_real_time)
        ):
            _logger.info("%s", describe(ending.outcomes()))
        if ending.interruption:
            _logger.info("Stopped by %s.", ending.interruption)
        elif unroller and not ending.failures:
            where = " on the env's Ray node" if unroller.options.ray_address else ""
            for path in filter(None, [self._request.record_file, self._request.record_dir]):
                _logger.info("Recorded to %s%s.", path, where)


def _answer_the_rest(inbox: Inbox, ending: Ending) -> None:
    """The folder's summary.json is of the training, so the control command hears the ending from here."""
    status = ending.status
    lines = [f"The player has ended, with the status {status['status']}."]
    lines += [f"Cause: {status['cause']}"] if status["cause"] else []
    lines += [describe(outcomes)] if (outcomes := ending.outcomes()) else []
    inbox.answer_the_rest(not (ending.failures or ending.has_failed_to_stop), "\n".join(lines))
