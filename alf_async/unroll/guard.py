"""Keeps the record of an unroller's plant, and runs `emergency_stop` if the unroller dies.

That takes a process of its own, since the trainer may be busy, frozen or killed along with the unroller.
"""

import logging
import math
import time
from collections.abc import Callable, Sequence
from functools import partial

from alf_async.core.errors import AlfError, joined
from alf_async.unroll.plant.outcome import Outcome, StopRecord, describe, new_records, records_in
from alf_async.unroll.process.child import Child
from alf_async.unroll.process.child_main import Parent
from alf_async.unroll.process.liveness import DeathWatch, thaw, thaw_when_orphaned
from alf_async.unroll.realtime.machine import ask_for_prompt_wakeups
from alf_async.unroll.realtime.watchdog import Activity
from alf_async.unroll.spec import UnrollSpec
from alf_async.unroll.time_limits import activity

_LOOK_SECONDS = 0.005
_THAW_SECONDS = 0.1  # between the trainer's looks at whether the guard is frozen
# A look takes microseconds. A guard that is silent for this long is killed, as any stuck child is.
_WATCHING = Activity(b"watching the unroller", 5.0, hurried=math.inf)

_Work = Callable[[Callable[[], object], Activity, Parent], None]


class Guard:
    """The trainer's end of the guard, from one start of an unroller to its end.

    It holds the plant's stop records, and starts a process only if there is an `emergency_stop`.
    """

    def __init__(self, spec: UnrollSpec) -> None:
        self._options, self._name = spec.options, f"guard of the {spec.options.unroller_name(spec.index)}"
        self.block = new_records(spec.options.num_envs if spec.options.env_processes else 1)
        self.records = records_in(self.block)
        self.records[0].is_guarded = spec.options.emergency_stop is None
        self._child: Child | None = None
        self._successor: Child | None = None  # makes the call that a guard did not live to make
        self._next_look = 0.0

    def start(self) -> None:
        if self._options.emergency_stop:
            self._child = self._spawn(self._name, _watch)

    def _spawn(self, name: str, work: _Work) -> Child:
        options = self._options
        assert options.emergency_stop
        stopping = activity(options, b"emergency_stop", "stop_timeout")._replace(hurried=math.inf)
        start = activity(options, b"starting", "start_timeout")
        return Child(name, partial(work, options.emergency_stop, stopping), start, self.block)

    @property
    def outcome(self) -> Outcome:
        return _worst(self.records)

    @property
    def ended(self) -> bool:
        return all(child.ended for child in (self._child, self._successor) if child)

    def poll(self, unroller_has_ended: bool) -> AlfError | None:
        if (child := self._child) is None:
            return None
        if unroller_has_ended:
            child.ask_to_stop()
        child.poll()
        if not child.ended and (now := time.monotonic()) >= self._next_look:
            self._next_look = now + _THAW_SECONDS
            if thaw(child.pid):
                logging.getLogger("alf_async").warning("The %s was frozen, and is continued.", self._name)
        died_watching = child.ended and child.heartbeat.activity == _WATCHING.name
        if unroller_has_ended and died_watching and not self._successor and _unstopped(self.records):
            self._successor = self._spawn(f"second {self._name}", _stop_what_is_left)
        if not self._successor:
            return child.error
        self._successor.poll()
        return joined(child.error, self._successor.error) if self._successor.error else child.error


def _watch(emergency_stop: Callable[[], object], stopping: Activity, parent: Parent) -> None:
    """Runs in the guard's process, and calls `emergency_stop` for each plant that is left unstopped.

    Even when it is asked to stop, it stays for as long as any env is open.
    """
    ask_for_prompt_wakeups()
    thaw_when_orphaned()
    records = records_in(parent.shared)
    deaths: dict[int, DeathWatch] = {}  # by the index of the record
    gone: set[int] = set()
    while True:
        parent.watchdog.begin(_WATCHING)
        records[0].is_guarded = True
        may_leave = parent.wants_stop()
        deaths |= {
            at: DeathWatch(each.pid) for at, each in enumerate(records) if each.pid and at not in deaths
        }
        newly_gone = [at for at in deaths.keys() - gone if records[at].is_closed or deaths[at].is_dying()]
        gone.update(newly_gone)
        if unstopped := [
            records[at] for at in newly_gone if _needs_a_stop(records[at], records[0].is_orderly)
        ]:
            _stop(emergency_stop, stopping, parent, unstopped)
        if may_leave and gone == deaths.keys():
            return
        time.sleep(_LOOK_SECONDS)


def _stop_what_is_left(emergency_stop: Callable[[], object], stopping: Activity, parent: Parent) -> None:
    _stop(emergency_stop, stopping, parent, _unstopped(records_in(parent.shared)))


def _stop(
    emergency_stop: Callable[[], object], stopping: Activity, parent: Parent, records: Sequence[StopRecord]
) -> None:
    parent.watchdog.begin(stopping)
    for record in records:
        record.outcome = Outcome.STOP_FAILED  # unless the call returns
    try:
        emergency_stop()
        for record in records:
            record.outcome = Outcome.EMERGENCY_STOPPED
    finally:
        parent.say_if_orphaned(f"The trainer has gone. {describe([_worst(records)])}")


def _worst(records: Sequence[StopRecord]) -> Outcome:
    return Outcome(max(record.outcome for record in records))


def _unstopped(records: Sequence[StopRecord]) -> list[StopRecord]:
    """Returns the records that still need `emergency_stop`. Call it only once no env is open."""
    left = [each for each in records if each.pid and each.outcome != Outcome.EMERGENCY_STOPPED]
    return [each for each in left if _needs_a_stop(each, records[0].is_orderly)]


def _needs_a_stop(record: StopRecord, is_orderly: bool) -> bool:
    outcome = Outcome(record.outcome)
    if outcome is Outcome.UNMOVED:  # opening a device may have switched it on
        return not record.is_closed
    return outcome.may_be_moving or (outcome is not Outcome.STOPPED and not is_orderly)
