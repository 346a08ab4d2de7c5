"""A table of a run's stored episodes that grows with the run, and the curves that are drawn from it."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from alf_async.core.layout import Rows
from alf_async.core.marks import Mark, marks_of, successes
from alf_async.core.safeguards import is_handover, recorded_shares
from alf_async.core.spaces import Array
from alf_async.core.steps import StepType
from alf_async.runs.counters import RECENT_EPISODES
from alf_async.runs.episodes import EpisodeNumbers
from alf_async.runs.experience import StoredExperience
from alf_async.runs.folder import read_summary
from alf_async.tools.watch.steps import plain

EVENTS = ("handovers", "violations", "takeovers", "missed ticks", "corrected")
_TABLE = np.dtype(
    [
        *(
            (name, np.int64) for name in ("source", "first", "last", "steps", *EVENTS)
        ),  # Rows count through all files.
        *((name, np.float64) for name in ("began", "time", "return", "success")),
        *((name, np.int8) for name in ("mark", "has_ended", "has_terminated")),
    ]
)
_PIECE_ROWS, _REWARD_ROWS = 32_768, 200
_POINTS, _LISTED, _LOG_BYTES = 500, 30, 200_000
_LOG_ENTRY = re.compile(r"^\d{4}-\S+ (\d\d:\d\d:\d\d),\d+ (\w+) ", re.MULTILINE)


def events_in(rows: Rows) -> dict[str, Array]:
    names = rows.dtype.names or ()
    violated = rows["violated"] if "violated" in names else np.zeros(len(rows), bool)
    found = (
        is_handover(rows),
        violated,
        rows["intervened"],
        rows["missed_ticks"],
        recorded_shares(rows, 0) > 0,
    )
    return dict(zip(EVENTS, found, strict=True))


class History:
    """Each row is read once. An episode's last is read again when its file changes, since a mark may have."""

    def __init__(self, root_dir: Path) -> None:
        self._root_dir = root_dir
        self._forget()

    def _forget(self) -> None:
        self.table, self._numbers = np.zeros(0, _TABLE), EpisodeNumbers()
        self._files: dict[
            Path, tuple[int, int, Any]
        ] = {}  # its first row, the rows that are read, and its stat
        self._rewards: list[tuple[float, float]] = []  # the seconds and the mean reward of stretches of rows
        self._has_base = False

    def refresh(self) -> None:
        self.stored = stored = StoredExperience(self._root_dir)
        stats = {path: path.stat() for path in stored.paths}
        if any(
            path not in stats or stats[path].st_ino != old.st_ino for path, (*_, old) in self._files.items()
        ):
            self._forget()  # Files were deleted for the budget, or this is another run.
        first = 0
        for path, stat in stats.items():
            _, count, old = self._files.get(path, (0, 0, None))
            if not old or (old.st_mtime_ns, old.st_size) != (stat.st_mtime_ns, stat.st_size):
                for rows in stored.read(path):
                    for start in range(count, len(rows), _PIECE_ROWS):
                        self._add(rows[start : start + _PIECE_ROWS], first + start)
                    count = len(rows)
                    self._read_ends(rows, first)
                self._files[path] = first, count, stat
            first += count

    def _add(self, rows: Rows, first: int) -> None:
        numbers, known = self._numbers.of(rows), len(self.table)
        begins = np.flatnonzero(numbers > np.maximum.accumulate(np.append(known - 1, numbers))[:-1])
        self.table = table = np.append(self.table, np.zeros(len(begins), _TABLE))
        new, lowest = table[known:], numbers.min()
        new["source"], new["began"], new["first"] = (
            rows["source"][begins],
            rows["time"][begins],
            first + begins,
        )
        table["last"][numbers] = first + np.arange(len(rows))
        for name, happened in events_in(rows).items():
            table[name][lowest:] += np.bincount(numbers - lowest, happened, len(table) - lowest).astype(int)
        starts = np.arange(0, len(rows), _REWARD_ROWS)
        seconds, rewards = (
            np.add.reduceat(rows[name], starts, dtype=float) for name in ("step_time", "reward")
        )
        self._rewards += zip(seconds, rewards / np.diff(starts, append=len(rows)), strict=True)
        self._has_base |= any(name.startswith("base_action") for name in rows.dtype.names or ())

    def _read_ends(self, rows: Rows, first: int) -> None:
        table = self.table
        own = np.flatnonzero((first <= table["last"]) & (table["last"] < first + len(rows)))
        small = [name for name in rows.dtype.names or () if rows.dtype[name].shape == ()]
        ends = np.zeros(len(own), [(name, rows.dtype[name]) for name in small])
        for name in {*small} & {
            "time",
            "episode_length",
            "episode_return",
            "step_type",
            "discount",
            "mark",
            "env_info/is_success",
        }:
            ends[name] = rows[name][table["last"][own] - first]
        has_ended = (ends["step_type"] == StepType.LAST) | (marks_of(ends) != 0)
        columns = {"time": ends["time"], "steps": ends["episode_length"], "return": ends["episode_return"]}
        columns |= {"mark": marks_of(ends), "success": np.where(has_ended, successes(ends), np.nan)}
        for name, values in (
            columns | {"has_ended": has_ended, "has_terminated": ends["discount"] == 0}
        ).items():
            table[name][own] = values

    def pieces(self, number: int) -> Iterator[tuple[Rows, Array]]:
        """Yields each file that has a part of the episode, and the places of that part in it."""
        episode = self.table[number]
        for path, (first, count, _) in self._files.items():
            start, stop = max(episode["first"] - first, 0), min(episode["last"] + 1 - first, count)
            for rows in self.stored.read(path) if start < stop else ():
                yield rows, start + np.flatnonzero(rows["source"][start:stop] == episode["source"])

    def overview(self, kind: str, before: int) -> dict[str, Any]:
        """Returns the curves, and the newest episodes of a kind that come before that number."""
        table = self.table
        is_failure = (table["success"] == 0) | (np.isnan(table["success"]) & (table["has_terminated"] != 0))
        kinds = {"all": table["steps"] > 0, "failures": is_failure}
        kinds |= {name: table[name] > 0 for name in ("handovers", "violations", "takeovers")}
        listed = np.flatnonzero(kinds.get(kind, kinds["all"])[:before])[::-1][:_LISTED]
        return {
            "curves": self._curves(),
            "base_return": read_summary(self._root_dir).get("base_return"),
            "counts": {name: int(is_of_kind.sum()) for name, is_of_kind in kinds.items()},
            "episodes": [self.describe(number) for number in listed.tolist()],
            "warnings": self._warnings(),
        }

    def describe(self, number: int) -> dict[str, Any]:
        episode = self.table[number]
        verdict = {1: "success", 0: "failure"}.get(episode["success"])
        giver = {Mark.NONE: "the env", Mark.RECOGNISED: "the classifier"}.get(episode["mark"], "a mark")
        ending = (
            "terminated"
            if episode["has_terminated"]
            else "time limit"
            if episode["has_ended"]
            else "not ended"
        )
        facts = {name: episode[name].item() for name in ("source", "time", "steps", *EVENTS)}
        return facts | {
            "number": number,
            "return": plain(episode["return"]),
            "outcome": f"{verdict}, by {giver}" if verdict else ending,
        }

    def _curves(self) -> dict[str, Any]:
        table = self.table[self.table["time"].argsort(kind="stable")]
        minutes, has_ended = (table["time"] - table["began"]).cumsum() / 60, table["has_ended"] != 0
        is_bases = has_ended & self._has_base & (table["corrected"] == 0)
        is_own = has_ended & ~is_bases if (has_ended & ~is_bases).any() else has_ended
        curves = {"return": _thinned(minutes[is_own], table["return"][is_own])}
        if (is_bases & ~is_own).any():
            curves["base"] = _thinned(minutes[is_bases], table["return"][is_bases])
        if not np.isnan(won := table["success"][is_own]).all():
            sums = np.convolve(won == 1, np.ones(RECENT_EPISODES))[: len(won)]
            curves["success"] = _thinned(
                minutes[is_own], sums / np.arange(1, len(won) + 1).clip(max=RECENT_EPISODES)
            )
        if has_ended.sum() < 2 and self._rewards:  # It may be a task without episodes.
            seconds, rewards = np.array(self._rewards).T
            curves["reward"] = _thinned(seconds.cumsum() / 60, rewards)
        return curves

    def _warnings(self) -> list[str]:
        if not (path := self._root_dir / "train.log").is_file():
            return []
        with path.open("rb") as file:
            file.seek(max(path.stat().st_size - _LOG_BYTES, 0))
            _, *parts = _LOG_ENTRY.split(file.read().decode(errors="replace"))
        found = zip(parts[::3], parts[1::3], parts[2::3], strict=True)
        return [
            f"{clock} {text.strip():.2000}" for clock, level, text in found if level in ("WARNING", "ERROR")
        ][-20:]


def _thinned(minutes: Array, values: Array) -> list[Any]:
    """Beyond what a plot can show, each point is the mean of several."""
    starts = np.arange(0, len(values), 1 + len(values) // _POINTS)
    sizes = np.diff(starts, append=len(values))
    return [plain(np.add.reduceat(each, starts) / sizes) if len(values) else [] for each in (minutes, values)]
