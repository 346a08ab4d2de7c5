"""Train RL policies on robots, games and simulators that do not wait.

Names are imported on first use, so that `--help` and an early Ctrl-C do not wait for torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from alf_async.async_unroller import AsyncUnroller
    from alf_async.config import config, configurable, get_config_value, import_config, pre_config
    from alf_async.core.errors import AlfError, ConfError, UnrollerError, WeightsError
    from alf_async.core.steps import AlgStep, StepType, TimeStep, UnrollResult
    from alf_async.core.transitions import Transitions
    from alf_async.runs.datasets.arrays import write_episodes
    from alf_async.training.from_conf import create_algorithm
    from alf_async.training.observer import Observer
    from alf_async.unroll.policy.policy import Policy
    from alf_async.unroll.results import TimingStats, UnrollResults

_MODULES = {
    "config": ("config", "configurable", "get_config_value", "import_config", "pre_config"),
    "core.errors": ("AlfError", "ConfError", "UnrollerError", "WeightsError"),
    "unroll.results": ("TimingStats", "UnrollResults"),
    "core.steps": ("AlgStep", "StepType", "TimeStep", "UnrollResult"),
    "core.transitions": ("Transitions",),
    "runs.datasets.arrays": ("write_episodes",),
    "training.from_conf": ("create_algorithm",),
    "training.observer": ("Observer",),
    "async_unroller": ("AsyncUnroller",),
    "unroll.policy.policy": ("Policy",),
}

__all__ = [
    "AlfError",
    "AlgStep",
    "AsyncUnroller",
    "ConfError",
    "Observer",
    "Policy",
    "StepType",
    "TimeStep",
    "TimingStats",
    "Transitions",
    "UnrollResult",
    "UnrollResults",
    "UnrollerError",
    "WeightsError",
    "config",
    "configurable",
    "create_algorithm",
    "get_config_value",
    "import_config",
    "pre_config",
    "write_episodes",
]


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
