"""The trainer's handle on the compiler's process, which is slow and may be killed at any time."""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import cloudpickle
import psutil

from alf_async.core.folders import cache_folder, private_folder
from alf_async.core.nest import Nest
from alf_async.training.compiling.state import NotCompilableError, UpdateState


class Job(NamedTuple):
    state: UpdateState
    arguments: dict[str, Nest]  # an example for each method
    threads: int
    cache: Path
    only_cached: bool


class Built(NamedTuple):
    path: Path
    used: list[int]  # as in Trace
    result: Nest


def private_cache(name: str) -> Path:
    try:
        return private_folder(cache_folder(name))
    except OSError as error:
        raise NotCompilableError(
            f"{error}, and machine code would be loaded from there. Set XDG_CACHE_HOME to a folder that only "
            "you can write to"
        ) from None


class Compiler:
    """It inherits the learner's cores, so it takes its time from the learner and not from an unroller."""

    def __init__(self, job: Job, gives_way: bool) -> None:
        try:
            pickled = cloudpickle.dumps(job)
        except Exception as error:
            raise NotCompilableError(f"the algorithm cannot be copied to the compiler: {error}") from None
        # Inductor loads what it finds in its work folders, which by default lie in the shared temporary one.
        folders = dict.fromkeys(("TORCHINDUCTOR_CACHE_DIR", "TMPDIR"), str(private_cache("inductor")))
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._file.write(pickled)
        self._file.seek(0)
        descriptor = self._file.fileno()
        self._process = subprocess.Popen(
            [
                sys.executable,
                "-P",
                "-m",
                "alf_async.training.compiling.build",
                str(descriptor),
                str(os.getpid()),
            ],
            env={**os.environ, **folders, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=[descriptor],
            process_group=0,  # out of reach of Ctrl-C, and one group with the C++ compiler
        )
        if gives_way:
            psutil.Process(self._process.pid).nice(19)

    def poll(self) -> dict[str, Built] | None:
        """None while it is at work."""
        if (code := self._process.poll()) is None:
            return None
        if code:
            raise NotCompilableError(f"the compiler's process ended with code {code}")
        # The other process moved the offset, which this one's buffer does not know.
        answer = pickle.loads(os.pread(self._file.fileno(), 1 << 20, 0))
        if isinstance(answer, str):
            raise NotCompilableError(answer)
        return answer

    def close(self) -> None:
        if self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
        self._file.close()
