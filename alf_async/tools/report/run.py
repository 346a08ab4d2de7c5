"""Finds runs, and joins what each one's summary, events, rows and conf tell."""

import math
import os
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from alf_async.config.conf import Conf
from alf_async.config.settings_text import read_settings
from alf_async.core.errors import ConfError
from alf_async.core.folders import refuse_links_out
from alf_async.core.spaces import Array
from alf_async.runs.dead_runs import LIVE_STATES
from alf_async.runs.experience import StoredExperience
from alf_async.runs.folder import is_locked, read_summary
from alf_async.tools.report.history import DROPPED, MISSED, RATE_ASKED, RETURN, History
from alf_async.tools.report.scan import Durations, RowScan, Series

# Runs are sought this many folders deep. That is enough for a folder of sweeps, and ends a circle of links.
_DEEPEST = 3
_COVERED_SHARE = 0.99  # It is under 1, since the rows and the summary are never of quite one moment.


def load_runs(folders: Sequence[Path]) -> list["ReportedRun"]:
    """Finds and reads the runs in `folders`. Each is named by its path from the folder common to all."""
    found: dict[Path, Path] = {}
    for folder in folders:
        if not os.path.isdir(folder):
            raise ConfError(f"{folder} is not a folder. Name a run's root_dir, or a folder of runs.")
        if not (inside := list(_runs_in(Path(os.path.abspath(folder)), _DEEPEST))):
            raise ConfError(
                f"There is no run in {folder}. Name a run's root_dir, or a folder of runs. One that has only "
                "just been started needs a few seconds."
            )
        for path in inside:
            found.setdefault(path.resolve(), path)
    common = os.path.commonpath([path.parent for path in found.values()])
    return [ReportedRun(path, str(path.relative_to(common))) for path in found.values()]


def _runs_in(folder: Path, depth: int) -> Iterator[Path]:
    try:
        marks = ("conf_[0-9]*/overrides.txt", "experience/manifest.json")
        if "env_steps" in read_summary(folder) or any(any(folder.glob(mark)) for mark in marks):
            yield folder
        elif depth:
            for child in sorted(folder.iterdir()):
                if not child.name.startswith(".") and os.path.isdir(child):
                    yield from _runs_in(child, depth - 1)
    except OSError:
        return  # It may be somebody else's folder among the runs.


