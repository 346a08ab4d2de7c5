"""Moves what one member of a population has learned to another, and refuses settings that prevent it."""

import contextlib
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from gymnasium import spaces

from alf_async.core.errors import ConfError
from alf_async.core.spaces import differences
from alf_async.runs.checkpoints import Checkpoints
from alf_async.runs.saved_run import SavedRun
from alf_async.tools.sweep.plan import Trial
from alf_async.tools.sweep.search import Axis, ListedValues
from alf_async.training.agent.build import build_agent
from alf_async.training.agent.saved_policy import shapes_of
from alf_async.training.from_conf import load_run_conf

_FIX = "Members take each other's weights, so fix it with --conf_param, or sweep without --pbt_interval."
# No env is opened for a check, so networks are built for these.
_SEEN = spaces.Dict(camera=spaces.Box(0, 255, (16, 16, 3), np.uint8), readings=spaces.Box(-1, 1, (3,)))
_OF_SEVERAL_AGENTS = (".self_play_pool", ".agent_policies")  # these change shapes only where there are agents
_ACTIONS = (spaces.Box(-1, 1, (2,)), spaces.Discrete(3))


def require_one_shape(conf: str, conf_params: Sequence[str], trial: Trial, axes: Mapping[str, Axis]) -> None:
    """Tries each searched setting alone. What only an open env shows is refused at the first exchange."""
    for name, axis in axes.items():
        values = axis.values if isinstance(axis, ListedValues) else [repr(axis.low), repr(axis.high)]
        built = [_shapes(conf, [*trial.overrides(conf_params), f"{name}={value}"]) for value in values]
        known = [shapes for shapes in built if shapes is not None]
        if name.endswith(_OF_SEVERAL_AGENTS) or any(shapes != known[0] for shapes in known):
            raise ConfError(f"{name} changes the shape of a network. {_FIX}")


def _shapes(conf: str, overrides: Sequence[str]) -> dict[str, str] | None:
    with warnings.catch_warnings(action="ignore"):
        config = load_run_conf(conf, overrides).trainer  # which also refuses a bound that is out of range
    for actions in _ACTIONS:
        with contextlib.suppress(Exception):  # an algorithm of the user's may fit only its own env
            return shapes_of(build_agent(config, _SEEN, actions, 1).state_dict())
    return None


def inherit(member: Path, parent: Path) -> None:
    """Puts the parent's networks, statistics and optimizers into the member's newest checkpoint."""
    own, given = SavedRun.newest(member), SavedRun.newest(parent)
    if lines := differences(shapes_of(own.weights), shapes_of(given.weights), member.name, parent.name):
        raise ConfError(
            "\n  ".join(["A searched setting changes the shape of a network:", *lines]) + f"\n{_FIX}"
        )
    # Its next score must be of these weights under its new settings, which no episode so far is.
    counters = own.checkpoint["counters"] | {"recent_returns": [], "recent_lengths": [], "own_episodes": []}
    learned = {key: given.checkpoint[key] for key in ("agent", "optimizers")}
    Checkpoints(member).replace_newest(own.checkpoint | learned | {"counters": counters})
