"""The convolutional encoder."""

import math
from collections.abc import Sequence

import torch
from gymnasium import spaces
from torch import nn

from alf_async.config import configurable
from alf_async.core.errors import ConfError
from alf_async.core.spaces import Space, StackedImage, has_channels_last, height_and_width
from alf_async.core.validation import Few, Width

# Each is (channels, kernel size, stride).
_ATARI_LAYERS = ((32, 8, 4), (64, 4, 2), (64, 3, 1))  # Mnih et al. 2015
_GRID_LAYERS = ((16, 3, 1),)
_HALVING_LAYER = (64, 3, 2)
_SMALLEST_ATARI_SIDE = 36
_LARGEST_FINAL_AREA = 100  # positions that reach the linear layer


@configurable
class ImageEncoder(nn.Module):
    """Encodes [H, W], [C, H, W] or [H, W, C], or the last two with a leading axis of frames.

    Args:
        output_size: The number of features of each image.
        conv_layers: A list of (channels, kernel size, stride). The default is the three layers of the Atari
            DQN, or one 3x3 layer under 36 pixels. Layers of stride 2 follow until at most 100 positions are
            left.
        channels_last: Whether an image is `[H, W, C]`. By default two equal neighbouring axes are the
            picture, or else the shorter end holds the channels.
    """

    def __init__(
        self,
        space: Space,
        output_size: Width = 256,
        conv_layers: Sequence[tuple[Width, Few, Few]] | None = None,
        channels_last: bool | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(space, spaces.Box) or len(space.shape) not in (2, 3, 4):
            raise ConfError(f"ImageEncoder needs a Box with 2 to 4 axes, not {space}. Use make_encoder.")
        self.output_size = output_size
        self._channels_last = has_channels_last(space, channels_last)
        if (
            isinstance(space, StackedImage)
            and space.is_guess
            and channels_last not in (None, self._channels_last)
        ):
            raise ConfError(
                f"ImageEncoder.channels_last is {channels_last}, but FrameStacker guessed the opposite and "
                f"made the shape {space.shape}. Set FrameStacker.channels_last = {channels_last} too."
            )
        sides = height_and_width(space.shape, self._channels_last)
        channels = math.prod(space.shape) // math.prod(sides)
        self.shape = (channels, *sides)
        peak = max(abs(float(space.low.min())), abs(float(space.high.max())))
        self.scale = 1 / peak if 0 < peak < 2**16 else 1.0  # wider bounds say nothing of the values
        self.levels: nn.Module | None = None  # an algorithm's own way to scale, in place of the bound's

        layers: list[nn.Module] = []
        for outputs, kernel, stride in _default_layers(sides) if conv_layers is None else conv_layers:
            padding, sides = _fit(sides, kernel, stride)
            layers += [nn.Conv2d(channels, outputs, kernel, stride, padding), nn.ReLU()]
            channels = outputs
        linear = nn.Linear(channels * math.prod(sides), output_size)
        self.layers = nn.Sequential(*layers, nn.Flatten(), linear, nn.ReLU())

    def planes(self, image: torch.Tensor) -> torch.Tensor:
        """As float32 [batch, channels, height, width]."""
        if self._channels_last:
            image = image.movedim(-1, -3)
        return image.reshape(-1, *self.shape).float()

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        planes = self.planes(image)
        return self.layers(planes * self.scale if self.levels is None else self.levels(planes))


def _fit(sides: tuple[int, int], kernel: int, stride: int) -> tuple[tuple[int, int], tuple[int, int]]:
    """The least padding with which a convolution sees every pixel, and the sides of its output."""
    rows, columns = (math.ceil(max(kernel - side, (kernel - side) % stride) / 2) for side in sides)
    height, width = sides[0] + 2 * rows, sides[1] + 2 * columns
    return (rows, columns), ((height - kernel) // stride + 1, (width - kernel) // stride + 1)


def _default_layers(sides: tuple[int, int]) -> list[tuple[int, int, int]]:
    layers: list[tuple[int, int, int]] = list(
        _ATARI_LAYERS if min(sides) >= _SMALLEST_ATARI_SIDE else _GRID_LAYERS
    )
    for _, kernel, stride in layers:
        _, sides = _fit(sides, kernel, stride)
    while math.prod(sides) > _LARGEST_FINAL_AREA:
        layers.append(_HALVING_LAYER)
        _, sides = _fit(sides, *_HALVING_LAYER[1:])
    return layers
