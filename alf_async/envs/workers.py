"""Envs that each run in a process of their own.

gymnasium's AsyncVectorEnv does not serve here: it opens one env more than it runs, which hardware does not
allow, and it cannot stop an env safely when that env hangs or its parent is killed.
"""

import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from alf_async.core.errors import UnrollerError
from alf_async.core.layout import Layout
from alf_async.core.nest import Nest
from alf_async.core.seeds import seed_global_generators
from alf_async.core.spaces import Space
from alf_async.envs.activities import EnvActivities
from alf_async.envs.batch import LocalEnvs, require_same_spaces
from alf_async.realtime.child import Child
from alf_async.realtime.child_main import Parent
from alf_async.realtime.descriptors import TokenPipe, wait_readable
from alf_async.realtime.memory import SharedBlock
from alf_async.realtime.pacer import POLL_SECONDS
from alf_async.realtime.watchdog import HURRY, Pulse, ShutdownStep

# Commands. A reset with seed s is _RESET + 1 + s.
_STEP, _ACT_NOW, _SAFE_STOP, _RESET = range(4)
# A worker judges its own env's time, so whoever waits for it allows this much more.
GRACE_SECONDS = 5.0


class _Opened(NamedTuple):
    observation_space: Space
    action_space: Space
    acts_early: bool
    commands: TokenPipe
    replies: TokenPipe


class WorkerEnvs:
    resets_on_step = False

    def __init__(self, pulse: Pulse) -> None:
        self._pulse = pulse
        self._workers: list[Child] = []
        self._opened: list[_Opened] = []

    @property
    def size(self) -> int:
        return len(self._workers)

    @property
    def pids(self) -> list[int]:
        return [worker.pid for worker in self._workers]

    def open(
        self, factory: Callable[[], Any], count: int, safe_action: Nest, activities: EnvActivities
    ) -> None:
        main = partial(_serve, factory, safe_action, activities)
        for index in range(count):
            self._workers.append(
                Child(f"env worker {index}", main, activities.open.limit, capture_output=False)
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

    def attach(self, layout: Layout, rows: SharedBlock, first_row: int = 0) -> None:
        for index, worker in enumerate(self._workers):
            worker.channel.send((layout, rows, first_row + index))

    def reset(self, seeds: Mapping[int, int | None]) -> None:
        self._run({index: _RESET if seed is None else _RESET + 1 + seed for index, seed in seeds.items()})

    def step(self) -> None:
        self._run(dict.fromkeys(range(self.size), _STEP))

    def act_now(self) -> None:
        self._run(dict.fromkeys(range(self.size), _ACT_NOW))

    def safe_stops(self) -> Sequence[Callable[[], object]]:
        return [lambda: self._run(dict.fromkeys(range(self.size), _SAFE_STOP))]

    def shutdown_steps(self, activities: EnvActivities) -> list[ShutdownStep]:
        limit = activities.step.limit + activities.safe_stop.limit + activities.close.limit
        return [(activities.close._replace(limit=limit, hurried=limit), self._stop)]

    def _run(self, commands: Mapping[int, int]) -> None:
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

    def _stop(self) -> None:
        while not all(worker.ended for worker in self._workers):
            for worker in self._workers:
                worker.ask_to_stop(hurry=self._pulse.stop == HURRY)
                worker.poll()
            time.sleep(POLL_SECONDS)
        if errors := [str(worker.error) for worker in self._workers if worker.error and not worker.signalled]:
            raise UnrollerError("\n".join(errors))

    @staticmethod
    def _raise_failure(worker: Child) -> None:
        if error := worker.error:
            worker.error = None  # so that `_stop` reports only what is new
            raise error


def _serve(factory: Callable[[], Any], safe_action: Nest, activities: EnvActivities, parent: Parent) -> None:
    watchdog, envs = parent.watchdog, LocalEnvs(safe_action)
    watchdog.shutdown_steps = lambda: envs.shutdown_steps(activities)
    watchdog.set_last_resort(activities.longest + GRACE_SECONDS)
    watchdog.begin(activities.open)
    envs.add(factory())
    commands, replies = TokenPipe(), TokenPipe()
    parent.send(_Opened(envs.observation_space, envs.action_space, envs.acts_early, commands, replies))

    waiting = activities.step._replace(name=b"waiting for a command")
    while (attachment := parent.channel.receive()) is None:
        if parent.wants_stop():
            return
        watchdog.begin(waiting)
        wait_readable([parent.channel], POLL_SECONDS)
    envs.attach(*attachment)

    while True:
        watchdog.begin(waiting)
        wait_readable([commands], POLL_SECONDS)
        if parent.wants_stop():
            return
        if (command := commands.take()) is None:
            continue
        if command == _STEP:
            watchdog.begin(activities.step)
            envs.step()
        elif command == _ACT_NOW:
            watchdog.begin(activities.act_now)
            envs.act_now()
        elif command == _SAFE_STOP:
            watchdog.begin(activities.safe_stop)
            for stop in envs.safe_stops():
                stop()
        else:
            watchdog.begin(activities.reset)
            seed = None if command == _RESET else command - _RESET - 1
            if seed is not None:
                seed_global_generators(seed)
            envs.reset({0: seed})
        replies.put(command)
