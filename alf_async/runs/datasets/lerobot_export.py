"""Writes a run's experience as a LeRobot dataset, format v3. It needs no lerobot."""

import contextlib
import json
import logging
import math
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from alf_async.core.description import distinct_intervals, is_same_rate
from alf_async.core.errors import ConfError
from alf_async.core.layout import Layout, Rows, join_rows
from alf_async.core.spaces import Array
from alf_async.runs.datasets.exporting import ChosenEpisodes, Export, open_run, staged
from alf_async.runs.datasets.lerobot_episode import EpisodeWriter, features_of, joined_statistics
from alf_async.runs.datasets.lerobot_files import FINAL_OBSERVATIONS, INFO, final_key, require_lerobot_extra
from alf_async.runs.datasets.lerobot_map import leaves_of
from alf_async.runs.episodes import CHUNK_BYTES, RecordedRun, grouped

_PATHS = {
    "data": "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
    "video": "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
}
_FILES_A_CHUNK = 1000
_DATA_FILE_MB = 100
# At most this many tables wait to be written. Each column of one takes about a kilobyte, however short it is.
_TABLES_IN_MEMORY = 256
_NEEDS_FPS = "was not paced, so give --fps: its steps in a second of the plant, above 0."

_logger = logging.getLogger("alf_async")


def export_to_lerobot(
    root_dir: Path,
    folder: Path,
    task: str | None,
    fps: float | None,
    best: int | None,
    last: int | None,
    policy: str | None = None,
) -> Export:
    """Writes a run's chosen episodes as a dataset in `folder`, which appears complete or not at all."""
    require_lerobot_extra()
    if folder.exists():
        raise ConfError(f"{folder} exists. Name a new folder.")
    run = open_run(root_dir, policy)
    chosen, fps = _episodes_of_one_rate(run, fps, best, last)
    task = task or root_dir.resolve().name
    with staged(folder) as staging, _DatasetWriter(staging, run.layout, fps, task) as dataset:
        under_way: dict[int, tuple[EpisodeWriter, Rows]] = {}  # each open episode and its newest row
        for rows, numbers in run.numbered_chunks():
            for number, places in grouped(numbers):
                if not chosen.is_chosen[number]:
                    continue
                if number not in under_way:
                    under_way[number] = dataset.begin(), rows[:0]
                episode, newest = under_way[number]
                own = join_rows([newest, rows.take(places)])
                episode.add(own[:-1], own[1:])
                under_way[number] = episode, own[-1:].copy()
                if episode.length == chosen.episodes["steps"][number]:
                    dataset.end(*under_way.pop(number))
        dataset.write_metadata()
    return chosen.exported_to(folder)


def _episodes_of_one_rate(
    run: RecordedRun, fps: float | None, best: int | None, last: int | None
) -> tuple[ChosenEpisodes, float]:
    """A dataset has one rate. `fps` picks among a run's several, or takes the place of its only one."""
    intervals = distinct_intervals(run.step_intervals.values())
    paced = [each for each in intervals if each]
    if not (paced if fps is None else 0 < fps < math.inf):
        raise ConfError(f"{run.root_dir} {_NEEDS_FPS}")
    if fps is None:
        chosen = ChosenEpisodes(run, best, last)
        if len(chosen.step_intervals) > 1:
            raise _mixed(run, chosen.step_intervals)
        if not (interval := chosen.step_intervals[0]):
            raise ConfError(f"That part of {run.root_dir} {_NEEDS_FPS}")
        return chosen, _rounded(1 / interval)
    others = [each for each in paced if not is_same_rate(each, 1 / fps)]
    if len(intervals) == 1:
        if others:
            _logger.warning(
                "The steps were taken %s. As you asked, the dataset says %g.", _rates(others), fps
            )
        return ChosenEpisodes(run, best, last), _rounded(fps)
    if others == intervals:
        raise _mixed(run, intervals)
    if others:
        _logger.warning("The steps that were taken %s are left out.", _rates(others))
    return ChosenEpisodes(run, best, last, 1 / fps), _rounded(fps)


def _mixed(run: RecordedRun, intervals: list[float | None]) -> ConfError:
    return ConfError(
        f"The steps of {run.root_dir} were taken {_rates(intervals)}, and a LeRobot dataset has one rate. "
        "Give one of them as --fps, which leaves out the steps that were paced at another."
    )


def _rates(intervals: Sequence[float | None]) -> str:
    return " and ".join(f"at {1 / each:.4g} Hz" if each else "at no known rate" for each in intervals)


def _rounded(rate: float) -> float:
    return round(rate) if math.isclose(rate, round(rate), rel_tol=1e-3) else round(rate, 3)


def _file_place(number: int) -> dict[str, int]:
    return dict(zip(("chunk_index", "file_index"), divmod(number, _FILES_A_CHUNK), strict=True))


