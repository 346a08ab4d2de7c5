"""Writes a run's experience as a Minari dataset."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from alf_async.core.errors import ConfError, StorageError
from alf_async.core.folders import refuse_links_out
from alf_async.core.layout import Layout, Rows, join_rows
from alf_async.core.nest import Nest, map_nest
from alf_async.storage.episodes import RecordedRun, grouped
from alf_async.storage.minari_reader import local_folder, require_minari

_INFO_COLUMNS = ("time", "intervened", "greedy")


class Export(NamedTuple):
    folder: Path
    episodes: int
    cut_episodes: int
    steps: int
    mean_return: float


def export_run(root_dir: Path, dataset_id: str, best: int | None = None, last: int | None = None) -> Export:
    """`last` and then `best` narrow it to that many whole episodes. It appears complete or not at all."""
    require_minari()
    import minari
    from minari.dataset.minari_storage import MinariStorage

    folder = _free_folder(dataset_id)
    refuse_links_out(root_dir, "experience", "checkpoints")
    run = RecordedRun(root_dir)
    layout = run.experience.layout()
    _require_storable_keys(layout.specs)
    episodes = run.episodes()
    chosen = _choose(episodes, best, last)
    if not chosen.any():
        what = "whole episode. Export it without --best and --last" if best or last else "step"
        raise ConfError(f"{root_dir} holds no {what}.")

    with _staged(folder) as staging:
        spaces = (layout.observation_space, layout.action_space)
        storage = MinariStorage.new(staging / "data", *spaces, data_format="hdf5", jpeg_encoding=False)
        description = f"Experience of the alf_async run {root_dir.resolve().name}."
        storage.update_metadata(
            {"dataset_id": dataset_id, "minari_version": minari.__version__, "description": description}
        )
        pieces = _Pieces(layout, episodes["steps"])
        for rows, numbers in run.numbered_chunks():
            if wanted := [(number, rows.take(at)) for number, at in grouped(numbers) if chosen[number]]:
                storage.update_episodes(pieces.buffers(wanted))
        # Minari counts only the steps of an episode's last piece.
        storage.update_episode_metadata(
            {"total_steps": steps, "rewards_sum": total, "whole": whole}
            for steps, total, whole in episodes[list(pieces.ids)].tolist()
        )
    kept = episodes[chosen]
    cut, steps = int((~kept["whole"]).sum()), int(kept["steps"].sum())
    return Export(folder, len(kept), cut, steps, float(kept["return"].mean()))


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


def _choose(episodes: NDArray[np.void], best: int | None, last: int | None) -> NDArray[np.bool_]:
    numbers = np.flatnonzero(episodes["whole"] if best or last else episodes["steps"])
    if last:
        numbers = numbers[-last:]
    if best:
        numbers = numbers[np.argsort(-episodes["return"][numbers], kind="stable")[:best]]
    return np.isin(np.arange(len(episodes)), numbers)


@contextlib.contextmanager
def _staged(folder: Path) -> Iterator[Path]:
    """A folder that Minari does not list, and that becomes `folder` if all goes well."""
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".export-", dir=folder.parent) as hidden:
            (staging := Path(hidden, folder.name)).mkdir()
            yield staging
            shutil.move(staging, folder)
    except OSError as error:
        raise StorageError(f"Cannot write {folder}: {error.strerror or error}.") from None


class _Pieces:
    """Turns pieces of episodes into buffers that Minari appends, so that no episode has to fit in memory."""

    def __init__(self, layout: Layout, steps: NDArray[np.int64]) -> None:
        self._layout, self._steps_left = layout, steps.copy()
        self.ids: dict[int, int] = {}  # Minari's, by the run's number
        self._lone_rows: dict[int, Rows] = {}  # Minari cannot begin an episode without a step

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
