"""Translates between the rows and one object that an env factory has returned."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

from alf_async.core.errors import ConfError
from alf_async.core.layout import Layout, Rows
from alf_async.core.nest import Nest
from alf_async.core.spaces import Space
from alf_async.plant.actions import Takeover, action_reader
from alf_async.plant.hooks import find_act_now
from alf_async.plant.writer import RESET_RESULT, STEP_RESULT, RowWriter, unpack


class Driver(Protocol):
    """A single env here, or a VectorEnv in vector.py. It sends no command itself: the plant does."""

    env: Any
    size: int
    observation_space: Space  # of one env
    action_space: Space
    resets_on_step: bool
    act_now: Callable[[Nest], object] | None
    read_action: Callable[[], Nest]  # from the rows, as the env takes it

    def attach(self, layout: Layout, rows: Rows) -> None: ...

    def reset(self, seeds: Mapping[int, int | None]) -> Any: ...

    def write_reset(self, result: Any, indices: list[int]) -> None: ...

    def write_step(self, result: Any) -> None: ...

    def safe_commands(self, action: Nest) -> list[Nest]:
        """What to send, in turn, so that every env gets this action."""


class SingleEnvDriver:
    size, resets_on_step = 1, False

    def __init__(self, env: Any) -> None:
        for name in ("observation_space", "action_space", "reset", "step"):
            if not hasattr(env, name):
                raise ConfError(
                    f"The env factory returned {env!r:.200}, which has no {name}. Return a gymnasium env."
                )
        self.env, self.act_now = env, find_act_now(env)
        self.observation_space, self.action_space = env.observation_space, env.action_space

    def attach(self, layout: Layout, rows: Rows) -> None:
        self.read_action = action_reader(layout, rows, 0)
        self._writer, self._takeover = RowWriter(layout, rows, 0), Takeover(layout, rows, 0)

    def reset(self, seeds: Mapping[int, int | None]) -> Any:
        return self.env.reset() if seeds[0] is None else self.env.reset(seed=seeds[0])

    def write_reset(self, result: Any, indices: list[int]) -> None:
        self._writer.write_reset(*unpack(result, "env.reset", RESET_RESULT))

    def write_step(self, result: Any) -> None:
        self._writer.write_step(*unpack(result, "env.step", STEP_RESULT))
        self._takeover.note(result[-1])

    def safe_commands(self, action: Nest) -> list[Nest]:
        return [action]
