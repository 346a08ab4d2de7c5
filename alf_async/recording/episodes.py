"""A recorded episode on disk: a folder with video.mp4, steps.npy and episode.json."""

import json
import re
from pathlib import Path
from typing import Any, Literal, TypeAlias

import numpy as np

from alf_async.core.nest import leaves_with_paths, path_name
from alf_async.core.spaces import Array, Space, space_specs
from alf_async.recording.video import Mp4
from alf_async.storage.files import write_atomically
from alf_async.storage.segments import SegmentWriter

VERSION = 1
Ending: TypeAlias = Literal["terminated", "truncated", "cut"]


def step_dtype(action_space: Space) -> np.dtype[np.void]:
    actions = leaves_with_paths(space_specs(action_space, "action"))
    columns = [(path_name("action", path), spec.dtype, spec.shape) for path, spec in actions]
    return np.dtype([("time", np.float64), ("reward", np.float32), *columns])


def highest_number(folder: Path) -> int:
    matches = (re.match(r"episode_(\d+)", path.name) for path in folder.iterdir())
    return max((int(match[1]) for match in matches if match), default=0)


class EpisodeFolder:
    """Every file can be opened at any moment. The folder gains the return in its name at the end."""

    def __init__(self, parent: Path, number: int, dtype: np.dtype[np.void], frame_rate: float) -> None:
        self._path, self._number, self._dtype = parent / f"episode_{number:06d}", number, dtype
        self._path.mkdir()
        self._write_facts()
        self._steps = SegmentWriter(self._path / "steps.npy", dtype)
        self._video = Mp4(self._path / "video.mp4", frame_rate)
        self._return, self._length, self._frames = 0.0, 0, 0

    def add_step(self, data: Array) -> None:
        row = data.view(self._dtype)
        self._steps.append(row)
        self._return += float(row["reward"][0])
        self._length += 1

    def add_frame(self, frame: Array, seconds: float) -> None:
        self._video.add(frame, seconds)
        self._frames += 1

    def finish(self, ending: Ending, dropped_frames: int | None) -> None:
        self._steps.close()
        self._video.close()
        total = self._return if np.isfinite(self._return) else None  # the env's fault, which ended the run
        facts = {"return": total, "length": self._length, "ending": ending, "frames": self._frames}
        self._write_facts(**facts, dropped_frames=dropped_frames)
        shown = f"{self._return:.1f}" if 100 <= abs(self._return) < 1e9 else f"{self._return:.3g}"
        suffix = "_cut" if ending == "cut" else ""
        self._path.rename(self._path.with_name(f"{self._path.name}_return_{shown}{suffix}"))

    def _write_facts(self, **facts: Any) -> None:
        text = json.dumps({"version": VERSION, "episode": self._number, **facts}, indent=2)
        write_atomically(self._path / "episode.json", f"{text}\n".encode(), durable=False)
