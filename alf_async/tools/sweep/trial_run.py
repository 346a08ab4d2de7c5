"""One trial's run: its process, its state, why it failed, and whether its ending halts the sweep."""

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

from alf_async.config.texts import ConfTexts
from alf_async.core.errors import AlfError, ConfError
from alf_async.runs.dead_runs import LIVE_STATES
from alf_async.runs.files import writing
from alf_async.runs.folder import read_summary
from alf_async.tools.sweep.checks import Needs
from alf_async.tools.sweep.folder import CLOSING_SECONDS, is_in_use, still_in_use
from alf_async.tools.sweep.plan import SweepPlan, Trial, lines_by_name
from alf_async.tools.sweep.shares import Share
from alf_async.unroll.plant.outcome import Outcome, describe, from_summary_names
from alf_async.unroll.realtime.machine import confine_to, usable_cores

_REPORTED = ".halt_was_reported"  # in a run's folder, until the run starts again
_LOOK_FIRST = "See that the plant is safe before you resume."
State = Literal["running", "failed", "stopped", "waiting", "done"]

# The shell becomes the trainer, after leaving a process behind that waits on a pipe from the sweep. The pipe
# closes however the sweep ends, even by SIGKILL, and the trainer is then told to stop. If it has ended by
# then, no other process can have its id yet, since that also names the session of the one that waits.
_TETHER = 'exec 3<&0 </dev/null; { read -r _ <&3; kill -TERM $$; } >/dev/null 2>&1 & exec "$@" 3<&-'
_STOPPED_CODES = {
    code for each in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP) for code in (128 + each, -each)
}
_LOG_TAIL_BYTES = 4000


class Halt(NamedTuple):
    reason: str
    may_be_moving: bool = False

    def describe(self, run_dir: Path) -> str:
        return f"No run starts after {run_dir.name}. {self.reason}" + f" {_LOOK_FIRST}" * self.may_be_moving


def halt_after(summary: Mapping[str, Any], is_real_time: bool, stopped_by: str | None) -> Halt | None:
    """`summary` is what the run has written, once it has ended.

    An env without a clock waits for each step and needs no stop, so it counts only if it had one that failed.
    """
    outcomes = from_summary_names(summary.get("plants"))
    if Outcome.STOP_FAILED in outcomes:
        return Halt(describe(outcomes), may_be_moving=True)
    if not is_real_time:
        return None
    if _has_died(summary):
        return Halt("Its trainer died, so the plant is not known to have been stopped.", may_be_moving=True)
    may_be_moving = any(each.may_be_moving for each in outcomes)
    if may_be_moving or Outcome.EMERGENCY_STOPPED in outcomes:
        return Halt(describe(outcomes), may_be_moving)
    return Halt(f"It was stopped by {stopped_by}.") if stopped_by else None


def require_no_unreported_halt(runs: Iterable[tuple[Path, bool]]) -> None:
    """Takes each run's folder, and whether it is in real time.

    To launch a sweep again is to say that its plant may move. That holds only if the last launch lived to
    tell of a stop that failed, so one that was never told of refuses a launch, once.
    """
    lines = []
    for run_dir, is_real_time in runs:
        summary = read_summary(run_dir)
        halt = None if _has_died(summary) else halt_after(summary, is_real_time, None)
        if halt and halt.may_be_moving and not (run_dir / _REPORTED).exists():
            lines.append(halt.describe(run_dir))
            note_reported(run_dir)
    if lines:
        raise ConfError("\n".join([*lines, "The same command then resumes the sweep."]))


def note_reported(run_dir: Path) -> None:
    with contextlib.suppress(OSError):  # it is then reported again
        (run_dir / _REPORTED).touch()


def forget_reported(run_dir: Path) -> None:
    (run_dir / _REPORTED).unlink(missing_ok=True)


def _has_died(summary: Mapping[str, Any]) -> bool:
    return summary.get("status") in ("dead", *LIVE_STATES)


