"""When the ending of one run keeps a sweep from starting another."""

import contextlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from alf_async.core.errors import ConfError
from alf_async.runs.dead_runs import LIVE_STATES
from alf_async.runs.folder import read_summary
from alf_async.unroll.plant.outcome import Outcome, describe, from_summary_names

_REPORTED = ".halt_was_reported"  # in a run's folder, until the run starts again
_LOOK_FIRST = "See that the plant is safe before you resume."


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
