"""The control command, on real runs."""

import json
import os
import signal
import subprocess
import sys
import time

import pytest
import torch
from commands import call
from fakes import wait_until
from internal.saved import open_requests, requesting

from alf_async import ConfError


def ask(root_dir, *words, code=0):
    command = [sys.executable, "-m", "alf_async.control", "--root_dir", root_dir, *words]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == code, result.stdout + result.stderr
    return result.stdout + result.stderr


@pytest.mark.parametrize("is_async", [True, False])
def test_each_word_returns_once_it_is_done_also_in_a_folder_that_has_moved(runs, is_async):
    run = runs.train(async_unroll=is_async).wait_for_steps(30)
    run.root_dir = root = runs.root_dir.rename(runs.folder / "moved")
    assert "is running" in ask(root, "status")

    assert "paused. The plant was stopped safely" in ask(root, "pause")
    events = run.log.events()
    assert events[-1] == "safe_stop" and "is paused" in ask(root, "status")
    first, second = (torch.load(ask(root, "checkpoint")[6:-2], weights_only=True) for _ in range(2))
    assert second["counters"]["transitions"] == run.steps and run.log.events() == events
    assert (second["counters"]["updates"] > first["counters"]["updates"]) == is_async

    ask(root, "resume")
    run.wait_for_steps(run.steps + 5)
    assert run.log.events()[len(events)] == "reset"
    assert "status stopped" in ask(root, "stop")
    assert run.log.events()[-2:] == ["safe_stop", "close"]
    summary = run.finish().summary
    assert (summary["status"], summary["env_steps"], summary["replay_steps"]) == ("stopped", *[run.steps] * 2)
    assert "There can be no resume" in ask(root, "resume", code=1)
    assert not runs.root_dir.exists() and not list(root.glob(".request*"))


def test_a_pause_does_not_wait_for_an_update_and_a_dead_run_says_so(runs):
    (runs.folder / "endless.py").write_text(
        "import pathlib, time, alf_async as alf, fake_policies\n"
        "@alf.configurable\n"
        "class Endless(fake_policies.CountingAlgorithm):\n"
        "    def update(self, batch):\n"
        "        pathlib.Path('updating').touch()\n"
        "        time.sleep(600)\n"
    )
    run = runs.train("import endless", "TrainerConfig.algorithm_ctor = @Endless")
    run.wait_for((runs.folder / "updating").exists, "the update")
    ask(runs.root_dir, "pause")
    assert run.log.events()[-1] == "safe_stop"

    run.signal(signal.SIGSTOP)
    assert "No answer" in ask(runs.root_dir, "resume", "--timeout=0.3", code=1)
    run.signal(signal.SIGCONT)
    time.sleep(0.5)
    assert run.log.events()[-1] == "safe_stop", "nobody waits for that resume any more"

    left_running = run.summary
    run.kill()
    wait_until(lambda: run.summary["status"] == "dead", "the summary is corrected")
    (runs.root_dir / "summary.json").write_text(json.dumps(left_running))  # as after a power cut
    assert "status dead" in ask(runs.root_dir, "status") and run.summary["status"] == "dead"
    ask(runs.root_dir, "stop", code=1)


def test_while_a_killed_unroller_restarts_nothing_is_said_to_be_well(runs):
    run = runs.train(env={"fault": "slow@open"}, unroll_max_restarts=1).wait_for_steps(10)
    os.kill(*run.log.pids(), signal.SIGKILL)
    run.wait_for(lambda: len(run.log.pids()) == 2, "the new env is opening")
    assert "MAY STILL BE MOVING" in ask(runs.root_dir, "status")
    assert "No answer" in ask(runs.root_dir, "resume", "--timeout=0.3", code=1)
    assert "MAY STILL BE MOVING" in ask(runs.root_dir, "stop", code=1)


def test_a_summary_that_is_a_link_is_not_read(tmp_path):
    (outside := tmp_path / "other.json").write_text('{"status": "running", "env_steps": 77}')
    (root := tmp_path / "run").mkdir()
    (root / "summary.json").symlink_to(outside)
    said = ask(root, "status")
    assert "status unknown" in said and "77" not in said and (root / "summary.json").is_symlink()


def test_a_request_whose_author_was_killed_is_never_obeyed(tmp_path):
    (tmp_path / ".request-1.resume").touch()
    with requesting(tmp_path, "pause") as request:
        assert open_requests(tmp_path) == [request]
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize("fault", ["no run", "may not write", "holds a sweep"])
def test_a_wrong_folder_is_refused_and_left_alone(tmp_path, monkeypatch, fault):
    if fault == "may not write":
        monkeypatch.setattr(os, "access", lambda *_: False)  # root may write anywhere
    elif fault == "holds a sweep":
        (tmp_path / "sweep.json").touch()
    before = tmp_path.stat().st_mtime_ns
    with pytest.raises(ConfError, match=fault):
        call("control", "stop", root_dir=tmp_path, timeout=1)
    assert tmp_path.stat().st_mtime_ns == before
