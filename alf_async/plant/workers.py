"""Envs that each run in a process of their own.

gymnasium's AsyncVectorEnv does not serve here: it opens one env more than it runs, which hardware does not
allow, and it cannot stop an env safely when that env hangs or its parent is killed.
"""

import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from alf_async.core.errors import UnrollerError
from alf_async.core.layout import Layout
from alf_async.core.nest import Nest
from alf_async.core.seeds import seed_global_generators
from alf_async.core.spaces import Space, require_same_spaces
from alf_async.plant.activities import EnvActivities
from alf_async.plant.plant import LocalPlant
from alf_async.realtime.child import Child
from alf_async.realtime.child_main import Parent
from alf_async.realtime.descriptors import TokenPipe, wait_readable
from alf_async.realtime.memory import SharedBlock
from alf_async.realtime.pacer import POLL_SECONDS
from alf_async.realtime.watchdog import HURRY, Activity, ShutdownStep, Watchdog

# Commands. A reset with seed s is _RESET + 1 + s.
_STEP, _ACT_NOW, _SAFE_STOP, _RESET = range(4)


class _Opened(NamedTuple):
    observation_space: Space
    action_space: Space
    acts_early: bool
    commands: TokenPipe
    replies: TokenPipe


class WorkerPlant:
    resets_on_step = False

    def __init__(self, watchdog: Watchdog, activities: EnvActivities, safe_action: Nest | None) -> None:
        self.activities, self._watchdog = activities.with_grace(), watchdog
        self._main = partial(_serve, activities, safe_action)
        self._workers: list[Child] = []

    @property
    def pids(self) -> list[int]:
        return [worker.pid for worker in self._workers]

    def open(self, factory: Callable[[], Any], count: int) -> None:
        self._watchdog.begin(self.activities.open)
        self.size, main = count, partial(self._main, factory)
        for index in range(count):
            self._workers.append(
                Child(f"env worker {index}", main, self.activities.open, capture_output=False)
            )
        opened: dict[int, _Opened] = {}
        while len(opened) < count:
            opened.update(self._poll())
            time.sleep(POLL_SECONDS)
        self._opened = [opened[index] for index in range(count)]
        self.observation_space, self.action_space = opened[0].observation_space, opened[0].action_space
        self.acts_early = any(each.acts_early for each in self._opened)
        for other in self._opened:
            require_same_spaces(self, other)

    def attach(self, layout: Layout, rows: SharedBlock) -> None:
        for index, worker in enumerate(self._workers):
            worker.channel.send((layout, rows, index))

    def reset(self, seeds: Mapping[int, int | None]) -> None:
        commands = {index: _RESET if seed is None else _RESET + 1 + seed for index, seed in seeds.items()}
        self._run(self.activities.reset, commands)

    def step(self) -> None:
        self._run(self.activities.step, dict.fromkeys(range(self.size), _STEP))

    def act_now(self) -> None:
        self._run(self.activities.act_now, dict.fromkeys(range(self.size), _ACT_NOW))

    def stop(self) -> None:
        self._run(self.activities.safe_stop, dict.fromkeys(range(self.size), _SAFE_STOP))

    def shutdown_steps(self) -> list[ShutdownStep]:
        limit = self.activities.step.limit + self.activities.safe_stop.limit + self.activities.close.limit
        return [(self.activities.close._replace(limit=limit, hurried=limit), self._end_workers)]

    def _run(self, activity: Activity, commands: Mapping[int, int]) -> None:
        self._watchdog.begin(activity)
        for index, command in commands.items():
            self._opened[index].commands.put(command)
        for index in commands:
            replies = self._opened[index].replies
            while replies.take() is None:
                wait_readable([replies], POLL_SECONDS)
                if replies.take() is not None:
                    break
                self._poll()

    def _poll(self) -> dict[int, _Opened]:
        opened = {}
        for index, worker in enumerate(self._workers):
            for message in worker.poll():
                opened[index] = message
            self._raise_failure(worker)
        return opened

    def _end_workers(self) -> None:
        while not all(worker.ended for worker in self._workers):
            for worker in self._workers:
                worker.ask_to_stop(hurry=self._watchdog.heartbeat.stop == HURRY)
                worker.poll()
            time.sleep(POLL_SECONDS)
        if errors := [str(worker.error) for worker in self._workers if worker.error and not worker.signalled]:
            raise UnrollerError("\n".join(errors))

    @staticmethod
    def _raise_failure(worker: Child) -> None:
        if error := worker.error:
            worker.error = None  # so that `_end_workers` reports only what is new
            raise error


def _serve(activities: EnvActivities, safe_action: Nest, factory: Callable[[], Any], parent: Parent) -> None:
    watchdog, plant = parent.watchdog, LocalPlant(parent.watchdog, activities, safe_action)
    watchdog.shutdown_steps = plant.shutdown_steps
    watchdog.set_last_resort(activities.last_resort)
    plant.open(factory, 1, may_be_vector=False)
    commands, replies = TokenPipe(), TokenPipe()
    parent.send(_Opened(plant.observation_space, plant.action_space, plant.acts_early, commands, replies))

    waiting = activities.step._replace(name=b"waiting for a command")
    while (attachment := parent.channel.receive()) is None:
        if parent.wants_stop():
            return
        watchdog.begin(waiting)
        wait_readable([parent.channel], POLL_SECONDS)
    plant.attach(*attachment)

    while True:
        watchdog.begin(waiting)
        wait_readable([commands], POLL_SECONDS)
        if parent.wants_stop():
            return
        if (command := commands.take()) is None:
            continue
        if command < _RESET:
            {_STEP: plant.step, _ACT_NOW: plant.act_now, _SAFE_STOP: plant.stop}[command]()
        else:
            seed = None if command == _RESET else command - _RESET - 1
            if seed is not None:
                seed_global_generators(seed)
            plant.reset({0: seed})
        replies.put(command)
