"""Where a trial runs: it starts a contender, watches it from outside, and leaves no process behind."""

import contextlib
import ctypes
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import probes
import psutil

from compare.figures import Figures, rate, spanning, steadiness
from compare.stamps import FOLDER_VARIABLE, read_stamps, read_times

_SETTLE_SECONDS = 0.5
_WARM_UPDATES = 3  # the first ones import and allocate
_STOP_SECONDS = 10
_PR_SET_CHILD_SUBREAPER = 36
_NO_TELEMETRY = {"WANDB_MODE": "disabled", "HF_HUB_DISABLE_TELEMETRY": "1"}


class TrialFailed(Exception):
    """The contender died, hung or lost data."""


@dataclass(frozen=True)
class Settings:
    device: str = "cpu"
    scale: float = 1.0  # of every window's length
    patience: float = 60.0  # seconds for which a contender may show no progress
    sample_factory_venv: Path = Path()


class Stage:
    def __init__(self, settings: Settings, folder: Path, log: Path, seed: int) -> None:
        self.settings, self.folder, self.seed, self._log = settings, folder, seed, log
        self.began = time.monotonic()
        self._process: subprocess.Popen | None = None

    @contextlib.contextmanager
    def running(self, command: list[str], variables: dict[str, str] | None = None) -> Iterator[None]:
        """Whatever happens, every descendant of this process is ended afterwards."""
        if sys.platform == "linux":  # orphans then come to this process, where they can be found
            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        self.began = time.monotonic()
        variables = {FOLDER_VARIABLE: str(self.folder), **_NO_TELEMETRY, **(variables or {})}
        self._process = process = probes.start(command, self._log, variables)
        try:
            yield
        finally:
            family = psutil.Process().children(recursive=True)
            try:
                process.terminate()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(_STOP_SECONDS)
            finally:
                _end({*family, *psutil.Process().children(recursive=True)})
                _remove_shared_tensors(family)

    @property
    def output(self) -> str:
        return self._log.read_text(errors="replace")

    @property
    def is_done(self) -> bool:
        return self._process is not None and self._process.poll() == 0

    def wait_for(
        self, condition: Callable[[], object], what: str, poll: float = 0.05, work_seconds: float = 0.0
    ) -> None:
        """`work_seconds` is how long it is expected to take, and is added to the time limit."""
        limit = work_seconds + self.settings.patience
        deadline = time.monotonic() + limit
        while True:
            code = self._process.poll() if self._process else None
            if condition():
                return
            if code is not None:
                last_line = self.output.strip().rpartition("\n")[2]
                print(f"  {last_line[:200]}", file=sys.stderr)
                raise TrialFailed(f"exited with code {code} before {what}")
            if time.monotonic() > deadline:
                raise TrialFailed(f"did not get to {what} in {limit:g} s")
            time.sleep(poll)

    def count(self, kind: str) -> int:
        return sum(map(len, read_stamps(self.folder, kind).values()))

    def times(self, kind: str) -> np.ndarray:
        return read_times(self.folder, kind)

    def warm_up(self, learns: bool) -> None:
        self.wait_for(lambda: self.count("steps"), "its first step")
        if learns:
            self.wait_for(lambda: self.count("updates") >= _WARM_UPDATES, "its first updates")

    def watch(self, seconds: float, interval: float = 0.0) -> Figures:
        """Sleeps through one window of a contender that steps one env and has warmed up."""
        time.sleep(_SETTLE_SECONDS)
        [stepper] = read_stamps(self.folder, "steps")
        kinds = ["steps", "updates"] if self.count("updates") else ["steps"]
        start, cpu_at_start = time.monotonic(), _cpu_seconds(stepper)
        time.sleep(seconds * self.settings.scale)
        end, cpu_at_end = time.monotonic(), _cpu_seconds(stepper)
        # A stall at the window's end counts too.
        self.wait_for(lambda: all(self.times(kind)[-1] > end for kind in kinds), "the window's end")
        figures = {f"{kind}_per_second": rate(spanning(self.times(kind), start, end)) for kind in kinds}
        if interval:
            figures |= steadiness(spanning(self.times("steps"), start, end), interval)
        return figures | self.start_up() | {"cpu_percent": 100 * (cpu_at_end - cpu_at_start) / (end - start)}

    def start_up(self) -> Figures:
        kinds = ["step", "update"] if self.count("updates") else ["step"]
        return {f"first_{kind}_seconds": float(self.times(f"{kind}s")[0] - self.began) for kind in kinds}

    def resident_bytes(self) -> int:
        """Of the contender's first process and those that step. What they share counts in each."""
        assert self._process
        pids = {self._process.pid, *read_stamps(self.folder, "steps")}
        return sum(psutil.Process(pid).memory_info().rss for pid in pids)


def _cpu_seconds(pid: int) -> float:
    try:
        times = psutil.Process(pid).cpu_times()
    except psutil.Error:
        raise TrialFailed("lost the process that steps the env") from None
    return times.user + times.system


def _end(processes: set[psutil.Process]) -> None:
    """multiprocessing's resource tracker ignores SIGTERM, and gets time to remove what the others leave."""
    for end, seconds in [(psutil.Process.terminate, 2), (psutil.Process.kill, _STOP_SECONDS)]:
        for process in processes:
            with contextlib.suppress(psutil.Error):
                end(process)
        processes = {*psutil.wait_procs(processes, seconds)[1], *psutil.Process().children(recursive=True)}


def _remove_shared_tensors(ended: list[psutil.Process]) -> None:
    """Those that torch has named after these processes. Sample Factory leaves some when it is stopped."""
    for process in ended:
        for path in Path("/dev/shm").glob(f"torch_{process.pid}_*"):
            path.unlink(missing_ok=True)
