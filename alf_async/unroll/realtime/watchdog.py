"""Puts a time limit on whatever a thread is doing, and sees that the shutdown steps run even so."""

import ctypes
import faulthandler
import math
import signal
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterable
from typing import NamedTuple

from alf_async.core.errors import UnrollerError

CHECK_SECONDS = 0.25
# How long an interrupted thread gets to unwind before the watchdog shuts down without it.
UNWIND_SECONDS = 1.0
FOR_EVER = 1e8  # seconds, which is three years; timers overflow on much more
_REARM_SECONDS = 5.0
_INTERRUPT = getattr(signal, "SIGRTMAX", signal.SIGUSR2)

# Values of Heartbeat.stop.
STOP, HURRY = 1, 2


class Heartbeat(ctypes.Structure):
    """What a watched thread is doing. The parent reads it through shared memory."""

    stop: int
    _fields_ = (
        ("deadline", ctypes.c_double),  # monotonic time by which the activity must end
        ("lease", ctypes.c_double),  # monotonic time at which it stops unless its parent renews this; or 0
        ("activity", ctypes.c_char * 64),
        ("stop", ctypes.c_int32),  # 0, STOP or HURRY; anyone may raise it
        ("pause", ctypes.c_bool),  # an env worker is about to be told to stop its env
        ("engaged", ctypes.c_bool),  # from here on, killing the process would skip shutdown steps
    )

    def ask_to_stop(self, hurry: bool = False) -> None:
        self.stop = max(self.stop, HURRY if hurry else STOP)


class Activity(NamedTuple):
    """Something that a watched thread does, with its time limits in seconds.

    Running into `stopping` or `hurried` cuts the activity short, but is no fault.
    """

    name: bytes
    limit: float
    setting: str = ""  # the setting that raises the limit, as a message names it
    stopping: float = math.inf  # the limit once a stop is asked for
    hurried: float = 1.0  # the limit once the stop is to be hurried
    gives_way: bool = False  # a stop or pause raises GivingWay in it, until the next activity begins


IDLE = Activity(b"idling", math.inf, hurried=math.inf)
ShutdownStep = tuple[Activity, Callable[[], object]]


class Interrupted(BaseException):
    """Raised inside an activity that ran out of time. It is no Exception, so that retry loops let it out."""


class GivingWay(BaseException):
    """Raised inside an activity that keeps the plant from being stopped. The thread then stops it."""


