"""Keeps play from driving a plant that is in use."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from alf_async.core.errors import ConfError
from alf_async.core.shell import shell_line
from alf_async.storage.locks import ENV_LOCK, PATIENCE_SECONDS, PLAYER_LOCK, is_locked, sweep_of, take_lock
from alf_async.storage.run_folder import read_summary


@contextlib.contextmanager
def sole_use_of(root_dirs: Sequence[Path], is_real_time: bool) -> Iterator[list[Path]]:
    """Takes the locks of the runs' trainers and sweeps, which needs no right to write. Gives the folders."""
    runs = list(dict.fromkeys(each.resolve() for each in root_dirs))
    drivers = dict.fromkeys(runs, "A trainer")
    for run in runs:
        if (sweep := sweep_of(run)) and (is_real_time or _had_a_clock(run)):
            drivers[sweep] = "A sweep"  # its other runs drive the same plant
    with contextlib.ExitStack() as held:
        for folder, driver in drivers.items():
            if (lock := take_lock(folder, PATIENCE_SECONDS)) is None:
                raise ConfError(
                    f"{driver} or a player is using the env of {folder}, and a plant must have only one "
                    "driver. Stop it first. If the env is a simulator, copy the run's conf_* and checkpoints "
                    "to another folder and play that."
                )
            held.callback(os.close, lock)
        for run in runs:
            if is_locked(env_lock := run / ENV_LOCK):  # an unroller outlives its killed parent
                raise ConfError(
                    f"The last run in {run} still has the env open. "
                    f"`{shell_line('fuser', env_lock)}` names its process."
                )
            with contextlib.suppress(FileNotFoundError):  # the checkpoint may lie in another of its folders
                if (lock := take_lock(run / PLAYER_LOCK, PATIENCE_SECONDS)) is not None:
                    held.callback(os.close, lock)
        yield list(drivers)


def _had_a_clock(run: Path) -> bool:
    summary = read_summary(run)
    return bool(summary.get("rate_asked") or summary.get("has_own_clock"))
