"""The limits under which a policy was trained. Its checkpoints hold them, and they go wherever it goes."""

import ast
import contextlib
import dataclasses
import logging
import math
from pathlib import Path
from typing import Any

import numpy as np

from alf_async.config.conf import Conf
from alf_async.config.environment import EnvironmentConfig
from alf_async.config.loader import LOADER
from alf_async.config.trainer_config import TrainerConfig
from alf_async.core.errors import ConfError
from alf_async.core.layout import Layout
from alf_async.core.nest import Nest, map_nest
from alf_async.core.spaces import Space
from alf_async.runs.checkpoints import Checkpoints, decode_spaces
from alf_async.runs.folder import read_summary
from alf_async.training.agent.stored_plant import bindings_in
from alf_async.training.agent.trust import NO_TRUST, Trust, UntrustedError
from alf_async.unroll.options import CONF_NAMES, UnrollOptions, option_name
from alf_async.unroll.plant.actions import checked_safe_action
from alf_async.unroll.plant.change_limit import Limits, as_setting, change_limits

_READ_FROM_TEXT = ("max_action_change", "step_interval", "safe_action")
_FILTER = CONF_NAMES["action_filter"]


@dataclasses.dataclass(frozen=True)
class TrainedLimits:
    """All of it is plain values."""

    max_action_change: Nest = None  # as it was in force, even if that was a default or another run's
    step_interval: float = 0.0
    safe_action: Nest = None
    has_filter: bool = False
    has_hold: bool = False
    hold_places: Nest = None  # the hold_action, unless that was code
    takes_steps: bool = False  # the algorithm gives changes of the last command

    @classmethod
    def in_force(cls, options: UnrollOptions, layout: Layout, takes_steps: bool) -> "TrainedLimits":
        space, safe_action, hold = layout.action_space, options.safe_action, options.hold_action
        return cls(
            as_setting(options.change_limits(space, layout.has_hold), space),
            options.step_interval,
            None if safe_action is None else _plain(checked_safe_action(safe_action, space)),
            options.action_filter is not None,
            layout.has_hold,
            None if callable(hold) else _plain(hold),
            takes_steps,
        )

    @classmethod
    def read(cls, stored: Any) -> "TrainedLimits":
        """From a checkpoint's entry, which may be anybody's. Whatever uses a limit checks its values."""
        try:
            limits = cls(**stored or {})
            if not 0 <= limits.step_interval < math.inf:
                raise TypeError(f"its step_interval is {limits.step_interval}")
        except TypeError as error:
            raise ConfError(f"The checkpoint has limits that no trainer writes: {error}") from None
        return limits

    @classmethod
    def of(cls, checkpoint: dict[str, Any], folder: Path, trust: Trust = NO_TRUST) -> "TrainedLimits":
        """Those of a checkpoint, and any that its run has been given since."""
        own = cls._stored_in(checkpoint, folder, trust)
        if not (newest := Checkpoints(folder).read_newest()) or newest["spaces"] != checkpoint["spaces"]:
            return own
        is_same = all(newest.get(key) == checkpoint.get(key) for key in ("limits", "policy_conf"))
        latest = own if is_same else cls._stored_in(newest, folder, trust)
        return dataclasses.replace(
            latest,
            max_action_change=own.tighter(
                latest.max_action_change, latest.step_interval, decode_spaces(checkpoint)[1]
            ),
            has_filter=own.has_filter or latest.has_filter,
            has_hold=own.has_hold or latest.has_hold,
            hold_places=(latest if latest.has_hold else own).hold_places,
            takes_steps=own.takes_steps,
        )

    @classmethod
    def _stored_in(cls, checkpoint: dict[str, Any], folder: Path, trust: Trust) -> "TrainedLimits":
        if "limits" in checkpoint:
            return cls.read(checkpoint["limits"])
        # Otherwise they are in the text of the settings, and only a run without a filter has a policy_conf.
        if text := checkpoint.get("policy_conf"):
            texts = bindings_in(text) | {_FILTER: "None"}
        else:
            texts = read_summary(folder).get("unroll_settings") or {}
        with contextlib.suppress(KeyError, ValueError, SyntaxError):
            values = [ast.literal_eval(texts[CONF_NAMES[name]]) for name in _READ_FROM_TEXT]
            return cls(*values, texts[_FILTER] != "None")  # type: ignore[call-arg]
        try:
            with LOADER.set_aside():
                trust.admit(Conf.load_saved(folder), folder, "to find the limits of its policy").apply()
                given, safe_action = TrainerConfig().unroll, EnvironmentConfig().unroll.safe_action
                limit, has_filter = _plain(given.max_action_change), given.action_filter is not None
                return cls(limit, given.step_interval, _plain(safe_action), has_filter)
        except UntrustedError:
            raise
        except ConfError as error:
            logging.getLogger("alf_async").warning(
                "The rate and the limits that this policy was trained under are not known, so it keeps none. "
                "If it had a max_action_change or an action_filter, set them again. %s",
                error,
            )
            return cls()

    def change_at(self, step_interval: float) -> Nest:
        """The limit on change that is no looser at this interval, neither for a step nor for a second."""
        if self.max_action_change is None or not 0 < step_interval < self.step_interval:
            return self.max_action_change
        ratio = step_interval / self.step_interval
        return map_nest(lambda limit: np.multiply(limit or 0, ratio).tolist(), self.max_action_change)

    def tighter(self, max_action_change: Nest, step_interval: float, action_space: Space) -> Nest:
        """For each element, the lower of its own limit on change and that one."""
        if (own := self.change_at(step_interval)) is None or max_action_change is None:
            return max_action_change if own is None else own
        ours, theirs = change_limits(action_space, own), change_limits(action_space, max_action_change)
        return as_setting({path: np.minimum(ours[path], theirs[path]) for path in ours}, action_space)

    def steps(self, action_space: Space) -> Limits:
        """The largest steps of a policy that takes them."""
        return change_limits(action_space, self.max_action_change) if self.takes_steps else {}

    def kept_in(self, options: UnrollOptions, name: str) -> UnrollOptions:
        """For a run that acts with the policy of the run `name`. A limit that it sets itself comes first."""
        own = options.max_action_change
        return dataclasses.replace(
            options,
            max_action_change=self.change_at(options.step_interval) if own is None else own,
            needs_hold=name if self.has_hold else options.needs_hold,
            takes_steps=options.takes_steps or self.takes_steps,
        )

    def require_filter(self, options: UnrollOptions, name: str, setting: str) -> None:
        """A filter is code, which is not taken from another run."""
        if self.has_filter and options.action_filter is None:
            raise ConfError(
                f"{name} was trained under an action_filter, so its policy may count on that. Set "
                f"{option_name('action_filter')} to the same filter. To do without, give one that returns "
                "the action as it is.",
                setting=setting,
            )


def _plain(nest: Nest) -> Nest:
    return map_nest(lambda leaf: np.asarray(leaf).tolist(), nest)
