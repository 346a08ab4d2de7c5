"""Envs that each run in a process of their own.

gymnasium's AsyncVectorEnv does not serve here: it opens one env more than it runs, which hardware does not
allow, and it cannot stop an env safely when that env hangs or its parent is killed.
"""

import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from alf_async.core.errors import Stopped, UnrollerError
from alf_async.core.layout import Layout
from alf_async.core.seeds import seed_global_generators
from alf_async.core.spaces import Space, require_same_spaces
from alf_async.unroll.plant.calm import Calm
from alf_async.unroll.plant.plant import LocalPlant, PlantSettings
from alf_async.unroll.process.child import Child, wait_for_handshakes
from alf_async.unroll.process.child_main import Parent
from alf_async.unroll.realtime.descriptors import TokenPipe, wait_readable
from alf_async.unroll.realtime.memory import SharedBlock
from alf_async.unroll.realtime.pacer import POLL_SECONDS
from alf_async.unroll.realtime.watchdog import HURRY, GivingWay, ShutdownStep, Watchdog

# These are the commands to a worker. A reset with seed s is _RESET + 1 + s.
_STEP, _ACT_NOW, _SAFE_STOP, _RESET = range(4)


class _WorkerHandshake(NamedTuple):
    """What a worker sends once its env is open."""

    observation_space: Space
    action_space: Space
    acts_early: bool
    has_safe_stop: bool
    has_hold: bool
    goal_rules: bytes
    notes: list[str]
    commands: TokenPipe
    replies: TokenPipe


class WorkerPlant:
    """A Plant that passes each call on to one worker process for each env."""

    resets_on_step = False

    def __init__(self, watchdog: Watchdog, settings: PlantSettings, records: SharedBlock) -> None:
        self.activities, self._watchdog = settings.activities.with_grace(), watchdog
        self._settings, self._records = settings, records
        self._workers: list[Child] = []

    @property
    def pids(self) -> list[int]:
        return [worker.pid for worker in self._workers]

    def open(self, factory: Callable[[], Any], count: int) -> None:
        self._watchdog.begin(self.activities.open)
        self.size = count
        for index in range(count):
            name, main = f"env worker {index}", partial(_serve, self._settings, factory, index)
            self._workers.append(Child(name, main, self.activities.open, self._records, capture_output=False))
        opened = wait_for_handshakes(self._workers)
        self._raise_failure()
        if None in opened:
            raise Stopped("An env worker was stopped before it had started.")
        self._opened: list[_WorkerHandshake] = opened
        self.observation_space, self.action_space = opened[0].observation_space, opened[0].action_space
        self.acts_early = any(each.acts_early for each in self._opened)
        self.has_safe_stop = all(each.has_safe_stop for each in self._opened)
        self.has_hold = all(each.has_hold for each in self._opened)
        self.goal_rules = self._opened[0].goal_rules
        self.notes = [note for each in self._opened for note in each.notes]
        for other in self._opened:
            require_same_spaces(self, other)

    def attach(self, layout: Layout, rows: SharedBlock, calm: Calm) -> None:
        for index, worker in enumerate(self._workers):
            worker.channel.send((layout, rows, calm, index))

    def reset(self, seeds: Mapping[int, int | None]) -> None:
        self._watchdog.begin(self.activities.reset)
        self._run({index: _RESET if seed is None else _RESET + 1 + seed for index, seed in seeds.items()})

    def step(self) -> None:
        self._watchdog.begin(self.activities.step)
        self._run(dict.fromkeys(range(self.size), _STEP))

    def act_now(self) -> None:
        self._watchdog.begin(self.activities.act_now)
        self._run(dict.fromkeys(range(self.size), _ACT_NOW))

    def stop_steps(self) -> list[ShutdownStep]:
        return [(self.activities.safe_stop._replace(limit=self._patience), self._stop_workers)]

    def shutdown_steps(self) -> list[ShutdownStep]:
        return [
            (self.activities.close._replace(limit=self._patience, hurried=self._patience), self._end_workers)
        ]

    @property
    def _patience(self) -> float:
        """The seconds that a worker may need to end its step, make the three calls of a stop, and close."""
        return self.activities.step.limit + 3 * self.activities.safe_stop.limit + self.activities.close.limit

    def _stop_workers(self) -> None:
        for worker in self._workers:
            worker.heartbeat.pause = True  # cuts a reset short
        self._run(dict.fromkeys(range(self.size), _SAFE_STOP))

    def _run(self, commands: Mapping[int, int]) -> None:
        for index, command in commands.items():
            self._opened[index].commands.put(command)
        for index, command in commands.items():
            replies = self._opened[index].replies
            while replies.take() != command:  # any other reply is to a reset that was given up
                wait_readable([replies], POLL_SECONDS)
                if replies.take() == command:
                    break
                self._raise_failure()

    def _raise_failure(self) -> None:
        for worker in self._workers:
            worker.poll()
            if error := worker.error:
                worker.error = None  # so that `_end_workers` reports only what is new
                raise error

    def _end_workers(self) -> None:
        while not all(worker.ended for worker in self._workers):
            for worker in self._workers:
                worker.ask_to_stop(hurry=self._watchdog.heartbeat.stop == HURRY)
                worker.poll()
            time.sleep(POLL_SECONDS)
        errors = [worker.error for worker in self._workers]
        if failures := [str(error) for error in errors if error and not isinstance(error, Stopped)]:
            raise UnrollerError("\n".join(failures))


def _serve(settings: PlantSettings, factory: Callable[[], Any], index: int, parent: Parent) -> None:
    """Runs in a worker's process: opens one env, and carries out commands until it is asked to stop."""
    watchdog, activities = parent.watchdog, settings.activities
    plant = LocalPlant(watchdog, settings, parent.shared, index)
    watchdog.stop_steps, watchdog.shutdown_steps = plant.stop_steps, plant.shutdown_steps
    watchdog.wants_pause = lambda: parent.heartbeat.pause
    watchdog.set_last_resort(activities.last_resort)
    plant.open(factory, 1, may_be_vector=False)
    commands, replies = TokenPipe(), TokenPipe()
    facts = plant.acts_early, plant.has_safe_stop, plant.has_hold, plant.goal_rules, plant.notes
    parent.send(_WorkerHandshake(plant.observation_space, plant.action_space, *facts, commands, replies))

    waiting = activities.step._replace(name=b"waiting for a command")
    if (attachment := parent.receive(lambda: watchdog.begin(waiting))) is None:
        return
    plant.attach(*attachment)

    while True:
        watchdog.begin(waiting)
        wait_readable([commands], POLL_SECONDS)
        if parent.wants_stop():
            return
        if (command := commands.take()) is None:
            continue
        if command == _SAFE_STOP:
            watchdog.run(plant.stop_steps())
            parent.heartbeat.pause = False
        elif parent.heartbeat.pause:
            continue
        elif command < _RESET:
            (plant.step if command == _STEP else plant.act_now)()
        else:
            seed = None if command == _RESET else command - _RESET - 1
            if seed is not None:
                seed_global_generators(seed)
            try:
                plant.reset({0: seed})
                watchdog.begin(waiting)
            except GivingWay:
                continue
        replies.put(command)
