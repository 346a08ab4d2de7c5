"""The train command says what became of the plant, and a stop outlives the unroller."""

import os
import signal
import time

import psutil
import pytest
from fakes import PlantLog, wait_until
from internal.tools import ReportedRun, judge

GUARDED = ["create_environment.emergency_stop = @cut_power", "cut_power.path = 'power.log'"]


def power_log(runs):
    return PlantLog(runs.folder / "power.log")


@pytest.mark.parametrize("trainer", ["frozen", "killed", "sync"])
def test_emergency_stop_runs_whatever_becomes_of_the_trainer(runs, trainer):
    run = runs.train(*GUARDED, async_unroll=trainer != "sync").wait_for_steps(20)
    assert "If the unroller dies, emergency_stop runs." in run.output
    run.process.send_signal(signal.SIGSTOP)
    os.kill(*run.log.pids(), signal.SIGKILL)
    killed = time.monotonic()
    if trainer == "killed":
        run.process.kill()
    wait_until(power_log(runs).events, "emergency_stop")
    [called] = power_log(runs).times("cut")
    assert called - killed < 2
    if trainer == "frozen":
        run.signal(signal.SIGCONT).finish(1)
        assert run.summary["plants"] == ["emergency_stopped"]
        assert "stopped by emergency_stop" in run.summary["cause"]
    power_log(runs).assert_no_process_left()


@pytest.mark.parametrize(
    ("is_async", "number"), [(True, signal.SIGSTOP), (False, signal.SIGSTOP), (True, signal.SIGKILL)]
)
def test_emergency_stop_runs_and_is_told_whatever_becomes_of_the_guard(runs, is_async, number):
    run = runs.train(*GUARDED, async_unroll=is_async).wait_for_steps(20)
    [unroller], children = run.log.pids(), psutil.Process(run.process.pid).children()
    [guard] = [each for each in children if each.pid != unroller and os.getsid(each.pid) == each.pid]
    run.process.send_signal(signal.SIGSTOP)  # so that it cannot help before the unroller is dead
    guard.send_signal(number)
    os.kill(unroller, signal.SIGKILL)
    if is_async:
        run.signal(signal.SIGCONT).finish(1)
    wait_until(lambda: "The plant was stopped by emergency_stop." in run.output, "the message")
    assert power_log(runs).events() == ["cut"]
    power_log(runs).assert_no_process_left()


def test_a_clean_end_needs_no_emergency_stop_and_a_failed_one_is_told(runs):
    run = runs.train(*GUARDED, num_env_steps=30).finish()
    assert (run.summary["plants"], power_log(runs).events()) == (["stopped"], [])
    assert "The plant was stopped safely." in run.output
    run = runs.train(*GUARDED, "cut_power.fault = 'raise'", env={"fault": "segfault@9"}).finish(1)
    assert run.summary["plants"] == ["stop_failed"]
    assert [words for words in ("SIGSEGV", "too hot", "MAY STILL BE MOVING") if words not in run.output] == []


def test_a_trainers_failure_is_an_emergency_for_a_plant_that_has_no_other_stop(runs):
    without_hook = "create_environment.wrappers = [@without_safe_stop]"
    run = runs.train(*GUARDED, without_hook, "CountingAlgorithm.fault = 'raise'").finish(1)
    assert (run.summary["plants"], power_log(runs).events()) == (["emergency_stopped"], ["cut"])


def test_a_restarted_unroller_stops_the_plant_before_anything_else(runs):
    run = runs.train(env={"fault": "segfault@9"}, unroll_max_restarts=1).finish(1)
    events = run.log.events()
    assert events[events.index("fault") + 1 :][:3] == ["open", "safe_stop", "reset"]
    assert run.summary["plants"] == ["not_stopped"]
    assert "stopped safely" not in run.output


@pytest.mark.parametrize("is_async", [True, False])
def test_a_native_exit_with_0_is_a_failure(runs, is_async):
    run = runs.train(env={"fault": "exit0@9"}, async_unroll=is_async).finish(1)
    assert "during env.step" in run.output
    assert "MAY STILL BE MOVING" in run.output


def test_a_failed_stop_of_a_worker_is_told_when_a_service_manager_signals_every_process(runs):
    run = runs.train("create_environment.env_processes = True", env={"fault": "raise@safe_stop"})
    trainer = psutil.Process(run.wait_for_steps(20).process.pid)
    for process in [*reversed(trainer.children(recursive=True)), trainer]:
        process.send_signal(signal.SIGTERM)
    run.finish(1)
    assert "too hot" in run.output
    assert (run.summary["status"], run.summary["plants"]) == ("failed", ["stop_failed"])


def test_a_resume_lists_the_settings_that_differ_also_those_that_a_conf_computes(runs, monkeypatch):
    runs.train("CountingAlgorithm.at = 5", num_env_steps=20).finish()
    (runs.folder / "a.py").write_text(
        "import os, alf_async as alf\nalf.import_config('run0.gin')\n"
        "alf.config('TrainerConfig', action_filter=lambda o, a: a / 2)\n"
        "if 'LIMIT' in os.environ:\n    alf.config('TrainerConfig', unroll_max_action_change=0.5)\n"
    )

    def resume(steps, *more):
        flags = [f"--conf_param={each}" for each in (f"TrainerConfig.num_env_steps={steps}", *more)]
        output = runs.command("--conf=a.py", f"--root_dir={runs.root_dir}", *flags).finish().output
        return [line.strip() for line in output.splitlines() if " -> " in line]

    monkeypatch.setenv("LIMIT", "1")
    assert "TrainerConfig.unroll_max_action_change: None -> 0.5" in resume(40)
    monkeypatch.delenv("LIMIT")
    (runs.folder / "a.py").write_text((runs.folder / "a.py").read_text().replace("a / 2", "a"))
    assert resume(60, "CountingAlgorithm.at=6") == [
        "CountingAlgorithm.at: 5 -> 6",
        "TrainerConfig.action_filter: lambda o, a: a / 2 -> lambda o, a: a",
        "TrainerConfig.num_env_steps: 40 -> 60",
        "TrainerConfig.unroll_max_action_change: 0.5 -> None",
    ]


@pytest.mark.parametrize("interval", [0.0, 0.01])
def test_an_env_with_its_own_clock_gets_one_rate_and_a_verdict_only_against_a_period(runs, interval):
    lines = ["create_environment.has_own_clock = True", "create_environment.wrappers = [@Camera]"]
    run = runs.train(*lines, unroll_step_interval=interval, num_env_steps=40).finish()
    report = ReportedRun(run.root_dir, "run")
    assert report.rate == pytest.approx(run.summary["rate"])
    assert f"Clock    {report.rate:.{1 if interval else 2}f} " in run.output
    assert judge(report).outcome == ("missed" if interval else "unjudged")
    assert run.summary["missed_ticks"] >= 2 * 38 if interval else run.summary["missed_ticks"] is None
