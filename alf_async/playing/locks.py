"""Keeps play from driving a plant that is in use."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from alf_async.core.errors import ConfError
from alf_async.core.shell import shell_line
from alf_async.storage.locks import PATIENCE_SECONDS, is_locked, take_lock


@contextlib.contextmanager
def sole_use_of(root_dir: Path, env_lock: Path, is_real_time: bool) -> Iterator[None]:
    """Takes the locks of the trainer and of its sweep, which needs no right to write."""
    drivers = {root_dir: "A trainer"}
    if is_real_time and os.path.exists((above := root_dir.resolve().parent) / "sweep.json"):
        drivers[above] = "A sweep"  # its other runs drive the same plant
    with contextlib.ExitStack() as held:
        for folder, driver in drivers.items():
            if (lock := take_lock(folder, PATIENCE_SECONDS)) is None:
                raise ConfError(
                    f"{driver} or a player is using the env of {folder}, and a plant must have only one "
                    "driver. Stop it first. If the env is a simulator, copy the run's conf_* and checkpoints "
                    "to another folder and play that."
                )
            held.callback(os.close, lock)
        if is_locked(env_lock):  # an unroller outlives its killed parent, to stop the plant
            raise ConfError(
                f"The last run in {root_dir} still has the env open. "
                f"`{shell_line('fuser', env_lock)}` names its process."
            )
        yield
