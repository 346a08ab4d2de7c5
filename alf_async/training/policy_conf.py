"""A conf that builds a run's policy from this package's parts alone, and so runs none of the user's code."""

import ast
import contextlib
from typing import Any, NoReturn

import numpy as np

from alf_async.config import configurable, registry
from alf_async.config.gin_syntax import leaves, map_leaves
from alf_async.core.errors import ConfError
from alf_async.runs.trust import BUILT_IN_PARTS
from alf_async.training.from_conf import RunConf

_TRAINER_SETTINGS = "algorithm_ctor data_transformer_ctor num_unrollers unroll_step_interval"


class _Reference(str):
    def __repr__(self) -> str:
        return f"@{self}"


@configurable
def given_base_action(observation: Any) -> NoReturn:
    """Stands for a base_policy that is the user's code, whose action an export takes as an input."""
    raise ConfError("given_base_action only stands in for a base_policy. Set the real one.")


def policy_conf(run_conf: RunConf) -> str | None:
    """Returns gin text, or None if the policy has a part of the user's or a value that gin cannot spell."""
    parts = {entry.target: entry for entry in registry.entries() if entry.selector.startswith(BUILT_IN_PARTS)}
    if any(scope and selector.startswith(BUILT_IN_PARTS) for scope, selector, _ in registry.bindings()):
        return None
    names = [*_TRAINER_SETTINGS.split(), "unroll_max_action_change"]
    values = {f"TrainerConfig.{name}": getattr(run_conf.trainer, name) for name in names}
    for name in ("frozen_encoder", "agent_policies", "self_play_pool"):
        if value := getattr(run_conf.trainer, name):
            values[f"TrainerConfig.{name}"] = value
    values["create_environment.safe_action"] = run_conf.environment.unroll.safe_action
    if run_conf.trainer.unroll.base_policy is not None:
        if run_conf.trained_base and not run_conf.trained_base.stored["policy_conf"]:
            return None
        base = (
            run_conf.trained_base.stored["name"] if run_conf.trained_base else _Reference("given_base_action")
        )
        values["TrainerConfig.base_policy"] = base
        values["TrainerConfig.residual_scale"] = run_conf.trainer.unroll.residual_scale
    for (_, selector, parameter), value in registry.bindings().items():
        if selector.startswith(BUILT_IN_PARTS):
            values[f"{selector}.{parameter}"] = value

    def spelt(leaf: Any) -> Any:
        if isinstance(leaf, np.ndarray | np.generic):
            return leaf.tolist()
        return _Reference(parts[leaf].selector) if callable(leaf) and leaf in parts else leaf

    with contextlib.suppress(ValueError, SyntaxError, TypeError):
        values = map_leaves(spelt, values)
        if all(type(leaf) is _Reference or ast.literal_eval(repr(leaf)) == leaf for leaf in leaves(values)):
            return "".join(f"{name} = {value!r}\n" for name, value in values.items())
    return None
