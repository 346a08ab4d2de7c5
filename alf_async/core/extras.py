"""Optional dependencies."""

import importlib.util


def require_extra(extra: str, module: str) -> None:
    """Raises an ImportError with the install command if `module`, which `extra` brings, is missing."""
    if importlib.util.find_spec(module) is None:
        raise ModuleNotFoundError(
            f'This needs {module}. In your clone of alf_async, run: pip install ".[{extra}]"', name=module
        )
