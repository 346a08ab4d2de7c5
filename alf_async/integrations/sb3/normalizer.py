"""Feeds the user's `VecNormalize` with the unroller's steps, and sends its statistics to the policy."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecEnv, VecNormalize, VecTransposeImage, unwrap_vec_wrapper
from torch import nn

from alf_async.core.nest import Nest
from alf_async.core.spaces import Array, Space


def observation_statistics(source: VecNormalize | None) -> dict[str | None, RunningMeanStd]:
    """Returns the statistics by the key that they normalise. That is None unless the space is a Dict."""
    if source is None or not source.norm_obs:
        return {}
    if isinstance(source.obs_rms, dict):
        return {key: source.obs_rms[key] for key in source.norm_obs_keys or ()}
    return {None: source.obs_rms}


class VecNormalizeCopy(nn.Module):
    """Normalises observations in the unroller as `source` does. Without a source, it changes nothing.

    It keeps the statistics as buffers, which travel with the weights, and keeps no reference to `source`.
    """

    def __init__(self, source: VecNormalize | None) -> None:
        super().__init__()
        statistics = observation_statistics(source)
        self._keys = list(statistics)
        self.arrays = nn.ModuleList(_ArrayNormalizer(moments.mean.shape) for moments in statistics.values())
        if source is not None:
            self.copy_statistics(source)

    def copy_statistics(self, source: VecNormalize) -> None:
        statistics = observation_statistics(source)
        for key, array in self._by_key().items():
            array.mean.copy_(torch.as_tensor(statistics[key].mean))
            array.std.copy_(torch.as_tensor(np.sqrt(statistics[key].var + source.epsilon)))
            array.clip.fill_(source.clip_obs)

    def normalize(self, observation: Nest) -> Nest:
        return self._convert(observation, _ArrayNormalizer.normalize)

    def normalized_space(self, space: Space) -> Space:
        """Returns what `VecNormalize` makes of the env's observation space."""
        if isinstance(space, spaces.Dict):
            return spaces.Dict(self._convert(space.spaces, _ArrayNormalizer.normalized_space))
        return self._convert(space, _ArrayNormalizer.normalized_space)

    def _convert(self, whole: Any, convert: Callable[["_ArrayNormalizer", Any], Any]) -> Any:
        arrays = self._by_key()
        if isinstance(whole, dict):
            return {key: convert(arrays[key], part) if key in arrays else part for key, part in whole.items()}
        return convert(arrays[None], whole) if None in arrays else whole

    def _by_key(self) -> dict[str | None, Any]:
        return dict(zip(self._keys, self.arrays, strict=True))


class _ArrayNormalizer(nn.Module):
    mean: torch.Tensor
    std: torch.Tensor
    clip: torch.Tensor

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        for name, size in {"mean": shape, "std": shape, "clip": ()}.items():
            self.register_buffer(name, torch.zeros(size, dtype=torch.float64))

    def normalize(self, batch: Array) -> Array:
        if batch.shape[1:] != self.mean.shape:  # The VecNormalize is around a VecTransposeImage.
            batch = VecTransposeImage.transpose_image(batch)
        scaled, clip = (batch - self.mean.numpy(force=True)) / self.std.numpy(force=True), self.clip.item()
        return scaled.clip(-clip, clip).astype(np.float32)

    def normalized_space(self, space: Any) -> Space:
        shape, clip = tuple(self.mean.shape), self.clip.item()
        if is_image_space(space) and shape in (space.shape, (space.shape[2], *space.shape[:2])):
            return spaces.Box(-clip, clip, shape, np.float32)
        return space


class VecNormalizeFeed:
    """Passes the unroller's steps through the user's `VecNormalize`, in the trainer.

    `env` is the model's env, which is `vec_normalize` or a VecTransposeImage around it.
    """

    def __init__(self, env: VecEnv, vec_normalize: VecNormalize) -> None:
        self.env, self.vec_normalize = env, vec_normalize
        self._marked: list[tuple[RunningMeanStd, RunningMeanStd]] = []  # statistics, and a copy of each

    @contextlib.contextmanager
    def reading(self, recorded: VecEnv) -> Iterator[None]:
        """Inside, the `VecNormalize` takes its steps from `recorded` in place of its own env."""
        own_venv = self.vec_normalize.venv
        transposer = unwrap_vec_wrapper(own_venv, VecTransposeImage)
        self.vec_normalize.venv = VecTransposeImage(recorded, transposer.skip) if transposer else recorded
        try:
            yield
        finally:
            self.vec_normalize.venv = own_venv

    def mark(self) -> None:
        """Call this before an observation that must not stay in the statistics, and `roll_back` after it."""
        statistics = observation_statistics(self.vec_normalize).values()
        self._marked = [(moments, moments.copy()) for moments in statistics]

    def roll_back(self) -> None:
        while self._marked:
            moments, earlier = self._marked.pop()
            # The object is changed in place, since an evaluation env may share it.
            vars(moments).update(vars(earlier))

    def raw_observation(self) -> Any:
        """Returns the newest observation unnormalised, with the channels of images as replay has them."""
        raw = self.vec_normalize.get_original_obs()
        return self.env.transpose_observations(raw) if isinstance(self.env, VecTransposeImage) else raw

    @contextlib.contextmanager
    def storing(self) -> Iterator[None]:
        """Inside, `old_obs` is in the form that replay needs.

        Stable-Baselines3 stores that attribute, which has not been through an outer VecTransposeImage.
        """
        own, self.vec_normalize.old_obs = self.vec_normalize.old_obs, self.raw_observation()
        try:
            yield
        finally:
            self.vec_normalize.old_obs = own
