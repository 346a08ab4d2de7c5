"""An observer of one's own, in a real run."""

import json

from run_files import stored_steps

MODULE = """
import atexit, json, pathlib
from alf_async import ConfError, Observer, configurable

@configurable
class Mine(Observer):
    calls, steps = [], 0

    def __init__(self):
        atexit.register(lambda: pathlib.Path("seen.json").write_text(json.dumps([self.calls, self.steps])))

    def on_start(self):
        self.calls.append("start")
        if HABIT == "refuses":
            raise ConfError("Not today.")

    def on_rows(self, rows):
        self.steps += int((rows["step_type"] != 0).sum())
        if HABIT == "fails" and self.steps > 30:
            raise ZeroDivisionError

    def on_update(self, metrics):
        self.calls.append("update")

    def on_status(self, figures):
        if figures["env_steps"] > 30:
            self.run.control.stop()

    def on_end(self, ending):
        self.calls.append("end")
"""


def observe(runs, habit, code):
    (runs.folder / "mine.py").write_text(f"HABIT = {habit!r}\n{MODULE}")
    run = runs.train("import mine", "TrainerConfig.observers = [@Mine]").finish(code)
    run.log.assert_stopped_safely()
    return run, *json.loads((runs.folder / "seen.json").read_text())


def test_it_sees_every_step_and_update_and_can_end_the_run(runs):
    run, calls, steps = observe(runs, "stops", 0)
    assert calls == ["start", *["update"] * run.summary["updates"], "end"]
    assert (run.summary["status"], run.summary["env_steps"]) == ("done", run.steps)
    assert steps == run.steps > 30


def test_its_failure_stops_the_plant_and_costs_no_step(runs):
    run, calls, _ = observe(runs, "fails", 1)
    assert (run.summary["status"], calls[-1]) == ("failed", "end")
    assert stored_steps(runs.root_dir) == run.steps


def test_its_refusal_leaves_no_folder(runs):
    run, calls, _ = observe(runs, "refuses", 2)
    assert (calls, run.steps, runs.root_dir.exists()) == (["start"], 0, False)
