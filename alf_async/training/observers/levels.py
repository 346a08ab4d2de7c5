"""Sees to it that a run never plays a level twice, however it ends and resumes."""

import itertools
import logging
import time
from pathlib import Path

from alf_async.core.layout import Rows
from alf_async.core.seeds import level_pool, share_of
from alf_async.runs.used_levels import UsedLevels
from alf_async.training.ending import Ending
from alf_async.training.monitor import Figures
from alf_async.training.observer import Observer
from alf_async.unroll.spec import UnrollSpec

# An unroller is granted the larger of these ahead. It is the most that a kill can waste.
_EPISODES_AHEAD, _SECONDS_AHEAD = 8, 4.0


class LevelGrants(Observer):
    """An unroller may take only seeds that are on the disk already. It may be on another machine."""

    def __init__(self, root_dir: Path) -> None:
        self._file = UsedLevels(root_dir)

    def adapt_spec(self, spec: UnrollSpec) -> UnrollSpec:
        self._used_before, count = self._file.read(), spec.options.num_unrollers
        pool = level_pool(spec.options.level_seeds, "level_seeds")
        self._shares = [share_of(pool, index, count, self._used_before) for index in range(count)]
        self._granted: list[list[int]] = [[] for _ in range(count)]
        return spec.with_options(used_levels=self._used_before, levels_are_granted=True)

    def on_start(self) -> None:
        self._began, self._envs = time.monotonic(), self.run.unroller.num_envs // len(self._shares)
        self._file.replace(sorted(self._used_before))
        self._grant()

    def on_rows(self, rows: Rows) -> None:
        self._grant()

    def on_status(self, figures: Figures) -> None:
        self._grant()

    def _grant(self) -> None:
        seconds = max(time.monotonic() - self._began, 1.0)
        for index, status in enumerate(self.run.unroller.statuses):
            taken = status.levels_taken
            ahead = max(_EPISODES_AHEAD * self._envs, round(_SECONDS_AHEAD * taken / seconds))
            granted = self._granted[index]
            if len(granted) - taken <= ahead / 2:  # Granting in bulk keeps waits for the disk rare.
                if more := list(itertools.islice(self._shares[index], taken + ahead - len(granted))):
                    self._file.add(more)
                granted += more
                status.levels_granted = len(granted)

    def on_end(self, ending: Ending) -> None:
        unroller = self.run.unroller
        taken = [status.levels_taken for status in unroller.statuses]
        if unroller.finished and not unroller.options.nodes:  # A node that was lost may have taken more.
            played = (
                seed for granted, count in zip(self._granted, taken, strict=True) for seed in granted[:count]
            )
            self._file.replace([*sorted(self._used_before), *played])
        for share, granted, count in zip(self._shares, self._granted, taken, strict=True):
            if len(granted) - count + len(list(itertools.islice(share, self._envs))) < self._envs:
                logging.getLogger("alf_async").warning(
                    "The level_seeds are used up, after %s steps. To go on, add seeds to "
                    "create_environment.level_seeds and resume.",
                    f"{self.run.counters.env_steps:,}",
                )
                return
