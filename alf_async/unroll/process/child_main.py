"""The child's side of a supervised process. child.py is the other side."""

import contextlib
import ctypes
import faulthandler
import multiprocessing
import os
import pickle
import re
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

import psutil

from alf_async.core.errors import AlfError, ConfError, Stopped, UnrollerError
from alf_async.core.folders import StartFolder
from alf_async.core.imports import without_collecting
from alf_async.unroll.process.channel import Channel
from alf_async.unroll.process.exits import CLAIMS, set_handler
from alf_async.unroll.process.liveness import DeathWatch
from alf_async.unroll.process.output import (
    ADVICE,
    NoInput,
    log_to,
    marked_log,
    shield_our_logger,
    watch_prompts,
)
from alf_async.unroll.realtime.descriptors import Descriptor
from alf_async.unroll.realtime.memory import SharedBlock
from alf_async.unroll.realtime.watchdog import Activity, Heartbeat, Interrupted, Watchdog

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
TERMINAL_SIGNALS = (*STOP_SIGNALS, signal.SIGTSTP, signal.SIGQUIT)
DUMP_STACK = signal.SIGUSR1
HEARTBEAT_BYTES = ctypes.sizeof(Heartbeat)
EXITING = b"exiting"

NO_MAIN_GUARD = 86  # A child exits with this code if the script that it imports lacks a main guard.
NO_MAIN_GUARD_MESSAGE = (
    "The unroller's process imports your script, and that tried to start another unroller. Move the "
    'script\'s work under `if __name__ == "__main__":`.'
)
_EXIT_SECONDS = 5
_PARENT_LOOK_SECONDS = 0.05


class ChildSetup(NamedTuple):
    """The first message to a child, with all that it needs to run its `main`."""

    pickled_main: bytes
    heartbeat: SharedBlock
    shared: Any
    output: Descriptor | None
    start: Activity
    start_method: str  # Processes that the env starts are to use the parent's.
    command_folder: str | None


class Parent:
    """What a child's `main` knows of the process that started it."""

    def __init__(self, channel: Channel, pid: int, setup: ChildSetup, terminal: int) -> None:
        self.channel, self.shared = channel, setup.shared
        self.heartbeat = Heartbeat.from_buffer(setup.heartbeat.memory)
        self._pid, self._terminal = pid, terminal
        self._is_dying, self._next_look, self._death = False, 0.0, DeathWatch(pid)
        self.failures: list[AlfError] = []
        self._sending = threading.Lock()
        self.signal: signal.Signals | None = None
        self.watchdog = Watchdog(self.heartbeat, self.report, self._abandon, self.is_gone)

    def is_gone(self) -> bool:
        if (now := time.monotonic()) < self._next_look:  # A tick asks several times.
            return self._is_dying
        self._next_look = now + _PARENT_LOOK_SECONDS
        # A pipe to the parent would stay open in any process that the parent had forked.
        self._is_dying = self._is_dying or os.getppid() != self._pid or self._death.is_dying()
        return self._is_dying

    def wants_stop(self) -> bool:
        return self.heartbeat.stop != 0 or self.is_gone()

    def send(self, message: object) -> None:
        """Returns when the whole message has left, or when it is time to stop."""
        with self._sending:
            self.channel.send(message)
        self.channel.wait_until_sent(self.wants_stop)

    def receive(self, meanwhile: Callable[[], object] = tuple) -> Any:
        """Returns the next message, or None when it is time to stop. `meanwhile` is called at each look."""
        return self.channel.wait_for_message(self.wants_stop, meanwhile)

    def report(self, error: BaseException) -> None:
        with self._sending:
            self.failures.append(explain(error, self.heartbeat.activity.decode()))
            self.channel.send(self.failures[-1])

    def tell_if_orphaned(self) -> None:
        """Nobody else is left to say that the plant may not have stopped."""
        for failure in self.failures:
            self.say_if_orphaned(f"After its trainer had gone, an env failed. {failure}")

    def say_if_orphaned(self, line: str) -> None:
        self._next_look = 0.0  # The last look may be from just before its death.
        if self.is_gone():
            with contextlib.suppress(OSError):
                os.write(self._terminal, f"{line}\n".encode())

    def _abandon(self) -> None:
        end_descendants()
        self.heartbeat.activity = EXITING
        threading.Timer(_EXIT_SECONDS, os._exit, [1]).start()
        self.tell_if_orphaned()
        os._exit(1)

    def on_signal(self, number: int, _: object) -> None:
        if not self.heartbeat.stop:
            self.signal = signal.Signals(number)
        self.heartbeat.ask_to_stop()


