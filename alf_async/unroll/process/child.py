"""The parent's side of a supervised process. child_main.py is the other side."""

import contextlib
import math
import multiprocessing
import multiprocessing.resource_tracker
import os
import signal
import socket
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import cloudpickle

from alf_async.core.errors import AlfError, ConfError, Stopped, UnrollerError, joined
from alf_async.core.folders import StartFolder
from alf_async.unroll.process import child_main
from alf_async.unroll.process.channel import Channel
from alf_async.unroll.process.child_main import Parent
from alf_async.unroll.process.output import CapturedOutput
from alf_async.unroll.realtime.descriptors import Waitable, wait_readable
from alf_async.unroll.realtime.memory import SharedBlock
from alf_async.unroll.realtime.pacer import POLL_SECONDS
from alf_async.unroll.realtime.watchdog import Activity, Heartbeat

# How long past its own limit a child may stay silent. Its watchdog acts sooner, unless the process is
# frozen or native code holds the interpreter lock.
_SILENCE_SECONDS = 3.0
_DESCENDANTS_GRACE_SECONDS = 0.5


class Child:
    """A spawned process that runs `main(parent)`. Nothing watches it but `poll`, so call that often."""

    def __init__(
        self,
        name: str,
        main: Callable[[Parent], None],
        start: Activity,
        shared: Any = None,
        capture_output: bool = True,
    ) -> None:
        """`main` is sent with cloudpickle, and must begin within the limit of `start`.

        `shared`, which may hold SharedBlocks, reaches it as `parent.shared`. If it dies or is killed, the
        processes that it has started get half a second between SIGTERM and SIGKILL.
        """
        child_main.exit_if_main_is_being_imported()
        pickled_main = pickled_for_a_child(main)
        self.name = name
        self.error: AlfError | None = None  # Later errors are appended to the message of the first.
        self.ended = False
        self.exit_code: int | None = None  # It stays None for a process that we have killed.
        self.signalled = False  # This is set if it stopped because someone signalled it directly.
        self._silent_since: tuple[float, float] | None = (
            None  # It holds a missed deadline, and when we saw it.
        )
        self._output = CapturedOutput(name) if capture_output else None

        block = SharedBlock(child_main.HEARTBEAT_BYTES)
        self.heartbeat = Heartbeat.from_buffer(block.memory)
        self.heartbeat.deadline, self.heartbeat.activity = time.monotonic() + start.limit, b"starting"
        ours, theirs = socket.socketpair()
        self.channel = Channel(ours)
        # The arguments stay tiny: with large ones, start() hangs if the child dies while it boots.
        self._process = multiprocessing.get_context("spawn").Process(
            target=child_main.run, args=(theirs, os.getpid()), name=name
        )
        output = self._output.descriptor if self._output else None
        try:
            with theirs, _terminal_signals_blocked(), _main_hidden_unless_importable():
                self._process.start()
            self.pid: int = self._process.pid  # type: ignore[assignment]
            method = multiprocessing.get_start_method()
            self.channel.send(
                child_main.ChildSetup(pickled_main, block, shared, output, start, method, StartFolder.path)
            )
        except BaseException:
            if self._process.pid:
                self._process.kill()
            raise

    @property
    def waitables(self) -> list[Waitable]:
        return [] if self.ended or self.channel.peer_closed else [self.channel]

    def ask_to_stop(self, hurry: bool = False) -> None:
        """A signal handler may call this."""
        self.heartbeat.ask_to_stop(hurry)

    def wait_for_end(self, seconds: float = math.inf) -> None:
        give_up_at = time.monotonic() + seconds
        self.poll()
        while not self.ended and time.monotonic() < give_up_at:
            time.sleep(POLL_SECONDS)
            self.poll()

    def kill(self) -> None:
        """Ends it now, as no failure of its own."""
        self.poll()
        if not self.ended:
            self._kill()
            self._end(None)

    def poll(self) -> list[Any]:
        """Returns the child's new messages, and updates `error` and `ended`."""
        if self.ended:
            return []
        exit_code = self._process.exitcode  # This is read first, so that no last message is missed.
        messages = []
        for message in iter(self.channel.receive, None):
            if isinstance(message, AlfError):
                self._fail(message)
            elif isinstance(message, signal.Signals):
                self.signalled = True
                self._fail(Stopped(f"It was stopped by {message.name}."))
            else:
                messages.append(message)
        if self._output:
            self._output.relay()
        if exit_code is not None:
            self._end(exit_code)
        elif self.heartbeat.stop and not self.heartbeat.engaged:
            self._kill()
            self._end(None)
        elif self._is_silent():
            self._end_silent()
        return messages

    def _fail(self, error: AlfError) -> None:
        if self.error is None:
            prefix = (
                "" if isinstance(error, ConfError) else f"{self.name[:1].upper()}{self.name[1:]} failed. "
            )
            self.error = error.reworded(f"{prefix}{error}")
        else:
            self.error = joined(self.error, error)

    def _is_silent(self) -> bool:
        now, deadline = time.monotonic(), self.heartbeat.deadline
        if now < deadline:
            return False
        if self._silent_since is None or self._silent_since[0] != deadline:
            self._silent_since = (deadline, now)
        return now - self._silent_since[1] > _SILENCE_SECONDS

    def _end_silent(self) -> None:
        if self.heartbeat.engaged:
            os.kill(self.pid, child_main.DUMP_STACK)
            time.sleep(0.2)
        self._kill()
        activity = self.heartbeat.activity.decode()
        self._fail(UnrollerError(f"It was stuck in {activity}, and had to be killed.{self._last_words()}"))
        self._end(None)

    def _kill(self) -> None:
        self._process.kill()
        self._process.join(5)  # A process inside a wedged driver outlives even SIGKILL.
        self._end_its_group()

    def _end(self, exit_code: int | None) -> None:
        """There is no code if we have killed it. Native code may exit with any, so 0 proves nothing."""
        is_untimely = exit_code is not None and self.heartbeat.activity != child_main.EXITING
        if exit_code or is_untimely:
            self._end_its_group()
        if exit_code == child_main.NO_MAIN_GUARD and not self.heartbeat.engaged:
            self._fail(ConfError(child_main.NO_MAIN_GUARD_MESSAGE))
        elif exit_code is not None and is_untimely:
            how = f"was killed by {_signal_name(-exit_code)}" if exit_code < 0 else f"exited with {exit_code}"
            self._fail(
                UnrollerError(f"It {how} during {self.heartbeat.activity.decode()}.{self._last_words()}")
            )
        self.ended, self.exit_code = True, exit_code
        self.channel.close()
        if self._output:
            self._output.close()
        if self._process.exitcode is not None:
            self._process.close()

    def _end_its_group(self) -> None:
        """Ends the processes that it started, which it could not do itself."""
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGTERM)
            time.sleep(_DESCENDANTS_GRACE_SECONDS)
            os.killpg(self.pid, signal.SIGKILL)

    def _last_words(self) -> str:
        stack = self._output.stack_dump() if self._output else ""
        return f"\n{stack}" if stack else ""


