"""Finds the units of an env's observations and rewards, so that the user need not."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import nn

from alf_async.core.nest import Nest, Path, leaves_with_paths, map_with_path, pick
from alf_async.core.spaces import Features, Space, is_image, space_nest
from alf_async.networks.encoders import EncoderCtor, NestEncoder, build_encoder
from alf_async.networks.images import ImageEncoder
from alf_async.networks.normalized import BatchRenorm
from alf_async.transformers.moments import UNBOUNDED, ReadingMoments, RewardMoments
from alf_async.transformers.transformer import map_space
from alf_async.unroll.policy.upgrading import Upgradable

_MOST_DEVIATIONS = 10.0
_ROUNDING = 1e-6  # of a reading's size: float32 cannot tell apart what is much closer
_TINY = 1e-30  # keeps 0 / 0 away
_MOST_LEVEL = 2.0  # where black is 0 and white is 1
_NO_ECHO = 65535  # a depth camera's code for a pixel that it could not measure
_GROWING_STEPS = 6000, 15_000
_LARGEST_RETURN = 4.0  # in scaled units, which leaves the critics' range of 5 room for a better policy


class StandardizedEncoder(Upgradable):
    """Gives each reading mean 0 and variance 1 before an encoder sees it. Choices pass as they are.

    No fixed epsilon is added to the variance, so micrometres work like kilometres. A constant becomes 0.
    Pictures pass as they are too, and an ImageEncoder among the parts is given their levels.
    Features that are learned, such as a camera's, are standardised after the encoder.
    """

    def __init__(self, space: Space, encoder_ctor: EncoderCtor) -> None:
        super().__init__()
        self.moments_by_path = {
            path: ReadingMoments(leaf.shape)
            for path, leaf in leaves_with_paths(space_nest(space, "observation"))
            if isinstance(leaf, spaces.Box) and leaf.low.size and not is_image(leaf)
        }
        self.moments = nn.ModuleList(self.moments_by_path.values())
        self.encoder = build_encoder(encoder_ctor, map_space(self._standardized_space, space))
        self.output_size = self.encoder.output_size
        nest = self.encoder if isinstance(self.encoder, NestEncoder) else NestEncoder({(): self.encoder})
        parts: Any = nest.parts
        self._cameras: dict[Path, Any] = {
            path: part
            for path, part in zip(nest.paths, parts, strict=True)
            if isinstance(part, ImageEncoder) and path not in self.moments_by_path
        }
        for camera in self._cameras.values():
            camera.levels = Levels(camera.shape[0], camera.scale)
        learns = [any(weight.requires_grad for weight in part.parameters()) for part in parts]
        learned = [flag for flag, part in zip(learns, parts, strict=True) for _ in range(part.output_size)]
        self.renorm = BatchRenorm(torch.tensor(learned)) if any(learned) else nn.Identity()

    def observe(self, observation: Nest) -> None:
        for path, moments in self.moments_by_path.items():
            moments.update(pick(observation, path))
        for path, camera in self._cameras.items():
            camera.levels.observe(camera.planes(pick(observation, path)))

    def forward(self, observation: Nest) -> torch.Tensor:
        return self.renorm(self.encoder(map_with_path(self._standardize, observation)))

    def upgrade(self, stored: dict[str, Any], prefix: str) -> None:
        """A network that has learned from pictures divided by their bound keeps getting those."""
        for name, camera in self.named_modules(prefix=prefix.removesuffix("."), remove_duplicate=False):
            is_stored = f"{name}.layers.0.weight" in stored
            if camera in self._cameras.values() and is_stored and f"{name}.levels.gain" not in stored:
                by_bound = Levels(camera.shape[0], camera.scale, UNBOUNDED)
                stored |= by_bound.state_dict(prefix=f"{name}.levels.")

    def _standardized_space(self, path: Path, leaf: Space) -> Space:
        kind = Features if isinstance(leaf, Features) else spaces.Box
        return kind(-_MOST_DEVIATIONS, _MOST_DEVIATIONS, leaf.shape) if path in self.moments_by_path else leaf

    def _standardize(self, path: Path, values: torch.Tensor) -> torch.Tensor:
        if path not in self.moments_by_path:
            return values
        moments = self.moments_by_path[path]
        deviation = moments.variance.sqrt().maximum(_ROUNDING * moments.mean.abs() + _TINY)
        return moments.scores(values, deviation, _MOST_DEVIATIONS)


class Levels(nn.Module):
    """Spreads each channel of a picture from 0 to 1, by the darkest and brightest that frames have shown."""

    gain: torch.Tensor  # [channels, 1, 1]
    offset: torch.Tensor
    most: torch.Tensor  # the size at which the result is clipped. UNBOUNDED keeps the bound's scale

    def __init__(self, channels: int, bound_scale: float, most: float = _MOST_LEVEL) -> None:
        super().__init__()
        self._bound_scale = bound_scale
        self.extremes = ReadingMoments((2, channels, 1, 1))  # of each frame
        self.register_buffer("gain", torch.full((channels, 1, 1), bound_scale))
        self.register_buffer("offset", torch.zeros(channels, 1, 1))
        self.register_buffer("most", torch.full((channels, 1, 1), most))

    def observe(self, planes: torch.Tensor) -> None:
        if self.most[0] == UNBOUNDED:
            return
        darkest = planes.amin((2, 3), keepdim=True)
        brightest = planes.where(planes != _NO_ECHO, darkest).amax((2, 3), keepdim=True)
        self.extremes.update(torch.stack([darkest, brightest], dim=1))
        black, white = self.extremes.low[0], self.extremes.high[1]
        has_contrast = white - black > _ROUNDING * black.abs() + _TINY
        self.gain.copy_(torch.where(has_contrast, 1 / (white - black), self._bound_scale))
        self.offset.copy_(-black * self.gain)

    def forward(self, planes: torch.Tensor) -> torch.Tensor:
        return torch.addcmul(self.offset, planes, self.gain).clamp(-self.most, self.most)


class Discount(nn.Module):
    """With a long horizon from the start, a robot that can fall learns to stand still. So it grows.

    Only replay reads it. It is a module because a change among an algorithm's own values ends compilation.
    """

    def __init__(self, first: float, last: float) -> None:
        super().__init__()
        self._ends, self.now = (first, last), last

    def follow(self, env_steps: float) -> None:
        self.now = float(np.interp(env_steps, _GROWING_STEPS, self._ends))


class RewardScale(Upgradable):
    """Divides rewards by the spread of the discounted return, or by more to keep values in their range."""

    def __init__(self, gamma: float) -> None:
        super().__init__()
        self.moments = RewardMoments(gamma)

    def observe(self, reward: torch.Tensor, discount: torch.Tensor, source: torch.Tensor) -> None:
        self.moments.update(reward, discount, source)

    def forward(self, reward: torch.Tensor) -> torch.Tensor:
        scale = self.moments.variance.sqrt().maximum(self.moments.largest / _LARGEST_RETURN + _TINY)
        return (reward / scale).float()

    def upgrade(self, stored: dict[str, Any], prefix: str) -> None:
        if f"{prefix}largest" in stored:
            stored[f"{prefix}moments.largest"] = stored.pop(f"{prefix}largest")
