"""Reads the description of a plant from what a run has stored."""

import contextlib
from pathlib import Path
from typing import Any

from alf_async.core.description import PlantDescription
from alf_async.core.errors import ConfError
from alf_async.core.layout import Layout
from alf_async.runs.checkpoints import Checkpoints, decode_spaces
from alf_async.runs.step_interval import SETTING, as_seconds, stored_interval


def plant_of_checkpoint(checkpoint: dict[str, Any], folder: Path | None = None) -> PlantDescription:
    """`folder` is its run's, which tells the rate where a checkpoint of format 1 does not."""
    interval = _own_interval(checkpoint)
    if interval is None and folder:
        interval = stored_interval(folder)
    observation_space, action_space = decode_spaces(checkpoint)
    return PlantDescription(observation_space, action_space, interval)


def plant_of_experience(layout: Layout, folder: Path) -> PlantDescription:
    """`layout` is that of the rows which are stored in the run's `folder`."""
    if (interval := stored_interval(folder)) is None:
        with contextlib.suppress(ConfError):
            interval = _own_interval(Checkpoints(folder).read_newest() or {})
    return PlantDescription.of(layout, interval)


def bindings_in(policy_conf: str) -> dict[str, str]:
    """Each value as text. A trainer writes one binding on each line."""
    return dict(line.partition(" = ")[::2] for line in policy_conf.splitlines())


def _own_interval(checkpoint: dict[str, Any]) -> float | None:
    if isinstance(limits := checkpoint.get("limits"), dict):
        return as_seconds(limits.get("step_interval"))
    return as_seconds(bindings_in(checkpoint.get("policy_conf") or "").get(SETTING))
