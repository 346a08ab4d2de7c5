"""Keeps a session's live file up to date while its folder is watched."""

import contextlib
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from alf_async.core.errors import StorageError
from alf_async.core.layout import Rows, join_rows
from alf_async.core.spaces import encode_space
from alf_async.runs.live import LIVE_FILE, Live, is_watched, write_live
from alf_async.training.control import Control
from alf_async.unroll.group import UnrollerGroup
from alf_async.unroll.plant.base_actions import CalmBase
from alf_async.unroll.plant.outcome import is_worth_telling, summary_names
from alf_async.unroll.realtime.machine import usable_cores

_MOST_ENVS = 4
_LEAST_SECONDS, _MOST_SECONDS = 0.05, 0.25  # between two writes


class LiveFeed(logging.Handler):
    """It writes from a thread, so that a long update does not look like a frozen run."""

    def __init__(
        self,
        folders: Sequence[Path],
        control: Control,
        unroller: UnrollerGroup,
        progress: Callable[[], str],
        played: list[list[float]] | None,
    ) -> None:
        """A player gives its growing list of episodes. It writes no summary.json, so this is its record."""
        super().__init__(logging.WARNING)
        self._folders, self._control, self._unroller, self._progress = folders, control, unroller, progress
        layout = unroller.layout
        self._facts: dict[str, Any] = {
            "played": played,
            "observation_space": encode_space(layout.observation_space),
            "action_space": encode_space(layout.action_space),
            "action_names": getattr(layout.action_space, "names", None),
            "is_real_time": unroller.options.is_real_time,
            "has_controller": not isinstance(unroller.options.base_policy, CalmBase),
        }
        self._empty, self._newest = layout.empty(), dict[int, Rows]()
        self._rows_came_at = time.monotonic()
        self._warnings: deque[str] = deque(maxlen=20)
        self._watched: list[Path] = []
        self._has_rows, self._has_ended = threading.Event(), threading.Event()
        logging.getLogger("alf_async").addHandler(self)
        if played is not None:
            self._write(folders, "starting", None)
        self._thread = threading.Thread(target=self._keep_writing, name="alf_async live file", daemon=True)
        self._thread.start()

    def emit(self, record: logging.LogRecord) -> None:
        self._warnings.append(record.getMessage())

    def show(self, rows: Rows) -> None:
        if self._watched:
            for source in range(min(self._unroller.num_envs, _MOST_ENVS)):
                if len(own := np.flatnonzero(rows["source"] == source)):
                    self._newest = self._newest | {source: rows.take(own[-1:])}
            self._rows_came_at = time.monotonic() if len(rows) else self._rows_came_at
            self._has_rows.set()

    def end(self, cause: str | None) -> None:
        """Call it once the plant is closed, whose fate it then tells."""
        self._has_ended.set()
        self._has_rows.set()
        self._thread.join()
        logging.getLogger("alf_async").removeHandler(self)
        is_in_doubt = is_worth_telling(self._unroller.outcomes(), self._unroller.options.is_real_time)
        is_record = is_in_doubt and self._facts["played"] is not None
        self._write(kept := [each for each in self._folders if is_record or is_watched(each)], "ended", cause)
        for folder in {*self._folders} - {*kept}:  # What it says would no longer be true.
            with contextlib.suppress(OSError):
                (folder / LIVE_FILE).unlink()

    def _keep_writing(self) -> None:
        while not self._has_ended.wait(_LEAST_SECONDS):
            self._has_rows.wait(_MOST_SECONDS - _LEAST_SECONDS)
            self._has_rows.clear()
            self._watched = list(filter(is_watched, self._folders))
            self._write(self._watched, self._control.phase, None)

    def _write(self, folders: Sequence[Path], phase: str, cause: str | None) -> None:
        for folder in folders:
            now: dict[str, Any] = {
                "phase": phase,
                "cause": cause,
                "plants": summary_names(self._unroller.outcomes()),
            }
            now |= {"time": time.time(), "age": time.monotonic() - self._rows_came_at}
            now |= {"progress": self._progress(), "warnings": [*self._warnings], "cores": usable_cores()}
            rows = join_rows([self._empty, *(row for _, row in sorted(self._newest.items()))])
            with contextlib.suppress(StorageError, OSError):  # The page then says that it is out of touch.
                write_live(folder, Live(self._facts | now, rows))
