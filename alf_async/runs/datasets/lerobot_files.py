"""Reads the files of a LeRobot dataset, format v3, one frame at a time. It needs no lerobot."""

import contextlib
import functools
import io
import json
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from alf_async.core.errors import ConfError
from alf_async.core.imports import require_extra
from alf_async.core.spaces import Array
from alf_async.runs.files import reading_foreign

_LARGEST_CODE = 4095  # A depth video has 12 bits.
# LeRobot uses this scale for a depth video that does not state one. The lengths are in metres.
_DEFAULT_SCALE = {"depth_min": 0.01, "depth_max": 10.0, "shift": 3.5, "use_log": True}
INFO = "meta/info.json"
FINAL_OBSERVATIONS = "meta/final_observations.npz"  # Our exports add this file, which LeRobot ignores.
PICTURE_KINDS = ("video", "image")


def require_lerobot_extra() -> None:
    require_extra("lerobot", "pyarrow", "pandas", "av", "PIL")


class LeRobotFiles:
    """An open dataset, with its metadata read and checked."""

    def __init__(self, folder: Path) -> None:
        require_lerobot_extra()
        import pyarrow.parquet

        self.folder = folder
        # A feature that is not read whole and in its own order has the indices of its elements here.
        self.chosen_elements: dict[str, list[int]] = {}
        with self._reading():
            self._info = info = json.loads((folder / INFO).read_bytes())
            if not (version := str(info["codebase_version"])).startswith("v3."):
                raise ConfError(
                    f"{folder} has LeRobot's format {version}, and only v3 is read. LeRobot's script "
                    "convert_dataset_v21_to_v30 converts the one before. It works in place and uploads the "
                    "result, so give it a copy and --push-to-hub=false."
                )
            self.fps = float(info["fps"])
            self.features: dict[str, dict[str, Any]] = info["features"]
            self.shapes = {name: _shape(feature) for name, feature in self.features.items()}
            self.names = {name: _element_names(feature) for name, feature in self.features.items()}
            self.metres = {name: metres_by_code(feature) for name, feature in self.features.items()}
            self._episodes = []
            for path in sorted(folder.glob("meta/episodes/*/[!.]*.parquet")):
                columns = [name for name in pyarrow.parquet.read_schema(path).names if name[:6] != "stats/"]
                self._episodes += pyarrow.parquet.read_table(path, columns=columns).to_pylist()
            if len(self._episodes) != info["total_episodes"]:
                raise ValueError(f"meta/episodes lists {len(self._episodes)} of {info['total_episodes']!r}")
            self.listed_lengths = [int(episode["length"]) for episode in self._episodes]
            self._data_files = self._find_data()
            self.stamped_fps = self._stamped_fps()

    def _reading(self) -> contextlib.AbstractContextManager[None]:
        return reading_foreign(
            f"The LeRobot dataset in {self.folder}", " Was its recording or download cut short?"
        )

    def _find_data(self) -> dict[int, list[Path]]:
        """Finds the files that hold each episode's rows, since the indices in meta/episodes may be stale."""
        import pyarrow.parquet

        found = defaultdict(list)
        for path in sorted(self.folder.glob(re.sub(r"\{.*?\}", "*", self._info["data_path"]))):
            numbers = pyarrow.parquet.read_table(path, columns=["episode_index"])["episode_index"]
            for number in numbers.unique().to_pylist():
                found[number].append(path)
        return dict(found)

    def _stamped_fps(self) -> float | None:
        """Returns the median rate by the rows' time stamps, which a stall does not change, or else None."""
        import pyarrow.parquet

        gaps = [np.zeros(0)]
        for path in {path for paths in self._data_files.values() for path in paths}:
            if "timestamp" in pyarrow.parquet.read_schema(path).names:
                table = pyarrow.parquet.read_table(path, columns=["episode_index", "timestamp"])
                numbers, times = (np.array(column.to_pylist(), float).ravel() for column in table.columns)
                order = np.lexsort((times, numbers))
                gaps.append(np.diff(times[order])[np.diff(numbers[order]) == 0])
        found = np.concatenate(gaps)
        return 1 / gap if len(found) and (gap := float(np.median(found))) > 0 else None

    def choose_elements(self, feature: str, names: Sequence[str]) -> None:
        """Makes the feature give only the elements of these names from here on, in this order."""
        self.chosen_elements[feature] = [self.names[feature].index(name) for name in names]
        self.names[feature] = list(names)

    def shape_of(self, feature: str) -> tuple[int, ...]:
        """Returns the shape in which a frame gives the feature, after any choice of its elements."""
        return (len(self.names[feature]),) if feature in self.chosen_elements else self.shapes[feature]

    def keep_downloaded(self, features: Collection[str]) -> list[int]:
        """Leaves out the episodes that lack a file for these features, and gives the others' lengths.

        LeRobot can download some episodes alone, with the metadata of all.
        """
        with self._reading():
            kept = [each for each in self._episodes if each["episode_index"] in self._data_files]
            if self._episodes and not kept:
                raise ValueError("data/ holds none of its episodes")
            for name in (name for name in features if self.features[name]["dtype"] == "video"):
                filmed = [each for each in kept if self._path("video", each, f"videos/{name}", name).exists()]
                kept = filmed or kept  # A camera without any file is an error only once it is read.
        self._episodes = kept
        return [int(each["length"]) for each in kept]

    def episodes(self) -> Iterator["StoredEpisode"]:
        """Yields the episodes. The caller must read each one's frames in order, before it takes the next."""
        import pyarrow.parquet

        read_table = functools.lru_cache(1)(pyarrow.parquet.read_table)
        with contextlib.ExitStack() as held:
            with self._reading():
                path = self.folder / FINAL_OBSERVATIONS
                finals = held.enter_context(np.load(path)) if path.exists() else {}
            for facts in self._episodes:
                with self._reading():
                    episode = StoredEpisode(self, facts, self._rows(facts, read_table), finals)
                with contextlib.closing(episode):
                    yield episode

    def _rows(self, facts: dict[str, Any], read_table: Callable[[Path], Any]) -> Any:
        import pyarrow.compute

        number, length = facts["episode_index"], facts["length"]
        is_own = pyarrow.compute.field("episode_index") == number
        parts = {path: read_table(path).filter(is_own) for path in self._data_files[number]}
        table = parts.get(self._path("data", facts, "data"))
        if table is None or len(table) != length:
            table = pyarrow.concat_tables(parts.values())
        if len(table) != length:
            raise ValueError(f"episode {number} has {len(table)} of {length} frames")
        return table.sort_by("frame_index") if "frame_index" in table.column_names else table

    def _path(self, kind: str, facts: dict[str, Any], prefix: str, key: str = "") -> Path:
        places = {name: facts[f"{prefix}/{name}"] for name in ("chunk_index", "file_index")}
        return self.folder / str(self._info[f"{kind}_path"]).format(video_key=key, **places)


