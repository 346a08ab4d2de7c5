"""Driver code that takes the process for its own."""

import os
import signal

import pytest
from habits import env_line

pytestmark = pytest.mark.parametrize("is_async", [True, False], ids=["async", "sync"])


def test_all_that_can_work_does(runs, is_async):
    (runs.folder / "driver/assets").mkdir(parents=True)
    (runs.folder / "moving.py").write_text("import os\nos.chdir('driver')\n")
    run = runs.train("import moving", env_line("Selfish"), async_unroll=is_async, relative=True)
    run.wait_for_steps(30)
    for pid in run.log.pids() | {run.process.pid}:  # as systemd does
        os.kill(pid, signal.SIGTERM)
    run.finish(143).log.assert_stopped_safely()
    assert (run.summary["status"], run.summary["env_steps"]) == ("stopped", run.steps)
    for said in (run.output, (runs.root_dir / "train.log").read_text()):
        assert "Stopped by SIGTERM" in said and "handler for SIGTERM" in said and "SIGALRM" in said


@pytest.mark.parametrize(
    ("env", "cause"),
    [("Demanding", "needs flags"), ("Asking", "no standard input"), ("Secretive", "no standard input")],
)
def test_what_cannot_gets_a_short_message_with_its_line(runs, is_async, env, cause):
    run = runs.train(env_line(env), async_unroll=is_async).finish(1)
    assert cause in run.summary["cause"] and "habits.py:" in run.summary["cause"]
    assert len(run.summary["cause"]) < 400 and len(run.output) < 50_000
    assert (runs.root_dir / "train.log").stat().st_size < 50_000


def test_output_that_nobody_reads_costs_no_step(runs, is_async):
    os.mkfifo(output := runs.folder / "run0.out")
    with open(output, "r+b", buffering=0) as pipe:
        pipe.write(bytes(60_000))  # so that it is nearly full
        run = runs.train(env_line("Chatty"), async_unroll=is_async, num_env_steps=100)
        assert run.process.wait(50) == 0
    assert run.summary["replay_steps"] == run.steps == 100
    assert (runs.root_dir / "train.log").stat().st_size < 50_000


def test_prints_without_end_do_not_fill_the_file_that_takes_the_output(runs, is_async):
    run = runs.train(env_line("Chatty"), async_unroll=is_async, num_env_steps=100).finish()
    assert (
        len(run.output) < 50_000 and "humming" in run.output and "bytes of output are left out" in run.output
    )
    assert "Done." in run.output