class TrialRun:
    def __init__(self, plan: SweepPlan, trial: Trial, needs: Needs, sweep_dir: Path) -> None:
        self.trial, self.needs = trial, needs
        self.command = plan.command(trial, sweep_dir)
        self.folder = sweep_dir / trial.name
        self.log = self.folder / "output.log"
        self.summary = read_summary(self.folder)
        is_complete = any(self.summary.get(figure, 0) >= goal for figure, goal in needs.goals.items())
        self.state: State = "done" if is_complete and self.summary.get("status") == "done" else "waiting"
        self.cause = ""  # of a failure
        self.share: Share | None = None
        self.halt: Halt | None = None  # why no run may start after it
        self._process: subprocess.Popen[bytes] | None = None
        self._unsent_stops = {False: True, True: True}  # by whether it is to hurry
        self._ended_at: float | None = None
        self._summary_before = 0  # when the last launch wrote it

    def start(self, share: Share) -> None:
        self.share = share._replace(gpu=None) if self.needs.picks_gpu else share
        self._summary_before = self._summary_written_at()
        try:
            self._require_unchanged_conf()
            self._process = self._spawn(self.share)
            self.state = "running"
        except (AlfError, OSError) as error:
            self.state, self.cause = "failed", str(error)

    def _require_unchanged_conf(self) -> None:
        """The run reads the files again, and must be comparable with those before it."""
        for path, text in self.needs.texts.items():
            if lines_by_name({path: ConfTexts().text(path)}) != lines_by_name({path: text}):
                raise ConfError(f"Not started, since {path} was changed during the sweep.")

    def _spawn(self, share: Share) -> subprocess.Popen[bytes]:
        with writing(self.log):
            self.folder.mkdir(exist_ok=True)
            forget_reported(self.folder)
            log = self.log.open("ab")
        gpu = {} if share.gpu is None else {"CUDA_VISIBLE_DEVICES": share.gpu}
        own_cores = usable_cores()
        with log:
            confine_to(share.cores)  # the run inherits this, and so is confined from its first instruction
            try:
                return subprocess.Popen(
                    ["/bin/sh", "-c", _TETHER, "sh", *self.command],
                    env={**os.environ, "PYTHONUNBUFFERED": "1", **gpu},
                    stdin=subprocess.PIPE,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,  # or it would get Ctrl-C twice, which means hurry
                )
            finally:
                confine_to(own_cores)

    def ask_to_stop(self, number: int, hurry: bool) -> None:
        """Sends one signal to stop and one more to hurry, however often any thread calls it."""
        if self._process and self._unsent_stops.pop(hurry, False):
            self._process.send_signal(number)

    def poll(self) -> None:
        """Updates the summary and the state of a run that is running."""
        assert self._process and self._process.stdin
        code = self._process.poll()
        self.summary = read_summary(self.folder)
        if code is None:
            return
        self._process.stdin.close()
        # The unroller of a killed trainer may still be stopping the plant that the next run will open.
        self._ended_at = self._ended_at or time.monotonic()
        if (is_open := is_in_use(self.folder)) and time.monotonic() < self._ended_at + CLOSING_SECONDS:
            return
        summary, is_real_time = self.summary if self.has_reported else {}, self.needs.plant is not None
        self.halt = halt_after(summary, is_real_time, self._stopped_by(summary, code))
        has_failed = summary.get("status") == "failed"
        if is_open and is_real_time:
            self.state, self.cause = "failed", still_in_use(self.folder)
            self.halt = Halt("Its env is still open.", may_be_moving=True)
        elif code == 0:
            self.state = "stopped" if summary.get("status") == "stopped" else "done"
        elif code in _STOPPED_CODES and not has_failed:
            self.state = "stopped"
        else:
            self.state = "failed"
            self.cause = _gist(self.summary["cause"]) if has_failed else self._unreported_cause(code)

    def _stopped_by(self, summary: dict[str, Any], code: int) -> str | None:
        """Returns None if it was the sweep. A run that is signalled as it starts leaves no summary."""
        if False not in self._unsent_stops:
            return None
        is_signalled = code in _STOPPED_CODES or code == -signal.SIGKILL
        return summary.get("stopped_by") or ("a signal" if is_signalled else None)

    @property
    def has_reported(self) -> bool:
        """Tells whether the summary is of this launch."""
        return self._summary_written_at() != self._summary_before

    def _summary_written_at(self) -> int:
        try:
            return (self.folder / "summary.json").stat().st_mtime_ns
        except OSError:
            return 0

    def _unreported_cause(self, code: int) -> str:
        if code < 0:
            hint = " Was it out of memory?" if code == -signal.SIGKILL else ""
            return f"Ended by signal {-code} ({signal.strsignal(-code)}).{hint}"
        try:
            with self.log.open("rb") as log:
                log.seek(max(self.log.stat().st_size - _LOG_TAIL_BYTES, 0))
                last_line = log.read().decode(errors="replace").strip().rpartition("\n")[2]
        except OSError:
            last_line = ""
        return f"Exit code {code}. {last_line}".strip()


def _gist(message: str) -> str:
    """In a message with a traceback, the first line says where and the last says what."""
    first, *others = message.strip().split("\n")
    return " ".join([first, *others[-1:]])
