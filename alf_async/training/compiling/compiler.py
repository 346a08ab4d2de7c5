"""The trainer's handle on the compiler's process, which is slow and may be killed at any time."""

import contextlib
from functools import partial
from pathlib import Path

import cloudpickle
import psutil

from alf_async.core.folders import cache_folder, private_folder
from alf_async.training.compiling.compiler_main import BUILDING, LOWEST_PRIORITY, run_compiler
from alf_async.training.compiling.graphs import BuildJob, Built
from alf_async.training.compiling.state import NotCompilableError
from alf_async.unroll.process.child import Child
from alf_async.unroll.realtime.memory import SharedBlock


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

    def __init__(self, job: BuildJob, gives_way: bool) -> None:
        try:
            pickled = cloudpickle.dumps(job)
        except Exception as error:
            raise NotCompilableError(f"the algorithm cannot be copied to the compiler: {error}") from None
        block = SharedBlock(len(pickled))  # The channel would pass on only a little of it after each update.
        block.memory[:] = pickled
        main = partial(run_compiler, str(private_cache("inductor")), gives_way)
        self._child = Child("compiler", main, BUILDING, block, capture_output=False, descendants_grace=0)
        self._answer: dict[str, Built] | str | None = None
        if gives_way:  # The process does this itself too, but only after it has booted.
            with contextlib.suppress(psutil.NoSuchProcess):
                psutil.Process(self._child.pid).nice(LOWEST_PRIORITY)

    def poll(self) -> dict[str, Built] | None:
        """Gives None until the process has ended, so that nobody has to wait for its end."""
        self._answer = next(iter(self._child.poll()), self._answer)
        if not self._child.ended:
            return None
        if self._answer is None:
            raise NotCompilableError(f"the compiler's process ended with code {self._child.exit_code}")
        if isinstance(self._answer, str):
            raise NotCompilableError(self._answer)
        return self._answer

    def close(self) -> None:
        self._child.kill()
