"""A sweep's root_dir: sweep.json, and the locks that keep two from working on one thing."""

import contextlib
import dataclasses
import json
import logging
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from alf_async.core.errors import ConfError
from alf_async.core.shell import shell_line
from alf_async.core.validation import check_fields
from alf_async.core.versioned_json import read_versioned_json
from alf_async.runs.files import write_atomically
from alf_async.runs.folder import ENV_LOCK, is_locked, take_folder
from alf_async.tools.sweep.plan import SweepPlan, Trial

SWEEP_VERSION = 1
CLOSING_SECONDS = 60  # how long a run that was left behind gets to close its env and save

_logger = logging.getLogger("alf_async")


def read_plan(sweep_dir: Path) -> SweepPlan | None:
    """Returns None if the folder is free for a new sweep."""
    path = sweep_dir / "sweep.json"
    if not os.path.exists(path):
        if os.path.exists(sweep_dir / "summary.json") or any(sweep_dir.glob("*/summary.json")):
            raise ConfError(f"{sweep_dir} holds runs that belong to no sweep. Choose another root_dir.")
        return None
    fix = "Restore it, or choose another root_dir."
    return read_versioned_json(sweep_dir, path, SWEEP_VERSION, _parse_plan, fix)


def _parse_plan(stored: dict[str, Any]) -> SweepPlan:
    stored["trials"] = [Trial(**trial) for trial in stored["trials"]]
    plan = SweepPlan(**stored)
    for part in (plan, *plan.trials):
        check_fields(part)
    if outside := [each.name for each in plan.trials if each.name == ".." or "/" in each.name]:
        raise ValueError(f"{outside[0]!r} is no folder of this sweep")
    return plan


def write_plan(sweep_dir: Path, plan: SweepPlan) -> None:
    text = json.dumps({"version": SWEEP_VERSION, **dataclasses.asdict(plan)}, indent=2)
    write_atomically(sweep_dir / "sweep.json", f"{text}\n".encode())


@contextlib.contextmanager
def locked(sweep_dir: Path) -> Iterator[None]:
    """Makes the folder if need be. The lock is the one that a trainer takes, so that is kept out too."""
    if (lock := take_folder(sweep_dir, "as root_dir")) is None:
        raise ConfError(
            f"Another sweep, a run or a player is using {sweep_dir}. Stop it, or choose another root_dir."
        )
    try:
        yield
    finally:
        os.close(lock)


def is_in_use(run_dir: Path) -> bool:
    """A trainer may use it, or an unroller that has outlived its trainer and still has the env open."""
    return is_locked(run_dir) or is_locked(run_dir / ENV_LOCK)


def still_in_use(run_dir: Path) -> str:
    command = shell_line("fuser", run_dir, run_dir / ENV_LOCK)
    return f"A process is still using {run_dir}. Stop it; `{command}` names it."


def wait_for_old_runs(sweep_dir: Path, plan: SweepPlan) -> None:
    """The runs of a killed sweep may still be stopping the plant that the next run will open."""
    give_up_at = time.monotonic() + CLOSING_SECONDS
    for run_dir in filter(is_in_use, (sweep_dir / trial.name for trial in plan.trials)):
        _logger.info("Waiting for %s to stop.", run_dir.name)
        while is_in_use(run_dir):
            if time.monotonic() > give_up_at:
                raise ConfError(still_in_use(run_dir))
            time.sleep(0.1)
