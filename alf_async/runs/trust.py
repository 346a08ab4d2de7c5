"""A run's saved conf may be anybody's code. It is applied only if it runs none, or the user trusts it."""

import logging
import math
import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gin import config_parser

import alf_async.config.wrappers  # noqa: F401  (which registers them)
from alf_async.config import gin_syntax, registry
from alf_async.config.conf import Conf
from alf_async.config.errors import MOST_INCLUDES, Budget, require_shallow
from alf_async.config.gin_syntax import Macro, Reference, leaves
from alf_async.config.texts import ConfTexts
from alf_async.core.errors import ConfError
from alf_async.core.folders import from_start
from alf_async.core.shell import shell_line
from alf_async.unroll.options import CONF_NAMES

_NAME = "the checkpoint's policy_conf"  # without a folder, since modules are imported from a conf's folder
BUILT_IN_PARTS = ("alf_async.algorithms.", "alf_async.networks.", "alf_async.transformers.")
_HARMLESS = (*BUILT_IN_PARTS, "alf_async.config.wrappers.", "alf_async.training.policy_conf.")


class UntrustedError(ConfError):
    """What is wanted of a run needs its code."""


@dataclass(frozen=True)
class Trust:
    """The runs whose saved confs the user allows to be run."""

    folders: str | Sequence[str] = ()  # each covers the runs within it
    is_by_flag: bool = False  # otherwise the user names them in a setting
    own: Path | None = None  # the run whose conf the command is there to run

    def admit(self, conf: Conf, folder: Path, purpose: str) -> Conf:
        """Returns what may be applied in place of `conf`, which is stored in `folder`."""
        if (text := text_without_code(conf)) is not None:
            return checked_policy_conf(text)
        real = Path(os.path.realpath(folder))
        if self.own and real == Path(os.path.realpath(self.own)):
            return conf
        names = [self.folders] if isinstance(self.folders, str) else self.folders
        if any(name and real.is_relative_to(os.path.realpath(from_start(name))) for name in names):
            logging.getLogger("alf_async").info("Running the conf that is saved in %s, %s.", folder, purpose)
            return conf
        how = f"add {shell_line('--trust', folder)}"
        if not self.is_by_flag:
            setting = f"{CONF_NAMES['trusted_runs']} = {[*names, str(folder)]!r}"
            how = f"set this, which AsyncUnroller takes as trusted_runs:\n  {setting}"
        raise UntrustedError(
            f"The conf that is saved in {folder} would have to be run, {purpose}, and it may hold any code. "
            f"If that run is yours, or you trust its author, {how}"
        )


NO_TRUST = Trust()


def checked_policy_conf(text: str) -> Conf:
    """Makes a conf of a checkpoint's `policy_conf`, which may be anybody's, and refuses any code in it."""
    conf = Conf(_NAME, (), ConfTexts({_NAME: text}))
    if (checked := text_without_code(conf)) is None:
        raise ConfError(
            f"There is an import or include in {_NAME}, or a part that is not built in, which no trainer "
            "writes."
        )
    return Conf(_NAME, (), ConfTexts({_NAME: checked}))


def text_without_code(conf: Conf) -> str | None:
    """Returns the conf as one list of bindings, if it is all in gin and refers only to built-in parts.

    Applying that runs nothing, as long as the env that it names is not opened.
    """
    if conf.kept.modules:
        return None
    bindings = []
    try:
        statements = list(_statements(conf.kept, conf.path, Budget(MOST_INCLUDES, "includes")))
        statements += [each for text in conf.overrides for each in _parse(text.strip())]
    except (ConfError, LookupError):
        return None
    for each in statements:
        if isinstance(each, config_parser.BindingStatement):
            bindings.append(each)
        elif isinstance(each, config_parser.IncludeStatement) or not _is_without_effect(each):
            return None
    names = [f"{each.scope}/{each.selector}.{each.arg_name}".strip("/.") for each in bindings]
    macros = {name for name, each in zip(names, bindings, strict=True) if not each.arg_name}
    if not all(_is_harmless(leaf, macros) for each in bindings for leaf in leaves(each.value)):
        return None
    return "".join(f"{name} = {each.value!r}\n" for name, each in zip(names, bindings, strict=True))


def _statements(kept: ConfTexts, path: str, includes: Budget, depth: int = 0) -> Iterator[Any]:
    """Yields a file's statements, with its includes' in their places. Nothing is read from the disk."""
    require_shallow(depth, "Includes")
    includes.spend()
    if path.lower().endswith(".py"):
        raise ConfError(f"{path} is Python.")
    for each in _parse(kept.texts[path]):
        if isinstance(each, config_parser.IncludeStatement):
            yield from _statements(kept, kept.includes[path][each.filename], includes, depth + 1)
        else:
            yield each


def _parse(text: str) -> list[Any]:
    return gin_syntax.parse(text, lambda line: f"{_NAME}:{line}")


def _is_without_effect(statement: Any) -> bool:
    """That is true of a block's heading, and of importing a module of this package that is loaded."""
    if not isinstance(statement, config_parser.ImportStatement):
        return True
    return statement.module.partition(".")[0] == "alf_async" and statement.module in sys.modules


def _is_harmless(leaf: Any, macros: set[str]) -> bool:
    """A macro that the conf does not define, or a reference, could reach what the user's own conf has."""
    if isinstance(leaf, Macro):
        return leaf.name in macros
    if not isinstance(leaf, Reference):
        return leaf not in (math.inf, -math.inf)  # which gin could not read back
    try:
        entry = registry.find(leaf.scoped_name.rpartition("/")[2])
    except ConfError:
        return False
    return entry.selector.startswith(_HARMLESS) and not leaf.is_call
