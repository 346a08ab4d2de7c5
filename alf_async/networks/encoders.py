"""Encoders turn a batch of observations, in the dtypes of their space, into float32 [batch, output_size]."""

import math
from collections.abc import Callable
from numbers import Integral
from typing import Any, TypeAlias

import numpy as np
import torch
from gymnasium import spaces
from torch import nn

from alf_async.config import configurable
from alf_async.core.errors import ConfError
from alf_async.core.nest import Nest, Path, leaves_with_paths, pick
from alf_async.core.spaces import Features, Space, bounds, is_image, space_nest
from alf_async.core.validation import Width
from alf_async.networks.images import ImageEncoder

# From an observation space to an nn.Module that has `output_size: int`.
EncoderCtor: TypeAlias = Callable[..., Any]


def build_encoder(ctor: EncoderCtor, space: Space) -> Any:
    """Calls a constructor that may be the user's."""
    encoder = ctor(space)
    if not isinstance(getattr(encoder, "output_size", None), Integral):
        raise ConfError(
            f"The encoder {type(encoder).__name__} has no integer output_size. "
            "Set self.output_size to the number of features that it returns for one observation."
        )
    return encoder


@configurable
def make_encoder(
    space: Space, image_encoder_ctor: EncoderCtor = ImageEncoder, projection_size: Width = 64
) -> Any:
    """Chooses an encoder for each leaf of `space` and joins their outputs. Only cameras have weights.

    Args:
        image_encoder_ctor: Builds the encoder of each image.
        projection_size: The features that a frozen encoder gives for a camera pass through one learned
            layer of this width.
    """

    def encoder_for(leaf: Space) -> Any:
        if isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete):
            return OneHotEncoder(leaf)
        if isinstance(leaf, Features):
            return FeatureProjection(leaf.shape[0], projection_size)
        return build_encoder(image_encoder_ctor, leaf) if is_image(leaf) else VectorEncoder(leaf)

    parts = {path: encoder_for(leaf) for path, leaf in leaves_with_paths(space_nest(space, "observation"))}
    if not any(part.output_size for part in parts.values()):
        raise ConfError(f"The observation space {space} holds no values. Give it one, such as Discrete(1).")
    return parts[()] if () in parts else NestEncoder(parts)


class VectorEncoder(nn.Module):
    """Flattens a Box or MultiBinary. Integers with bounds, such as bytes, are scaled into [-1, 1]."""

    scale: torch.Tensor | None

    def __init__(self, space: Space) -> None:
        super().__init__()
        low, high = bounds(space)
        self.output_size = low.size
        self._is_flat = low.ndim == 1
        peak = np.maximum(np.abs(low.astype(float)), np.abs(high.astype(float))).ravel()
        scaled = (low.dtype.kind in "iu") & (peak > 1) & (peak < 2**16)  # wider bounds say nothing
        scale = torch.tensor(1 / np.where(scaled, peak, 1), dtype=torch.float32) if scaled.any() else None
        self.register_buffer("scale", scale, persistent=False)

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        if not self._is_flat:
            values = values.reshape(values.shape[0], self.output_size)
        return values.float() if self.scale is None else values.float() * self.scale


class FeatureProjection(nn.Sequential):
    """Narrows a frozen encoder's hundreds of features, which would drown the few readings beside them."""

    def __init__(self, input_size: int, output_size: int) -> None:
        super().__init__(nn.Linear(input_size, output_size), nn.LayerNorm(output_size), nn.Tanh())
        self.output_size = output_size


class OneHotEncoder(nn.Module):
    """One output for each value of each element of a Discrete or MultiDiscrete."""

    element: torch.Tensor  # [output_size]: which element each output looks at
    value: torch.Tensor  # [output_size]: and the value that turns it on

    def __init__(self, space: Space) -> None:
        super().__init__()
        low, high = (bound.ravel().astype(np.int64) for bound in bounds(space))
        counts = high - low + 1
        self.output_size = int(counts.sum())
        self._elements = math.prod(space.shape or ())
        value = np.arange(self.output_size) + np.repeat(low - (counts.cumsum() - counts), counts)
        element = np.repeat(np.arange(self._elements), counts)
        self.register_buffer("element", torch.tensor(element), persistent=False)
        self.register_buffer("value", torch.tensor(value), persistent=False)

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        values = values.reshape(values.shape[0], self._elements).long()
        if self._elements != 1:
            values = values.index_select(1, self.element)
        return (values == self.value).float()


class NestEncoder(nn.Module):
    """Concatenates the encodings of the leaves of a Dict or Tuple, in the space's order."""

    def __init__(self, parts: dict[Path, Any]) -> None:
        super().__init__()
        self.paths = list(parts)
        self.parts = nn.ModuleList(parts.values())
        self.output_size = sum(part.output_size for part in parts.values())

    def forward(self, nest: Nest) -> torch.Tensor:
        pairs = zip(self.paths, self.parts, strict=True)
        return torch.cat([part(pick(nest, path)) for path, part in pairs], dim=1)
