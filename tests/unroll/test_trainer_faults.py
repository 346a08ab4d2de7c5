"""Someone's own script fails in each way."""

import os
import signal
import sys
import time

import pytest
from fakes import wait_until

SCRIPT = """
import os, threading, time
from fake_policies import Constant
from fakes import Plant
from alf_async import AsyncUnroller

def start(fault=""):
    global unroller
    unroller = AsyncUnroller(lambda: Plant(LOG, fault=fault, helper=True), Constant, step_interval=0.005)
    unroller.update_parameter(Constant())

if {guard}:
    {body}
"""


def script(*body, guard="__name__ == '__main__'"):
    return SCRIPT.format(guard=guard, body="\n    ".join(body))


def test_a_script_that_raises_while_another_thread_keeps_it_alive(runs):
    run = runs.script(script("threading.Thread(target=time.sleep, args=[600]).start()", "start()", "1 / 0"))
    run.wait_for(lambda: "close" in run.log.events(), "the env is closed")
    run.log.assert_stopped_safely()


def test_a_trainer_that_is_a_child_process_and_never_closes(runs):
    body = "import multiprocessing as mp; trainer = mp.Process(target=start); trainer.start(); trainer.join()"
    runs.script(script(body)).finish().log.assert_stopped_safely()


def test_a_killed_script_that_has_forked_and_started_the_unroller_from_a_thread(runs):
    body = [
        "thread = threading.Thread(target=start); thread.start(); thread.join()",
        "if os.fork() == 0: unroller.close(); print('forked', flush=True)",
        "time.sleep(600)",
    ]
    run = runs.script(script(*body))
    run.wait_for(lambda: "forked" in run.output, "the fork").wait_for_steps(run.steps + 20)
    run.process.kill()
    run.process.wait()
    killed = time.monotonic()
    wait_until(lambda: "close" in run.log.events(), "the env is closed")
    assert (run.log.times() > killed).sum() <= 11  # it looks for its parent once in ten ticks
    run.log.assert_stopped_safely()
    os.killpg(run.process.pid, signal.SIGKILL)


def test_a_script_killed_while_its_env_waits_in_reset(runs):
    run = runs.script(script("start('hang@reset raise@safe_stop')", "time.sleep(600)"))
    run.wait_for(lambda: "fault" in run.log.events(), "the reset").process.kill()
    wait_until(lambda: "close" in run.log.events(), "the env is closed", seconds=30)
    run.log.assert_stopped_safely()
    assert "OSError during env.safe_stop" in run.output


@pytest.mark.cold
def test_control_goes_on_under_ctrl_z_and_ends_with_ctrl_c(runs):
    run = runs.script(script("start()", "unroller.gather_transitions(10**9)")).wait_for_steps(5)
    run.signal(signal.SIGSTOP).wait_for_steps(run.steps + 50)
    run.signal(signal.SIGCONT).signal(signal.SIGINT).finish(-signal.SIGINT)
    assert run.output.count("Traceback") == 1  # the script's own
    run.log.assert_stopped_safely()


def test_a_script_without_a_main_guard_is_told_so(runs):
    run = runs.script(script("start()", guard="True")).finish(1)
    assert 'if __name__ == "__main__":' in run.output
    assert not run.log.events()


def test_a_script_from_standard_input(runs, tmp_path):
    path = tmp_path / "script"
    path.write_text("LOG = None\n" + script("start()", "print(len(unroller.gather_unroll_results(5)))"))
    assert runs.start(["sh", "-c", f"exec {sys.executable} - < {path}"]).finish().output == "5\n"


@pytest.mark.cold
def test_the_add_on_imports_no_conf_system_tensorboard_or_extra(runs):
    check = "import sys; print({'gin', 'absl', 'tensorboard', 'numba', 'ray'} & sys.modules.keys())"
    assert runs.script(f"from alf_async import AsyncUnroller\n{check}").finish().output == "set()\n"
