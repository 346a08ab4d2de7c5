"""The scheduler and the display, on small scripts that stand in for trainers and so start at once."""

import fcntl
import io
import json
import logging
import signal
import sys
import threading

import pytest
from fakes import wait_until
from internal.saved import Inbox
from internal.training import Signals
from rich.console import Console

from alf_async.tools.sweep.checks import Needs
from alf_async.tools.sweep.display import SweepDisplay, closing_text, table
from alf_async.tools.sweep.plan import SweepPlan, make_trials
from alf_async.tools.sweep.scheduler import Scheduler
from alf_async.tools.sweep.shares import machine_shares
from alf_async.tools.sweep.trial_run import TrialRun

PREAMBLE = "import fcntl, os, signal, sys, time; os.chdir(sys.argv[1]); now = time.monotonic\n"


@pytest.fixture
def make_runs(tmp_path):
    def make(*scripts, texts=None, picks_gpu=False, plant=None):
        trials = make_trials([{"A.x": f"'[bold]{'long' * 20}{i}'"} for i in range(len(scripts))], [1], [])
        plan = SweepPlan("conf", [], {}, [], None, 0, trials)
        needs = Needs({"env_steps": 9}, plant, 1, False, picks_gpu=picks_gpu, unused=[], texts=texts or {})
        runs = [TrialRun(plan, trial, needs, tmp_path) for trial in trials]
        for run, script in zip(runs, scripts, strict=True):
            run.command = [sys.executable, "-S", "-c", PREAMBLE + script, str(run.folder)]
        return runs

    return make


def schedule(runs, parallel, signals=None):
    display = SweepDisplay(Console(file=io.StringIO()), runs)
    Scheduler(runs, machine_shares(parallel), signals or Signals(), Inbox([])).run(display)
    return [run.state for run in runs]


def test_a_share_serves_one_run_at_a_time(make_runs, monkeypatch, caplog):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "a,b")
    caplog.set_level(logging.INFO)
    script = "began = now(); time.sleep({}); print(os.environ['CUDA_VISIBLE_DEVICES'], began, now())"
    runs = make_runs(*map(script.format, [0.7, 0.3, 0.3, 0]))
    assert schedule(runs, parallel=2) == ["done"] * 4
    spans = [run.log.read_text().split() for run in runs]
    assert {gpu for gpu, *_ in spans} == {"a", "b"}
    for gpu in "ab":
        times = [float(time) for used, *span in spans if used == gpu for time in span]
        assert times == sorted(times)
    assert (caplog.text.count("Started  "), caplog.text.count("Done     ")) == (4, 4)


def test_a_conf_that_names_a_gpu_sees_them_all(make_runs, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "a,b")
    [run] = make_runs("print(os.environ['CUDA_VISIBLE_DEVICES'])", picks_gpu=True)
    schedule([run], parallel=1)
    assert run.log.read_text() == "a,b\n"


def test_deaths_without_a_summary_are_explained_and_the_rest_go_on(make_runs, tmp_path):
    runs = make_runs("os.kill(os.getpid(), 9)", "sys.exit('No such port')", "sys.exit(143)", "")
    runs[1].folder.mkdir()
    (runs[1].folder / "summary.json").write_text(json.dumps({"status": "failed", "cause": "an old one"}))
    assert schedule(runs, parallel=3) == ["failed", "failed", "stopped", "done"]
    text = closing_text(runs, tmp_path)
    assert f"out of memory?\n  {runs[0].log}\nFailed: Exit code 1. No such port\n  {runs[1].log}\n" in text
    assert "1 of 4 runs done, 2 failed, 1 stopped.\nTo resume" in text


def test_a_finished_setting_without_a_score_is_named_under_the_ranking(make_runs, tmp_path):
    summaries = [{"status": "done", "mean_return": 3.0}, {"status": "done", "mean_return": None}]
    runs = make_runs(*(f"open('summary.json', 'w').write({json.dumps(each)!r})" for each in summaries))
    schedule(runs, parallel=1)
    assert f"no episode without help: #{runs[1].trial.number}\n" in closing_text(runs, tmp_path)


def test_the_next_run_waits_for_an_env_that_has_outlived_its_trainer(make_runs):
    orphan = "lock = open('.env_lock', 'w'); fcntl.flock(lock, fcntl.LOCK_SH)\n"
    orphan += "if not os.fork(): time.sleep(0.8); print(now())"
    runs = make_runs(orphan, "print(now())")
    schedule(runs, parallel=1)
    assert float(runs[0].log.read_text()) < float(runs[1].log.read_text())


