"""Gets pictures of an env: from its `render`, or else from the images in its observation."""

import logging
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv, VectorEnv

from alf_async.core.nest import Nest, leaves_with_paths, pick
from alf_async.core.spaces import Array, Space, has_channels_last, is_image, space_nest

NO_PICTURE = (
    "The env gives no picture. Let its render() return an array in the render mode 'rgb_array', or put an "
    "image in its observation."
)
_MODE = "rgb_array"
_DEFAULT_STEP_SECONDS = 1 / 30

_logger = logging.getLogger("alf_async")


class Camera:
    """Takes pictures of an env, or of the first env of a VectorEnv. Several views stand side by side."""

    def __init__(self, env: Any, observation_space: Space) -> None:
        inner = getattr(env, "unwrapped", env)
        self._env = inner.envs[0] if isinstance(inner, SyncVectorEnv) else env
        self._renders = _switch_rendering_on(self._env)
        leaves = leaves_with_paths(space_nest(observation_space, "observation"))
        self._images = {path: leaf for path, leaf in leaves if is_image(leaf)}

    @property
    def has_picture(self) -> bool:
        return self._renders or bool(self._images)

    @property
    def step_seconds(self) -> float:
        """How much of the plant's time a step stands for, as far as the env says."""
        dt = getattr(getattr(self._env, "unwrapped", self._env), "dt", None)
        if isinstance(dt, float | np.floating) and dt > 0:
            return float(dt)
        frame_rate = getattr(self._env, "metadata", {}).get("render_fps")
        return 1 / frame_rate if frame_rate else _DEFAULT_STEP_SECONDS

    def take(self, observation: Nest) -> Array | None:
        """Returns a uint8 picture of [height, width, 1 or 3], or None if the env gives none."""
        if self._renders:
            try:
                return self._render()
            except Exception as error:
                self._renders = False
                instead = "The video shows the observation" if self._images else "There is no video"
                _logger.warning("env.render() failed with %r. %s from here on.", error, instead)
        images = self._images.items()
        pictures = [_observed_picture(np.asarray(pick(observation, path)), space) for path, space in images]
        return _side_by_side(pictures) if pictures else None

    def _render(self) -> Array:
        frame: Any = self._env.render()
        return _rendered_picture(frame[0] if isinstance(self._env, VectorEnv) else frame)


def _rendered_picture(frame: Any) -> Array:
    """Makes one picture of what `render` returned: a frame, or a list, dict or array of several."""
    if isinstance(frame, Mapping):
        frame = list(frame.values())
    if isinstance(frame, list | tuple):
        is_several = len(frame) > 0 and all(getattr(each, "ndim", 0) >= 2 for each in frame)
    else:
        is_several = getattr(frame, "ndim", 0) == 4 and len(frame) > 0
    if is_several:
        return _side_by_side([_rendered_picture(each) for each in frame])
    picture = np.asarray(frame)
    if picture.ndim not in (2, 3) or picture.dtype.kind not in "iuf" or not picture.size:
        raise TypeError(f"it returned {frame!r:.60}, which is no picture")
    if picture.dtype.kind == "f" and picture.max() <= 1:
        picture = picture * 255
    return _as_bytes(_colours(picture, may_have_alpha=True))


def _side_by_side(pictures: list[Array]) -> Array:
    """Joins pictures from left to right at their own sizes, with black under the shorter ones."""
    if len(pictures) == 1:
        return pictures[0]
    heights, widths, channels = zip(*(picture.shape for picture in pictures), strict=True)
    joined = np.zeros((max(heights), sum(widths), max(channels)), np.uint8)
    for picture, end in zip(pictures, np.cumsum(widths), strict=True):
        joined[: len(picture), end - picture.shape[1] : end] = picture
    return joined


def _switch_rendering_on(env: Any) -> bool:
    """Makes the open env render arrays if it can, and returns whether it does.

    The mode is set after opening, since a factory need not take a `render_mode` and hardware opens only once.
    """
    inner = getattr(env, "unwrapped", env)
    if (mode := getattr(env, "render_mode", None)) is not None:
        return bool(mode == _MODE)
    if modes := getattr(inner, "metadata", {}).get("render_modes"):
        if _MODE in modes:
            inner.render_mode = _MODE
        return _MODE in modes
    return getattr(type(inner), "render", gym.Env.render) not in (gym.Env.render, VectorEnv.render)


def _observed_picture(image: Array, space: spaces.Box) -> Array:
    channels_last = has_channels_last(space)
    if image.ndim == 4:  # It is a stack of frames.
        image = image[-1]
    if image.ndim == 3 and not channels_last:
        image = np.moveaxis(image, 0, -1)
    image = _colours(image, may_have_alpha=channels_last)
    if image.dtype != np.uint8 or space.high.max() < 255:
        low, high = float(space.low.min()), float(space.high.max())
        if not high - low < 2**16:  # Such bounds say nothing of the values.
            low, high = float(image.min()), float(image.max())
        image = (image.astype(np.float32) - low) * (255 / (high - low or 1))
    return _as_bytes(image)


def _colours(image: Array, may_have_alpha: bool) -> Array:
    """Returns 1 or 3 channels of an image. Of frames stacked along the channels, it takes the newest."""
    if image.ndim == 2:
        return image[..., None]
    channels = image.shape[2]
    if channels == 4 and may_have_alpha:
        return image[..., :3]
    return image[..., -3:] if channels % 3 == 0 else image[..., -1:]


def _as_bytes(image: Array) -> Array:
    return np.ascontiguousarray(image if image.dtype == np.uint8 else image.clip(0, 255).round(), np.uint8)
