"""Feeds the user's own `VecNormalize` with the steps that the unroller has made."""

import contextlib
from collections.abc import Iterator
from typing import Any

from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecEnv, VecNormalize, VecTransposeImage, unwrap_vec_wrapper

from alf_async.integrations.sb3_normalizer import observation_statistics


class VecNormalizeFeed:
    """`env` is the model's: `vec_normalize`, or a VecTransposeImage around it."""

    def __init__(self, env: VecEnv, vec_normalize: VecNormalize) -> None:
        self.env, self.vec_normalize = env, vec_normalize
        self._marked: list[tuple[RunningMeanStd, RunningMeanStd]] = []  # each with its copy

    @contextlib.contextmanager
    def reading(self, recorded: VecEnv) -> Iterator[None]:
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
            vars(moments).update(vars(earlier))  # in place, since an evaluation env may share the object

    def raw_observation(self) -> Any:
        """The newest one, with images in the order of channels that the replay buffer has."""
        raw = self.vec_normalize.get_original_obs()
        return self.env.transpose_observations(raw) if isinstance(self.env, VecTransposeImage) else raw

    @contextlib.contextmanager
    def storing(self) -> Iterator[None]:
        """Stable-Baselines3 stores `old_obs`, which has not been through an outer VecTransposeImage."""
        own, self.vec_normalize.old_obs = self.vec_normalize.old_obs, self.raw_observation()
        try:
            yield
        finally:
            self.vec_normalize.old_obs = own
