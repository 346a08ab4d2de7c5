"""The limits under which a policy was trained. Its checkpoints hold them, and they go wherever it goes."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from alf_async.core.errors import ConfError
from alf_async.core.layout import Layout
from alf_async.core.nest import Nest, map_nest
from alf_async.core.spaces import Space
from alf_async.unroll.options import UnrollOptions, option_name
from alf_async.unroll.plant.actions import checked_safe_action
from alf_async.unroll.plant.change_limit import Limits, as_setting, change_limits


@dataclasses.dataclass(frozen=True)
class TrainedLimits:
    """Every field is a plain value, so that a checkpoint can hold it."""

    max_action_change: Nest = None  # as it was in force, even if that was a default or another run's
    step_interval: float = 0.0
    safe_action: Nest = None
    has_filter: bool = False
    has_hold: bool = False
    hold_places: Nest = None  # the hold_action, unless that was code
    takes_steps: bool = False  # the algorithm gives changes of the last command
    has_fallback: bool = False

    @classmethod
    def in_force(cls, options: UnrollOptions, layout: Layout, takes_steps: bool) -> "TrainedLimits":
        space, safe_action, hold = layout.action_space, options.safe_action, options.hold_action
        return cls(
            as_setting(options.change_limits(space, layout.has_hold), space),
            options.step_interval,
            None if safe_action is None else as_plain_values(checked_safe_action(safe_action, space)),
            options.action_filter is not None,
            layout.has_hold,
            None if callable(hold) else as_plain_values(hold),
            takes_steps,
            layout.has_fallback,
        )

    @classmethod
    def read(cls, stored: Any) -> "TrainedLimits":
        """Reads a checkpoint's entry, which may be anybody's. Whatever uses a limit checks it."""
        try:
            limits = cls(**stored or {})
            if not 0 <= limits.step_interval < math.inf:
                raise TypeError(f"its step_interval is {limits.step_interval}")
        except TypeError as error:
            raise ConfError(f"The checkpoint has limits that no trainer writes: {error}") from None
        return limits

    def joined(self, later: "TrainedLimits", action_space: Space) -> "TrainedLimits":
        """Returns these limits together with those that the same run was given later."""
        return dataclasses.replace(
            later,
            max_action_change=self.tighter(later.max_action_change, later.step_interval, action_space),
            has_filter=self.has_filter or later.has_filter,
            has_fallback=self.has_fallback or later.has_fallback,
            has_hold=self.has_hold or later.has_hold,
            hold_places=(later if later.has_hold else self).hold_places,
            takes_steps=self.takes_steps,
        )

    def change_at(self, step_interval: float) -> Nest:
        """Returns the limit on change that is no looser at this interval, for a step or for a second."""
        if self.max_action_change is None or not 0 < step_interval < self.step_interval:
            return self.max_action_change
        ratio = step_interval / self.step_interval
        return map_nest(lambda limit: np.multiply(limit or 0, ratio).tolist(), self.max_action_change)

    def tighter(self, max_action_change: Nest, step_interval: float, action_space: Space) -> Nest:
        """Returns, for each element, the lower of its own limit on change and the given one."""
        if (own := self.change_at(step_interval)) is None or max_action_change is None:
            return max_action_change if own is None else own
        ours, theirs = change_limits(action_space, own), change_limits(action_space, max_action_change)
        return as_setting({path: np.minimum(ours[path], theirs[path]) for path in ours}, action_space)

    def steps(self, action_space: Space) -> Limits:
        """Returns the largest steps of a policy that takes steps, and nothing for any other."""
        return change_limits(action_space, self.max_action_change) if self.takes_steps else {}


@dataclasses.dataclass(frozen=True)
class KeptLimits:
    """The limits that a saved policy brings to whatever drives a plant with it."""

    trained: TrainedLimits
    run: str  # It is named as the user named it.
    action_space: Space
    setting: str | None = None  # A new run builds on the policy through this. Without one, it is played.


def keep_limits(
    options: UnrollOptions, policies: Sequence[KeptLimits], needs_code: bool = True
) -> UnrollOptions:
    """Adds the limits of all these policies to `options`, and refuses options that lack their code.

    The tightest limit on change holds, unless the conf of a new run sets its own. A filter and `is_unsafe`
    are code, which is never taken from another run.
    """
    has_own_limit = options.max_action_change is not None
    for policy in policies:
        trained, limit = policy.trained, options.max_action_change
        if needs_code and trained.has_filter and options.action_filter is None:
            raise ConfError(
                f"{policy.run} was trained under an action_filter, so its policy may count on that. Set "
                f"{option_name('action_filter')} to the same filter. To do without, give one that returns "
                "the action as it is.",
                setting=policy.setting or "action_filter",
            )
        if needs_code and trained.has_fallback and options.is_unsafe is None:
            raise ConfError(
                f"{policy.run} was trained with a fallback, so its policy has not learned what to do when "
                f"the plant is unsafe. Set {option_name('is_unsafe')}, and any fallback_policy. To do "
                "without, give a function that returns False.",
                setting=policy.setting or "is_unsafe",
            )
        if not (has_own_limit and policy.setting):
            limit = trained.tighter(limit, options.step_interval, policies[0].action_space)
        options = dataclasses.replace(
            options,
            max_action_change=limit,
            needs_hold=policy.run if trained.has_hold else options.needs_hold,
            takes_steps=options.takes_steps or trained.takes_steps,
        )
    return options


def as_plain_values(nest: Nest) -> Nest:
    return map_nest(lambda leaf: np.asarray(leaf).tolist(), nest)
