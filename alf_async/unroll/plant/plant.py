"""The envs of one unroller, behind one interface. Every command to an env, and every stop, is made here."""

import math
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np
from gymnasium.vector import AsyncVectorEnv, VectorEnv

from alf_async.core.agents import agent_names
from alf_async.core.description import PlantDescription
from alf_async.core.layout import Layout
from alf_async.core.nest import Nest
from alf_async.core.spaces import Space, in_order_of, require_same_spaces
from alf_async.unroll.plant.actions import checked_safe_action
from alf_async.unroll.plant.calm import Calm
from alf_async.unroll.plant.drivers import Driver, SingleEnvDriver, VectorEnvDriver
from alf_async.unroll.plant.goals import pack_goal_rules
from alf_async.unroll.plant.joint_env import JointEnv, as_one_env
from alf_async.unroll.plant.outcome import Outcome, records_in
from alf_async.unroll.plant.stopping import ConnectedEnv, stop_calls
from alf_async.unroll.process.exits import CLAIMS
from alf_async.unroll.realtime.memory import SharedBlock
from alf_async.unroll.realtime.watchdog import Activity, ShutdownStep, Watchdog

# A process judges its own env's time, so whoever watches that process allows this much more.
GRACE_SECONDS = 5.0
_FINISHING = Activity(b"finishing the video", math.inf)  # it waits only while the writer is at work


class EnvActivities(NamedTuple):
    """The time limit of each call to an env."""

    open: Activity
    reset: Activity
    step: Activity
    act_now: Activity
    safe_stop: Activity
    close: Activity

    def with_grace(self) -> "EnvActivities":
        return EnvActivities(*(each._replace(limit=each.limit + GRACE_SECONDS) for each in self))

    @property
    def last_resort(self) -> float:
        """Seconds after which a process that is stuck with the interpreter lock held ends itself."""
        return max(activity.limit for activity in self) + GRACE_SECONDS


class PlantSettings(NamedTuple):
    """What a plant needs of the unroller's options."""

    activities: EnvActivities
    safe_action: Nest | None
    hold_action: Nest | None
    has_change_limit: bool
    stops_first: bool  # an unroller before this one has failed, and may have left the plant moving
    stored: PlantDescription | None = None  # the plant's spaces take its order, and each env keeps its own


class Plant(Protocol):
    """Envs that take their actions from rows and write their results there, one row each.

    LocalPlant calls the envs. WorkerPlant passes each call on to LocalPlants in other processes.
    """

    activities: EnvActivities
    # These are known once the plant is open.
    size: int
    observation_space: Space  # of one env
    action_space: Space
    resets_on_step: bool  # after LAST, the next `step` gives FIRST, and `reset` is not to be called
    acts_early: bool  # the envs take their actions by `act_now`
    has_safe_stop: bool  # every env has a safe_stop
    has_hold: bool  # every env has a hold_action
    goal_rules: bytes  # as `pack_goal_rules` gives them
    notes: list[str]  # for the user, on how commands reach the envs

    def open(self, factory: Callable[[], Any], count: int) -> None: ...

    def attach(self, layout: Layout, rows: SharedBlock, calm: Calm) -> None: ...

    def reset(self, seeds: Mapping[int, int | None]) -> None:
        """Resets the envs whose indices are the keys."""

    def step(self) -> None: ...

    def act_now(self) -> None:
        """Sends the actions now. The next `step` repeats them, and reads the sensors."""

    def stop_steps(self) -> list[ShutdownStep]:
        """Returns the calls that stop the envs and leave them open. Any thread may make them."""

    def shutdown_steps(self) -> list[ShutdownStep]:
        """Returns the calls that stop and close the envs. One that fails or hangs holds up no other."""


