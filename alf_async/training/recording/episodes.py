"""Writes videos, and the folder of a recorded episode with its video.mp4, steps.npy and episode.json."""

import json
import re
from fractions import Fraction
from pathlib import Path
from typing import Any, BinaryIO, Literal, TypeAlias

import numpy as np

from alf_async.core.nest import leaves_with_paths, path_name
from alf_async.core.spaces import Array, Space, space_specs
from alf_async.runs.files import write_atomically
from alf_async.runs.segments import SegmentWriter

_MILLISECOND = Fraction(1, 1000)
# An MP4 is written in fragments of half a second, which need no index at the end of the file.
_CONTAINER_OPTIONS = {
    "movflags": "empty_moov+default_base_moof",
    "frag_duration": "500000",
    "flush_packets": "1",
}
# Without look-ahead, no frame stays behind in the encoder.
_ENCODER_OPTIONS = {"preset": "superfast", "tune": "zerolatency", "crf": "20", "threads": "1", "g": "50"}
_SHORTEST_GIF_DELAY = 2  # It is in hundredths of a second. Browsers stretch a shorter delay to ten.
_GIF_COLOURS = 255  # The palette's last entry is kept for transparency.
_DRAWING_COLOURS = 4000  # A drawing with smoothed edges may have this many colours.
VERSION = 1
Ending: TypeAlias = Literal["terminated", "truncated", "cut"]


def as_rgb(frame: Array) -> Array:
    return frame if frame.shape[2] == 3 else frame.repeat(3, axis=2)


class Mp4Writer:
    """Writes an H.264 video. The file is made at the first frame, to whose size later frames are scaled."""

    def __init__(self, path: Path, frame_rate: float) -> None:
        self._path, self._frame_rate = path, frame_rate
        self._container: Any = None
        self._shown_at = -1  # milliseconds

    def add(self, frame: Array, seconds: float) -> None:
        import av

        height, width, _ = frame.shape
        if height % 2 or width % 2:  # Players want colour at half the resolution, so sides must be even.
            frame = np.pad(frame, [(0, height % 2), (0, width % 2), (0, 0)], mode="edge")
        picture = av.VideoFrame.from_ndarray(as_rgb(frame), format="rgb24")
        if self._container is None:
            self._container = av.open(str(self._path), "w", "mp4", options=_CONTAINER_OPTIONS)
            rate = Fraction(self._frame_rate).limit_denominator(1000) or _MILLISECOND
            self._stream = stream = self._container.add_stream("libx264", rate, options=_ENCODER_OPTIONS)
            stream.width, stream.height, stream.pix_fmt = picture.width, picture.height, "yuv420p"
            stream.time_base = stream.codec_context.time_base = _MILLISECOND
        self._shown_at = max(round(seconds * 1000), self._shown_at + 1)
        picture.pts, picture.time_base = self._shown_at, _MILLISECOND
        self._encode(picture)

    def _encode(self, picture: Any) -> None:
        for packet in self._stream.encode(picture):
            packet.duration = round(1000 / self._frame_rate)  # Only the last frame's duration has an effect.
            self._container.mux(packet)

    def close(self) -> None:
        if self._container is not None:
            with self._container:
                self._encode(None)


class GifWriter:
    """Writes a GIF that loops. Each frame has its own palette, and holds only the pixels that changed."""

    def __init__(self, path: Path, frame_rate: float) -> None:
        self._path, self._last_delay = path, max(round(100 / frame_rate), _SHORTEST_GIF_DELAY)
        self._file: BinaryIO | None = None
        self._shown: Array | None = None
        self._next: Array | None = None  # This frame is written once its delay is known.
        self._next_at = 0  # hundredths of a second

    def add(self, frame: Array, seconds: float) -> None:
        delay = round(seconds * 100) - self._next_at
        if self._next is not None and delay >= _SHORTEST_GIF_DELAY:
            self._write(self._next, delay)
            self._next_at += delay
        self._next = as_rgb(frame)

    def _write(self, frame: Array, delay: int) -> None:
        from PIL import GifImagePlugin, Image, ImageChops

        image, box, unchanged = Image.fromarray(frame), None, None
        if self._shown is not None:
            before = Image.fromarray(self._shown)
            image = image.resize(before.size)
            box = ImageChops.difference(image, before).getbbox() or (0, 0, 1, 1)
            unchanged = (np.asarray(image.crop(box)) == np.asarray(before.crop(box))).all(axis=2)
        self._shown, part = np.asarray(image), image.crop(box)
        # The first method keeps a drawing's main colours exact, and the second is fast on a photograph.
        is_drawing = part.getcolors(_DRAWING_COLOURS) is not None
        part = part.quantize(
            _GIF_COLOURS, Image.Quantize.MEDIANCUT if is_drawing else Image.Quantize.FASTOCTREE
        )
        options: dict[str, Any] = {"duration": 10 * min(delay, 65535), "disposal": 1}
        if unchanged is not None:
            palette = part.getpalette() or []
            options["transparency"] = spare = len(palette) // 3
            part.putpalette([*palette, 0, 0, 0])
            part.paste(spare, mask=Image.fromarray(unchanged))
        if self._file is None:
            self._file = self._path.open("wb")
            self._file.writelines(GifImagePlugin.getheader(part.copy(), info={"loop": 0})[0])
        offset = box[:2] if box else (0, 0)
        self._file.writelines(GifImagePlugin.getdata(part, offset, include_color_table=True, **options))
        self._file.flush()

    def close(self) -> None:
        if self._next is not None:
            self._write(self._next, self._last_delay)
        if self._file:
            with self._file:
                self._file.write(b";")


VIDEO_KINDS: dict[str, type[Mp4Writer] | type[GifWriter]] = {".mp4": Mp4Writer, ".gif": GifWriter}


def step_dtype(action_space: Space) -> np.dtype[np.void]:
    actions = leaves_with_paths(space_specs(action_space, "action"))
    columns = [(path_name("action", path), spec.dtype, spec.shape) for path, spec in actions]
    return np.dtype([("time", np.float64), ("reward", np.float32), *columns])


def highest_number(folder: Path) -> int:
    matches = (re.match(r"episode_(\d+)", path.name) for path in folder.iterdir())
    return max((int(match[1]) for match in matches if match), default=0)


class EpisodeFolder:
    """Writes one episode, so that every file can be opened at any moment.

    When the episode ends, the folder gains the return in its name.
    """

    def __init__(self, parent: Path, number: int, dtype: np.dtype[np.void], frame_rate: float) -> None:
        self._path, self._number, self._dtype = parent / f"episode_{number:06d}", number, dtype
        self._path.mkdir()
        self._write_facts()
        self._steps = SegmentWriter(self._path / "steps.npy", dtype)
        self._video = Mp4Writer(self._path / "video.mp4", frame_rate)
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
        # A return that is not finite is a fault of the env, and has ended the run.
        total = self._return if np.isfinite(self._return) else None
        facts = {"return": total, "length": self._length, "ending": ending, "frames": self._frames}
        self._write_facts(**facts, dropped_frames=dropped_frames)
        shown = f"{self._return:.1f}" if 100 <= abs(self._return) < 1e9 else f"{self._return:.3g}"
        suffix = "_cut" if ending == "cut" else ""
        self._path.rename(self._path.with_name(f"{self._path.name}_return_{shown}{suffix}"))

    def _write_facts(self, **facts: Any) -> None:
        text = json.dumps({"version": VERSION, "episode": self._number, **facts}, indent=2)
        write_atomically(self._path / "episode.json", f"{text}\n".encode(), durable=False)
