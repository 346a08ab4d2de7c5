"""What the trainer knows of the conf's algorithm: its class, and its values for the settings left at None."""

import dataclasses
import functools
import inspect
import math
from typing import Any

from alf_async.algorithms.algorithm import OffPolicyAlgorithm, OnPolicyAlgorithm
from alf_async.config.trainer_config import TrainerConfig
from alf_async.core.errors import ConfError, enforce
from alf_async.core.validation import nearest
from alf_async.training.requirements import rules_of_the_algorithm

_GENERIC_DEFAULTS = {
    "unroll_length": 0,
    "initial_collect_steps": 1000,
    "mini_batch_size": 256,
    "mini_batch_length": 2,
    "num_updates_per_train_iter": 1,
    "priority_replay": False,
    "keep_progress": False,
    "focus_share": 0.0,
    "image_shift": 0.0,
}
_STEPS_AFTER_A_HEAD_START = 200  # Learning waits for them, so that the first few are not learned by heart.
# Another run's networks have only to adjust, and each step before they have is one with an unfit policy.
_STEPS_AFTER_A_MOVE, _MORE_UPDATES_AFTER_A_MOVE = 100, 4
_SHORT_RUN_STEPS = 6000  # A shorter run gets up to twice the updates for each step.


def with_defaults(config: TrainerConfig, algorithm_or_ctor: Any) -> TrainerConfig:
    """Fills in the settings left at None, and refuses those that the algorithm cannot work with.

    Only an instance is sure to know its defaults, so pass the conf's own settings again once there is one.
    """
    algorithm = _unwrapped(algorithm_or_ctor)
    kind = algorithm if isinstance(algorithm, type) else type(algorithm)
    defaults: dict[str, Any] = {**_GENERIC_DEFAULTS, **getattr(algorithm, "trainer_defaults", {})}
    settings = [field.name for field in dataclasses.fields(config)]
    for name in defaults.keys() - settings:
        raise ConfError(
            f"{kind.__name__}.trainer_defaults has {name!r}, which is not a setting of TrainerConfig."
            + nearest(name, settings)
        )
    if (config.init_from or config.pretrain_updates) and issubclass(kind, OffPolicyAlgorithm):
        warm_up = _STEPS_AFTER_A_MOVE if config.init_from else _STEPS_AFTER_A_HEAD_START
        defaults["initial_collect_steps"] = min(defaults["initial_collect_steps"], warm_up)
    if defaults.get("max_updates_per_env_step"):
        for_its_length = min(max(_SHORT_RUN_STEPS / (config.num_env_steps or math.inf), 1), 2)
        defaults["max_updates_per_env_step"] *= (
            _MORE_UPDATES_AFTER_A_MOVE if config.init_from else for_its_length
        )
    missing = {name: value for name, value in defaults.items() if getattr(config, name) is None}
    config = dataclasses.replace(config, **missing)
    enforce(rules_of_the_algorithm(config, kind))
    return config


def is_learning(config: TrainerConfig) -> bool:
    """It is false for a run that only collects steps."""
    return getattr(config.algorithm_ctor, "learns", True)


def is_on_policy(config: TrainerConfig) -> bool:
    """Where a function hides the algorithm's class, this is a guess from the settings."""
    kind = _unwrapped(config.algorithm_ctor)
    return (
        issubclass(kind, OnPolicyAlgorithm) if isinstance(kind, type) else config.max_policy_lag is not None
    )


def _unwrapped(ctor: Any) -> Any:
    """Returns the class behind partials and decorators, where there is one."""
    while not hasattr(ctor, "trainer_defaults"):
        inner = ctor.func if isinstance(ctor, functools.partial) else inspect.unwrap(ctor)
        if inner is ctor:
            break
        ctor = inner
    return ctor
