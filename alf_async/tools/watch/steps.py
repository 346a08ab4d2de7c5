"""Turns rows into what the page shows of them: pictures, named numbers and who drove."""

import io
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from alf_async.core.layout import Rows
from alf_async.core.nest import leaves_with_paths, path_name
from alf_async.core.safeguards import recorded_shares
from alf_async.core.spaces import (
    Array,
    Space,
    black_and_white,
    bounds,
    has_channels_last,
    is_image,
    space_nest,
)
from alf_async.runs.episodes import IDLE

_LONGEST_SIDE = 480  # pixels


class Entry(NamedTuple):
    """One element of a column."""

    name: str
    column: str
    element: int
    low: float = -np.inf
    high: float = np.inf

    def of(self, rows: Rows, column: str | None = None) -> Array:
        return rows[column or self.column].reshape(len(rows), -1)[:, self.element]


def _leaves(group: str, space: Space) -> Iterator[tuple[str, Any]]:
    return ((path_name(group, path), leaf) for path, leaf in leaves_with_paths(space_nest(space)))


def cameras(observation_space: Space) -> dict[str, Any]:
    return {column: leaf for column, leaf in _leaves("observation", observation_space) if is_image(leaf)}


def entries(group: str, space: Space, names: Sequence[str] | None = None) -> Iterator[Entry]:
    """Yields the elements of all that is no picture."""
    for column, leaf in _leaves(group, space):
        if not is_image(leaf):
            low, high = (bound.ravel().tolist() for bound in bounds(leaf))
            for index, name in enumerate(names or numbered(column.removeprefix("prev_"), len(low))):
                yield Entry(name, column, index, low[index], high[index])


def numbered(name: str, count: int) -> list[str]:
    return [name] if count == 1 else [f"{name}[{index}]" for index in range(count)]


def plain(values: Any) -> Any:
    """Returns numbers for JSON, which has none that is not finite."""
    values = np.asarray(values, np.float64)
    (numbers := values.astype(object))[~np.isfinite(values)] = None
    return numbers.tolist()


def jpeg(frame: Array, space: Any) -> bytes:
    """Of a stack of frames it shows the newest. What is not bytes is spread over its range."""
    is_last = has_channels_last(space)
    frame = frame[(-1,) * (frame.ndim - 3)]
    frame = frame[:, :, None] if frame.ndim == 2 else frame if is_last else np.moveaxis(frame, 0, 2)
    frame = frame[:, :, -3:] if frame.shape[2] % 3 == 0 else frame[:, :, -1]
    if frame.dtype != np.uint8:
        black, white = black_and_white(space) if frame.ndim == 3 else (frame.min(), frame.max())
        frame = (
            ((frame.astype(float) - black) * 255 / (float(white - black) or 1)).clip(0, 255).astype(np.uint8)
        )
    picture = Image.fromarray(frame)
    picture.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    picture.save(file := io.BytesIO(), "JPEG", quality=85)
    return file.getvalue()


def drivers(answered: Rows, stepped: Rows, has_controller: bool = True) -> Array:
    """Names who chose each step from a row of `answered` to that of `stepped`."""
    names = answered.dtype.names or ()
    has_base = any(name.partition("/")[0] == "base_action" for name in names)
    is_idle = stepped[IDLE] if IDLE in (stepped.dtype.names or ()) else not has_controller
    conditions = {
        "a person": stepped["intervened"],
        "the fallback": answered["fallback_steps"] > 0 if "fallback_steps" in names else False,
        "nobody": is_idle,
        "the policy": not has_base,
        "the policy, on the base": recorded_shares(answered, 0) > 0,
    }
    return np.select(
        [np.broadcast_to(each, len(stepped)) for each in conditions.values()], [*conditions], "the base"
    )