class ReportedRun:
    """All that the report knows of one run, from its summary, events, stored rows and conf.

    Any of these may be missing or damaged. `notes` then says what the report lacks because of it.
    """

    def __init__(self, path: Path, name: str) -> None:
        self.path, self.name = path, name
        self.notes: list[str] = []
        refuse_links_out(path, "events.*", "experience", "checkpoints")
        self.summary = read_summary(path)
        if not self.summary:
            self.notes.append("summary.json is missing or damaged, so the totals come from the other files.")
        self.status = self._status()
        self.history = history = History(path)
        self.steps = int(max(self.summary_number("env_steps") or 0, history.wall_time.steps[-1]))
        self.rows = self._scan()
        self.steps = max(self.steps, self.rows.steps) if self.is_open else self.steps
        self.conf = self._load_conf()
        self.settings = read_settings(self.conf) if self.conf else {}
        self._fill_holes_from_events()
        self.notes += [f"{path.name} cannot be read to its end." for path in history.unreadable]
        if self.steps and not history.launches:
            self.notes.append(
                "There are no TensorBoard events, so policy lag and queue fill are unknown, and wall time "
                "is spread evenly over the steps."
            )

    def summary_number(self, name: str) -> float | None:
        """Returns an entry of summary.json, or None unless that is a finite number."""
        value = self.summary.get(name)
        return value if isinstance(value, int | float) and math.isfinite(value) else None

    def _status(self) -> str:
        status = str(self.summary.get("status") or "unknown")
        return "dead" if status in LIVE_STATES and not is_locked(self.path) else status

    @property
    def is_open(self) -> bool:
        """Tells whether the run has written no ending, so that its rows may be ahead of its summary."""
        return self.status not in ("done", "stopped", "failed")

    def _scan(self) -> RowScan:
        try:
            experience = StoredExperience(self.path)
        except ConfError as error:
            self.notes.append(str(error))
            return RowScan(self.steps, self.history.dropped_by)
        scan = RowScan(max(self.steps, experience.count_transitions()), self.history.dropped_by)
        for transitions_before, rows in experience.placed_segments():
            scan.add_segment(transitions_before, rows)
        covered = sum(last - first for first, last in scan.spans)
        if self.steps and not covered:
            self.notes.append(
                "No experience is stored, so single episodes, resets and where a tick's time goes are "
                "unknown, and the rest is coarser. TrainerConfig.save_experience = True keeps it."
            )
        elif covered < _COVERED_SHARE * self.steps:
            self.notes.append(
                f"Stored experience covers {covered:,} of {self.steps:,} steps. Single episodes, resets and "
                "the times of ticks are of those alone; the totals are of the whole run."
            )
        return scan

    def _load_conf(self) -> Conf | None:
        if len(list(self.path.glob("conf_[0-9]*"))) > 1:
            self.notes.append("A resume changed the conf. The newest is shown, and decides the run's group.")
        try:
            return Conf.load_saved(self.path)
        except ConfError as error:
            if any(self.path.glob("conf_[0-9]*")):
                self.notes.append(str(error))
            return None

    def _fill_holes_from_events(self) -> None:
        rows, history = self.rows, self.history
        for stretches, series in [
            (rows.missed, history.increases(MISSED)),
            (rows.drops, history.increases(DROPPED)),
            (rows.mean_returns, history[RETURN]),
        ]:
            stretches.add(*series.where(~rows.covers(series.steps)))

    def _total(self, name: str, tag: str, in_rows: float) -> int:
        known = (self.summary_number(name), self.history.last(tag), in_rows)
        return int(next(total for total in known if total is not None))

    @property
    def missed_ticks(self) -> int:
        total = self._total("missed_ticks", MISSED, 0)
        return max(total, self.rows.missed_of.total())  # The rows may be newer than the summary.

    @property
    def dropped_steps(self) -> int:
        return self._total("dropped_steps", DROPPED, self.rows.drops.total)

    @property
    def ticks_due(self) -> int:
        envs = self.summary_number("envs_per_unroller") or self.rows.envs_per_unroller
        return round(self.steps / envs) + self.missed_ticks

    @property
    def rate_asked(self) -> float | None:
        """The rate that the run asked for in Hz, or None if it was not paced."""
        return (
            self.summary_number("rate_asked")
            if "rate_asked" in self.summary
            else self.history.last(RATE_ASKED)
        )

    @property
    def has_own_clock(self) -> bool:
        in_conf = self.settings.get("create_environment.has_own_clock") == "True"
        return bool(self.summary.get("has_own_clock", in_conf))

    @property
    def has_deadlines(self) -> bool:
        return bool(self.rate_asked) and not self.has_own_clock

    @property
    def rate(self) -> float | None:
        periods = self.rows.durations["step_time"]
        return 1 / periods.mean if periods else self.summary_number("rate")

    @property
    def lateness(self) -> Durations:
        if self.has_own_clock:
            return Durations()
        return self.rows.durations["lateness"] or self.history.lateness

    @property
    def resumes(self) -> list[int]:
        """The step at which each launch but the first began."""
        return self.history.launches[1:] if self.history.launches else [*filter(None, self.rows.launches)]

    @cached_property
    def wall_time(self) -> Series:
        steps, seconds = self.history.wall_time
        if self.steps <= steps[-1]:
            return Series(steps, seconds)
        last = max(self.summary_number("seconds") or 0, seconds[-1])
        return Series(np.append(steps, self.steps), np.append(seconds, last))

    @property
    def seconds(self) -> float:
        return float(self.wall_time.values[-1])

    def seconds_at(self, steps: Array) -> Array:
        return np.interp(steps, *self.wall_time)

    @property
    def mean_return(self) -> float | None:
        known = [self.summary_number("mean_return"), self.rows.last_mean_return]
        if self.is_open and self.rows.steps > (self.summary_number("env_steps") or 0):
            known.reverse()
        return next((mean for mean in known if mean is not None and math.isfinite(mean)), None)

    @cached_property
    def curve(self) -> Series:
        """The mean return of the last 10 episodes, from the first episode's end to the run's last step."""
        curve = Series(self.rows.mean_returns.steps, self.rows.mean_returns.means)
        if self.mean_return is None:
            return curve
        steps, means = curve.where(curve.steps < self.steps)
        return Series(np.append(steps, self.steps), np.append(means, self.mean_return))