class Watchdog:
    """Watches the thread that made it, from a thread that sleeps nearly all the time.

    An overdue activity is reported with its stack and interrupted. If it does not give way, the watchdog
    runs the shutdown steps itself and calls `abandon`, which must end the process. For an activity that
    holds up a stop or pause it does likewise, but runs only the stop steps, and the process lives on.
    """

    def __init__(
        self,
        heartbeat: Heartbeat,
        report: Callable[[BaseException], None],
        abandon: Callable[[], None],
        orphaned: Callable[[], bool] = lambda: False,
    ) -> None:
        self.heartbeat = heartbeat
        self.shutdown_steps: Callable[[], Iterable[ShutdownStep]] = tuple
        self.stop_steps: Callable[[], Iterable[ShutdownStep]] = tuple
        self.wants_pause: Callable[[], bool] = lambda: False
        # This is set when an activity is interrupted to stop the plant. The watched thread clears it.
        self.has_cut_in = False
        # Native code that hangs with the interpreter lock held stops this watchdog too. After this many
        # seconds of that, a timer that needs no lock prints the stack and ends the process.
        self._last_resort: float | None = None
        self._report, self._abandon, self._orphaned = report, abandon, orphaned
        self._watched = threading.get_ident()
        self._steps_left: deque[ShutdownStep] | None = None
        self._overdue: object = None  # the entry that was interrupted
        self._in_the_way: object = None  # the entry that was asked to give way
        self._stopping_for_it = threading.Lock()
        self._rescuing = False
        self._finished = threading.Event()
        self.begin(IDLE)
        if threading.current_thread() is threading.main_thread():
            signal.signal(_INTERRUPT, _interrupt)
        thread = threading.Thread(target=self._watch, name="alf_async watchdog", daemon=True)
        thread.start()
        self.thread_id = thread.native_id or 0

    def begin(self, activity: Activity) -> None:
        if self._overdue is not None:  # the activity swallowed the interrupt, or ended before it came
            raise Interrupted
        deadline = time.monotonic() + activity.limit
        self._entry = (activity, deadline)
        self.heartbeat.deadline, self.heartbeat.activity = deadline, activity.name

    def set_last_resort(self, seconds: float | None) -> None:
        if seconds is not None:
            faulthandler.dump_traceback_later(min(seconds, FOR_EVER) + _REARM_SECONDS, exit=True, file=2)
        elif self._last_resort is not None:
            faulthandler.cancel_dump_traceback_later()
        self._last_resort, self._armed_at = seconds, time.monotonic()

    def run(self, steps: Iterable[ShutdownStep]) -> None:
        """Runs each step, whatever the others do, and then raises the first failure."""
        with self._stopping_for_it:  # only waits, for the calls that this watchdog is making
            pass
        failures: list[BaseException] = []
        for activity, step in steps:
            try:
                self.begin(activity)
                step()
            except BaseException as error:
                failures.append(error)
            while self._rescuing:  # the watchdog has taken over, and will end the process
                time.sleep(1)
            if self._overdue is not None:
                self._overdue = None
                failures.append(Interrupted())
        if failures:
            raise failures[0]

    def shut_down(self) -> None:
        """Runs each shutdown step once, whatever the others do, and ends the watch."""
        self._in_the_way = None
        self.run([])
        for activity, step in self._claim_steps():
            self._overdue = None
            try:
                self.begin(activity)
                self._attempt(step)
            except Interrupted:
                pass
            while self._rescuing:  # the watchdog has taken over, and will end the process
                time.sleep(1)
        self._finished.set()
        self.set_last_resort(None)

    def _claim_steps(self) -> Iterable[ShutdownStep]:
        if self._steps_left is None:
            self._steps_left = deque(self.shutdown_steps())
        while self._rescuing and threading.get_ident() == self._watched:
            time.sleep(1)
        while self._steps_left:
            yield self._steps_left.popleft()

    def _attempt(self, step: Callable[[], object]) -> None:
        try:
            step()
        except Interrupted:
            raise
        except BaseException as error:  # such as asyncio's CancelledError
            self._report(error)

    def _watch(self) -> None:
        entry, expired, holds_up = self._entry, False, False
        stopping = hurried = 0.0  # the seconds for which this entry has run since each kind of stop
        while not self._finished.wait(CHECK_SECONDS):
            if self._orphaned() or 0 < self.heartbeat.lease < time.monotonic():
                self.heartbeat.ask_to_stop()
            if self._last_resort is not None and time.monotonic() > self._armed_at + _REARM_SECONDS:
                self.set_last_resort(self._last_resort)
            if self._entry is not entry:
                entry, expired, holds_up, stopping, hurried = self._entry, False, False, 0.0, 0.0
            activity, deadline = entry
            if expired:
                self._report(self._describe_stuck(activity))
            if expired or stopping > activity.stopping or hurried > activity.hurried:
                self._cut_short(entry)
            elif holds_up and self._in_the_way is not entry:
                self._make_way(entry)
            holds_up = activity.gives_way and (self.heartbeat.stop != 0 or self.wants_pause())
            # This is acted on at the next look, so a process that was itself frozen gets time to move on.
            expired = time.monotonic() > deadline
            stopping += CHECK_SECONDS * (self.heartbeat.stop >= STOP)
            hurried += CHECK_SECONDS * (self.heartbeat.stop >= HURRY)

    def _describe_stuck(self, activity: Activity) -> UnrollerError:
        stack = "".join(traceback.format_stack(sys._current_frames().get(self._watched), limit=12))
        fix = f" If it needs longer, raise {activity.setting}." if activity.setting else ""
        return UnrollerError(
            f"Stuck in {activity.name.decode()} for over {activity.limit:g} s.{fix} It was here:\n"
            + stack.rstrip()
        )

    def _cut_short(self, entry: object) -> None:
        self._overdue = entry
        if not self._interrupt(entry):
            self._rescuing = True
            self._run_in_helpers(self._claim_steps())
            self._abandon()

    def _make_way(self, entry: object) -> None:
        self._in_the_way, self.has_cut_in = entry, True
        if not self._interrupt(entry):
            with self._stopping_for_it:
                self._run_in_helpers(self.stop_steps() if self._entry is entry else [])
                activity, self.heartbeat.deadline = self._entry
                self.heartbeat.activity = activity.name

    def _interrupt(self, entry: object) -> bool:
        """Interrupts the watched thread, and returns whether it has left that activity in time."""
        if self._watched == threading.main_thread().ident:
            _to_interrupt.append(self)
            signal.pthread_kill(self._watched, _INTERRUPT)
        return self._finished.wait(UNWIND_SECONDS) or self._entry is not entry

    def _run_in_helpers(self, steps: Iterable[ShutdownStep]) -> None:
        for activity, step in steps:
            self.heartbeat.deadline, self.heartbeat.activity = (
                time.monotonic() + activity.limit,
                activity.name,
            )
            helper = threading.Thread(target=self._attempt, args=(step,), daemon=True)
            helper.start()
            helper.join(min(activity.limit, FOR_EVER))


_to_interrupt: list[Watchdog] = []


def _interrupt(*_: object) -> None:
    while _to_interrupt:
        watchdog = _to_interrupt.pop()
        if watchdog._overdue is watchdog._entry:
            raise Interrupted
        if watchdog._in_the_way is watchdog._entry:
            raise GivingWay