def final_key(number: int, length: int, feature: str) -> str:
    """Returns the key of an episode's final observation in FINAL_OBSERVATIONS.

    The key holds the length, so that it no longer fits an episode that has been trimmed since.
    """
    return f"{number}-{length}/{feature}"


def _shape(feature: dict[str, Any]) -> tuple[int, ...]:
    """Returns the shape in which a feature is read. A picture is read with its channels last."""
    shape = tuple(map(int, feature["shape"]))
    if feature["dtype"] not in PICTURE_KINDS:
        return shape
    shape = (*shape, 1) if len(shape) == 2 else shape
    return (*shape[1:], shape[0]) if shape[0] in (1, 3) and shape[2] not in (1, 3) else shape


def _element_names(feature: dict[str, Any]) -> list[str]:
    """Returns the names of a vector's elements, or an empty list unless each has a name of its own.

    Datasets give the names as a list, as lists by group, or as a dict from each name to its index.
    """
    names = feature.get("names") or []
    if isinstance(names, dict):
        is_indexed = all(isinstance(index, int) for index in names.values())
        names = sorted(names, key=names.__getitem__) if is_indexed else list(names.values())
    flat = [str(name) for group in names for name in (group if isinstance(group, list) else [group])]
    return flat if list(feature["shape"]) == [len(flat)] == [len(set(flat))] else []


class StoredEpisode:
    """One episode of a dataset, whose values are read from its table and its videos on demand."""

    def __init__(
        self, files: LeRobotFiles, facts: dict[str, Any], table: Any, finals: Mapping[str, Array]
    ) -> None:
        self.files, self.number, self.length = files, int(facts["episode_index"]), len(table)
        self._facts, self._table, self._finals = facts, table, finals
        self._videos: dict[str, VideoReader] = {}

    def frames(self) -> list["Frame"]:
        return [Frame(self, index) for index in range(self.length)]

    def final_frame(self) -> "Frame | None":
        """Returns a frame with the observation that the last step led to. Only our own exports have one."""
        keys = (final_key(self.number, self.length, name) for name in self.files.features)
        return Frame(self, self.length) if any(key in self._finals for key in keys) else None

    def read(self, name: str, index: int) -> Array:
        files, shape = self.files, self.files.shapes[name]
        with files._reading():
            if index == self.length and (key := final_key(self.number, index, name)) in self._finals:
                value = self._finals[key]
            else:
                value = self._stored(name, min(index, self.length - 1))
            if files.features[name]["dtype"] in PICTURE_KINDS:
                value = np.atleast_3d(value)[..., : shape[2]]
            if value.size > 1 and value.shape != shape:
                raise ValueError(f"{name} has shape {value.shape}, and {shape} in {INFO}")
            return value.reshape(shape)[files.chosen_elements.get(name, ...)]

    def _stored(self, name: str, index: int) -> Array:
        from PIL import Image

        if (kind := self.files.features[name]["dtype"]) == "video":
            return self._filmed(name, index)
        if kind == "image":
            return np.asarray(Image.open(io.BytesIO(self._table[name][index]["bytes"].as_py())))
        return np.array(self._table[name][index].as_py(), None if kind == "string" else kind)

    def _filmed(self, name: str, index: int) -> Array:
        files, prefix = self.files, f"videos/{name}"
        if name not in self._videos:
            start, end = (self._facts[f"{prefix}/{side}_timestamp"] for side in ("from", "to"))
            path = files._path("video", self._facts, prefix, name)
            self._videos[name] = VideoReader(path, start, end, files.fps, files.metres[name])
        video = self._videos[name]
        # A recorder adds one picture for each row, however late the clock says that the row was.
        is_row_by_row = video.has_length(self.length)
        return video.at(index / files.fps if is_row_by_row else self._table["timestamp"][index].as_py())

    def close(self) -> None:
        for video in self._videos.values():
            video.close()


