"""Moves each image of a batch by a few pixels at random, as DrQ does (Kostrikov et al. 2021)."""

import numpy as np
import torch

from alf_async.core.nest import Nest, Path, leaves_with_paths, map_with_path
from alf_async.core.spaces import Space, has_channels_last, height_and_width, is_image, space_nest
from alf_async.unroll.policy.devices import signed, upload
from alf_async.unroll.policy.masks import MASK


def shifted_images(space: Space, share: float) -> dict[Path, tuple[int, int]]:
    """Gives each image's largest shift in pixels, `share` of its shorter side, and the axis of its height."""
    images = {}
    for path, leaf in leaves_with_paths(space_nest(space, "observation")):
        if is_image(leaf) and path[:1] != (MASK,):  # a shifted mask would allow other moves
            channels_last = has_channels_last(leaf)
            if pixels := int(share * min(height_and_width(leaf.shape, channels_last))):
                images[path] = pixels, -3 if channels_last else -2
    return images


class RandomShifts:
    """The edge's pixels fill the gap. The frames of a stack move together, and each camera on its own."""

    def __init__(self, space: Space, share: float, random: np.random.Generator) -> None:
        self._images, self._random = shifted_images(space, share), random

    def __call__(self, observation: Nest) -> Nest:
        return map_with_path(self._shift, observation) if self._images else observation

    def _shift(self, path: Path, images: torch.Tensor) -> torch.Tensor:
        if path not in self._images:
            return images
        pixels, down = self._images[path]
        across, padded = down + 1, _padded(_padded(signed(images), down, pixels), down + 1, pixels)
        # Views of every crop, with the corner's two coordinates after the batch.
        steps, shape = padded.stride(), (len(images), 2 * pixels + 1, 2 * pixels + 1, *images.shape[1:])
        crops = padded.as_strided(shape, (steps[0], steps[down], steps[across], *steps[1:]))
        corners = self._random.integers(2 * pixels + 1, size=(len(images), 2))
        chosen = np.vstack([np.arange(len(images)), corners.T])
        if images.is_cpu:  # NumPy copies whole lines of pixels, and is several times faster here.
            shifted = torch.from_numpy(crops.numpy(force=True)[tuple(chosen)])
        else:
            shifted = crops[upload(chosen, images.device).unbind()]
        return shifted if shifted.dtype is images.dtype else shifted.view(images.dtype)


def _padded(images: torch.Tensor, axis: int, pixels: int) -> torch.Tensor:
    """torch's own padding takes neither bytes on every device nor channels last."""
    first, last = images.narrow(axis, 0, 1), images.narrow(axis, -1, 1)
    return torch.cat([*[first] * pixels, images, *[last] * pixels], axis)
