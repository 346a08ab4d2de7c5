"""The step interval of a run, read from the texts that it has stored. None of them is executed."""

import ast
import contextlib
import math
from pathlib import Path

from alf_async.core.errors import ConfError
from alf_async.runs.folder import read_summary
from alf_async.unroll.options import CONF_NAMES

SETTING = CONF_NAMES["step_interval"]


def stored_interval(folder: Path) -> float | None:
    """That of its last launch, if summary.json or the saved conf spells it out."""
    if (interval := as_seconds((read_summary(folder).get("unroll_settings") or {}).get(SETTING))) is None:
        from alf_async.config.conf import Conf  # here, as a dataset's export seldom needs gin
        from alf_async.config.settings_text import read_settings

        with contextlib.suppress(ConfError):
            conf = Conf.load_saved(folder)
            is_all_gin = not any(path.lower().endswith(".py") for path in conf.kept.texts)
            return as_seconds(read_settings(conf).get(SETTING, 0 if is_all_gin else None))  # 0 is the default
    return interval


def as_seconds(stored: object) -> float | None:
    """Of a number, or of a setting's text."""
    with contextlib.suppress(ValueError, SyntaxError, TypeError):
        if 0 <= (seconds := float(ast.literal_eval(str(stored).removeprefix("np.float64")))) < math.inf:
            return seconds
    return None
