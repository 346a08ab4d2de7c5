"""Reads a Minari dataset on this machine as rows. Minari is imported only when it is needed."""

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from alf_async.core.description import PlantDescription
from alf_async.core.errors import ConfError
from alf_async.core.extras import require_extra
from alf_async.core.layout import Layout, Rows
from alf_async.core.nest import Nest, leaves_with_paths, path_name, pick
from alf_async.core.spaces import space_nest
from alf_async.core.steps import StepType
from alf_async.plant.writer import BadValue, as_numbers, leaf_writer
from alf_async.storage.episodes import CHUNK_BYTES
from alf_async.storage.files import reading_foreign
from alf_async.storage.idle_steps import IDLE, with_idle
from alf_async.storage.step_interval import as_seconds

INTERVAL = "step_interval"  # our addition to the metadata, in seconds


def require_minari() -> None:
    require_extra("minari", "minari", "h5py", "PIL")


def data_folder(folder: Path) -> Path | None:
    """Takes a dataset's folder, or the `data` folder in it."""
    return next((each for each in (folder / "data", folder) if (each / "metadata.json").is_file()), None)


def local_folder(dataset_id: str) -> Path:
    """Where Minari keeps this dataset, or would."""
    require_minari()
    from minari.storage import get_dataset_path

    return Path(get_dataset_path(dataset_id))


def as_minari_stores(plant: PlantDescription) -> PlantDescription:
    """It drops the dtype of a Discrete."""
    from minari.serialization import deserialize_space, serialize_space

    seen, acts = (
        deserialize_space(serialize_space(each)) for each in (plant.observation_space, plant.action_space)
    )
    return PlantDescription(seen, acts, plant.step_interval)


class RecordedDataset:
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
            interval = as_seconds(dataset.storage.metadata.get(INTERVAL))
        self._layout = Layout(dataset.observation_space, dataset.action_space)
        self.plant = PlantDescription.of(self._layout, interval)

    def _reading(self) -> contextlib.AbstractContextManager[None]:
        return reading_foreign(f"The Minari dataset in {self._folder}")

    def also_read(self, env_info: Nest) -> None:
        """These entries of `info`, by their ArraySpec. They are NaN where the dataset lacks them."""
        self._layout = dataclasses.replace(self._layout, env_info=env_info)

    def chunks(self) -> Iterator[Rows]:
        """Minari reads a whole episode at a time."""
        size = max(CHUNK_BYTES // self._layout.dtype.itemsize, 1)
        with self._reading():
            for episode in self._dataset.iterate_episodes():
                try:
                    rows = self._rows(episode)
                except BadValue as error:
                    raise ConfError(
                        f"In episode {episode.id} of the Minari dataset in {self._folder}, {error}\n"
                        "Repair the dataset, or make one without that episode."
                    ) from None
                yield from (rows[start : start + size] for start in range(0, len(rows), size))

    def _rows(self, episode: Any) -> Rows:
        layout, steps = self._layout, len(episode.rewards)
        rows = layout.empty(steps + 1)
        groups = [
            ("observation", layout.observation_space, episode.observations, rows),
            ("prev_action", layout.action_space, episode.actions, rows[1:]),
        ]
        for group, space, values, target in groups:
            for path, leaf in leaves_with_paths(space_nest(space)):
                name = path_name(group, path)
                leaf_writer(name.removeprefix("prev_"), leaf, target[name])(pick(values, path))
        infos = episode.infos or {}
        for key, column in layout.view(rows, "env_info").items():
            values = infos.get("env_info", infos).get(key)  # the former is where our exports have them
            column[...] = np.nan
            if values is not None:  # with or without one for the reset
                skipped = int(len(values) == steps)
                column[skipped:] = as_numbers(f"infos/{key}", values, column[skipped:].shape)
        with np.errstate(over="ignore"):
            rows["reward"][1:] = as_numbers("reward", np.ravel(episode.rewards), (steps,))
        terminated = np.append(False, as_numbers("terminated", np.ravel(episode.terminations), (steps,))) != 0
        rows["sequence"], rows["discount"] = np.arange(steps + 1), ~terminated
        # Some datasets go on after a termination. No return may be summed across it.
        rows["step_type"] = np.where(terminated, StepType.LAST, StepType.MID)
        rows["step_type"][[-1, 0]] = StepType.LAST, StepType.FIRST
        # Our exports of collections have it, with an entry for the reset too.
        is_idle = np.asarray(infos.get(IDLE, ()))
        is_ours = "intervened" in infos and is_idle.shape == rows.shape and is_idle.dtype == bool
        return with_idle(rows, is_idle) if is_ours else rows
