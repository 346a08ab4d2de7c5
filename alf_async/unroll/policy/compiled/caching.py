"""Keeps Numba's cache in a private folder, since Numba unpickles and runs whatever it finds there."""

import contextlib
import functools
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba

from alf_async.core.folders import cache_folder, private_folder


def cached_jit(signatures: Any) -> Callable[[Callable[..., Any]], Any]:
    """Works like `numba.njit` with `cache=True`. The user's own functions stay cached where they were."""

    def compiled(function: Callable[..., Any]) -> Any:
        config: Any = numba.config
        folder, chosen = _folder(), config.CACHE_DIR
        config.CACHE_DIR = str(folder or "")
        try:
            return numba.njit(signatures, cache=bool(folder))(function)
        finally:
            config.CACHE_DIR = chosen

    return compiled


@functools.cache
def _folder() -> Path | None:
    chosen = getattr(numba.config, "CACHE_DIR", "")
    with contextlib.suppress(OSError):  # Numba's usual places come first
        return private_folder(Path(chosen or Path(__file__).with_name("__pycache__")) / "alf_async")
    try:
        return private_folder(cache_folder("numba"))
    except OSError as error:
        logging.getLogger("alf_async").warning(
            "Numba compiles anew at each start, because %s. Set NUMBA_CACHE_DIR to a folder that only you "
            "can write to.",
            error,
        )
        return None
