"""The fallback: a controller that drives in the policy's place while the plant is unsafe."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from alf_async.core.errors import UnrollerError
from alf_async.core.layout import Layout, Rows
from alf_async.core.nest import Nest
from alf_async.core.steps import StepType
from alf_async.unroll.plant.actions import row_reader
from alf_async.unroll.plant.base_actions import CalmBase, as_base
from alf_async.unroll.plant.calm import Calm
from alf_async.unroll.plant.gate import nest_writer
from alf_async.unroll.plant.writer import BadValue, as_flag
from alf_async.unroll.realtime.pacer import Clock
from alf_async.unroll.realtime.watchdog import Activity, Watchdog

_HANDBACK_SECONDS, _FEWEST_HANDBACK_STEPS, _UNPACED_HANDBACK_STEPS = 0.2, 5, 10
_SLOW_CALLS = 5  # So many in a row are the function's doing, and not the machine's.


def default_handback_steps(step_interval: float) -> int:
    if not step_interval:
        return _UNPACED_HANDBACK_STEPS
    return max(round(_HANDBACK_SECONDS / step_interval), _FEWEST_HANDBACK_STEPS)


def as_verdict(value: Any) -> bool:
    """A function that has forgotten to return must not pass for one that found the plant safe."""
    if value is None:
        raise BadValue("is_unsafe returned None instead of True or False")
    return as_flag("is_unsafe's result", value)


class TimeLimits(NamedTuple):
    """Holds a call to `activity`'s limit, and calls that follow each other to `interval`, if that is set."""

    watchdog: Watchdog
    clock: Clock
    activity: Activity
    interval: float

    def around(self, name: str, function: Callable[[], Any]) -> Callable[[], Any]:
        activity, slow_calls = self.activity._replace(name=name.encode()), 0

        def call() -> Any:
            nonlocal slow_calls
            self.watchdog.begin(activity)
            began, result = self.clock.now(), function()
            seconds = self.clock.now() - began
            slow_calls = slow_calls + 1 if seconds > (self.interval or math.inf) else 0
            if slow_calls >= _SLOW_CALLS:
                raise UnrollerError(
                    f"{name} has taken longer than a step of {self.interval:g} s, {slow_calls} times in a "
                    f"row and last {seconds:.3g} s, so it cannot guard the plant. Make it quicker, or lower "
                    "the rate."
                )
            return result

        return call


class FallbackRules(NamedTuple):
    is_unsafe: Callable[[Nest], Any]
    policy: Any  # in any form of a base policy; None is the base's action, or else the calm command
    handback_steps: int


class Fallback:
    """Guards one env. `look` judges its row before the policy is asked, and `drive` overrules the answer.

    The controller sees only the rows that it answers, and each handover as the start of an episode. So it
    winds up no integrator meanwhile, and a scripted recovery starts from its beginning.
    """

    def __init__(
        self,
        rules: FallbackRules,
        layout: Layout,
        rows: Rows,
        index: int,
        calm: Calm,
        time_limits: TimeLimits,
        answered_from: Callable[[], float],
    ) -> None:
        """`answered_from()` is when the observation came on which the policy's present answer rests."""
        self._row = row = rows[index : index + 1]
        self._shown = layout.example(1)
        self._handback_steps, self._answered_from = rules.handback_steps, answered_from
        self._clock, self._unsafe_at = time_limits.clock, -math.inf
        read = row_reader(layout, row, 0, "observation")
        self._is_unsafe = time_limits.around("is_unsafe", lambda: rules.is_unsafe(read()))
        if rules.policy is None and layout.has_base:
            control = row_reader(layout, row, 0, "base_action")
        else:
            controller = CalmBase() if rules.policy is None else as_base(rules.policy)
            control = controller.on_plant(layout, self._shown, calm.commands(slice(index, index + 1)))
        self._control = time_limits.around("fallback_policy", control)
        self._write = nest_writer("fallback_policy's action", layout, row, "action")
        self._sequence, self._step_type, self._unsafe, self._steps = (
            row[name] for name in ("sequence", "step_type", "unsafe", "fallback_steps")
        )
        self._judged: int | None = None  # the row's sequence number
        self._driven_steps = self._safe_steps = 0  # both in a row

    def look(self) -> None:
        if (number := self._sequence.item()) != self._judged:
            self._judged = number
            self._unsafe[0] = is_unsafe = as_verdict(self._is_unsafe())
            self._safe_steps += 1
            if is_unsafe:
                self._safe_steps, self._unsafe_at = 0, self._clock.now()

    def drive(self) -> None:
        step_type, safe_steps = self._step_type.item(), self._safe_steps
        driven = self._driven_steps if step_type == StepType.MID else 0
        # A slow policy's plan may be the very one that made the plant unsafe.
        goes_on = driven and (safe_steps <= self._handback_steps or self._answered_from() <= self._unsafe_at)
        drives = (goes_on or not safe_steps) and step_type != StepType.LAST
        self._steps[0] = self._driven_steps = min(driven + 1, 2**31 - 1) if drives else 0
        if drives:
            self._shown[0] = self._row[0]
            self._shown["step_type"] = StepType.MID if driven else StepType.FIRST
            self._write(self._control())
