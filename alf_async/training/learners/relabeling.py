"""Gives rows what their recording may lack: base actions, the safeguards' verdicts, rewards and features."""

import dataclasses
import logging
import math
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from alf_async.core.errors import ConfError
from alf_async.core.layout import Layout, Rows
from alf_async.core.nest import Nest, Path, leaves_with_paths, path_name
from alf_async.core.safeguards import violations
from alf_async.core.spaces import bounds
from alf_async.core.steps import StepType
from alf_async.core.transitions import TransitionPairer, continues
from alf_async.training.learners.outliers import OutlierFilter
from alf_async.transformers.frozen import OWN_INFO, SETTING, FrozenEncoder
from alf_async.unroll.plant.actions import row_reader
from alf_async.unroll.plant.base_actions import BaseActions, as_base
from alf_async.unroll.plant.fallback import as_verdict
from alf_async.unroll.plant.writer import BadValue, as_numbers
from alf_async.unroll.policy.devices import upload

LIVE = "the env"  # the origin of rows that have just come
_FRAMES_AT_ONCE = 16
_SETTING = "TrainerConfig.reward_function"
_COMPARED_ROWS = 1000
_CLOCK_SHOWS_SECONDS = 0.1  # between two askings, so that a base that reads the clock answers otherwise
_LARGEST_REWARD = float(np.finfo(np.float32).max)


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
                    frames = upload(rows[name][places], self._device)
                    features[places] = self._encoder(path, frames).cpu().numpy()
        return kept


