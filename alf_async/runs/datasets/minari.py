"""Reads a Minari dataset as rows, and writes a run's experience as one. Minari is imported when needed."""

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from alf_async.core.description import PlantDescription
from alf_async.core.errors import ConfError
from alf_async.core.imports import require_extra
from alf_async.core.layout import Layout, Rows, join_rows
from alf_async.core.nest import Nest, map_nest
from alf_async.core.safeguards import InfoLimit
from alf_async.runs.datasets.arrays import episode_rows
from alf_async.runs.datasets.exporting import ChosenEpisodes, Export, open_run, staged
from alf_async.runs.episodes import CHUNK_BYTES, IDLE, grouped, with_idle
from alf_async.runs.files import reading_foreign
from alf_async.runs.saved_run import as_seconds
from alf_async.unroll.plant.writer import BadValue, as_numbers

# Our exports add one of these keys to the metadata: the seconds of a step, or a list if they differ.
INTERVAL, _INTERVALS = "step_interval", "step_intervals"
_INFO_COLUMNS = ("time", "intervened", "greedy", IDLE)


def require_minari() -> None:
    require_extra("minari", "minari", "h5py", "PIL")


def data_folder(folder: Path) -> Path | None:
    """Returns the folder with metadata.json, given a dataset's folder or its `data` folder, or None."""
    return next((each for each in (folder / "data", folder) if (each / "metadata.json").is_file()), None)


def local_folder(dataset_id: str) -> Path:
    """Returns the folder in which Minari keeps this dataset, or would keep it."""
    require_minari()
    from minari.storage import get_dataset_path

    return Path(get_dataset_path(dataset_id))


def as_minari_stores(plant: PlantDescription) -> PlantDescription:
    """Returns the plant as it comes back from Minari's metadata, which drops the dtype of a Discrete."""
    from minari.serialization import deserialize_space, serialize_space

    seen, acts = (
        deserialize_space(serialize_space(each)) for each in (plant.observation_space, plant.action_space)
    )
    return PlantDescription(seen, acts, plant.step_interval)


