"""A run's stored rows, read a little at a time, sorted into episodes and with their idle steps marked."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from alf_async.core.agents import AgentRows, agent_names, agents_of
from alf_async.core.errors import ConfError
from alf_async.core.layout import Layout, Rows
from alf_async.core.nest import leaves
from alf_async.core.spaces import Array
from alf_async.core.steps import StepType
from alf_async.core.transitions import NO_ROW, PredecessorFinder
from alf_async.runs.experience import StoredExperience
from alf_async.runs.saved_run import SavedRun
from alf_async.runs.segments import read_segment_and_loss
from alf_async.unroll.plant.actions import rest_action

CHUNK_BYTES = 16_000_000
IDLE: Final = "idle"  # a column that only recordings have; like `intervened`, it is of `prev_action`


class RecordedRun:
    """The rows that a run's folder held when this was made. The run may still be going on."""

    def __init__(self, root_dir: Path, agents: Sequence[str] = ()) -> None:
        """If the env had several agents, it can give the rows of some `agents`, each as a source."""
        self.root_dir = root_dir
        self.experience = StoredExperience(root_dir)
        paths = self.experience.paths
        self._lengths = {path: len(rows) for path in paths for rows in self.experience.read(path)}
        self.row_count = sum(self._lengths.values())
        if not self.row_count:
            raise ConfError(
                f"{root_dir} holds no experience. Name the root_dir of a run that took steps with "
                "TrainerConfig.save_experience on."
            )
        self.layout, self._split = self.experience.layout(), None
        if agents and (known := agent_names(self.layout.observation_space)):
            for stranger in (agent for agent in agents if agent not in known):
                raise ConfError(f"{root_dir} has no agent {stranger!r}, but {known!r:.300}.")
            own = agents_of(self.layout.observation_space, self.layout.action_space, agents)
            self._split = AgentRows(self.layout, "", own)
            self.layout, self.row_count = self._split.layout, self.row_count * len(agents)  # at most

    @functools.cached_property
    def step_intervals(self) -> dict[Path, float | None]:
        """Each file has that of the launch that wrote it, or None if that is not known."""
        intervals = SavedRun(self.root_dir).step_intervals_of(self.experience)
        return {path: intervals[path] for path, length in self._lengths.items() if length}

    def chunks(self) -> Iterator[Rows]:
        """Yields read-only rows, oldest first. A changed conf may change the columns, so go by name.

        All those of a collection have the column `idle`, at the cost of a copy if need be.
        """
        return (rows for _, rows in self._chunks_of_files(marks_idle=True))

    def _chunks_of_files(self, marks_idle: bool) -> Iterator[tuple[Path, Rows]]:
        unmarked = UnmarkedCollection(self.root_dir, self.layout) if marks_idle else None
        for path, length in self._lengths.items():
            rows = read_segment_and_loss(path)[0][:length]
            size = max(CHUNK_BYTES // rows.itemsize, 1)
            pieces: Iterator[Rows] = (rows[start : start + size] for start in range(0, len(rows), size))
            if self._split:
                pieces = filter(len, map(self._split, pieces))
            elif unmarked and unmarked.is_collection and IDLE not in (rows.dtype.names or ()):
                pieces = map(with_idle, pieces, itertools.repeat(unmarked.had_no_controller(rows)))
            yield from ((path, piece) for piece in pieces)

    def numbered_chunks(self) -> Iterator[tuple[Rows, NDArray[np.int64]]]:
        """Also yields the number of each row's episode."""
        return ((rows, numbers) for _, rows, numbers in self._numbered_chunks(marks_idle=True))

    def _numbered_chunks(self, marks_idle: bool) -> Iterator[tuple[Path, Rows, NDArray[np.int64]]]:
        numbers = EpisodeNumbers()
        return ((path, rows, numbers.of(rows)) for path, rows in self._chunks_of_files(marks_idle))

    def episodes(self) -> NDArray[np.void]:
        """Returns each one's `steps`, its `return`, and whether it is `whole`, from a reset to its end.

        Its `step_interval` is NaN where that is not known.
        """
        table = np.zeros(
            0, [("steps", np.int64), ("return", np.float64), ("whole", bool), ("step_interval", float)]
        )
        from_reset = np.zeros(0, bool)
        for path, rows, numbers in self._numbered_chunks(marks_idle=False):
            unique, firsts = np.unique(numbers, return_index=True)
            firsts = firsts[unique >= len(table)]
            table = np.append(table, np.zeros(len(firsts), table.dtype))
            table["step_interval"][numbers[firsts]] = self.step_intervals[path]
            from_reset = np.append(from_reset, rows["step_type"][firsts] == StepType.FIRST)
            is_step = np.ones(len(rows), bool)
            is_step[firsts] = False
            np.add.at(table["steps"], numbers[is_step], 1)
            np.add.at(table["return"], numbers[is_step], rows["reward"][is_step])
            ended = numbers[rows["step_type"] == StepType.LAST]
            table["whole"][ended] = from_reset[ended]
        return table


class EpisodeNumbers:
    """Numbers the episodes in one stream of rows from 0, as they begin. A gap begins a new one."""

    def __init__(self) -> None:
        self._finder, self._count = PredecessorFinder(), 0
        self._newest: dict[int, int] = {}  # of each source

    def of(self, rows: Rows) -> NDArray[np.int64]:
        begins = self._finder.find(rows) == NO_ROW
        numbers = np.where(begins, self._count + begins.cumsum() - 1, -1)
        self._count += int(begins.sum())
        for source, places in grouped(rows["source"]):
            numbers[places] = np.maximum.accumulate(numbers[places]).clip(min=self._newest.get(source, 0))
            self._newest[source] = int(numbers[places[-1]])
        return numbers


def grouped(keys: Array) -> Iterator[tuple[int, NDArray[np.intp]]]:
    """Yields each distinct key, from the lowest, and the places that hold it."""
    order = keys.argsort(kind="stable")
    unique, starts = np.unique(keys[order], return_index=True)
    return zip(unique.tolist(), np.split(order, starts[1:]), strict=False)


def idle_steps(rows: Rows) -> NDArray[np.bool_]:
    return rows[IDLE] != 0 if IDLE in (rows.dtype.names or ()) else np.zeros(len(rows), bool)


def with_idle(rows: Rows, is_idle: Array | bool) -> Rows:
    """Returns a copy with that column after the others. A reset is no step, and a takeover is not idle."""
    names, size = rows.dtype.names or (), rows.itemsize
    formats, offsets = zip(*(rows.dtype.fields[name][:2] for name in names), strict=True)  # type: ignore[index]
    fields: Any = {"names": [*names, IDLE], "formats": [*formats, np.bool_], "offsets": [*offsets, size]}
    marked: Rows = np.zeros(len(rows), fields | {"itemsize": size + 8})  # which keeps the columns aligned
    marked[list(names)] = rows
    marked[IDLE] = is_idle & (rows["step_type"] != StepType.FIRST) & (rows["intervened"] == 0)
    return marked


class UnmarkedCollection:
    """Finds the idle steps in files that lack the column. Their calm command was one fixed action."""

    def __init__(self, root_dir: Path, layout: Layout) -> None:
        run = SavedRun(root_dir)
        self.is_collection = bool(run.summary.get("is_collection")) if run.summary else run.is_collection
        self._had_no_base = run.last_settings.get("TrainerConfig.base_policy") == "None"
        self._layout = layout

    def had_no_controller(self, segment: Rows) -> bool:
        """The summary tells only of the last launch, and a file is of one launch, so its rows decide too."""
        columns = [name for name in segment.dtype.names or () if name.partition("/")[0] == "base_action"]
        # The base does not answer a row at which the plant is stopped.
        answered = np.flatnonzero(segment["step_type"][1:] != StepType.FIRST)
        actions = [segment[name][answered] for name in columns]
        if not (columns and all((each == each[:1]).all() for each in actions)):
            return False
        nearest_to_0 = leaves(rest_action(None, self._layout.action_space))
        return self._had_no_base or (
            len(actions) == len(nearest_to_0)
            and all((each == rest).all() for each, rest in zip(actions, nearest_to_0, strict=True))
            and bool(segment["intervened"].any())
        )