class Relabeler:
    """Takes one stream of rows, in their order. It never changes the rows that it is given."""

    def __init__(
        self,
        layout: Layout,
        base: Any,
        reward_function: Callable[..., Any] | None,
        with_features: Callable[[Rows], Rows] | None = None,
        is_unsafe: Callable[[Nest], Any] | None = None,
        is_quiet: bool = False,
    ) -> None:
        self._with_features, self._is_unsafe = with_features, is_unsafe
        self._layout, self._base, self._reward_function = layout, base, reward_function
        self._pairer, self._has_told = TransitionPairer(layout), is_quiet
        self._outliers = OutlierFilter(layout)
        self._controllers: dict[int, tuple[Rows, BaseActions]] = {}  # by source
        self._base_columns = [
            path_name("base_action", path) for path, _ in leaves_with_paths(layout.specs["base_action"])
        ]

    def __call__(self, rows: Rows, origin: str, is_of_this_run: bool) -> Rows:
        """Rows with the columns that a learner keeps."""
        rows = self._as_seen(rows, origin, is_of_this_run)
        return self._with_features(rows) if self._with_features else rows

    def _as_seen(self, rows: Rows, origin: str, is_of_this_run: bool) -> Rows:
        """Rows with the columns of `layout.seen`. Another run's base actions may be another base's."""
        layout = self._layout
        lacks_info = layout.goal_rules and layout.env_info and rows.dtype != layout.dtype  # for hindsight
        must_judge = layout.has_safeguards and origin != LIVE  # The conf's rules may have changed since.
        if not (layout.has_base or self._reward_function or lacks_info or must_judge):
            return rows
        names = rows.dtype.names or ()
        has_base_actions = is_of_this_run and all(
            name in names and np.isfinite(rows[name]).all() for name in self._base_columns
        )
        if rows.dtype != layout.dtype or self._reward_function or must_judge or not has_base_actions:
            rows = self._copy_in_layout(rows)
        if must_judge:
            self._judge(rows, origin)
        if layout.has_base and not has_base_actions:
            self._ask_base(rows, origin)
        if self._reward_function:
            self._recompute_rewards(self._reward_function, rows, origin)
            rows = self._outliers.of_rewards(rows, _SETTING)
        return layout.as_seen(rows)

    def base_gives_the_same(self, newest: Rows) -> bool | None:
        """Replays these rows' last episode. Returns None without one, or if the base is not repeatable."""
        if as_base(self._base).depends_on_timing or (stored := _last_answered_episode(newest)) is None:
            return None
        first, second = self._copy_in_layout(stored), self._copy_in_layout(stored)
        self._ask_base(first, "this run")
        size = np.ptp(bounds(self._layout.action_space), axis=0)
        if (np.abs(first["base_action"] - stored["base_action"]) <= 1e-4 * size).all():
            return True
        time.sleep(_CLOCK_SHOWS_SECONDS)
        self._ask_base(second, "this run")
        return False if np.array_equal(first["base_action"], second["base_action"]) else None

    def _copy_in_layout(self, rows: Rows) -> Rows:
        copy = self._layout.empty(len(rows))
        for name in copy.dtype.names or ():
            if name in (rows.dtype.names or ()) and rows.dtype[name].shape == copy.dtype[name].shape:
                copy[name] = rows[name]
            elif name.startswith("env_info/"):
                copy[name] = np.nan
        return copy

    def _judge(self, rows: Rows, origin: str) -> None:
        """A recording that lacks a limited key says nothing of it."""
        layout = self._layout
        limits = {
            key: each
            for key, each in layout.info_limits.items()
            if not np.isnan(rows[f"env_info/{key}"]).all()
        }
        rows["violated"], rows["unsafe"] = np.any([*violations(rows, limits).values()], axis=0), False
        if self._is_unsafe:
            read = row_reader(layout, row := layout.empty(1), 0, "observation")
            try:
                for index in range(len(rows)):
                    row[0] = rows[index]
                    rows["unsafe"][index] = as_verdict(self._is_unsafe(read()))
            except BadValue as error:
                raise ConfError(f"On a step from {origin}, {error}", setting="is_unsafe") from None

    def _ask_base(self, rows: Rows, origin: str) -> None:
        for index, source in enumerate(rows["source"].tolist()):
            if source not in self._controllers:
                row = self._layout.example(1)
                self._controllers[source] = row, BaseActions(self._base, self._layout, row)
            row, base = self._controllers[source]
            row[0] = rows[index]
            base.forget_sequences()
            try:
                base.update()
            except BadValue as error:
                raise ConfError(f"On a step from {origin}, {error}", setting="base_policy") from None
            rows[index] = row[0]

    def _recompute_rewards(self, function: Callable[..., Any], rows: Rows, origin: str) -> None:
        layout, pair = self._layout, self._layout.empty(2)
        groups = [(0, "observation"), (1, "prev_action"), (1, "observation")]
        readers = [row_reader(layout, pair, *group) for group in groups]
        info_columns = layout.view(pair[1:], "env_info")
        recorded, rows["reward"] = rows["reward"].copy(), np.arange(len(rows))  # to find each pair's place
        before, after = self._pairer.pair(rows)
        rows["reward"] = recorded
        for place, earlier, later in zip(after["reward"].astype(int), before, after, strict=True):
            pair[0], pair[1] = earlier, later
            info = {key: column[0].copy() for key, column in info_columns.items()}
            try:
                reward = float(as_numbers("its result", function(*(read() for read in readers), info), ()))
                if not abs(reward) <= _LARGEST_REWARD:
                    raise BadValue(f"its result is {reward}")
            except (BadValue, KeyError) as error:
                raise _refusal(error, info, origin) from None
            rows["reward"][place] = reward
            if origin == LIVE and not self._has_told:
                self._tell_if_different(reward, float(recorded[place]))

    def _tell_if_different(self, reward: float, recorded: float) -> None:
        if not math.isclose(reward, recorded, rel_tol=1e-3, abs_tol=1e-5):
            self._has_told = True
            logging.getLogger("alf_async").warning(
                "%s gives %.6g for a step that the env rewards with %.6g. The function's rewards are learned "
                "from, and the env's are shown and stored.",
                *(_SETTING, reward, recorded),
            )


def _last_answered_episode(rows: Rows) -> Rows | None:
    if "base_action" not in (rows.dtype.names or ()):
        return None
    rows = rows[rows["source"] == rows["source"][-1]]
    # The base does not answer a row at which the plant is stopped.
    is_answered = np.append(continues(rows[:-1], rows[1:]), False)
    for start in np.flatnonzero(is_answered & (rows["step_type"] == StepType.FIRST))[-1:]:
        return rows[start : start + min(is_answered[start:].argmin(), _COMPARED_ROWS)]
    return None


def _refusal(error: Exception, info: dict[str, Any], origin: str) -> ConfError:
    if isinstance(error, KeyError):
        cause = f"it looked for the key {error}. Its `info` has only create_environment.info_keys: {[*info]}"
    else:
        absent = [key for key, value in info.items() if np.isnan(value).any()]
        hint = f". That step has no {absent} in `info`" if absent else ""
        cause = f"{error}. It must be one finite number{hint}"
    return ConfError(f"{_SETTING} failed on a step from {origin}: {cause}.", setting=_SETTING)
