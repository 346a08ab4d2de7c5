"""Turns one episode's rows into LeRobot's table, videos and statistics."""

import contextlib
import math
import tempfile
from collections import defaultdict
from collections.abc import Callable
from fractions import Fraction
from pathlib import Path
from typing import IO, Any

import numpy as np

from alf_async.core.layout import Rows
from alf_async.core.spaces import Array, is_image
from alf_async.runs.datasets.lerobot_map import DONE, IS_IDLE, JOINED, REWARD, TRUNCATED, Leaf
from alf_async.runs.episodes import CHUNK_BYTES, idle_steps

_INTERVENED = "complementary_info.is_intervention"
_SCALARS = {REWARD: "float32", **dict.fromkeys([DONE, TRUNCATED, _INTERVENED, IS_IDLE], "bool")}
_SCALARS |= {"timestamp": "float32"}
_SCALARS |= dict.fromkeys(["frame_index", "episode_index", "index", "task_index"], "int64")
_QUANTILES = (1, 10, 50, 90, 99)  # per cent
_SAMPLED_SIDE = 8  # A frame's statistics come from about this many rows and columns.
# LeRobot seeks to single frames, so it has a key frame in every two.
_ENCODER_OPTIONS = {"crf": "17", "g": "2", "preset": "veryfast"}


def _feature_of(leaf: Leaf) -> str:
    return JOINED[leaf.group] if leaf.is_joined else leaf.own_feature


def _picture_shape(leaf: Leaf) -> tuple[int, ...]:
    return (*leaf.shape[1:], 3) if leaf.has_channels_first else leaf.shape


def _pixel_format(height: int, width: int) -> str:
    return "yuv444p" if height % 2 or width % 2 else "yuv420p"  # The usual format needs even sides.


def features_of(leaves: list[Leaf], fps: float) -> dict[str, dict[str, Any]]:
    """Returns the dataset's features as meta/info.json lists them."""
    features: dict[str, dict[str, Any]] = {}
    for leaf in leaves:
        if leaf.is_video:
            height, width, _ = shape = _picture_shape(leaf)
            facts = {"height": height, "width": width, "channels": 3, "fps": fps, "is_depth_map": False}
            facts |= {"codec": "h264", "pix_fmt": _pixel_format(height, width)}  # type: ignore[dict-item]
            features[leaf.own_feature] = {
                "dtype": "video",
                "shape": shape,
                "names": ["height", "width", "channels"],
                "info": {f"video.{name}": value for name, value in facts.items()} | {"has_audio": False},
            }
        else:
            feature = features.setdefault(_feature_of(leaf), {"dtype": "float32", "shape": [0], "names": []})
            feature["shape"][0] += math.prod(leaf.shape)
            feature["names"] = feature["names"] + leaf.element_names if leaf.is_joined else None
    return features | {
        name: {"dtype": dtype, "shape": [1], "names": None} for name, dtype in _SCALARS.items()
    }