class Frame(Mapping[str, Array]):
    """One step's features by name. Each is read when it is asked for."""

    def __init__(self, episode: StoredEpisode, index: int) -> None:
        self._episode, self._index = episode, index

    def __getitem__(self, name: str) -> Array:
        return self._episode.read(name, self._index)

    def __contains__(self, name: object) -> bool:
        return name in self._episode.files.features

    def __iter__(self) -> Iterator[str]:
        return iter(self._episode.files.features)

    def __len__(self) -> int:
        return len(self._episode.files.features)


def picture_facts(feature: dict[str, Any]) -> dict[str, Any]:
    """Returns what a feature states about its pictures, such as `pix_fmt` and `is_depth_map`.

    Versions of LeRobot differ in where they keep these facts, and in their prefix.
    """
    facts = (feature.get("video_info") or {}) | (feature.get("info") or {})
    marks = [facts.get("is_depth_map"), facts.get("video.is_depth_map")]
    stated = {name.removeprefix("video."): value for name, value in facts.items() if value is not None}
    return stated | {"is_depth_map": any(marks)}


def shows_depth(feature: dict[str, Any]) -> bool:
    """Tells whether a feature is marked as depth, or is grey of over a byte, which has no other use."""
    facts = picture_facts(feature)
    return bool(facts["is_depth_map"] or re.match(r"gray\d", facts.get("pix_fmt", "")))


def metres_by_code(feature: dict[str, Any]) -> Array | None:
    """Returns the distance that each value of a depth video stands for, or None for any other feature."""
    facts = _DEFAULT_SCALE | picture_facts(feature)
    if not (feature["dtype"] == "video" and facts["is_depth_map"]):
        return None
    if not str(facts.get("pix_fmt", "gray12le")).endswith("12le"):
        return None
    near, far, shift = (float(facts[name]) for name in ("depth_min", "depth_max", "shift"))
    if not near < far or (facts["use_log"] and near + shift <= 0):
        raise ValueError(f"a depth video cannot span {near:g} to {far:g} m with a shift of {shift:g}")
    if facts["use_log"]:
        return (np.geomspace(near + shift, far + shift, _LARGEST_CODE + 1) - shift).astype(np.float32)
    return np.linspace(near, far, _LARGEST_CODE + 1, dtype=np.float32)


class VideoReader:
    """Reads one episode's pictures, which lie from `start` to `end` seconds in a file that others share."""

    def __init__(self, path: Path, start: float, end: float, fps: float, metres: Array | None) -> None:
        import av

        self._path, self._start, self._end, self._period, self._metres = path, start, end, 1 / fps, metres
        self._container = av.open(str(path.absolute()), format="mp4")
        stream: Any = self._container.streams.video[0]
        self._container.seek(
            int(start / stream.time_base), stream=stream
        )  # It lands on the key frame before.
        self._frames = self._container.decode(stream)
        self._frame: Any = next(self._frames, None)

    def has_length(self, frames: int) -> bool:
        return round((self._end - self._start) / self._period) == frames

    def at(self, seconds: float) -> Array:
        """Returns the picture at that time in the episode. The times of successive calls must not go back."""
        time, tolerance = self._start + seconds, self._period / 2
        while self._frame and self._frame.time < time - tolerance:
            self._frame = next(self._frames, None)
        frame = self._frame
        if not frame or not (
            abs(frame.time - time) <= tolerance
            and self._start - tolerance <= frame.time < self._end - tolerance / 2
        ):
            raise ValueError(
                f"{self._path} has no frame for the timestamp {seconds:.3f} s of the episode that lies "
                f"between {self._start:.3f} and {self._end:.3f} s"
            )
        if self._metres is None:
            return frame.to_ndarray(format="rgb24")
        if not frame.format.name.endswith("12le"):
            raise ValueError(f"the depth video {self._path} is {frame.format.name}, and not of 12 bits")
        plane = frame.planes[0]  # It is taken as it is, since a conversion would rescale the codes.
        codes = np.frombuffer(plane, "<u2").reshape(-1, plane.line_size // 2)
        return self._metres[codes[: frame.height, : frame.width]]

    def close(self) -> None:
        self._container.close()
