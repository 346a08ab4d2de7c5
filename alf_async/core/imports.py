"""Speeds up large imports."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def without_collecting() -> Iterator[None]:
    """For importing torch in a process of our own, a third of which goes to looking for garbage in vain."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
