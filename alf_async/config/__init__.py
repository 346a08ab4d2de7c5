"""Confs: `.gin` and `.py` files that set the parameters of configurables, on one gin store."""

import importlib
import sys
import types
from typing import Any

from alf_async.config.api import config, declare_scope, get_config_value, import_config, pre_config
from alf_async.config.decorator import configurable
from alf_async.core.validation import Range

__all__ = [
    "Range",
    "config",
    "configurable",
    "declare_scope",
    "get_config_value",
    "import_config",
    "pre_config",
]


class _CallablePackage(types.ModuleType):
    """Makes this package callable, since `alf.config` is also the function that confs call."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> None:
        config(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return importlib.import_module, (self.__name__,)


sys.modules[__name__].__class__ = _CallablePackage
