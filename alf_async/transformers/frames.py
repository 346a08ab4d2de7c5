"""Frame stacking."""

from collections.abc import Sequence

import numpy as np
import torch

from alf_async.config import configurable
from alf_async.core.images import has_channels_last
from alf_async.core.nest import Nest, Path, map_with_path
from alf_async.core.spaces import Space, bounds
from alf_async.core.validation import PositiveInt
from alf_async.transformers.leaves import map_space, select_leaves, space_like
from alf_async.transformers.transformer import DataTransformer


@configurable
class FrameStacker(DataTransformer):
    """Shows the last `stack_size` observations at once, oldest first.

    Vectors are concatenated and images are joined along their channels. Scalars and [H, W] gain a first
    axis. `fields` limits it to some entries of a nested observation, such as "camera" or "arm/q".
    """

    traceable = True

    def __init__(
        self,
        observation_space: Space,
        stack_size: PositiveInt = 4,
        fields: Sequence[str] | None = None,
        channels_last: bool | None = None,
    ) -> None:
        chosen = select_leaves(observation_space, fields, "FrameStacker")
        axes = {path: _joining_axis(leaf.shape or (), channels_last) for path, leaf in chosen.items()}
        super().__init__(
            map_space(
                lambda path, leaf: _stacked_space(leaf, stack_size, axes[path]) if path in axes else leaf,
                observation_space,
            )
        )
        self.history = stack_size - 1
        self._axes = axes

    def transform_observation(self, observation: Nest) -> Nest:
        return map_with_path(self._stack, observation)

    def _stack(self, path: Path, frames: torch.Tensor) -> torch.Tensor:
        if not self.history:
            frames = frames.unsqueeze(1)
        if path not in self._axes:
            return frames[:, -1]
        axis = self._axes[path]
        return frames if axis is None else frames.movedim(1, axis + 1).flatten(axis + 1, axis + 2)


def _joining_axis(shape: tuple[int, ...], channels_last: bool | None) -> int | None:
    """The axis of one frame along which frames are concatenated, or None for a new first axis."""
    if len(shape) in (0, 2):
        return None
    if len(shape) != 3:
        return 0
    return 2 if has_channels_last(shape, channels_last) else 0


def _stacked_space(leaf: Space, count: int, axis: int | None) -> Space:
    low, high = (
        np.stack([bound] * count) if axis is None else np.concatenate([bound] * count, axis)
        for bound in bounds(leaf)
    )
    return space_like(leaf, low, high)
