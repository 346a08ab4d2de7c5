"""Writes a run's experience as a Minari dataset."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from alf_async.core.errors import ConfError
from alf_async.core.layout import Layout, Rows, join_rows
from alf_async.core.nest import Nest, map_nest
from alf_async.storage.episodes import grouped
from alf_async.storage.exporting import ChosenEpisodes, Export, open_run, staged
from alf_async.storage.idle_steps import IDLE
from alf_async.storage.minari_reader import INTERVAL, local_folder, require_minari
from alf_async.storage.step_interval import stored_interval

_INFO_COLUMNS = ("time", "intervened", "greedy", IDLE)


def export_run(
    root_dir: Path,
    dataset_id: str,
    best: int | None = None,
    last: int | None = None,
    policy: str | None = None,
) -> Export:
    """It appears complete or not at all."""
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
        storage.update_metadata(
            {"dataset_id": dataset_id, "minari_version": minari.__version__, "description": description}
            | ({} if (interval := stored_interval(root_dir)) is None else {INTERVAL: interval})
        )
        pieces = _Pieces(run.layout, chosen.episodes["steps"])
        for rows, numbers in run.numbered_chunks():
            if wanted := [(each, rows.take(at)) for each, at in grouped(numbers) if chosen.is_chosen[each]]:
                storage.update_episodes(pieces.buffers(wanted))
        # Minari counts only the steps of an episode's last piece.
        storage.update_episode_metadata(
            {"total_steps": steps, "rewards_sum": total, "whole": whole}
            for steps, total, whole in chosen.episodes[list(pieces.ids)].tolist()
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
