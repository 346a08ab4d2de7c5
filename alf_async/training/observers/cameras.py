"""Names a camera whose picture has frozen or gone black. It looks at the rows, so the tick pays nothing."""

import itertools
import logging
from collections import deque

import numpy as np
from gymnasium import spaces

from alf_async.core.agents import ABSENT, agent_column, agent_names
from alf_async.core.layout import Layout, Rows
from alf_async.core.nest import leaves_with_paths, path_name
from alf_async.core.spaces import Array, black_and_white, has_channels_last, is_image, space_nest
from alf_async.core.steps import StepType
from alf_async.training.ending import Ending
from alf_async.training.observer import Observer
from alf_async.unroll.options import UnrollOptions

_PATIENCE_SECONDS, _LEAST_PATIENCE_STEPS, _PATIENCE_STEPS_WITHOUT_A_RATE = 2.0, 10, 60
_FRAMES_OF_PATIENCE = 5  # A camera may be slower than the plant.
_TIMES_WITHOUT_NOISE = 3
_KEPT_PICTURES, _KEPT_LINES = 4, 16
_NOISY_SHARE = 0.25  # Noise changes this share of the pixels, and an object in a rendered scene fewer.
_DARK_SHARE = 0.04  # A covered lens still gives noise, up to this share of the brightest value so far.
_DARK_BYTE, _WHITE_BYTE = 10, 255
_MOST_WARNINGS = 3  # This holds for each camera.

_logger = logging.getLogger("alf_async")


class CameraWatch(Observer):
    def on_start(self) -> None:
        self._watch = Cameras(self.run.unroller.layout, self.run.unroller.options)

    def on_rows(self, rows: Rows) -> None:
        self._watch.add(rows)

    def on_end(self, ending: Ending) -> None:
        self._watch.conclude()


class Cameras:
    """Watches every env of a real-time plant. Off the clock, where time is short, it watches the first."""

    def __init__(self, layout: Layout, options: UnrollOptions) -> None:
        self._options, agents = options, agent_names(layout.observation_space)
        self._images = {
            path_name("observation", path): (leaf, agents.index(path[1]) if agents else None)
            for path, leaf in leaves_with_paths(space_nest(layout.observation_space))
            if is_image(leaf)
        }
        self._cameras: dict[tuple[str, int], _Camera] = {}

    def add(self, rows: Rows) -> None:
        for column, (box, agent) in self._images.items():
            step_types = rows["step_type"] if agent is None else agent_column(rows, "step_type")[:, agent]
            is_watched = (step_types != ABSENT) & ((rows["source"] == 0) | self._options.is_real_time)
            frames, sources = rows[column], rows["source"]
            for at in np.flatnonzero(is_watched).tolist():
                if (key := (column, source := int(sources[at]))) not in self._cameras:
                    name = f"{column} of env {source}" if source else column
                    self._cameras[key] = _Camera(name, box, self._options)
                self._cameras[key].add(frames[at], step_types[at] == StepType.FIRST)

    def conclude(self) -> None:
        for camera in self._cameras.values():
            if camera.bad_steps:
                steps = f"{camera.bad_steps:,}"
                _logger.warning("The camera %s was frozen or black for %s steps.", camera.name, steps)