class RecordedMinari:
    """A Minari dataset as prior data."""

    def __init__(self, folder: Path) -> None:
        """`folder` is the one with metadata.json."""
        require_minari()
        from minari import MinariDataset
        from minari.dataset.minari_storage import MinariStorage

        self._folder = folder
        with self._reading():
            # Minari would make the env in order to learn its spaces, and that may be hardware.
            if not {"observation_space", "action_space"} <= MinariStorage.read_raw_metadata(folder).keys():
                raise ValueError("its metadata.json does not hold the spaces")
            self._dataset = dataset = MinariDataset(folder)
            self.row_count: int = dataset.total_steps + dataset.total_episodes
            metadata = dataset.storage.metadata
            self.step_intervals = list(map(as_seconds, metadata.get(_INTERVALS) or [metadata.get(INTERVAL)]))
        self._layout = Layout(dataset.observation_space, dataset.action_space)
        self.plant = PlantDescription.of(self._layout)

    def _reading(self) -> contextlib.AbstractContextManager[None]:
        return reading_foreign(f"The Minari dataset in {self._folder}")

    def also_read(self, env_info: Nest, limits: dict[str, InfoLimit]) -> None:
        """Adds these entries of `info`, given by their ArraySpec.

        They are NaN where the dataset lacks them.
        """
        self._layout = dataclasses.replace(self._layout, env_info=env_info, info_limits=limits)

    def chunks(self) -> Iterator[Rows]:
        """Yields the rows in chunks, though Minari reads a whole episode at a time."""
        size = max(CHUNK_BYTES // self._layout.dtype.itemsize, 1)
        count = 0
        with self._reading():
            for episode in self._dataset.iterate_episodes():
                try:
                    rows = self._rows(episode)
                except BadValue as error:
                    raise ConfError(
                        f"In episode {episode.id} of the Minari dataset in {self._folder}, {error}\n"
                        "Repair the dataset, or make one without that episode."
                    ) from None
                rows["sequence"], count = count + np.arange(len(rows)), count + len(rows)
                yield from (rows[start : start + size] for start in range(0, len(rows), size))

    def _rows(self, episode: Any) -> Rows:
        layout, steps = self._layout, len(episode.rewards)
        rows = episode_rows(
            layout, episode.observations, episode.actions, episode.rewards, episode.terminations
        )
        infos = episode.infos or {}
        for key, column in layout.view(rows, "env_info").items():
            values = infos.get("env_info", infos).get(key)  # Our exports have them under env_info.
            column[...] = np.nan
            if values is not None:  # The values may or may not include one for the reset.
                skipped = int(len(values) == steps)
                if (limit := layout.info_limits.get(key)) and column.ndim == 1:
                    values = [limit.worst_of(np.asarray(each)) for each in values]
                column[skipped:] = as_numbers(f"infos/{key}", values, column[skipped:].shape)
        # Our exports of collections mark the idle steps, with an entry for the reset too.
        is_idle = np.asarray(infos.get(IDLE, ()))
        is_ours = "intervened" in infos and is_idle.shape == rows.shape and is_idle.dtype == bool
        return with_idle(rows, is_idle) if is_ours else rows


def export_run(
    root_dir: Path,
    dataset_id: str,
    best: int | None = None,
    last: int | None = None,
    policy: str | None = None,
) -> Export:
    """Writes a run's chosen episodes as a Minari dataset, which appears complete or not at all."""
    require_minari()
    import minari
    from minari.dataset.minari_storage import MinariStorage

    folder = _free_folder(dataset_id)
    run = open_run(root_dir, policy)
    _require_storable_keys(run.layout.specs)
    chosen = ChosenEpisodes(run, best, last)
    with staged(folder) as staging:
        spaces = (run.layout.observation_space, run.layout.action_space)
        storage = MinariStorage.new(staging / "data", *spaces, data_format="hdf5", jpeg_encoding=False)
        description = f"Experience of the alf_async run {root_dir.resolve().name}."
        intervals = chosen.step_intervals
        rate = {INTERVAL: intervals[0]} if len(intervals) == 1 else {_INTERVALS: intervals}
        storage.update_metadata(
            {"dataset_id": dataset_id, "minari_version": minari.__version__, "description": description}
            | ({} if intervals == [None] else rate)
        )
        pieces = _EpisodeBuffers(run.layout, chosen.episodes["steps"])
        for rows, numbers in run.numbered_chunks():
            if wanted := [(each, rows.take(at)) for each, at in grouped(numbers) if chosen.is_chosen[each]]:
                storage.update_episodes(pieces.buffers(wanted))
        # Minari counts only the steps of an episode's last piece.
        storage.update_episode_metadata(
            {"total_steps": steps, "rewards_sum": total, "whole": whole}
            for steps, total, whole, _ in chosen.episodes[list(pieces.ids)].tolist()
        )
    return chosen.exported_to(folder)


def _free_folder(dataset_id: str) -> Path:
    from minari.dataset.minari_dataset import parse_dataset_id

    try:
        parse_dataset_id(dataset_id)
    except (ValueError, TypeError):
        raise ConfError(
            f"{dataset_id!r} is not a Minari id. Write name-v0 or namespace/name-v0, as in pendulum/good-v0, "
            "with letters, digits, - and _. A namespace has at least two."
        ) from None
    if (folder := local_folder(dataset_id)).exists():
        raise ConfError(f"{folder} exists. Raise the id's version, or run: minari delete {dataset_id}")
    return folder


def _require_storable_keys(nest: Nest) -> None:
    if isinstance(nest, dict):
        for key in nest:
            if not isinstance(key, str) or "/" in key or key in ("", "."):
                raise ConfError(
                    f"Minari cannot store the key {key!r} of a Dict space, since HDF5 takes only names that "
                    "are not paths. The run's folder itself can be prior data."
                )
        nest = tuple(nest.values())
    for child in nest if isinstance(nest, tuple) else ():
        _require_storable_keys(child)


class _EpisodeBuffers:
    """Turns pieces of episodes into buffers that Minari appends, so that no episode has to fit in memory."""

    def __init__(self, layout: Layout, steps: NDArray[np.int64]) -> None:
        self._layout, self._steps_left = layout, steps.copy()
        self.ids: dict[int, int] = {}  # Minari's id of each episode, by its number in the run
        self._lone_rows: dict[int, Rows] = {}  # They wait, as Minari begins no episode without a step.

    def buffers(self, pieces: list[tuple[int, Rows]]) -> Iterator[Any]:
        for number, rows in pieces:
            if number in self.ids:
                yield self._buffer(number, rows, rows)
            elif number in self._lone_rows:
                yield self._buffer(number, join_rows([self._lone_rows.pop(number), rows]), rows)
            elif len(rows) > 1:
                yield self._buffer(number, rows, rows[1:])
            else:
                self._lone_rows[number] = rows

    def _buffer(self, number: int, rows: Rows, steps: Rows) -> Any:
        from minari.data_collector import EpisodeBuffer

        self._steps_left[number] -= len(steps)
        terminated, truncated = steps["discount"] == 0, np.zeros(len(steps), bool)
        truncated[-1] = not (self._steps_left[number] or terminated[-1])
        infos = [
            name for name in rows.dtype.names or () if name.startswith("env_info/") or name in _INFO_COLUMNS
        ]
        fields: dict[str, Any] = {
            "observations": self._layout.view(rows, "observation"),
            "actions": self._layout.view(steps, "prev_action"),
            "rewards": steps["reward"],
            "terminations": terminated,
            "truncations": truncated,
            "infos": {name: rows[name] for name in infos},
        }
        return EpisodeBuffer(
            self.ids.setdefault(number, len(self.ids)), **map_nest(np.ascontiguousarray, fields)
        )
