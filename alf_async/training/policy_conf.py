"""A conf that builds a run's policy from this package's parts alone, and so runs none of the user's code."""

import ast
import contextlib
from typing import Any

import numpy as np
from gin import config_parser

from alf_async.config import gin_syntax, registry
from alf_async.config.conf import Conf
from alf_async.config.texts import ConfTexts
from alf_async.config.values import leaves, map_leaves
from alf_async.core.errors import ConfError
from alf_async.training.from_conf import RunConf

_PARTS = ("alf_async.algorithms.", "alf_async.networks.", "alf_async.transformers.")
_TRAINER_SETTINGS = "algorithm_ctor data_transformer_ctor num_unrollers unroll_step_interval"
_NAME = "the checkpoint's policy_conf"


class _Reference(str):
    def __repr__(self) -> str:
        return f"@{self}"


def policy_conf(run_conf: RunConf) -> str | None:
    """In gin's syntax. None if the policy has a part of the user's, or a value that gin cannot spell."""
    parts = {entry.target: entry for entry in registry.entries() if entry.selector.startswith(_PARTS)}
    if run_conf.options().action_filter or any(scope for scope, _, _ in registry.bindings()):
        return None
    names = [*_TRAINER_SETTINGS.split(), "unroll_max_action_change"]
    values = {f"TrainerConfig.{name}": getattr(run_conf.trainer, name) for name in names}
    values["create_environment.safe_action"] = run_conf.environment.unroll.safe_action
    for (_, selector, parameter), value in registry.bindings().items():
        if selector.startswith(_PARTS):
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


def as_conf(text: str) -> Conf:
    """The checkpoint may be anybody's, so all but bindings is refused."""
    statements = gin_syntax.parse(text, lambda line: f"{_NAME}:{line}")
    if not all(isinstance(each, config_parser.BindingStatement) for each in statements):
        raise ConfError(f"There is an import or include in {_NAME}, which no trainer writes.")
    return Conf(_NAME, (), ConfTexts({_NAME: text}))
