"""Imports that are large, and those that need an extra."""

import contextlib
import gc
import importlib.util
from collections.abc import Iterator

from alf_async.core.errors import ConfError


@contextlib.contextmanager
def without_collecting() -> Iterator[None]:
    """For importing torch in a process of our own, a third of which goes to looking for garbage in vain."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


class MissingExtra(ConfError, ModuleNotFoundError):
    """An import fails with it, and a command refuses to start."""


def require_extra(extra: str, *modules: str) -> None:
    for module in modules:
        if importlib.util.find_spec(module) is None:
            raise MissingExtra(
                f'This needs {module}. In your clone of alf_async, run: pip install ".[{extra}]"'
            )
