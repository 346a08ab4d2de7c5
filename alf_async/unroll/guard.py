"""Keeps the record of an unroller's plant, and runs `emergency_stop` if the unroller dies.

That takes a process of its own, since the trainer may be busy, frozen or killed along with the unroller.
"""

import math
import time
from collections.abc import Callable
from functools import partial

from alf_async.core.errors import AlfError
from alf_async.plant.outcome import Outcome, StopRecord, new_records, records_in
from alf_async.realtime.child import Child
from alf_async.realtime.child_main import Parent
from alf_async.realtime.liveness import DeathWatch
from alf_async.realtime.tuning import ask_for_prompt_wakeups
from alf_async.realtime.watchdog import IDLE, Activity
from alf_async.unroll.spec import UnrollSpec
from alf_async.unroll.time_limits import activity

_LOOK_SECONDS = 0.005


class Guard:
    """The trainer's end, for one life of one unroller. Without an `emergency_stop` it starts no process."""

    def __init__(self, spec: UnrollSpec) -> None:
        self._options, self._name = spec.options, spec.options.unroller_name(spec.index)
        self.block = new_records(spec.options.num_envs if spec.options.env_processes else 1)
        self.records = records_in(self.block)
        self.records[0].is_guarded = spec.options.emergency_stop is None
        self._child: Child | None = None

    def start(self) -> None:
        if (options := self._options).emergency_stop:
            stopping = activity(options, b"emergency_stop", "stop_timeout")._replace(hurried=math.inf)
            main, start = (
                partial(_watch, options.emergency_stop, stopping),
                activity(options, b"starting", "start_timeout"),
            )
            self._child = Child(f"guard of the {self._name}", main, start, self.block)

    @property
    def outcome(self) -> Outcome:
        return Outcome(max(record.outcome for record in self.records))

    @property
    def ended(self) -> bool:
        return self._child is None or self._child.ended

    def poll(self, unroller_has_ended: bool) -> AlfError | None:
        if self._child is None:
            return None
        if unroller_has_ended:
            self._child.ask_to_stop()
        self._child.poll()
        return self._child.error


def _watch(emergency_stop: Callable[[], object], stopping: Activity, parent: Parent) -> None:
    """Asked to stop, it stays for as long as any env is open."""
    ask_for_prompt_wakeups()
    records = records_in(parent.shared)
    deaths: dict[int, DeathWatch] = {}  # by the index of the record
    gone: set[int] = set()
    records[0].is_guarded = True
    while True:
        parent.watchdog.begin(IDLE)
        may_leave = parent.wants_stop()
        deaths |= {
            at: DeathWatch(each.pid) for at, each in enumerate(records) if each.pid and at not in deaths
        }
        newly_gone = [at for at in deaths.keys() - gone if records[at].is_closed or deaths[at].is_dying()]
        gone.update(newly_gone)
        if unstopped := [
            records[at] for at in newly_gone if _needs_a_stop(records[at], records[0].is_orderly)
        ]:
            parent.watchdog.begin(stopping)
            for record in unstopped:
                record.outcome = Outcome.STOP_FAILED  # unless the call returns
            emergency_stop()
            for record in unstopped:
                record.outcome = Outcome.EMERGENCY_STOPPED
        if may_leave and gone == deaths.keys():
            return
        time.sleep(_LOOK_SECONDS)


def _needs_a_stop(record: StopRecord, is_orderly: bool) -> bool:
    outcome = Outcome(record.outcome)
    if outcome is Outcome.UNMOVED:  # opening a device may have switched it on
        return not record.is_closed
    return outcome.may_be_moving or (outcome is not Outcome.STOPPED and not is_orderly)
