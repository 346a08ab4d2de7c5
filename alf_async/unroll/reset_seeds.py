"""The seeds with which a tick resets its envs."""

import itertools
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from gymnasium.vector import VectorEnv

from alf_async.core.errors import ConfError
from alf_async.core.seeds import level_pool, share_of
from alf_async.unroll.options import option_name
from alf_async.unroll.plant.hooks import stop_and_close
from alf_async.unroll.spec import UnrollSpec
from alf_async.unroll.status import Status


class ResetSeeds(Protocol):
    """Supplies the seed for each reset of an env. A seed of None resets it without one."""

    is_used_up: bool

    def has(self, count: int) -> bool:
        """Whether so many envs can be reset now. If they never can, it sets `is_used_up`."""

    def take(self, envs: Sequence[int]) -> dict[int, int | None]: ...

    def note_pause(self) -> None: ...


class FirstSeeds:
    """Seeds each env at its first reset. After that, the env draws its own random numbers."""

    is_used_up = False

    def __init__(self, seeds: Sequence[int]) -> None:
        self._unused = dict(enumerate(seeds))

    def has(self, count: int) -> bool:
        return True

    def take(self, envs: Sequence[int]) -> dict[int, int | None]:
        return {index: self._unused.pop(index, None) for index in envs}

    def note_pause(self) -> None:
        pass


class LevelSeeds:
    """Each reset takes the next seed of this unroller's share. The count in `status` outlives a restart."""

    is_used_up = False

    def __init__(self, spec: UnrollSpec, status: Status) -> None:
        options, self._status = spec.options, status
        pool, self._needs_grants = level_pool(options.level_seeds, "level_seeds"), options.levels_are_granted
        share = share_of(pool, spec.index, options.num_unrollers, options.used_levels)
        self._later = itertools.islice(share, status.levels_taken, None)
        # The first seed is found now, since skipping many used seeds takes time.
        self._next = deque(itertools.islice(self._later, 1))

    def has(self, count: int) -> bool:
        self._next.extend(itertools.islice(self._later, max(count - len(self._next), 0)))
        self.is_used_up = len(self._next) < count
        is_granted = (
            not self._needs_grants or self._status.levels_taken + count <= self._status.levels_granted
        )
        return is_granted and not self.is_used_up

    def take(self, envs: Sequence[int]) -> dict[int, int | None]:
        self._status.levels_taken += len(envs)  # counted first, since a reset that crashes has used its level
        return {index: self._next.popleft() for index in envs}

    def note_pause(self) -> None:
        pass


class RepeatedSeeds:
    """Plays the pool from its start after each pause, so that every evaluation has the same levels."""

    is_used_up = False

    def __init__(self, pool: Sequence[int]) -> None:
        self._pool = pool
        self.note_pause()

    def has(self, count: int) -> bool:
        return True

    def take(self, envs: Sequence[int]) -> dict[int, int | None]:
        return {index: int(next(self._seeds)) for index in envs}

    def note_pause(self) -> None:
        self._seeds = itertools.cycle(self._pool)


def reset_seeds(spec: UnrollSpec, status: Status, first_seeds: Sequence[int]) -> ResetSeeds:
    if (given := spec.options.level_seeds) is None:
        return FirstSeeds(first_seeds)
    return (
        RepeatedSeeds(level_pool(given, "level_seeds"))
        if spec.options.levels_repeat
        else LevelSeeds(spec, status)
    )


def open_for_levels(env_factory: Callable[[], Any]) -> Any:
    if isinstance(env := env_factory(), VectorEnv):
        stop_and_close(env)
        raise ConfError(
            f"{option_name('level_seeds')} cannot seed each episode of a VectorEnv. Give a factory of one "
            f"env, and set {option_name('num_envs')}.",
            setting="level_seeds",
        )
    return env
