"""Puts a frozen encoder's features in place of the frames, in the rows that a learner keeps."""

import dataclasses

import numpy as np
import torch

from alf_async.core.errors import ConfError
from alf_async.core.layout import Layout, Rows
from alf_async.core.nest import Path, path_name
from alf_async.transformers.frozen import OWN_INFO, SETTING, FrozenEncoder

_FRAMES_AT_ONCE = 16


class FeatureRows:
    """Features that the acting policy recorded are taken as they are. Only other frames are encoded."""

    def __init__(self, seen: Layout, encoder: FrozenEncoder, prefix: Path, device: torch.device) -> None:
        recorded = seen.policy_info or {encoder.key: (), OWN_INFO: ()}  # a background policy records nothing
        if encoder.key not in recorded:
            raise ConfError(
                f"{SETTING} has other weights in the unroller than in the trainer. Each process loads the "
                "conf, so give a function that makes the module, and the same files on each machine.",
                setting=SETTING,
            )
        space = encoder.feature_space(seen.observation_space, prefix)
        self.layout = dataclasses.replace(seen, observation_space=space, policy_info=recorded[OWN_INFO])
        self._encoder, self._device = encoder, device
        self._cameras = {path_name("observation", (*prefix, *path)): path for path in encoder.paths}

    def __call__(self, rows: Rows) -> Rows:
        kept, given = self.layout.empty(len(rows)), set(rows.dtype.names or ())
        for name in set(kept.dtype.names or ()) - self._cameras.keys():
            origin = name.replace("policy_info", f"policy_info/{OWN_INFO}", name.startswith("policy_info"))
            if origin in given and rows.dtype[origin].shape == kept.dtype[name].shape:
                kept[name] = rows[origin]
        for index, (name, path) in enumerate(self._cameras.items()):
            features = kept[name]
            if (origin := path_name("policy_info", (self._encoder.key, index))) in given:
                features[...] = rows[origin]
            # A row that the policy did not answer, such as an episode's last, has zeros.
            missing = np.flatnonzero(~features.any(1) | ~np.isfinite(features).all(1))
            for start in range(0, len(missing), _FRAMES_AT_ONCE):
                places = missing[start : start + _FRAMES_AT_ONCE]
                with torch.no_grad():
                    frames = torch.from_numpy(rows[name][places]).to(self._device)
                    features[places] = self._encoder(path, frames).cpu().numpy()
        return kept