def explain(error: BaseException, activity: str) -> AlfError:
    """Gives an error that any process can unpickle. It has the traceback, unless the message says it all."""
    if isinstance(error, ConfError):
        return ConfError(str(error), setting=error.setting)
    if isinstance(error, AlfError):
        return (Stopped if isinstance(error, Stopped) else UnrollerError)(str(error))
    if cause := _habit_of_a_script(error):
        return UnrollerError(f"{type(error).__name__} during {activity}: {cause}")
    text = "".join(traceback.format_exception(error)).rstrip()
    if len(text) > 20_000:  # It must fit the socket's buffer, in case the parent is not reading.
        text = f"{text[:10_000]}\n...\n{text[-10_000:]}"
    return UnrollerError(f"{type(error).__name__} during {activity}:\n{text}")


def _habit_of_a_script(error: BaseException) -> str | None:
    """Names the cause if code has asked for input, read flags or exited. A traceback would only bury it."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [
        each
        for each in frames
        if not re.search(r"/(argparse|optparse|process/output)\.py|/absl/", each.filename)
    ]
    place = f"{own[-1].filename}:{own[-1].lineno}" if own else "The env"
    if isinstance(error, NoInput):
        return str(error)
    if isinstance(error, EOFError) and "reading a line" in str(error):
        return f"{place} asks for input, but this process has no standard input. {ADVICE}"
    reads_flags = isinstance(error, SystemExit) or type(error).__name__ == "UnparsedFlagAccessError"
    if reads_flags and own[-1:] != frames[-1:]:
        return f"{place} needs flags from the command line, and gets none here. Pass the values as arguments."
    return f"{place} called exit({error.code!r})." if isinstance(error, SystemExit) else None


def exit_if_main_is_being_imported() -> None:
    if getattr(multiprocessing.current_process(), "_inheriting", False):
        sys.exit(NO_MAIN_GUARD)


def run(connection: socket.socket, parent_pid: int) -> None:
    # This leaves the terminal's reach, since Ctrl-Z must not freeze control, and Ctrl-C is for the parent.
    os.setsid()
    channel = Channel(connection)
    if (setup := channel.wait_for_message(lambda: os.getppid() != parent_pid)) is None:
        return
    multiprocessing.set_start_method(setup.start_method, force=True)
    terminal = os.dup(sys.stderr.fileno())
    if setup.output:
        redirect_output(setup.output)
    log_to(marked_log())
    shield_our_logger()
    watch_prompts()
    faulthandler.enable()
    faulthandler.register(DUMP_STACK)

    parent = Parent(channel, parent_pid, setup, terminal)
    CLAIMS.claim(STOP_SIGNALS, parent.on_signal)
    CLAIMS.forbid_defaults()
    signal.pthread_sigmask(signal.SIG_UNBLOCK, TERMINAL_SIGNALS)
    try:
        parent.watchdog.begin(setup.start._replace(name=b"starting", stopping=0))
        StartFolder.path = setup.command_folder
        os.chdir(setup.command_folder or ".")  # A conf that changes the folder does so again here.
        with without_collecting():
            main = pickle.loads(setup.pickled_main)
        parent.heartbeat.engaged = True
        if not parent.wants_stop():
            main(parent)
    except Interrupted:
        pass
    except BaseException as error:
        parent.report(error)
    finally:
        parent.watchdog.shut_down()
    if parent.signal:
        channel.send(parent.signal)
    _prepare_exit(parent.heartbeat)
    parent.tell_if_orphaned()


def redirect_output(file: Descriptor) -> None:
    for stream in (sys.stdout, sys.stderr):
        stream.flush()
        os.dup2(file.fileno(), stream.fileno())
        stream.reconfigure(line_buffering=True, encoding="utf-8")  # type: ignore[union-attr]


def _prepare_exit(heartbeat: Heartbeat) -> None:
    """Lets exit handlers run, but not for ever: a thread that the env left behind could block them."""
    heartbeat.deadline, heartbeat.activity = time.monotonic() + _EXIT_SECONDS, EXITING
    end_descendants()
    set_handler(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(_EXIT_SECONDS - 2)


def _is_ours_to_end(process: psutil.Process) -> bool:
    """multiprocessing's resource tracker ends by itself, after its last user."""
    with contextlib.suppress(psutil.Error):
        return "multiprocessing.resource_tracker" not in " ".join(process.cmdline())
    return False


def end_descendants() -> None:
    descendants = list(filter(_is_ours_to_end, psutil.Process().children(recursive=True)))
    for process in descendants:
        with contextlib.suppress(psutil.Error):
            process.terminate()
    for process in psutil.wait_procs(descendants, timeout=1)[1]:
        with contextlib.suppress(psutil.Error):
            process.kill()
