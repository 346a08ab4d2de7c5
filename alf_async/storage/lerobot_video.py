"""Decodes an episode's part of a LeRobot video, as colours or as distances."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from alf_async.core.spaces import Array

_LARGEST_CODE = 4095
# LeRobot's own, for a feature that does not state its scale. The lengths are metres.
_DEFAULT_SCALE = {"depth_min": 0.01, "depth_max": 10.0, "shift": 3.5, "use_log": True}


def picture_facts(feature: dict[str, Any]) -> dict[str, Any]:
    """Versions of LeRobot differ in where they keep these, and in their prefix."""
    facts = (feature.get("video_info") or {}) | (feature.get("info") or {})
    marks = [facts.get("is_depth_map"), facts.get("video.is_depth_map")]
    stated = {name.removeprefix("video."): value for name, value in facts.items() if value is not None}
    return stated | {"is_depth_map": any(marks)}


def shows_depth(feature: dict[str, Any]) -> bool:
    """Grey of more than a byte has no other use, even where it is not marked."""
    facts = picture_facts(feature)
    return bool(facts["is_depth_map"] or re.match(r"gray\d", facts.get("pix_fmt", "")))


def metres_by_code(feature: dict[str, Any]) -> Array | None:
    """The distance that each value of a depth video stands for. None for any other feature."""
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


class Video:
    """Several episodes share a file, and this one has the seconds from `start` to `end`."""

    def __init__(self, path: Path, start: float, end: float, fps: float, metres: Array | None) -> None:
        import av

        self._path, self._start, self._end, self._period, self._metres = path, start, end, 1 / fps, metres
        self._container = av.open(str(path.absolute()), format="mp4")
        stream: Any = self._container.streams.video[0]
        self._container.seek(int(start / stream.time_base), stream=stream)  # to the key frame before it
        self._frames = self._container.decode(stream)
        self._frame: Any = next(self._frames, None)

    def has_length(self, frames: int) -> bool:
        return round((self._end - self._start) / self._period) == frames

    def at(self, seconds: float) -> Array:
        """The picture of that time in the episode. Times must not go back."""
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
        plane = frame.planes[0]  # taken as it is, since a conversion would rescale the codes
        codes = np.frombuffer(plane, "<u2").reshape(-1, plane.line_size // 2)
        return self._metres[codes[: frame.height, : frame.width]]

    def close(self) -> None:
        self._container.close()
