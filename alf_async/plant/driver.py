"""Translates between the rows and one object that an env factory has returned."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

import numpy as np

from alf_async.core.errors import ConfError
from alf_async.core.layout import Layout, Rows
from alf_async.core.nest import Nest
from alf_async.core.spaces import Array, Space, space_nest
from alf_async.core.steps import StepType
from alf_async.plant.actions import Takeover, nest_reader
from alf_async.plant.route import Route
from alf_async.plant.writer import RESET_RESULT, STEP_RESULT, RowWriter, unpack


class Driver(Protocol):
    """A single env here, or a VectorEnv in vector.py. It sends no command itself: the plant does."""

    env: Any
    size: int
    observation_space: Space  # of one env
    action_space: Space
    resets_on_step: bool
    route: Route
    is_in_call: bool  # also after one that has failed
    read_action: Callable[[], Nest]  # from the rows, as the env takes it

    def attach(self, layout: Layout, rows: Rows) -> None: ...

    def reset(self, seeds: Mapping[int, int | None]) -> Any: ...

    def write_reset(self, result: Any, indices: list[int]) -> None: ...

    def write_step(self, result: Any) -> None: ...

    def for_all(self, action: Nest) -> Nest:
        """The command that gives every env this action."""

    def ended(self) -> Array:
        """For each env, whether its last step ended an episode."""

    def forget(self) -> None:
        """Drops what was kept for the next call, since a stop has come between."""


class SingleEnvDriver:
    size, resets_on_step, is_in_call = 1, False, False

    def __init__(self, env: Any) -> None:
        for name in ("observation_space", "action_space", "reset", "step"):
            if not hasattr(env, name):
                raise ConfError(
                    f"The env factory returned {env!r:.200}, which has no {name}. Return a gymnasium env."
                )
        self.env, self.route = env, Route(env)
        self.observation_space, self.action_space = env.observation_space, env.action_space

    def attach(self, layout: Layout, rows: Rows) -> None:
        self._rows = rows
        self.read_action = nest_reader(space_nest(self.action_space), layout.view(rows, "action"), 0)
        self._writer, self._takeover = RowWriter(layout, rows, 0), Takeover(layout, rows, 0)

    def reset(self, seeds: Mapping[int, int | None]) -> Any:
        return self.env.reset() if seeds[0] is None else self.env.reset(seed=seeds[0])

    def write_reset(self, result: Any, indices: list[int]) -> None:
        self._writer.write_reset(*unpack(result, "env.reset", RESET_RESULT))

    def write_step(self, result: Any) -> None:
        self._writer.write_step(*unpack(result, "env.step", STEP_RESULT))
        self._takeover.note(result[-1])

    def for_all(self, action: Nest) -> Nest:
        return action

    def ended(self) -> Array:
        return np.equal(self._rows["step_type"], StepType.LAST)

    def forget(self) -> None:
        self.route.forget()
