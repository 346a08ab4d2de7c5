"""Finds the parts of a policy that are the user's code. One without weights leaves no trace in them."""

import contextlib
import re

from alf_async.config import registry
from alf_async.config.conf import Conf
from alf_async.config.settings_text import read_settings
from alf_async.core.errors import ConfError
from alf_async.runs.saved_run import SavedRun
from alf_async.runs.trust import BUILT_IN_PARTS
from alf_async.training.agent.agent import Agent

_QUOTED = re.compile(r"'[^']*'|\"[^\"]*\"")
_NAME = re.compile(r"\b[A-Za-z_]\w*\b(?!\s*[./=])")  # It is no module, scope or keyword of an argument.
_NO_PARTS = {"None", "True", "False", "partial"}


def own_parts(agent: Agent) -> list[str]:
    """Returns the names of those classes in the policy that are neither this package's nor torch's."""
    kinds = {type(module) for member in agent.members.values() for module in member.policy.modules()}
    own = {kind.__name__ for kind in kinds if kind.__module__.partition(".")[0] not in ("alf_async", "torch")}
    return sorted(own)


def missing_parts(run: SavedRun, agent: Agent) -> list[str]:
    """Returns the names of the run's own parts that `agent` lacks. None of the run's code is run.

    Where the checkpoint does not list them, the text of the conf gives those of its data transformers. These
    may be names of variables, so they count only if `agent` has no part of its own at all.
    """
    present = own_parts(agent)
    if run.own_parts is not None:
        return [name for name in run.own_parts if name not in present]
    if present or run.checkpoint.get("policy_conf"):
        return []
    with contextlib.suppress(ConfError):
        text = read_settings(Conf.load_saved(run.folder)).get("TrainerConfig.data_transformer_ctor", "")
        built_in = {entry.name for entry in registry.entries() if entry.selector.startswith(BUILT_IN_PARTS)}
        return sorted(set(_NAME.findall(_QUOTED.sub("", text))) - built_in - _NO_PARTS)
    return []