@pytest.mark.parametrize(("plant", "states"), [("robot", ["failed", "waiting"]), (None, ["done", "done"])])
def test_no_run_opens_a_plant_that_the_one_before_never_closes(make_runs, monkeypatch, plant, states):
    monkeypatch.setattr("alf_async.tools.sweep.trial_run.CLOSING_SECONDS", 0)
    runs = make_runs("", "", plant=plant)
    runs[0].folder.mkdir()
    with (runs[0].folder / ".env_lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)
        assert schedule(runs, parallel=1) == states
    assert ("fuser" in runs[0].cause, runs[1].log.exists()) == (bool(plant), not plant)


@pytest.mark.parametrize(
    ("summary", "code", "halts_a_robot", "halts_a_simulator"),
    [
        ({"status": "done", "plants": ["no_way_to_stop"]}, 0, False, False),
        ({"status": "failed", "plants": ["stopped"]}, 1, False, False),
        (None, 2, False, False),
        ({"status": "failed", "plants": ["stopped", "stop_failed"]}, 1, True, True),
        ({"status": "failed", "plants": ["not_stopped"]}, 1, True, False),
        ({"status": "failed", "plants": ["emergency_stopped"]}, 1, True, False),
        ({"status": "done", "plants": ["stopped", "not_stopped"]}, 0, True, False),
        ({"status": "running", "plants": ["not_stopped"]}, 1, True, False),
        ({"status": "stopped", "plants": ["stopped"], "stopped_by": "the control command"}, 0, True, False),
        ({"status": "failed", "plants": ["stopped"], "stopped_by": "SIGTERM"}, 1, True, False),
        (None, 143, True, False),
    ],
)
def test_which_endings_let_the_next_run_start(make_runs, summary, code, halts_a_robot, halts_a_simulator):
    text = json.dumps({"cause": "none", **(summary or {})})
    script = f"open('summary.json', 'w').write({text!r})\n" * bool(summary) + f"sys.exit({code})"
    for plant, halts in [("robot", halts_a_robot), (None, halts_a_simulator)]:
        runs = make_runs(script, "", plant=plant)
        assert (schedule(runs, parallel=1)[1] == "waiting") == halts
        assert ("No run starts after" in closing_text(runs, runs[0].folder.parent)) == halts


def test_after_a_halt_the_runs_under_way_go_on_and_no_share_gets_another(make_runs):
    runs = make_runs("sys.exit(143)", "time.sleep(1)", "", plant="robot")
    assert schedule(runs, parallel=2) == ["stopped", "done", "waiting"]


def test_no_run_starts_on_a_conf_that_was_edited_meanwhile(make_runs, tmp_path):
    conf = tmp_path / "conf.gin"
    conf.write_text("A.y = 1")
    runs = make_runs("open('../conf.gin', 'w').write('A.y = 2')", "", texts={str(conf): "A.y = 1"})
    assert schedule(runs, parallel=1) == ["done", "failed"]
    assert "changed during the sweep" in runs[1].cause


def test_each_run_gets_one_signal_to_stop_and_one_to_hurry(make_runs):
    script = "signal.pthread_sigmask(signal.SIG_BLOCK, [15]); print('ready')\n"
    script += "print(signal.sigwait([15]), flush=True); time.sleep(0.5); print(len(signal.sigpending()))\n"
    script += "sys.exit(128 + signal.sigwait([15]))"
    runs, signals = make_runs(script, script), Signals()

    def press_twice():
        for lines, hurry in [(1, False), (3, True)]:
            wait_until(
                lambda n=lines: runs[0].log.exists() and runs[0].log.read_text().count("\n") == n, "it"
            )
            signals.received = signal.SIGTERM
            signals.on_stop(hurry)

    threading.Thread(target=press_twice, daemon=True).start()
    assert schedule(runs, 1, signals) == ["stopped", "waiting"]
    assert runs[0].log.read_text().split() == ["ready", "15", "0"]


def test_the_table_fits_the_terminal_and_keeps_what_matters(make_runs):
    runs = make_runs(*[""] * 40)
    runs[-1].state, runs[-1].summary = "failed", {"env_steps": 1_234_567, "mean_return": -12.34}
    console = Console(file=io.StringIO(), width=70)
    console.print(table(runs, height=12))
    lines = console.file.getvalue().splitlines()
    assert len(lines) < 12
    assert lines[1].split()[2:] == ["1", "failed", "1,234,567", "-12.3"]
    assert "[bold]" in lines[1]
    assert "0 of 40 runs done, 1 failed, 39 waiting.  33 not shown." in lines[-1]
