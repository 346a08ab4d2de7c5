"""Keeps play from driving a plant that is in use, or for longer than was asked."""

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from gymnasium.vector import VectorEnv

from alf_async.core.errors import ConfError
from alf_async.realtime.watchdog import Interrupted
from alf_async.storage.locks import is_locked, take_lock


@contextlib.contextmanager
def sole_use_of(root_dir: Path, env_lock: Path, is_real_time: bool) -> Iterator[None]:
    """Takes the locks of the trainer and of its sweep, which needs no right to write."""
    drivers = {root_dir: "A trainer"}
    if is_real_time and os.path.exists((above := root_dir.resolve().parent) / "sweep.json"):
        drivers[above] = "A sweep"  # its other runs drive the same plant
    with contextlib.ExitStack() as held:
        for folder, driver in drivers.items():
            if (lock := take_lock(folder)) is None:
                raise ConfError(
                    f"{driver} or a player is using the env of {folder}, and a plant must have only one "
                    "driver. Stop it first. If the env is a simulator, copy the run's conf_* and checkpoints "
                    "to another folder and play that."
                )
            held.callback(os.close, lock)
        if is_locked(env_lock):  # an unroller outlives its killed parent, to stop the plant
            raise ConfError(
                f"The last run in {root_dir} still has the env open. `fuser {env_lock}` names its process."
            )
        yield


def open_for_episodes(count: int, env_factory: Callable[[], Any]) -> Any:
    """A VectorEnv starts episodes by itself, so it is the player that has to stop one."""
    env = env_factory()
    return env if isinstance(env, VectorEnv) else _EpisodeLimit(env, count)


class _EpisodeLimit:
    """Ends the unroller in place of the reset after the last episode. The player would hear too late."""

    def __init__(self, env: Any, count: int) -> None:
        self.env, self._episodes_left, self._in_episode = env, count, False

    def __getattr__(self, name: str) -> Any:
        if name not in ("observation_space", "action_space", "close"):
            raise AttributeError(name)
        return getattr(self.env, name)

    def reset(self, **options: Any) -> Any:
        if not self._episodes_left:
            raise Interrupted  # which is no failure, and leads on to safe_stop() and close()
        self._in_episode = True
        return self.env.reset(**options)

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        with contextlib.suppress(TypeError, ValueError):  # a malformed result is the unroller's to refuse
            _, _, terminated, truncated, _ = result
            if self._in_episode and (terminated or truncated):
                self._in_episode = False
                self._episodes_left -= 1
        return result
