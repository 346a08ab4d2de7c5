"""The envs of one unroller, behind one interface. Every command to an env, and every stop, is made here."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Protocol

import numpy as np
from gymnasium.vector import VectorEnv

from alf_async.core.layout import Layout
from alf_async.core.nest import Nest
from alf_async.core.spaces import Space, require_same_spaces
from alf_async.plant.actions import checked_safe_action
from alf_async.plant.activities import EnvActivities
from alf_async.plant.driver import Driver, SingleEnvDriver
from alf_async.plant.hooks import find_stop_hooks
from alf_async.plant.vector import VectorEnvDriver
from alf_async.realtime.memory import SharedBlock
from alf_async.realtime.watchdog import ShutdownStep, Watchdog


class Plant(Protocol):
    """Envs that take their actions from rows and write their results there, one row each.

    LocalPlant calls the envs. WorkerPlant passes each call on to LocalPlants in other processes.
    """

    activities: EnvActivities
    # Known once it is open:
    size: int
    observation_space: Space  # of one env
    action_space: Space
    resets_on_step: bool  # after LAST, the next `step` gives FIRST, and `reset` is not to be called
    acts_early: bool  # the envs have `act_now`

    def open(self, factory: Callable[[], Any], count: int) -> None: ...

    def attach(self, layout: Layout, rows: SharedBlock) -> None: ...

    def reset(self, seeds: Mapping[int, int | None]) -> None:
        """Resets the envs whose indices are the keys."""

    def step(self) -> None: ...

    def act_now(self) -> None:
        """Sends the actions now. The next `step` repeats them, and reads the sensors."""

    def stop(self) -> None:
        """Stops the envs safely. They stay open."""

    def shutdown_steps(self) -> list[ShutdownStep]:
        """Stopping and closing as separate calls, so that one that fails or hangs holds up no other."""


class LocalPlant:
    """Envs in this process, called one after another."""

    resets_on_step = acts_early = False

    def __init__(self, watchdog: Watchdog, activities: EnvActivities, safe_action: Nest | None) -> None:
        self.activities, self.size = activities, 0
        self._begin, self._safe_action = watchdog.begin, safe_action
        self._envs: list[Any] = []  # all that the factory has returned, even if it was refused
        self._stop_hooks: list[Callable[[], object]] = []
        self._drivers: list[Driver] = []
        self._started: list[Driver] = []  # those that have been reset, and so can take an action

    def open(self, factory: Callable[[], Any], count: int, may_be_vector: bool = True) -> None:
        while self.size < count:
            self._begin(self.activities.open)
            self._envs.append(env := factory())
            self._stop_hooks += find_stop_hooks(env)
            is_vector = may_be_vector and not self.size and isinstance(env, VectorEnv)
            self._drivers.append(driver := VectorEnvDriver(env, count) if is_vector else SingleEnvDriver(env))
            require_same_spaces(self._drivers[0], driver)
            self.observation_space, self.action_space = driver.observation_space, driver.action_space
            self.size, self.resets_on_step = self.size + driver.size, driver.resets_on_step
            self.acts_early |= driver.act_now is not None
        if self._safe_action is not None:
            self._safe_action = checked_safe_action(self._safe_action, self.action_space)

    def attach(self, layout: Layout, rows: SharedBlock, first_row: int = 0) -> None:
        array = np.frombuffer(rows.memory, layout.dtype)
        for row, driver in enumerate(self._drivers, first_row):
            driver.attach(layout, array[row : row + driver.size])

    def reset(self, seeds: Mapping[int, int | None]) -> None:
        self._begin(self.activities.reset)
        for first, driver in enumerate(self._drivers):
            if own := {
                index - first: seed for index, seed in seeds.items() if 0 <= index - first < driver.size
            }:
                result = driver.reset(own)
                self._started += [driver] * (driver not in self._started)
                driver.write_reset(result, list(own))

    def step(self) -> None:
        self._begin(self.activities.step)
        for driver in self._drivers:
            driver.write_step(driver.env.step(driver.read_action()))

    def act_now(self) -> None:
        self._begin(self.activities.act_now)
        for driver in self._drivers:
            if driver.act_now:
                driver.act_now(driver.read_action())

    def stop(self) -> None:
        for activity, call in self._stop_steps():
            self._begin(activity)
            call()

    def shutdown_steps(self) -> list[ShutdownStep]:
        closes = [env.close for env in self._envs if hasattr(env, "close")]
        return [*self._stop_steps(), *((self.activities.close, call) for call in [*closes, self._let_go])]

    def _stop_steps(self) -> list[ShutdownStep]:
        # Where there is an `act_now`, `step` may do nothing but read the sensors.
        sends: list[Callable[[], object]] = [
            partial(driver.act_now or driver.env.step, command)
            for driver in (self._started if self._safe_action is not None else [])
            for command in driver.safe_commands(self._safe_action)
        ]
        return [(self.activities.safe_stop, call) for call in [*sends, *self._stop_hooks]]

    def _let_go(self) -> None:
        """Runs the envs' destructors, which the frozen garbage collector never would."""
        self._envs, self._stop_hooks, self._drivers, self._started = [], [], [], []