def wait_for_handshakes(children: Sequence[Child]) -> list[Any]:
    """Returns each child's first message. As soon as one fails or ends, it gives None for those to come."""
    handshakes: list[Any] = [None] * len(children)
    while True:
        for index, child in enumerate(children):
            if (messages := child.poll()) and handshakes[index] is None:
                handshakes[index] = messages[0]
        if None not in handshakes or any(child.error or child.ended for child in children):
            return handshakes
        wait_readable([each for child in children for each in child.waitables], POLL_SECONDS)


def pickled_for_a_child(work: object) -> bytes:
    try:
        return cloudpickle.dumps(work)
    except Exception as error:
        raise ConfError(
            f"The factories cannot be sent to another process: {error}. Open devices, files and locks "
            "inside the factory, so that it captures none."
        ) from error


def _signal_name(number: int) -> str:
    name = signal.Signals(number).name if number in set(signal.Signals) else f"signal {number}"
    return f"{name} (out of memory?)" if number == signal.SIGKILL else name


@contextlib.contextmanager
def _terminal_signals_blocked() -> Iterator[None]:
    """The child inherits the mask, so it prints no traceback if Ctrl-C comes while it boots."""
    multiprocessing.resource_tracker.ensure_running()  # start() would do this, and unblock the signals.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, child_main.TERMINAL_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@contextlib.contextmanager
def _main_hidden_unless_importable() -> Iterator[None]:
    """Spawn runs the main script again, and fails on one that came from standard input."""
    main = vars(sys.modules["__main__"])
    path = main.get("__file__")
    if path is None or os.path.isfile(path):
        yield
        return
    del main["__file__"]
    try:
        yield
    finally:
        main["__file__"] = path
