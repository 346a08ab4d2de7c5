"""The steps of a collection in which nobody was at the controls, and the env was sent its calm command."""

from pathlib import Path
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from alf_async.core.layout import Layout, Rows
from alf_async.core.nest import leaves
from alf_async.core.spaces import Array
from alf_async.core.steps import StepType
from alf_async.runs.saved_run import SavedRun
from alf_async.unroll.plant.actions import rest_action

IDLE: Final = "idle"  # a column that only recordings have; like `intervened`, it is of `prev_action`


def idle_steps(rows: Rows) -> NDArray[np.bool_]:
    return rows[IDLE] != 0 if IDLE in (rows.dtype.names or ()) else np.zeros(len(rows), bool)


def with_idle(rows: Rows, is_idle: Array | bool) -> Rows:
    """Returns a copy with that column after the others. A reset is no step, and a takeover is not idle."""
    names, size = rows.dtype.names or (), rows.itemsize
    formats, offsets = zip(*(rows.dtype.fields[name][:2] for name in names), strict=True)  # type: ignore[index]
    fields: Any = {"names": [*names, IDLE], "formats": [*formats, np.bool_], "offsets": [*offsets, size]}
    marked: Rows = np.zeros(len(rows), fields | {"itemsize": size + 8})  # which keeps the columns aligned
    marked[list(names)] = rows
    marked[IDLE] = is_idle & (rows["step_type"] != StepType.FIRST) & (rows["intervened"] == 0)
    return marked


class UnmarkedCollection:
    """Finds the idle steps in files that lack the column. Their calm command was one fixed action."""

    def __init__(self, root_dir: Path, layout: Layout) -> None:
        run = SavedRun(root_dir)
        self.is_collection = bool(run.summary.get("is_collection")) if run.summary else run.is_collection
        self._had_no_base = run.last_settings.get("TrainerConfig.base_policy") == "None"
        self._layout = layout

    def had_no_controller(self, segment: Rows) -> bool:
        """The summary tells only of the last launch, and a file is of one launch, so its rows decide too."""
        columns = [name for name in segment.dtype.names or () if name.partition("/")[0] == "base_action"]
        # The base does not answer a row at which the plant is stopped.
        answered = np.flatnonzero(segment["step_type"][1:] != StepType.FIRST)
        actions = [segment[name][answered] for name in columns]
        if not (columns and all((each == each[:1]).all() for each in actions)):
            return False
        nearest_to_0 = leaves(rest_action(None, self._layout.action_space))
        return self._had_no_base or (
            len(actions) == len(nearest_to_0)
            and all((each == rest).all() for each, rest in zip(actions, nearest_to_0, strict=True))
            and bool(segment["intervened"].any())
        )
