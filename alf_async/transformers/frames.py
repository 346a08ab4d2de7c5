"""Frame stacking."""

from collections.abc import Sequence
from typing import Literal, TypeAlias

import numpy as np
import torch
from gymnasium import spaces

from alf_async.config import configurable
from alf_async.core.nest import Nest, Path, map_with_path
from alf_async.core.spaces import Space, StackedImage, bounds, has_channels_last, is_image
from alf_async.core.validation import Few
from alf_async.transformers.transformer import DataTransformer, map_space, select_leaves, space_like

_Join: TypeAlias = Literal["flat", "new axis", "first axis", "last axis"]


@configurable
class FrameStacker(DataTransformer):
    """Shows the last observations at once, oldest first.

    Images are joined along their channels, which [H, W] gains as a first axis. All else is flattened.

    Args:
        stack_size: How many observations the policy sees.
        fields: The entries to stack. The default is all.
        channels_last: Whether an image is `[H, W, C]`. By default that is guessed from its shape.
    """

    traceable = True

    def __init__(
        self,
        observation_space: Space,
        stack_size: Few = 4,
        fields: Sequence[str] | None = None,
        channels_last: bool | None = None,
    ) -> None:
        chosen = select_leaves(observation_space, fields, "FrameStacker")
        stacks = {path: _plan(leaf, stack_size, channels_last) for path, leaf in chosen.items()}
        super().__init__(
            map_space(lambda path, leaf: stacks[path][0] if path in stacks else leaf, observation_space)
        )
        self.history = stack_size - 1
        self._joins = {path: join for path, (_, join) in stacks.items()}

    def transform_observation(self, observation: Nest) -> Nest:
        return map_with_path(self._stack, observation)

    def _stack(self, path: Path, frames: torch.Tensor) -> torch.Tensor:
        if not self.history:
            frames = frames.unsqueeze(1)
        if path not in self._joins:
            return frames[:, -1]
        match self._joins[path]:
            case "flat":
                return frames.flatten(1)
            case "new axis":
                return frames
            case "first axis":
                return frames.flatten(1, 2)
            case "last axis":
                return frames.movedim(1, 3).flatten(3, 4)


def _plan(leaf: Space, count: int, stated: bool | None) -> tuple[Space, _Join]:
    """Returns the space of `count` frames, and how they are joined."""
    if not is_image(leaf, stated):
        return space_like(leaf, *(np.tile(bound.ravel(), count) for bound in bounds(leaf))), "flat"
    assert isinstance(leaf, spaces.Box)
    if len(leaf.shape) == 2:
        low, high = (np.stack([bound] * count) for bound in bounds(leaf))
        return StackedImage(low, high, channels_last=False, is_guess=False), "new axis"
    channels_last = has_channels_last(leaf, stated)
    is_guess = leaf.is_guess if isinstance(leaf, StackedImage) else stated is None
    axis = 2 if channels_last and len(leaf.shape) == 3 else 0
    low, high = (np.concatenate([bound] * count, axis) for bound in bounds(leaf))
    return StackedImage(low, high, channels_last, is_guess), "last axis" if axis else "first axis"