class _Camera:
    """A sensor's noise never repeats, which tells a frozen camera from a rendered scene that is still.

    A picture without noise, or one that has never changed, gets more time, and is named only in real time.
    """

    def __init__(self, name: str, box: spaces.Box, options: UnrollOptions) -> None:
        self.name, self.bad_steps = name, 0
        self._is_real_time, self._has_channels_last = options.is_real_time, has_channels_last(box)
        self._black, white = black_and_white(box)
        # In a wider range, such as of depth in millimetres, an error code would make all else seem dark.
        self._span = white - self._black if white - self._black <= _WHITE_BYTE else 0.0
        self._patience = _PATIENCE_STEPS_WITHOUT_A_RATE
        if options.step_interval:
            self._patience = max(round(_PATIENCE_SECONDS / options.step_interval), _LEAST_PATIENCE_STEPS)
        # These are the newest pictures that differ, each with the steps for which the one before had stood.
        self._pictures: deque[tuple[Array, int]] = deque(maxlen=_KEPT_PICTURES)
        self._standing: Array | None = None  # A whole picture is kept only while the few lines stand still.
        self._still_steps = self._longest_rest = self._dark_steps = self._warnings = 0
        self._brightest, self._was_noisy_when_lit, self._is_bad = 0.0, False, False

    def add(self, frame: Array, is_first: bool) -> None:
        picture = frame[-1] if frame.ndim == 4 else frame  # The newest of a stack counts.
        lines, peak = self._lines(picture), abs(float(picture.max()) - self._black)
        self._brightest = max(self._brightest, min(peak, self._span))
        is_dark = peak <= _DARK_SHARE * self._brightest
        if is_dark and not self._dark_steps and not self._is_real_time:
            self._was_noisy_when_lit = self._is_noisy()
        if self._repeats(picture, lines):
            self._still_steps += 1
        else:
            if is_first and self._still_steps:  # A scene that only a reset changes is drawn, not filmed.
                self._pictures.clear()
            if is_first or not self._is_bad:
                self._longest_rest = max(self._longest_rest, self._still_steps)
            self._pictures.append((lines.copy(), self._still_steps + 1))
            self._still_steps = 0
        if not is_dark and self._is_real_time and frame.dtype == np.uint8 and self._brightest <= _DARK_BYTE:
            is_dark = self._is_noisy()  # A mask of a few labels is dark too, but has no noise.
        self._dark_steps = self._dark_steps + 1 if is_dark else 0
        self._judge()

    def _repeats(self, picture: Array, lines: Array) -> bool:
        if not (self._pictures and np.array_equal(lines, self._pictures[-1][0])):
            self._standing = None
            return False
        if self._standing is not None and np.array_equal(picture, self._standing):
            return True
        is_first_look, self._standing = self._standing is None, picture.copy()
        return is_first_look

    def _judge(self) -> None:
        if self._is_bad:
            self._is_bad = bool(self._still_steps or self._dark_steps)
            self.bad_steps += self._is_bad
        elif self._dark_steps == self._patience and (self._is_real_time or self._was_noisy_when_lit):
            self._tell("has been black", self._dark_steps)
        elif self._still_steps and self._has_just_frozen():
            self._tell("has been frozen, giving the very same picture,", self._still_steps)

    def _has_just_frozen(self) -> bool:
        frame_steps = min(steps for _, steps in self._pictures)
        if self._still_steps == max(self._patience, _FRAMES_OF_PATIENCE * frame_steps) and self._is_noisy():
            return True
        without_noise = max(_TIMES_WITHOUT_NOISE * self._patience, _FRAMES_OF_PATIENCE * self._longest_rest)
        return self._is_real_time and self._still_steps == without_noise

    def _tell(self, fault: str, steps: int) -> None:
        self._is_bad, self.bad_steps, self._warnings = True, self.bad_steps + steps, self._warnings + 1
        if self._warnings <= _MOST_WARNINGS:
            _logger.warning(
                "The camera %s %s for %s steps. They are acted on and stored as they are, so look at the "
                "camera and its driver.",
                *(self.name, fault, f"{steps:,}"),
            )

    def _lines(self, picture: Array) -> Array:
        """Gives a few whole lines of the middle channel, as [lines, width]."""
        if picture.ndim == 3:
            channels = picture.transpose(2, 0, 1) if self._has_channels_last else picture
            picture = channels[len(channels) // 2]
        return picture[:: max(len(picture) // _KEPT_LINES, 1)]

    def _is_noisy(self) -> bool:
        pairs = itertools.pairwise(lines.astype(np.float32) for lines, _ in self._pictures)
        return len(self._pictures) == _KEPT_PICTURES and all(_is_noise(new - old) for old, new in pairs)


def _is_noise(change: Array) -> bool:
    """Motion and light change neighbouring pixels alike, and noise does not."""
    between_neighbours = np.abs(np.diff(change))
    is_rough = between_neighbours.mean() >= 0.5 * np.abs(change - np.median(change)).mean()
    return bool(is_rough and np.count_nonzero(between_neighbours) >= _NOISY_SHARE * between_neighbours.size)
