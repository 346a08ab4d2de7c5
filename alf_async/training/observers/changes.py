"""Tells how a resume's settings differ from those of the launch before, so that no limit goes unseen."""

import logging
import re
import zlib
from typing import Any

from alf_async.config.conf import Conf, has_saved_conf
from alf_async.config.settings_text import SEED, differing, read_settings
from alf_async.core.errors import ConfError
from alf_async.runs.saved_run import SavedRun
from alf_async.training.from_conf import RunConf
from alf_async.training.observer import Observer
from alf_async.unroll.options import CONF_NAMES

_LONGEST_TEXT = 10_000  # summary.json is written each second, and a list of level_seeds may be long

_logger = logging.getLogger("alf_async")


def unroll_settings(run_conf: RunConf) -> dict[str, str]:
    """Returns the values in force, which a Python conf's text need not show. summary.json keeps them."""
    values = vars(run_conf.trainer.unroll) | vars(run_conf.environment.unroll)
    named = {CONF_NAMES[name]: value for name, value in values.items()} | {SEED: run_conf.trainer.random_seed}
    return {name: _as_text(value) for name, value in named.items()}


def _as_text(value: Any) -> str:
    text = getattr(value, "__qualname__", None) or re.sub(r" at 0x\w+", "", repr(value))
    return text if len(text) < _LONGEST_TEXT else f"{text:.60}... (checksum {zlib.crc32(text.encode())})"


class SettingChanges(Observer):
    """It must start before this launch's conf and summary are written."""

    def __init__(self, run_conf: RunConf) -> None:
        self._run_conf = run_conf

    def on_start(self) -> None:
        folder = self.run.folder.path
        if not has_saved_conf(folder):
            return
        try:
            before, now = read_settings(Conf.load_saved(folder)), read_settings(self._run_conf.conf)
        except ConfError as error:
            _logger.warning("The settings cannot be compared with the last launch's. %s", error)
            return
        # Where the texts agree, the values may yet differ. A function's name says less than its text.
        in_force = SavedRun(folder).last_settings
        for name, text in unroll_settings(self._run_conf).items():
            if in_force.get(name, text) != text:
                before[name], now[name] = in_force[name], text
        lines = [
            f"  {name}: {before.get(name, 'not set')} -> {now.get(name, 'not set')}"
            for name in differing(before, now)
        ]
        if lines:
            _logger.warning("These settings differ from the last launch's:\n%s", "\n".join(lines))
