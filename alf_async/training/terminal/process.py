"""Sets up the process of a command that drives a plant, and makes it exit. It imports nothing heavy."""

import contextlib
import io
import logging
import os
import queue
import select
import sys
import threading
from collections.abc import Callable
from typing import Any, NoReturn, TextIO

from alf_async.training.terminal.signals import Signals
from alf_async.unroll.process.output import LogAllowance, shield_our_logger, watch_prompts

_PATIENCE_SECONDS = 0.2
_MOST_WAITING_BYTES = 1_000_000
_EXIT_SECONDS = 3


class _PatientStream(io.RawIOBase):
    """A thread writes. The caller waits for that, but only briefly, and not at all during a stall."""

    def __init__(self, descriptor: int, name: str) -> None:
        self._descriptor, self.name, self._pid = descriptor, name, os.getpid()
        self._waiting: queue.SimpleQueue[tuple[bytes, threading.Event]] = queue.SimpleQueue()
        self._accepted = self._written = self._left_out = 0  # These count bytes.
        self.last_write = threading.Event()
        self.last_write.set()
        threading.Thread(target=self._write_on, name="alf_async output", daemon=True).start()

    def write(self, data: Any) -> int:
        has_no_thread = os.getpid() != self._pid or (sys.is_finalizing() and self.last_write.is_set())
        if has_no_thread:
            with contextlib.suppress(OSError):
                return os.write(self._descriptor, data)
            return len(data)
        if self._accepted - self._written > _MOST_WAITING_BYTES:
            self._left_out += len(data)
            return len(data)
        gap = f"\n({self._left_out:,} bytes are left out, since nothing read them.)\n" * bool(self._left_out)
        text, is_stalled = gap.encode() + bytes(data), not self.last_write.is_set()
        self.last_write = written = threading.Event()
        self._accepted, self._left_out = self._accepted + len(text), 0
        self._waiting.put((text, written))
        written.wait(0 if is_stalled else _PATIENCE_SECONDS)
        return len(data)

    def _write_on(self) -> None:
        while True:
            text, written = self._waiting.get()
            rest = memoryview(text)
            with contextlib.suppress(OSError):  # The reader has gone.
                while rest and select.select([], [self._descriptor], []):
                    rest = rest[os.write(self._descriptor, rest) :]
            self._written += len(text)
            written.set()

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._descriptor

    def isatty(self) -> bool:
        return os.isatty(self._descriptor)


class _RationedStream(_PatientStream):
    """Limits other code's prints, which could fill the disk under nohup or the journal under systemd."""

    def __init__(self, target: _PatientStream) -> None:
        self._target, self._descriptor, self.name = target, target.fileno(), target.name
        self._allowance = LogAllowance()

    def write(self, data: Any) -> int:
        fits = len(data) <= self._allowance.available()
        self._allowance.count(len(data) * fits, len(data) * (not fits))
        self.tell_what_is_left_out()
        return self._target.write(data) if fits else len(data)

    def tell_what_is_left_out(self, is_last: bool = False) -> None:
        if note := self._allowance.note(is_last):
            self._target.write(f"{note}\n".encode())


_own: dict[str, Any] = {}  # These are text streams, by their names in `sys`.
_rationed: dict[str, _RationedStream] = {}


def _as_text(raw: Any, encoding: str) -> TextIO:
    return io.TextIOWrapper(raw, encoding, "backslashreplace", line_buffering=True)


def make_output_patient() -> None:
    for name in ("stdout", "stderr"):
        if old := getattr(sys, name):
            old.flush()
            _own[name] = _as_text(_PatientStream(old.fileno(), f"<{name}>"), old.encoding)
            setattr(sys, name, _own[name])


def own_stream(name: str) -> TextIO:
    """Gives the stream for our own messages, which is never rationed."""
    return _own.get(name) or getattr(sys, name)


def ration_others_output() -> None:
    """A terminal stores nothing, and so gets everything."""
    for name, own in _own.items():
        if not own.isatty():
            _rationed[name] = _RationedStream(own.buffer)
            setattr(sys, name, _as_text(_rationed[name], own.encoding))


def finish_output(seconds: float) -> None:
    """Ends the rationing, and waits that long at most for each stream's reader."""
    for name, own in _own.items():
        with contextlib.suppress(OSError, ValueError, AttributeError):
            getattr(sys, name).flush()  # An env may have closed or replaced it.
        setattr(sys, name, own)
        if name in _rationed:
            _rationed[name].tell_what_is_left_out(is_last=True)
        own.buffer.last_write.wait(seconds)


def run_command(main: Callable[[Signals], int]) -> NoReturn:
    signals = Signals()
    signals.install()
    make_output_patient()
    shield_our_logger()
    watch_prompts()
    code = 1
    try:
        code = main(signals)
    finally:
        finish_output(2)
        timer = threading.Timer(_EXIT_SECONDS, _exit_despite_threads, [code])
        timer.daemon = True
        timer.start()
    sys.exit(code)


def _exit_despite_threads(code: int) -> None:
    """Python waits for ever for a thread that is no daemon."""
    left = [each.name for each in threading.enumerate() if not each.daemon and each.is_alive()]
    if left := [name for name in left if name != threading.main_thread().name]:
        logging.getLogger("alf_async").warning(
            "Exiting although these threads still run: %s. End them in the env's close().", ", ".join(left)
        )
        os._exit(code)
