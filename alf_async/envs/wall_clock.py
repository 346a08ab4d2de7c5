"""Makes a simulator behave like a plant, which does not wait for its controller."""

import logging
import math
from copy import deepcopy
from typing import Any

import gymnasium as gym

from alf_async.core.errors import ConfError
from alf_async.core.validation import PositiveFloat, checked
from alf_async.envs.delay import action_at_rest
from alf_async.unroll.plant.actions import Takeover, persons_action
from alf_async.unroll.plant.hooks import find_stop_hooks
from alf_async.unroll.realtime.pacer import Clock

__all__ = ["WallClock"]

# Time is rounded to the nearest simulator step by adding this share of a step. It is not exactly one half,
# where a caller at twice the simulator's rate would land.
_ROUNDING = 0.47
# The simulator may be this many steps off the clock. That is over one half, so that a correction by one step
# does not call for the opposite correction next.
_SLACK = 0.77
_LONGEST_CATCH_UP_SECONDS = 1.0

_logger = logging.getLogger("alf_async")


class WallClock(gym.Wrapper[Any, Any, Any, Any]):
    """From `reset` on, the simulator takes one step every `dt` seconds and holds the last command.

    `step` never waits. It returns the present observation and the rewards summed since the call before, and
    its action holds from then on. `dt` defaults to the simulator's own. `rest_action` holds after a reset
    and after `safe_stop`, and defaults to zero.

    Each call first takes the steps that have fallen due, since a thread would disturb the caller's clock.
    """

    acts_through_step = True  # It tells the unroller that no command bypasses the wrappers further in.
    # The unroller sets this for a plant that zero does not calm. The default `rest_action` is then not used.
    keeps_first_command = False

    def __init__(
        self,
        env: gym.Env[Any, Any],
        dt: float | None = None,
        rest_action: Any = None,
        *,
        clock: Clock | None = None,  # Only tests give one, which is a fake.
    ) -> None:
        super().__init__(env)
        if dt is None and not env.has_wrapper_attr("dt"):
            raise ConfError(
                f"{env.unwrapped} has no `dt`. Set WallClock.dt to the seconds that a step takes."
            )
        seconds = float(env.get_wrapper_attr("dt")) if dt is None else dt
        self.dt: float = checked("WallClock.dt", seconds, PositiveFloat)
        self._now = (clock or Clock()).now
        self._command = self._rest_action = action_at_rest(env.action_space, rest_action, "WallClock")
        self._has_default_rest = rest_action is None
        self._started = self._terminated = self._truncated = self._has_warned = False
        self._observation: Any = None
        self._info: dict[str, Any] = {}
        self._takeover: dict[str, Any] = {}  # the newest step's entries of `info` about a takeover
        # These say when the observation was last read, and how many steps the simulator was then behind.
        self._read_at = self._behind = 0.0
        # These are the simulator's steps since that reading, and the sum of their rewards.
        self._steps, self._reward = 0, 0.0

    @property
    def _never_rests(self) -> bool:
        """Tells whether the plant takes positions, so that there is no action at rest to give it.

        Such a plant stays on its last command at a stop, and its first command counts from the reset.
        """
        return self.keeps_first_command and self._has_default_rest

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        self._observation, self._info = self.env.reset(seed=seed, options=options)
        self._command = None if self._never_rests else self._rest_action
        self._started, self._terminated, self._truncated, self._takeover = True, False, False, {}
        self._read_at, self._behind, self._steps, self._reward = self._now(), 0.0, 0, 0.0
        return self._observation, {**self._info, "simulator_steps": 0}

    def act_now(self, action: Any) -> None:
        """A command that comes in the first half of a simulator step counts for the whole of it."""
        self._command = deepcopy(action) if self._command is None else self._command
        self._catch_up()
        self._command = deepcopy(action)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if not self._started:
            raise gym.error.ResetNeeded("Call reset before step.")
        self._command = deepcopy(action) if self._command is None else self._command
        now = self._now()
        elapsed = (now - self._read_at) / self.dt
        self._simulate_up_to(max(self._due(elapsed), math.ceil(self._behind + elapsed - _SLACK)))
        self._command = deepcopy(action)

        steps, reward = self._steps, self._reward
        self._read_at, self._behind, self._steps, self._reward = now, self._behind + elapsed - steps, 0, 0.0
        observation = self._observation if steps else deepcopy(self._observation)
        info = self._info if steps else self._takeover  # A person is in control between steps too.
        return observation, reward, self._terminated, self._truncated, {**info, "simulator_steps": steps}

    def safe_stop(self) -> None:
        try:
            if not self._never_rests:
                self.act_now(self._rest_action)
        finally:
            for stop in find_stop_hooks(self.env):
                stop()

    def render(self) -> Any:
        self._catch_up()
        return self.env.render()

    def _catch_up(self) -> None:
        if self._started and self._command is not None:
            self._simulate_up_to(self._due((self._now() - self._read_at) / self.dt))

    def _due(self, elapsed: float) -> int:
        """Returns how many steps are due `elapsed` steps' time after the last reading.

        Counting from that reading gives a steady caller a steady count at any phase and jitter.
        """
        return math.floor(elapsed + min(_ROUNDING, self._behind + _SLACK))

    def _simulate_up_to(self, due: int) -> None:
        """Steps the simulator until it has taken `due` steps since the last reading.

        An episode that ends on the way stays at its end, for the next `step` to report.
        """
        give_up_at = self._now() + _LONGEST_CATCH_UP_SECONDS
        while self._steps < due and not (self._terminated or self._truncated):
            if self._now() > give_up_at:
                self._give_up(due - self._steps)
                return
            result = self.env.step(deepcopy(self._command))
            self._observation, reward, self._terminated, self._truncated, info = result
            # The `info` joins those of all steps since the last reading, and keeps a takeover that has ended.
            earlier, self._takeover = self._info if self._steps else {}, _takeover_in(info)
            self._info = {**earlier, **info, **(self._takeover or _takeover_in(earlier))}
            self._steps += 1
            self._reward += float(reward)

    def _give_up(self, missing: int) -> None:
        self._truncated = True
        if not self._has_warned:
            self._has_warned = True
            _logger.warning(
                "WallClock cut an episode short: after %g s of catching up, the simulator was still %d steps "
                "behind. If it is slower than real time, raise WallClock.dt.",
                _LONGEST_CATCH_UP_SECONDS,
                missing,
            )


def _takeover_in(info: dict[str, Any]) -> dict[str, Any]:
    """Returns the entries of `info` that tell of a takeover, as copies, since an env may reuse arrays."""
    if persons_action(info) is None:
        return {}
    return {key: deepcopy(info[key]) for key in Takeover.KEYS if key in info}