class _TableFile:
    """A Parquet file that grows, so that only its newest rows are in memory."""

    def __init__(self, path: Path) -> None:
        self._path, self.bytes, self._unwritten_bytes = path, 0, 0
        self._writer: Any = None
        self._unwritten: list[Any] = []

    def add(self, table: Any) -> None:
        self._unwritten.append(table)
        self.bytes += (size := table.nbytes)
        self._unwritten_bytes += size
        if self._unwritten_bytes > CHUNK_BYTES / 2 or len(self._unwritten) >= _TABLES_IN_MEMORY:
            self._write()

    def _write(self) -> None:
        import pyarrow.parquet

        table, self._unwritten, self._unwritten_bytes = pyarrow.concat_tables(self._unwritten), [], 0
        if self._writer is None:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._writer = pyarrow.parquet.ParquetWriter(self._path, table.schema)
        self._writer.write_table(table)

    def close(self) -> None:
        if self._unwritten:
            self._write()
        if self._writer:
            self._writer.close()


class _DatasetWriter(contextlib.ExitStack):
    """Writes the files of one dataset, and numbers its episodes as they end.

    Each episode has videos of its own, since the episodes of several envs overlap.
    """

    def __init__(self, folder: Path, layout: Layout, fps: float, task: str) -> None:
        super().__init__()
        self._folder, self._fps, self._task = folder, fps, task
        self._leaves = leaves_of(layout)
        self._features = features_of(self._leaves, fps)
        self._begun = self._ended = self._frames = self._data_files = 0
        self._statistics: dict[str, dict[str, Array]] = {}  # They cover the episodes so far.
        self._under_way: set[EpisodeWriter] = set()
        self._data = self._next_data_file()
        self._listing = _TableFile(folder / "meta/episodes/chunk-000/file-000.parquet")
        finals = zipfile.ZipFile(self._path(FINAL_OBSERVATIONS), "w", zipfile.ZIP_DEFLATED, compresslevel=1)
        self._finals = self.enter_context(finals)
        self.callback(self._close_files)

    def _close_files(self) -> None:
        files: list[EpisodeWriter | _TableFile] = [*self._under_way, self._data, self._listing]
        for file in files:
            file.close()

    def _path(self, relative: str) -> Path:
        (path := self._folder / relative).parent.mkdir(parents=True, exist_ok=True)
        return path

    def _next_data_file(self) -> _TableFile:
        self._data_place, self._data_files = _file_place(self._data_files), self._data_files + 1
        return _TableFile(self._folder / _PATHS["data"].format(**self._data_place))

    def begin(self) -> EpisodeWriter:
        place, self._begun = _file_place(self._begun), self._begun + 1
        keys = [leaf.own_feature for leaf in self._leaves if leaf.is_video]
        paths = {key: self._path(_PATHS["video"].format(video_key=key, **place)) for key in keys}
        self._under_way.add(episode := EpisodeWriter(self._leaves, self._fps, paths, place, self._folder))
        return episode

    def end(self, episode: EpisodeWriter, final_row: Rows) -> None:
        import pyarrow

        number, first = self._ended, self._frames
        self._ended, self._frames = number + 1, first + episode.length
        statistics = episode.finish(self._features, number, first, self._data.add)
        self._under_way.remove(episode)
        for name, [value] in episode.as_features(final_row, "observation").items():
            with self._finals.open(f"{final_key(number, episode.length, name)}.npy", "w") as file:
                np.save(file, value)
        facts = {"episode_index": number, "tasks": [self._task], "length": episode.length}
        facts |= {"dataset_from_index": first, "dataset_to_index": self._frames}
        span = {"from_timestamp": 0.0, "to_timestamp": episode.length / self._fps}
        groups = {"data": self._data_place, "meta/episodes": _file_place(0)}
        groups |= {f"videos/{key}": episode.video_place | span for key in episode.video_keys}  # type: ignore[misc]
        groups |= {f"stats/{name}": _as_lists(each) for name, each in statistics.items()}
        facts |= {f"{group}/{key}": value for group, each in groups.items() for key, value in each.items()}
        self._listing.add(pyarrow.Table.from_pylist([facts]))
        for name, each in statistics.items():
            self._statistics[name] = joined_statistics(self._statistics[name], each) if number else each
        if self._data.bytes > _DATA_FILE_MB * 1e6:
            self._data.close()
            self._data = self._next_data_file()

    def write_metadata(self) -> None:
        import pandas

        pandas.DataFrame({"task_index": [0]}, [self._task]).to_parquet(self._path("meta/tasks.parquet"))
        statistics = {name: _as_lists(each) for name, each in self._statistics.items()}
        self._path("meta/stats.json").write_text(json.dumps(statistics, indent=4))
        info = {
            "codebase_version": "v3.0",
            "robot_type": None,
            "total_episodes": self._ended,
            "total_frames": self._frames,
            "total_tasks": 1,
            "chunks_size": _FILES_A_CHUNK,
            "data_files_size_in_mb": _DATA_FILE_MB,
            "video_files_size_in_mb": 200,
            "fps": self._fps,
            "splits": {"train": f"0:{self._ended}"},
            "data_path": _PATHS["data"],
            "video_path": _PATHS["video"] if any(leaf.is_video for leaf in self._leaves) else None,
            "features": self._features,
        }
        self._path(INFO).write_text(json.dumps(info, indent=4))


def _as_lists(statistics: dict[str, Array]) -> dict[str, Any]:
    return {name: values.tolist() for name, values in statistics.items()}