class LocalPlant:
    """Envs in this process, called one after another."""

    resets_on_step = acts_early = False

    def __init__(
        self, watchdog: Watchdog, settings: PlantSettings, records: SharedBlock, index: int = 0
    ) -> None:
        self.activities, self._settings = settings.activities, settings
        self.size, self.has_safe_stop, self.has_hold, self.notes = 0, True, True, list[str]()
        self._watchdog, self._record = watchdog, records_in(records)[index]
        self._envs: list[ConnectedEnv] = []  # all that the factory has returned, even an env that was refused
        self._drivers: list[Driver] = []

    def open(self, factory: Callable[[], Any], count: int, may_be_vector: bool = True) -> None:
        stops_first = self._settings.stops_first
        self._record.outcome = Outcome.NOT_STOPPED if stops_first else Outcome.UNMOVED
        self._record.pid = os.getpid()
        while self.size < count:
            self._watchdog.begin(self.activities.open)
            self._envs.append(connected := ConnectedEnv(env := as_one_env(factory()), stops_first))
            if (stored := self._settings.stored) and isinstance(env, JointEnv):
                env.list_agents_like(agent_names(stored.observation_space))
            is_vector = may_be_vector and not self.size and isinstance(env, VectorEnv)
            self._drivers.append(driver := VectorEnvDriver(env, count) if is_vector else SingleEnvDriver(env))
            require_same_spaces(self._drivers[0], driver)
            self.observation_space, self.action_space = driver.observation_space, driver.action_space
            self.size, self.resets_on_step = self.size + driver.size, driver.resets_on_step
            safe_action = self._settings.safe_action
            safe_action = None if safe_action is None else checked_safe_action(safe_action, self.action_space)
            self.notes += connected.connect(driver, safe_action, self._settings.hold_action)
            self.acts_early |= driver.route.act_now is not None
            self.has_safe_stop &= connected.has_safe_stop
            self.has_hold &= connected.has_hold
            if any(isinstance(layer, AsyncVectorEnv) for layer in connected.layers):
                # An AsyncVectorEnv takes no further call after one that was interrupted.
                self.activities = self.activities._replace(
                    reset=self.activities.reset._replace(gives_way=False)
                )
        if stored := self._settings.stored:
            self.observation_space = in_order_of(stored.observation_space, self.observation_space)
            self.action_space = in_order_of(stored.action_space, self.action_space)
        CLAIMS.reclaim(at_once=True)
        if stops_first:
            self._watchdog.run(self.stop_steps())
        self.goal_rules = pack_goal_rules(self._envs[0].env)

    def attach(self, layout: Layout, rows: SharedBlock, calm: Calm, first_row: int = 0) -> None:
        array = np.frombuffer(rows.memory, layout.dtype)
        for row, (driver, connected) in enumerate(self._connections(), first_row):
            envs = slice(row, row + driver.size)
            driver.attach(layout, array[envs])
            if connected.has_hold or self._settings.has_change_limit:
                connected.keep_calm(layout, array[envs], calm, envs)

    def _connections(self) -> Iterable[tuple[Driver, ConnectedEnv]]:
        return zip(self._drivers, self._envs, strict=True)

    def reset(self, seeds: Mapping[int, int | None]) -> None:
        self._watchdog.begin(self.activities.reset)
        for first, (driver, connected) in enumerate(self._connections()):
            if own := {
                index - first: seed for index, seed in seeds.items() if 0 <= index - first < driver.size
            }:
                with connected.resetting(self._record):
                    driver.write_reset(driver.reset(own), list(own))
                    if connected.keeper:
                        connected.keeper.note_result()

    def step(self) -> None:
        activity = self.activities.step
        if self.resets_on_step and self._drivers[0].ended().any():  # this step holds a reset
            activity = activity._replace(gives_way=self.activities.reset.gives_way)
        self._watchdog.begin(activity)
        for index, driver in enumerate(self._drivers):
            if keeper := self._envs[index].keeper:
                keeper.note_command()
            driver.is_in_call = True
            driver.write_step(driver.env.step(driver.read_action()))
            driver.is_in_call = False
            if keeper:
                keeper.note_result()
        CLAIMS.reclaim()
        if activity.gives_way:
            self._watchdog.begin(self.activities.step)

    def act_now(self) -> None:
        self._watchdog.begin(self.activities.act_now)
        for driver, connected in self._connections():
            if driver.route.act_now:
                if connected.keeper:
                    connected.keeper.note_command()
                driver.is_in_call = True
                driver.route.act_now(driver.read_action())
                driver.is_in_call = False

    def stop_steps(self) -> list[ShutdownStep]:
        return [(self.activities.safe_stop, call) for call in stop_calls(self._envs, self._record)]

    def shutdown_steps(self) -> list[ShutdownStep]:
        closes = [each.env.close for each in self._envs if hasattr(each.env, "close")]
        steps = [*self.stop_steps(), *((self.activities.close, call) for call in [*closes, self._let_go])]
        videos = [
            each.env.finish_recording for each in self._envs if hasattr(type(each.env), "finish_recording")
        ]
        return [*steps, *((_FINISHING, call) for call in videos)]

    def _let_go(self) -> None:
        """Runs the envs' destructors, which the frozen garbage collector never would."""
        self._record.is_closed = True
        for each in self._envs:
            each.undo.close()
        self._envs, self._drivers = [], []
