"""What a run keeps in its folder in order to be resumed: experience, conf, checkpoints and summary.json."""

from alf_async.config.conf import Conf
from alf_async.core.layout import Rows
from alf_async.runs.dead_runs import watch_for_death
from alf_async.training.disk import ExperienceStore
from alf_async.training.ending import Ending
from alf_async.training.monitor import Figures
from alf_async.training.observer import Every, Observer
from alf_async.unroll.plant.outcome import summary_names


class ExperienceSaver(Observer):
    def on_start(self) -> None:
        self._store = ExperienceStore(self.run, self.run.state.experience)
        self._transitions = self.run.counters.transitions  # before the rows that come next

    def on_rows(self, rows: Rows) -> None:
        self._store.add(rows, self._transitions)
        self._transitions = self.run.counters.transitions

    def on_status(self, figures: Figures) -> None:
        self._store.flush_and_check(figures)

    def on_halt(self) -> None:
        self._store.flush()

    def on_end(self, ending: Ending) -> None:
        self._store.close()


class CheckpointSaver(Observer):
    """It is the first to write to the folder, so whatever may refuse the run must start before it."""

    def __init__(self, conf: Conf, ending: Ending) -> None:
        self._conf, self._ending = conf, ending

    def on_start(self) -> None:
        run = self.run
        run.folder.begin(run.state.bytes_for_a_last_save(run.unroller.layout))
        self._conf.save(run.folder.path)
        self._time = Every(run.config.checkpoint_interval)
        self._halted_at: int | None = None  # in updates
        self._is_closing, self._saved_stage = False, self.run.agent.stages
        if not run.state.is_checkpoint_current:
            run.state.save()
            run.state.checkpoints.wait()

    def on_status(self, figures: Figures) -> None:
        if not self.run.state.checkpoints.is_busy():
            is_due, stage = self._time.is_due(), self.run.agent.stages
            # A kill must not make the plant go through a stage again.
            if is_due or stage != self._saved_stage:
                self._saved_stage = stage
                self.run.state.save(is_interim=not is_due)
        if 0 < self.run.config.num_env_steps <= self.run.counters.env_steps and not self._is_closing:
            self._is_closing = True  # the loop learns on until the env is closed
            self.on_halt()

    def on_pretrained(self) -> None:
        self._saved_stage = self.run.agent.stages
        self.run.state.save()
        self.run.state.checkpoints.wait()

    def on_halt(self) -> None:
        """The env may be slow to close, and whoever kills the run meanwhile must lose nothing."""
        if self._ending.learner_can_be_saved and self._halted_at != self.run.counters.updates:
            self._halted_at = self.run.counters.updates
            self.run.state.save(is_interim=True)
            self.run.state.checkpoints.wait()

    def on_end(self, ending: Ending) -> None:
        with ending.attempt():
            self.run.state.checkpoints.wait()
        if ending.learner_can_be_saved:
            self.run.state.save()
            self.run.state.checkpoints.wait()


class SummaryWriter(Observer):
    """It ends last, so that its status covers the others' failures."""

    def __init__(self, unroll_settings: dict[str, str]) -> None:
        self.final_figures: Figures | None = None
        self._settings = {"unroll_settings": unroll_settings}

    def on_start(self) -> None:
        self._time = Every(1.0)
        self._write(self.run.monitor.figures())
        watch_for_death(self.run.folder.path)

    def on_status(self, figures: Figures) -> None:
        if self._time.is_due():
            self._write(figures)

    def on_end(self, ending: Ending) -> None:
        self.final_figures = self.run.monitor.figures(whole_launch=True)
        self.run.folder.write_summary(ending.status | self.final_figures | self._settings)

    def _write(self, figures: Figures) -> None:
        status = "paused" if self.run.control.state == "paused" else "running"
        head = {"status": status, "cause": None, "plants": summary_names(self.run.unroller.outcomes())}
        self.run.folder.write_summary(head | figures | self._settings)
