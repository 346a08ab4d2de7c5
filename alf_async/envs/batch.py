"""Several envs behind one interface, and the simplest kind: plain envs in this process."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Protocol

import numpy as np

from alf_async.core.errors import ConfError
from alf_async.core.layout import Layout
from alf_async.core.nest import Nest
from alf_async.core.spaces import Space, describe_spaces, differences
from alf_async.envs.actions import Takeover, action_reader, checked_safe_action
from alf_async.envs.activities import EnvActivities
from alf_async.envs.hooks import find_act_now, find_safe_stop
from alf_async.envs.writer import RowWriter, unpack
from alf_async.realtime.memory import SharedBlock
from alf_async.realtime.watchdog import ShutdownStep

STEP_RESULT = ("observation", "reward", "terminated", "truncated", "info")


class EnvBatch(Protocol):
    """Envs that read their actions from rows and write their results there, one row each."""

    observation_space: Space  # of one env
    action_space: Space
    resets_on_step: bool  # after LAST, the next `step` gives FIRST, and `reset` is not to be called
    acts_early: bool  # the envs have `act_now`; known once they are open

    @property
    def size(self) -> int: ...

    def attach(self, layout: Layout, rows: SharedBlock, first_row: int = 0) -> None: ...

    def reset(self, seeds: Mapping[int, int | None]) -> None:
        """Resets the envs whose indices are the keys."""

    def step(self) -> None: ...

    def act_now(self) -> None:
        """Sends the actions now. The next `step` repeats them, and reads the sensors."""

    def safe_stops(self) -> Sequence[Callable[[], object]]:
        """One call per env, so that a failing one does not keep the others from stopping."""

    def shutdown_steps(self, activities: EnvActivities) -> list[ShutdownStep]: ...


class LocalEnvs:
    """Plain envs, stepped one after another."""

    resets_on_step = acts_early = False

    def __init__(self, safe_action: Nest | None) -> None:
        self._envs: list[Any] = []
        self._appliers: list[Callable[[Nest], object] | None] = []
        self._stop_hooks: list[Callable[[], object]] = []
        self._started: set[int] = set()  # the envs that have been reset, and so can take an action
        self._safe_action = safe_action

    @property
    def size(self) -> int:
        return len(self._envs)

    def add(self, env: Any) -> None:
        """Takes charge of an env at once, so that it is closed even if the next one fails to open."""
        self._envs.append(env)
        self._stop_hooks += filter(None, [find_safe_stop(env)])
        missing = [
            name for name in ("observation_space", "action_space", "reset", "step") if not hasattr(env, name)
        ]
        if missing:
            raise ConfError(
                f"The env factory returned {env!r:.200}, which has no {missing[0]}. Return a gymnasium env."
            )
        if self.size == 1:
            self.observation_space, self.action_space = env.observation_space, env.action_space
            if self._safe_action is not None:
                self._safe_action = checked_safe_action(self._safe_action, env.action_space)
        require_same_spaces(self, env)
        self._appliers.append(find_act_now(env))
        self.acts_early = any(self._appliers)

    def attach(self, layout: Layout, rows: SharedBlock, first_row: int = 0) -> None:
        array = np.frombuffer(rows.memory, layout.dtype)
        indices = range(first_row, first_row + self.size)
        self._writers = [RowWriter(layout, array, index) for index in indices]
        self._takeovers = [Takeover(layout, array, index) for index in indices]
        self._readers = [action_reader(layout, array, index) for index in indices]

    def reset(self, seeds: Mapping[int, int | None]) -> None:
        for index, seed in seeds.items():
            env = self._envs[index]
            result = env.reset() if seed is None else env.reset(seed=seed)
            self._started.add(index)
            self._writers[index].write_reset(*unpack(result, "env.reset", "observation", "info"))

    def step(self) -> None:
        for index, env in enumerate(self._envs):
            result = unpack(env.step(self._readers[index]()), "env.step", *STEP_RESULT)
            self._writers[index].write_step(*result)
            self._takeovers[index].note(result[-1])

    def act_now(self) -> None:
        for act_now, read_action in zip(self._appliers, self._readers, strict=True):
            if act_now:
                act_now(read_action())

    def safe_stops(self) -> Sequence[Callable[[], object]]:
        if self._safe_action is None:
            return self._stop_hooks
        # Where there is an `act_now`, `step` may do nothing but read the sensors.
        senders = [self._appliers[index] or self._envs[index].step for index in sorted(self._started)]
        return [*(partial(send, self._safe_action) for send in senders), *self._stop_hooks]

    def shutdown_steps(self, activities: EnvActivities) -> list[ShutdownStep]:
        closes = [(activities.close, env.close) for env in self._envs if hasattr(env, "close")]
        return [
            *((activities.safe_stop, stop) for stop in self.safe_stops()),
            *closes,
            (activities.close, self._let_go),
        ]

    def _let_go(self) -> None:
        """Runs the envs' destructors, which the frozen garbage collector never would."""
        self._envs.clear()
        self._appliers.clear()
        self._stop_hooks.clear()


class HasSpaces(Protocol):
    @property
    def observation_space(self) -> Space: ...
    @property
    def action_space(self) -> Space: ...


def require_same_spaces(first: HasSpaces, other: HasSpaces) -> None:
    old, new = (describe_spaces(env.observation_space, env.action_space) for env in (first, other))
    if lines := differences(old, new, "the first env", "another"):
        raise ConfError("All envs must have the same spaces, and these differ:\n" + "\n".join(lines))