class EpisodeWriter(contextlib.ExitStack):
    """Collects the steps of one episode, and writes them when it has ended.

    Pictures go to a video or to a file in `scratch` as they come, so only the other numbers stay in memory.
    """

    def __init__(
        self, leaves: list[Leaf], fps: float, videos: dict[str, Path], place: dict[str, int], scratch: Path
    ) -> None:
        import av

        super().__init__()
        self._leaves, self._fps, self.length = leaves, fps, 0
        self.video_keys, self.video_place = list(videos), place
        self._values: defaultdict[str, list[Array]] = defaultdict(list)  # pieces of [frames or pixels, size]
        self._streams: dict[str, Any] = {}
        self._flat_pictures: dict[str, IO[bytes]] = {}
        for leaf in leaves:
            if leaf.is_video:
                container = self.enter_context(av.open(str(videos[leaf.own_feature]), "w", "mp4"))
                rate = Fraction(fps).limit_denominator(1000)
                stream = self._streams[leaf.own_feature] = container.add_stream(
                    "libx264", rate, _ENCODER_OPTIONS
                )
                stream.height, stream.width, _ = _picture_shape(leaf)
                stream.pix_fmt = _pixel_format(stream.height, stream.width)
            elif is_image(leaf.space) and not leaf.is_joined:
                file = tempfile.TemporaryFile(dir=scratch)  # noqa: SIM115
                self._flat_pictures[leaf.own_feature] = self.enter_context(file)

    def add(self, before: Rows, after: Rows) -> None:
        """Adds some steps, each given by the row before it and the row after it."""
        if not len(before):
            return
        features = self.as_features(before, "observation") | self.as_features(after, "action")
        for name, column in [(REWARD, "reward"), ("discount", "discount"), (_INTERVENED, "intervened")]:
            features[name] = after[column][:, None].copy()
        features[IS_IDLE] = idle_steps(after)[:, None]
        for name, values in features.items():
            if name in self._streams:
                self._encode(name, values)
            elif name in self._flat_pictures:
                self._flat_pictures[name].write(values.tobytes())
                # The stride is odd, so that the sampled pixels wander over the columns.
                step = values.shape[1] // _SAMPLED_SIDE**2 | 1
                self._values[name].append(values[:, ::step].flatten()[:, None])
            else:
                self._values[name].append(values)
        self.length += len(before)

    def as_features(self, rows: Rows, group: str) -> dict[str, Array]:
        """Returns the features of the observations or of the actions, as `group` says.

        A video's has the shape [rows, height, width, 3], and any other [rows, size].
        """
        parts = defaultdict(list)
        for leaf in (leaf for leaf in self._leaves if leaf.group == group):
            values = rows[leaf.column]
            if not leaf.is_video:
                values = values.reshape(len(values), -1).astype(np.float32)
            elif leaf.has_channels_first:
                values = np.moveaxis(values, 1, 3)
            parts[_feature_of(leaf)].append(values)
        return {name: np.hstack(each) for name, each in parts.items()}

    def _encode(self, key: str, frames: Array) -> None:
        import av

        stream = self._streams[key]
        for index, frame in enumerate(frames):
            picture = av.VideoFrame.from_ndarray(np.ascontiguousarray(frame), format="rgb24")
            picture.pts = self.length + index
            stream.container.mux(stream.encode(picture))
        down, across = (max(side // _SAMPLED_SIDE, 1) for side in frames.shape[1:3])
        self._values[key].append(frames[:, ::down, ::across].reshape(-1, 3) / np.float32(255))

    def finish(
        self, features: dict[str, Any], number: int, first: int, write: Callable[[Any], None]
    ) -> dict[str, dict[str, Array]]:
        """Writes the table in pieces, and returns the statistics. `first` frames come before this episode."""
        import pyarrow

        for stream in self._streams.values():
            stream.container.mux(stream.encode(None))
        values = {name: np.concatenate(pieces) for name, pieces in self._values.items()}
        count = np.arange(self.length)[:, None]
        values[DONE] = count == self.length - 1
        values[TRUNCATED] = values[DONE] & (values.pop("discount") != 0)
        values |= {"timestamp": count / self._fps, "frame_index": count, "index": first + count}
        values |= {"episode_index": np.full_like(count, number), "task_index": np.zeros_like(count)}
        sizes = {name: each["shape"][0] for name, each in features.items() if name not in self._streams}
        piece_frames = max(CHUNK_BYTES // (4 * sum(sizes.values())), 1)
        for file in self._flat_pictures.values():
            file.seek(0)
        for start in range(0, self.length, piece_frames):
            columns = {}
            for name, size in sizes.items():
                if name in self._flat_pictures:
                    piece = np.frombuffer(self._flat_pictures[name].read(4 * size * piece_frames), np.float32)
                else:
                    piece = values[name][start : start + piece_frames].astype(features[name]["dtype"])
                flat = pyarrow.array(piece.ravel())
                columns[name] = pyarrow.FixedSizeListArray.from_arrays(flat, size) if size > 1 else flat
            write(pyarrow.table(columns))
        self.close()
        return {
            name: _statistics(values[name], (3, 1, 1) if name in self._streams else (-1,), self.length)
            for name in features
        }


def _statistics(values: Array, shape: tuple[int, ...], frames: int) -> dict[str, Array]:
    values = values.astype(np.float64)
    figures = {"min": values.min(0), "max": values.max(0), "mean": values.mean(0), "std": values.std(0)}
    quantiles = np.percentile(values, _QUANTILES, axis=0)
    figures |= {f"q{share:02d}": each for share, each in zip(_QUANTILES, quantiles, strict=True)}
    return {name: each.reshape(shape) for name, each in figures.items()} | {"count": np.array([frames])}


def joined_statistics(one: dict[str, Array], other: dict[str, Array]) -> dict[str, Array]:
    """Returns the statistics of two sets of episodes together. It averages quantiles, as LeRobot does."""
    count = one["count"] + other["count"]
    share = other["count"].item() / count.item()
    joined = {name: (1 - share) * one[name] + share * other[name] for name in one}
    within = (1 - share) * one["std"] ** 2 + share * other["std"] ** 2
    between = share * (1 - share) * (one["mean"] - other["mean"]) ** 2
    joined |= {"min": np.minimum(one["min"], other["min"]), "max": np.maximum(one["max"], other["max"])}
    return joined | {"std": np.sqrt(within + between), "count": count}
