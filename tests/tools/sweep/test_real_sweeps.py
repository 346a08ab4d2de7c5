"""Sweeps of real trainers on Plants."""

import contextlib
import json
import os
import select
import signal
import subprocess
import sys

import psutil
import pytest
import warm
from fakes import is_running, wait_until
from folders import TESTS, python_path
from internal.unroll import usable_cores
from run_files import summary_of

pytestmark = pytest.mark.system

CONF = """
import os
import alf_async as alf
import fake_policies, fakes

@alf.configurable
def make_plant(note: str = "", sizes: tuple[int, ...] = (), fault: str = ""):
    print("SEEN", (note, sizes, os.environ.get("CUDA_VISIBLE_DEVICES"), sorted(os.sched_getaffinity(0))))
    return fakes.Plant(log={log!r}, fault=fault)

alf.config("create_environment", env_factory=make_plant)
alf.config("TrainerConfig", algorithm_ctor=fake_policies.CountingAlgorithm, initial_collect_steps=5)
alf.config("TrainerConfig", mini_batch_size=4, **{settings})
"""


@pytest.fixture
def write_conf(tmp_path, log, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", python_path(TESTS))

    def write(**settings):
        (tmp_path / "plant_conf.py").write_text(CONF.format(log=log.path, settings=settings))
        return tmp_path / "plant_conf.py"

    return write


class Terminal:
    """The sweep command on a terminal."""

    def __init__(self, flags):
        self.screen, self.descriptor, theirs = b"", *os.openpty()
        self.process = subprocess.Popen(
            [sys.executable, "-m", "alf_async.sweep", *flags],
            stdin=theirs,
            stdout=theirs,
            stderr=theirs,
            env={**os.environ, "TERM": "xterm"},
            start_new_session=True,
            preexec_fn=warm.take_terminal,
        )
        os.close(theirs)

    def wait_for(self, text):
        def is_shown():
            while select.select([self.descriptor], [], [], 0)[0] and text.encode() not in self.screen:
                try:
                    self.screen += os.read(self.descriptor, 65536)
                except OSError:
                    pytest.fail(f"it ended before it showed {text!r}:\n{self.screen.decode()}")
            return text.encode() in self.screen

        wait_until(is_shown, text)
        return self


@pytest.fixture
def terminal():
    started = []
    yield lambda *flags: started.append(Terminal(flags)) or started[-1]
    for each in started:
        each.process.kill()
        each.process.wait()
        with contextlib.suppress(OSError):
            os.close(each.descriptor)


def test_runs_get_their_values_cores_and_gpus_and_only_the_failed_one_is_resumed(
    sweep, write_conf, tmp_path, monkeypatch
):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,7")
    conf, root = write_conf(num_env_steps=40), tmp_path / "a sweep"
    search = [
        "make_plant.fault=['', 'raise@30']",
        """make_plant.note=["$x, 'y'"]""",
        "make_plant.sizes=[(3, 4)]",
    ]
    flags = {"search": search, "seeds": "[8]", "max_parallel": 2}
    code, output = sweep(conf, root, **flags)
    good, bad = (root / trial["name"] for trial in json.loads((root / "sweep.json").read_text())["trials"])
    assert code == 1, output
    assert f"OSError: the gripper is too hot\n  {bad}/output.log\n" in output
    assert "\x1b" not in output
    assert [summary_of(run)["random_seed"] for run in (good, bad)] == [8, 8]

    logs = [(run / "output.log").read_text() for run in (good, bad)]
    first, second = (eval(text.split("SEEN ")[1].split("\n")[0]) for text in logs)
    assert (first[:3], second[:3]) == (("$x, 'y'", (3, 4), "5"), ("$x, 'y'", (3, 4), "7"))
    assert len(first[3]) == len(second[3]) == max(len(usable_cores()) // 2, 1)
    assert set(first[3]).isdisjoint(second[3]) or len(usable_cores()) == 1

    code, output = sweep(conf, root, **flags)  # a new Plant needs fewer steps than its fault waits for
    assert code == 0, output
    assert (good / "output.log").read_text() == logs[0]
    assert (bad / "output.log").read_text().startswith(logs[1])
    assert "Resuming at step 30" in (bad / "output.log").read_text()
    assert output.count("1 of 1") == 2


@pytest.mark.cold
def test_however_the_sweep_ends_its_run_stops_safely_and_saves(sweep, write_conf, terminal, tmp_path, log):
    conf, root = write_conf(num_env_steps=10**6, unroll_step_interval=0.05), tmp_path / "root"
    flags = [f"--conf={conf}", f"--root_dir={root}", "--seeds=2"]
    run_dir = root / "001-seed=1"

    def start():
        steps = len(log.times())
        started = terminal(*flags).wait_for("1 running, 1 waiting")
        wait_until(lambda: len(log.times()) > steps + 2, "steps")
        return started, psutil.Process(started.process.pid).children(recursive=True)

    def assert_stopped(cause, processes):
        wait_until(lambda: not any(is_running(process.pid) for process in processes), "all processes end")
        log.assert_stopped_safely()
        summary, steps = summary_of(run_dir), len(log.times())
        assert (summary["status"], summary["cause"], summary["env_steps"]) == ("stopped", cause, steps)
        assert (run_dir / f"checkpoints/step-{steps:012}.pt").exists()
        assert not (root / "001-seed=2").exists()

    first, processes = start()
    code, output = sweep(conf, root, seeds="2")
    assert (code, "Another sweep" in output) == (2, True)
    os.write(first.descriptor, b"\x03")
    first.wait_for("0 of 2 runs done, 1 stopped, 1 waiting.\r\nTo resume")
    assert first.process.wait(60) == 128 + signal.SIGINT
    assert_stopped("SIGINT", processes)

    second, processes = start()
    second.process.kill()
    assert_stopped("SIGTERM", processes)

    third, processes = start()
    os.close(third.descriptor)  # as when the terminal's window is closed
    third.descriptor = -1
    assert third.process.wait(60) == 128 + signal.SIGHUP
    assert_stopped("SIGHUP", processes)


@pytest.mark.parametrize("cause", ["SIGINT", "SIGTERM"], ids=["Ctrl-Z", "kill"])
def test_parallel_async_runs_all_stop_safely(write_conf, terminal, tmp_path, log, cause):
    conf = write_conf(num_env_steps=10**6, unroll_step_interval=0.05, async_unroll=True)
    root = tmp_path / "root"
    started = terminal(f"--conf={conf}", f"--root_dir={root}", "--seeds=3", "--max_parallel=2")
    started.wait_for("2 running, 1 waiting")
    wait_until(lambda: len({pid for _, pid, *_ in log.entries("step")}) == 2, "both plants move")
    if cause == "SIGINT":
        os.write(started.descriptor, b"\x1a")
    else:
        started.process.terminate()
    started.wait_for("0 of 3 runs done, 2 stopped, 1 waiting.\r\nTo resume")
    assert started.process.wait(60) == 128 + signal.Signals[cause]
    log.assert_stopped_safely()
    summaries = [summary_of(run) for run in root.glob("0*")]
    assert [(each["status"], each["cause"]) for each in summaries] == [("stopped", cause)] * 2
    assert sum(each["env_steps"] for each in summaries) == len(log.times())
