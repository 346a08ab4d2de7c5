"""Keeps a run's experience within its budget, and stops the run before the disk is full."""

import logging
import math
import shutil
from pathlib import Path

import numpy as np

from alf_async.core.errors import ConfError, StorageError
from alf_async.core.layout import Rows
from alf_async.runs.experience import ExperienceWriter, StoredExperience
from alf_async.training.monitor import Figures
from alf_async.training.observer import LiveRun
from alf_async.training.wording import duration
from alf_async.unroll.realtime.memory import describe_bytes

_SIMULATOR_BUDGET_BYTES = 10_000_000_000
_SLOW_STEP_SECONDS = 0.01  # An env that takes this long may be a plant that paces itself.
_SPARE_BYTES = 500_000  # This much is left for the log, the curves and summary.json.
_STOPPING_SECONDS = 2.0
# A run without an end is taken to need room for this time if it is paced, and otherwise for these steps.
_LONG_RUN_SECONDS, _LONG_RUN_STEPS = 8 * 3600, 1_000_000

_logger = logging.getLogger("alf_async")


def is_costly(segment: Rows) -> bool:
    """Tells whether a person or a clock had a part in these rows, or the env took long over them.

    The default budget never deletes such rows.
    """
    envs = len(np.unique(segment["source"]))  # The envs of a batch share the time of a step.
    is_slow = segment["env_step_time"].sum(dtype=float) > _SLOW_STEP_SECONDS * envs * len(segment)
    return bool(is_slow or segment["intervened"].any() or segment["lateness"].any())


class ExperienceStore:
    """Writes a run's rows. It deletes only under a budget, which by default only a free-running env has."""

    def __init__(self, run: LiveRun, stored: StoredExperience) -> None:
        """Refuses a disk that has no room, and warns of one that will not last to the run's end."""
        config, options, layout = run.config, run.unroller.options, run.unroller.layout
        self._folder: Path = run.folder.path
        self._row_bytes, capacity = layout.dtype.itemsize, run.learner.capacity
        self._rows_a_second = run.unroller.num_envs / options.step_interval if options.step_interval else 0
        self._checkpoint_bytes = run.state.checkpoint_bytes()
        self._rows_since_check = self._most_between_checks = 0

        given = math.inf if config.experience_budget_gb is None else config.experience_budget_gb * 1e9
        learns, spares = run.agent.learns, None
        # A collection is all demonstrations, so its budget is where it stops.
        budget, self._most_bytes = (given, math.inf) if learns else (math.inf, given)
        self._used = sum(path.stat().st_size for path in stored.paths)
        replayed = min(capacity, config.num_env_steps or capacity)
        if budget < replayed * self._row_bytes:
            _logger.warning("experience_budget_gb is less than replay holds; a resume gets back only a part.")
        if learns and budget == math.inf and not options.is_real_time:
            # The budget exceeds what replay holds by a margin, since whole segments are deleted at a time.
            budget, spares = max(_SIMULATOR_BUDGET_BYTES, 1.1 * capacity * self._row_bytes), is_costly
        self._writer = ExperienceWriter(stored, layout, budget, spares, options.step_interval)
        self.flush, self.close = self._writer.flush, self._writer.close
        self._check_room_at_start(run, budget)

    def _check_room_at_start(self, run: LiveRun, budget: float) -> None:
        reserve = run.folder.reserve_to_come(run.state.bytes_for_a_last_save(run.unroller.layout))
        if shortage := self._shortage(reserve + self._checkpoint_bytes):
            raise ConfError(f"{shortage}.")
        on_disk = self._free_bytes() - reserve - self._margin_bytes() - self._checkpoint_bytes
        steps = int(min(on_disk, self._most_bytes - self._used) // self._row_bytes)
        planned = self._rows_a_second * _LONG_RUN_SECONDS or _LONG_RUN_STEPS
        if run.config.num_env_steps:
            planned = run.config.num_env_steps - run.counters.env_steps
        if steps < planned and on_disk < budget - self._used:
            is_budget = self._most_bytes - self._used < on_disk
            _logger.warning(
                "%s has room for about %s more steps%s. The run then stops safely, with all of them kept.",
                "TrainerConfig.experience_budget_gb" if is_budget else f"The disk of {self._folder}",
                f"{steps:,}",
                f", which take {duration(steps / self._rows_a_second)}" if self._rows_a_second else "",
            )

    def add(self, rows: Rows, transitions_before: int) -> None:
        self._writer.add(rows, transitions_before)
        self._rows_since_check += len(rows)
        self._used += rows.nbytes

    def flush_and_check(self, figures: Figures, waiting_rows: int = 0) -> None:
        """Writes the rows in hand, and raises StorageError if the run has to stop for lack of room.

        It raises while the rows in the queue, the `waiting_rows` and a checkpoint still fit.
        """
        self.flush()
        self._most_between_checks = max(self._most_between_checks, self._rows_since_check)
        self._rows_since_check = 0
        if shortage := self._shortage((figures["queue_size"] + waiting_rows) * self._row_bytes):
            raise StorageError(f"{shortage}, then run the same command to go on. What is stored is whole.")

    def _shortage(self, coming_bytes: int) -> str | None:
        """Returns a message if the budget is reached or the disk cannot take `coming_bytes` more."""
        if self._used >= self._most_bytes:
            return (
                f"{self._folder} has reached TrainerConfig.experience_budget_gb, and a collection deletes "
                "nothing. Raise or unset it"
            )
        if (free := self._free_bytes()) < (needed := self._margin_bytes() + coming_bytes):
            return (
                f"The disk is nearly full: {self._folder} has {describe_bytes(free)} left, and the run needs "
                f"{describe_bytes(needed)} to go on. Free some space"
            )
        return None

    def _free_bytes(self) -> int:
        return shutil.disk_usage(self._folder).free

    def _margin_bytes(self) -> int:
        """Returns how much may be written before the next check and during a stop.

        It counts two checkpoints, since best.pt is one too.
        """
        rows = max(3 * self._most_between_checks, _STOPPING_SECONDS * self._rows_a_second)
        return int(rows * self._row_bytes) + 2 * self._checkpoint_bytes + _SPARE_BYTES
