"""Trains on a conf for some seconds, in a folder that is then deleted, and measures the ticks."""

import contextlib
import dataclasses
import logging
import math
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.recfunctions import repack_fields
from rich.console import Console

from alf_async.config.trainer_config import TrainerConfig
from alf_async.core.errors import ConfError
from alf_async.core.layout import Rows
from alf_async.core.steps import StepType
from alf_async.envs.stand_in import open_stand_in
from alf_async.storage.run_folder import RunFolder
from alf_async.training.agent import is_on_policy, with_defaults
from alf_async.training.ending import DONE, FAILED, REFUSED
from alf_async.training.from_conf import RunConf, load_run_conf
from alf_async.training.launch import Launch, log_to_console
from alf_async.training.preflight_report import report
from alf_async.training.preflight_ticks import COLUMNS, Measurement
from alf_async.training.run_state import RunState
from alf_async.training.signals import Signals
from alf_async.training.trainer import Trainer
from alf_async.unroll.lifetime import ask_all_to_stop

_COUNTDOWN_SECONDS = 5
_FIRST_UPDATE_SECONDS = 30  # the longest that the env is driven while the learner has yet to train
_POLL_SECONDS = 0.05
_FEWEST_STEPS = 4  # to learn from; a rollout of one step has no spread
_REPLAY_ROWS = 2000  # of each env; the trainer wants room on disk for all that replay holds

_logger = logging.getLogger("alf_async")


def preflight(conf: str, overrides: Sequence[str], seconds: float, stand_in: bool, signals: Signals) -> int:
    console = log_to_console()
    try:
        run_conf = load_run_conf(conf, overrides)
    except ConfError as error:
        _logger.error("%s", error)
        return REFUSED
    if stand_in:
        run_conf = _StandInConf(run_conf.conf)
        run_conf.environment = dataclasses.replace(run_conf.environment, has_own_clock=False)
    run_conf.trainer = brief_settings(run_conf, seconds)
    _announce(run_conf, seconds)

    logging.getLogger().setLevel(logging.WARNING)  # the rest speaks of a run that is kept
    signals.on_stop = ask_all_to_stop  # from here on a signal must not skip the cleaning up
    with (
        tempfile.TemporaryDirectory(prefix="alf_async-check-") as path,
        contextlib.closing(RunFolder(Path(path))) as folder,
    ):
        check = _Check(run_conf, folder, signals, console, seconds)
        code = check.run()
    if signals.received:
        with contextlib.suppress(OSError):  # the terminal may be gone
            print(f"Stopped by {signals.received.name}, so there is no verdict.", file=sys.stderr)
        return 128 + signals.received
    if code != DONE:
        return code
    if check.was_paused:
        _logger.error("There is no verdict, since the check was paused. Run it again.")
        return FAILED
    if (measurement := check.measurement()) is None:
        _logger.error(
            "There is no verdict, since too few steps were taken while the learner trained. Raise "
            "--seconds, or lower TrainerConfig.initial_collect_steps and .unroll_length for the check."
        )
        return FAILED
    print(report(measurement))
    return DONE if measurement.holds else FAILED


def brief_settings(run_conf: RunConf, seconds: float) -> TrainerConfig:
    """The conf's settings, changed so that learning starts soon and only the time ends the run."""
    given = run_conf.trainer
    config = with_defaults(given, given.algorithm_ctor)
    interval, unroll_length = config.unroll_step_interval, config.unroll_length or 0
    soon = max(int(seconds / 10 / interval) if interval else 0, _FEWEST_STEPS)
    changes: dict[str, Any] = {"num_env_steps": 0, "num_iterations": 0}
    changes |= {"evaluate": False, "eval_on_same_env": False}
    changes["compile_updates"] = False  # the check would be over before the compiler is
    if run_conf.is_real_time:
        changes["unroll_length"] = min(unroll_length, soon)
    if not is_on_policy(config):
        rows = max(_REPLAY_ROWS, 4 * unroll_length)
        changes["replay_buffer_length"] = min(config.replay_buffer_length or rows, rows)
        changes["initial_collect_steps"] = min(config.initial_collect_steps or 0, _FEWEST_STEPS)
    elif run_conf.is_real_time:  # running free, the size of a rollout is part of what is measured
        envs = config.num_unrollers * run_conf.environment.num_parallel_environments
        changes["initial_collect_steps"] = min(config.initial_collect_steps or 0, soon * envs)
    return dataclasses.replace(given, **changes)


