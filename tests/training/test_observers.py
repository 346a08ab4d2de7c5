"""An observer of one's own, in a real run."""

import json

from internal.saved import StoredExperience

SCRIPT = """
import json, pathlib, sys
import fake_policies
from alf_async import ConfError
from alf_async.training.launch import launch
from alf_async.training.observer import Observer
from alf_async.training.terminal.signals import Signals

class Mine(Observer):
    calls, steps = [], 0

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

if __name__ == "__main__":
    signals, mine = Signals(), Mine()
    signals.install()
    pathlib.Path("my.gin").write_text("TrainerConfig.algorithm_ctor = @CountingAlgorithm")
    settings = ["create_environment.env_name = 'fakes:Plant-v0'"]
    settings += [f"create_environment.env_kwargs = {dict(log=LOG)}"]
    settings += ["TrainerConfig.unroll_step_interval = 0.005", "TrainerConfig.initial_collect_steps = 10"]
    settings += ["TrainerConfig.async_unroll = True"]
    code = launch("my.gin", settings, "root", signals, [mine])
    pathlib.Path("seen.json").write_text(json.dumps([mine.calls, mine.steps]))
    sys.exit(code)
"""


def observe(runs, habit, code):
    run = runs.script(f"HABIT = {habit!r}\n{SCRIPT}").finish(code)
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
    assert StoredExperience(runs.root_dir).count_transitions() == run.steps


def test_its_refusal_leaves_no_folder(runs):
    run, calls, _ = observe(runs, "refuses", 2)
    assert (calls, run.steps, runs.root_dir.exists()) == (["start"], 0, False)
