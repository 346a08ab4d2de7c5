"""Tells summary.json how hard each motor has worked."""

from alf_async.core.layout import Rows, join_rows
from alf_async.runs.folder import read_summary
from alf_async.training.ending import Ending
from alf_async.training.monitor import Figures
from alf_async.training.motor_work import MotorWork
from alf_async.training.observer import Observer

_MOST_WAITING_BYTES = 1_000_000


class MotorWatch(Observer):
    """A resume goes on from summary.json, since that is newer than the checkpoint after a kill."""

    def on_start(self) -> None:
        self._work = MotorWork(self.run.unroller.layout, self.run.unroller.options)
        # Rows wait to be measured together, since one alone takes as long as a hundred.
        self._waiting, self._waiting_bytes = list[Rows](), 0
        stored = read_summary(self.run.folder.path).get("motors")
        if self.run.counters.env_steps and isinstance(stored, dict):
            self._work.go_on_from(stored.get("whole_run"))
            if self._work.in_all():
                self.run.monitor.motors = stored

    def on_rows(self, rows: Rows) -> None:
        self._waiting.append(rows)
        self._waiting_bytes += rows.nbytes
        if self._waiting_bytes > _MOST_WAITING_BYTES:
            self._measure()

    def on_status(self, figures: Figures) -> None:
        self._publish()

    def on_end(self, ending: Ending) -> None:
        self._publish()

    def _measure(self) -> None:
        waiting, self._waiting, self._waiting_bytes = self._waiting, [], 0
        if waiting:
            self._work.add(join_rows(waiting))

    def _publish(self) -> None:
        self._measure()
        new = {"whole_run": self._work.in_all(), "recent": self._work.recently()}
        self.run.monitor.motors |= {span: figures for span, figures in new.items() if figures}