def _announce(run_conf: RunConf, seconds: float) -> None:
    name, interval = run_conf.conf.name, run_conf.trainer.unroll_step_interval
    if isinstance(run_conf, _StandInConf):
        _logger.info(
            "Checking %s on a stand-in for %g s. The env is opened, but not reset or stepped.", name, seconds
        )
        return
    _logger.warning(
        "This check will MOVE the env of %s: it resets it, and steps it %s for about %g s with an untrained "
        "policy, whose actions may be anywhere in the action space. --stand_in moves nothing.",
        name,
        f"at {1 / interval:,.6g} Hz" if interval else "as fast as it goes",
        seconds,
    )
    if any(stream and stream.isatty() for stream in (sys.stdin, sys.stderr)):
        _logger.info("It starts in %d s. Press Ctrl-C to call it off.", _COUNTDOWN_SECONDS)
        time.sleep(_COUNTDOWN_SECONDS)


class _StandInConf(RunConf):
    def unroller_arguments(self, steps_done: int = 0) -> dict[str, Any]:
        arguments = super().unroller_arguments(steps_done)
        return arguments | {"env_factory": partial(open_stand_in, arguments["env_factory"])}


class _Check(Launch):
    """A launch that is measured from the end of the first update, and stopped `seconds` later."""

    def __init__(
        self, run_conf: RunConf, folder: RunFolder, signals: Signals, console: Console, seconds: float
    ) -> None:
        super().__init__(run_conf, folder, signals, console)
        self._seconds = seconds
        self._steps: list[Rows] = []
        self._ended = threading.Event()
        self._window: tuple[float, float] | None = None  # in Unix time, as the rows have it
        self._updates = 0

    def _start(self, state: RunState) -> Trainer:
        trainer = super()._start(state)
        trainer.row_listeners.append(self._note)
        # A thread, so that a long update cannot keep the env moving. It sleeps through the measurement.
        threading.Thread(target=self._keep_time, args=[state], daemon=True).start()
        return trainer

    def _note(self, rows: Rows) -> None:
        self._steps.append(repack_fields(rows[list(COLUMNS)])[rows["step_type"] != StepType.FIRST])
        if self._run_conf.trainer.unroll_nodes:  # their clocks cannot be compared with ours
            self._steps[-1]["time"] = time.time()

    def _keep_time(self, state: RunState) -> None:
        counters, give_up_at = state.counters, math.inf
        while not (counters.updates and self._steps) and time.monotonic() < give_up_at:
            if self._ended.wait(_POLL_SECONDS):
                return
            if self._steps:  # not before, since the first reset may be long
                give_up_at = min(give_up_at, time.monotonic() + _FIRST_UPDATE_SECONDS)
        if updates_before := counters.updates:
            began = time.time()
            if self._ended.wait(min(self._seconds, threading.TIMEOUT_MAX)):
                return
            self._window, self._updates = (began, time.time()), counters.updates - updates_before
        ask_all_to_stop(hurry=False)

    def _report(self, figures: dict[str, Any] | None) -> int:
        self._ended.set()
        return super()._report(figures)

    @property
    def was_paused(self) -> bool:
        return self._trainer is not None and self._trainer.pauses.has_paused

    def measurement(self) -> Measurement | None:
        if self._window is None:
            return None
        (began, ended), steps, unroller = self._window, np.concatenate(self._steps), self._unrollers[0]
        steps = steps[(began <= steps["time"]) & (steps["time"] < ended)]
        measurement = Measurement(
            config=self._run_conf.trainer,
            steps=steps,
            seconds=ended - began,
            updates=self._updates,
            dropped_steps=unroller.stats().dropped_steps,
            envs_per_unroller=unroller.num_envs // self._run_conf.trainer.num_unrollers,
            backend=unroller.backend,
            fallback_reason=unroller.fallback_reason,
            has_own_clock=self._run_conf.environment.has_own_clock,
            stand_in=isinstance(self._run_conf, _StandInConf),
        )
        return measurement if len(measurement.ticks) > 1 else None  # a period takes two
