"""Transformers that scale by running statistics of every step so far."""

from collections.abc import Sequence

import numpy as np
import torch
from gymnasium import spaces
from torch import nn

from alf_async.config import configurable
from alf_async.core.nest import Nest, Path, map_with_path, pick
from alf_async.core.spaces import Space, is_image
from alf_async.core.validation import PositiveFloat
from alf_async.transformers.moments import ReadingMoments, RewardMoments
from alf_async.transformers.transformer import DataTransformer, map_space, select_leaves, space_like

_EPSILON = 1e-8


@configurable
class ObservationNormalizer(DataTransformer):
    """Gives each element mean 0 and variance 1, as float32.

    Args:
        clipping: The result is clipped at this many deviations.
        fields: The entries to normalise. The default is every float Box that is not an image.
    """

    traceable = True

    def __init__(
        self, observation_space: Space, clipping: PositiveFloat = 10.0, fields: Sequence[str] | None = None
    ) -> None:
        shapes = {
            path: leaf.shape
            for path, leaf in select_leaves(observation_space, fields, "ObservationNormalizer").items()
            if isinstance(leaf, spaces.Box)
            and leaf.low.size
            and (fields is not None or _holds_readings(leaf))
        }

        def output_space(path: Path, leaf: Space) -> Space:
            if path not in shapes:
                return leaf
            high = np.full(shapes[path], np.inf, np.float32)
            return space_like(leaf, np.full_like(high, -np.inf), high)

        super().__init__(map_space(output_space, observation_space))
        self._clipping = clipping
        self.moments_by_path = {path: ReadingMoments(shape) for path, shape in shapes.items()}
        self.moments = nn.ModuleList(self.moments_by_path.values())

    def transform_observation(self, observation: Nest) -> Nest:
        return map_with_path(self._normalize, observation)

    def update_statistics(self, observation: Nest, reward: torch.Tensor) -> None:
        for path, moments in self.moments_by_path.items():
            moments.update(pick(observation, path))

    def _normalize(self, path: Path, values: torch.Tensor) -> torch.Tensor:
        if path not in self.moments_by_path:
            return values
        moments = self.moments_by_path[path]
        return moments.scores(values, (moments.variance + _EPSILON).sqrt(), self._clipping)


def _holds_readings(box: spaces.Box) -> bool:
    """Floats that the default encoder takes for a vector or a table, and not for a picture."""
    return np.issubdtype(box.dtype, np.floating) and not is_image(box)


@configurable
class RewardNormalizer(DataTransformer):
    """Divides rewards by their root mean square.

    It subtracts no mean: that would change whether it pays to end an episode.

    Args:
        clip_value: The result is clipped at this size.
    """

    traceable = True

    def __init__(self, observation_space: Space, clip_value: PositiveFloat = 10.0) -> None:
        super().__init__(observation_space)
        self._clip_value = clip_value
        self.moments = RewardMoments()

    def transform_reward(self, reward: torch.Tensor) -> torch.Tensor:
        size = (self.moments.variance + self.moments.mean.square() + _EPSILON).sqrt()
        return (reward / size.float()).clamp(-self._clip_value, self._clip_value)

    def update_statistics(self, observation: Nest, reward: torch.Tensor) -> None:
        self.moments.update(reward)
