"""Helpers for importing torch quickly, and for refusing an import whose extra is not installed."""

import contextlib
import gc
import importlib.util
from collections.abc import Iterator

from alf_async.core.errors import ConfError


@contextlib.contextmanager
def without_collecting() -> Iterator[None]:
    """Keeps the garbage collector off, since it takes a third of the time of importing torch.

    It freezes all objects afterwards, so use it only in a process that this package owns.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


class MissingExtra(ConfError, ModuleNotFoundError):
    """An extra is not installed. To an import this is a missing module, and to a command a bad setting."""


def require_extra(extra: str, *modules: str) -> None:
    for module in modules:
        if importlib.util.find_spec(module) is None:
            raise MissingExtra(
                f'This needs {module}. In your clone of alf_async, run: pip install ".[{extra}]"'
            )
