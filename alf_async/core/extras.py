"""Optional dependencies."""

import importlib.util

from alf_async.core.errors import ConfError


class MissingExtra(ConfError, ModuleNotFoundError):
    """An import fails with it, and a command refuses to start."""


def require_extra(extra: str, *modules: str) -> None:
    for module in modules:
        if importlib.util.find_spec(module) is None:
            raise MissingExtra(
                f'This needs {module}. In your clone of alf_async, run: pip install ".[{extra}]"'
            )
