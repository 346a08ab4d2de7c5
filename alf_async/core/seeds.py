"""Seeds for code that takes no generator, and pools of seeds for envs that make a level from theirs."""

import itertools
import random
import reprlib
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np

from alf_async.core.errors import ConfError


def seed_global_generators(seed: int) -> None:
    """Seeds `random` and `np.random`, from which many envs draw rather than from their own `np_random`."""
    random.seed(seed)
    np.random.seed(seed % 2**32)


def level_pool(given: Any, setting: str) -> Sequence[int]:
    """Checks a setting of level seeds, and returns the seeds.

    A count stands for the seeds from 0 up. A range is never turned into a list, so it may be huge.
    """
    pool = range(given) if type(given) is int else given
    if isinstance(pool, range):
        is_valid = bool(pool) and 0 <= min(pool[0], pool[-1]) <= max(pool[0], pool[-1]) < 2**63 - 1
    elif is_valid := isinstance(pool, list | tuple | np.ndarray) and len(pool) > 0:
        pool = pool.tolist() if isinstance(pool, np.ndarray) else pool
        is_valid = all(isinstance(seed, int | np.integer) and seed >= 0 for seed in pool)
        is_valid = is_valid and len(set(pool)) == len(pool)
    if not is_valid:
        raise ConfError(
            f"{setting} is {reprlib.repr(given)}. Give a count, a range, or a list of different whole "
            "numbers that are not negative.",
            setting=setting,
        )
    return pool


def share_of(pool: Sequence[int], unroller: int, unrollers: int, used: Collection[int]) -> Iterator[int]:
    """Returns one unroller's seeds in order. The unused seeds are dealt out to the unrollers in turn."""
    return itertools.islice((int(seed) for seed in pool if seed not in used), unroller, None, unrollers)
