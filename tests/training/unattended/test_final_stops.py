"""Once a plant is stopped, no command moves it again, and each says truly what became of it."""

import os
import random
import re
import shutil
import signal
import subprocess
import sys
import time

import psutil
import pytest
from fakes import PlantLog, is_running, wait_until
from folders import FIXTURES
from run_files import held

STORED = FIXTURES / "self_play_v1"
CONF = """
import fake_policies
create_environment.env_name = 'fakes:Plant-v0'
TrainerConfig.algorithm_ctor = @CountingAlgorithm
TrainerConfig.async_unroll = True
TrainerConfig.unroll_step_interval = 0.02
TrainerConfig.num_env_steps = 100000
TrainerConfig.initial_collect_steps = 10
TrainerConfig.mini_batch_size = 4
"""
SWEEPS = {
    "grid": ["--search=CountingAlgorithm.at=[1, 2]"],
    "search": ["--search=CountingAlgorithm.at=integers(1, 99)", "--samples=2"],
    "population": ["--seeds=2", "--pbt_interval=50000"],
}
COMMANDS = [*SWEEPS, "play", "match"]
ENDINGS = ["control", "control at the top", "signal", "signal to the unroller", "kill", "kill the unroller"]
TIMEOUTS = [f"TrainerConfig.unroll_{each}_timeout" for each in ("step", "reset", "start", "stop")]


def start(runs, command, *overrides, fault=""):
    """Returns once the plant moves. A match has its second player in the folder `second`."""
    log = PlantLog(runs.folder / "motor.log")
    overrides = [*overrides, f"create_environment.env_kwargs={ {'log': log.path, 'fault': fault} }"]
    if command in ("play", "match"):
        first, second = (shutil.copytree(STORED, runs.folder / name) for name in ("root", "second"))
        overrides += ["import duel", "create_environment.env_factory=@Duel"]
        flags = [f"--root_dir={first}"] if command == "play" else [first, second]
        flags += ["--rate=50", "--num_episodes=10000"]
    else:
        (runs.folder / "conf.gin").write_text(CONF)
        flags = ["--conf=conf.gin", *SWEEPS.get(command, [])]
        flags += ["--seconds=1e308"] if command == "check" else [f"--root_dir={runs.root_dir}"]
    module = "sweep" if command in SWEEPS else command
    flags += [f"--conf_param={each}" for each in overrides]
    run = runs.start([sys.executable, "-m", f"alf_async.{module}", *flags])
    run.log = log
    return run.wait_for_steps(5)


def asking(root_dir, word):
    command = [sys.executable, "-m", "alf_async.control", "--root_dir", root_dir, word]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def answer(process):
    text = process.communicate(timeout=120)[0]
    return process.returncode, text


def ask(root_dir, word):
    return answer(asking(root_dir, word))


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("command", COMMANDS)
def test_however_a_command_is_ended_its_plant_stays_as_it_is_left(runs, command, ending):
    draw = random.Random(f"{command} {ending}")
    brake_fails, number = draw.random() < 0.4, draw.choice([signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
    overrides = [f"{name}={draw.choice([60, 1e12, 1e308])}" for name in TIMEOUTS]
    run = start(runs, command, *overrides, fault="raise@safe_stop" * brake_fails)
    [unroller] = run.log.pids()
    driver, top = psutil.Process(unroller).ppid(), runs.folder / ("second" if command == "match" else "root")
    said = None
    if ending == "control at the top":
        said = ask(top, "stop")
    elif ending == "control":
        said = ask(min(top.glob("00*")) if command in SWEEPS else runs.root_dir, "stop")
    else:
        os.kill(unroller if "unroller" in ending else driver, signal.SIGKILL if "kill" in ending else number)
    if said:
        assert run.log.events()[-1] == "close", "the control command returns once the env is closed"
        assert said[0] == brake_fails and ("MAY STILL BE MOVING" in said[1]) == brake_fails, said
    code = run.process.wait(120)
    run.log.assert_no_process_left()

    calls = [event for event in run.log.events() if event != "fault"]
    assert calls.count("open") == 1, run.output
    assert ending == "kill the unroller" or calls[calls.index("safe_stop") :] == ["safe_stop", "close"]
    assert code != 2 and "Overflow" not in run.output, run.output
    if ending == "kill":
        assert command not in SWEEPS or (code == 1 and "not known to have been stopped" in run.output)
    else:
        may_be_moving = brake_fails or ending == "kill the unroller"
        assert ("MAY STILL BE MOVING" in run.output) == may_be_moving, run.output
        assert code == 1 or not may_be_moving


def test_a_match_holds_and_hears_every_players_folder(runs):
    run, second = start(runs, "match"), runs.folder / "second"
    assert "Another trainer" in runs.command("--conf=sac_pendulum", f"--root_dir={second}").finish(2).output
    assert re.match(r"The player is running.\nsteps \d+ \| episodes", ask(runs.root_dir, "status")[1])
    assert "paused. The plant was stopped safely" in ask(second, "pause")[1]
    events = run.log.events()
    code, text = ask(second, "checkpoint")
    assert (code, "nothing to save" in text) == (1, True)
    assert events[-1] == "safe_stop" and run.log.events() == events
    assert ask(runs.root_dir, "resume")[0] == 0
    run.wait_for_steps(run.steps + 1)
    assert run.log.events()[len(events)] == "reset"

    run.process.send_signal(signal.SIGSTOP)
    stop = asking(second, "stop")
    wait_until(lambda: any(second.glob(".request-*")), "the request")
    time.sleep(0.5)
    run.process.kill()
    code, text = answer(stop)
    assert (code, "not on record" in text) == (1, True), "the training's summary says nothing of a player"
    run.log.assert_no_process_left()  # the unroller outlives the player, to stop the plant
    run.log.assert_stopped_safely()


def test_a_match_is_refused_while_any_players_run_is_live(runs):
    first, second = (shutil.copytree(STORED, runs.folder / name) for name in "ab")
    match = [sys.executable, "-m", "alf_async.match", first, second, "--num_episodes=1"]
    with held(second):
        assert f"using the env of {second}" in runs.start(match).finish(2).output
    runs.start([*match, first]).finish()


@pytest.mark.parametrize(("command", "code"), [("collect", 0), ("check", 1)])
def test_the_control_command_stops_a_collection_and_a_check(runs, command, code):
    run = start(runs, command)
    folder = re.search(r"--root_dir (\S+) stop", run.output)[1] if command == "check" else runs.root_dir
    answered, text = ask(folder, "stop")
    assert (answered, "The plant was stopped safely" in text) == (0, True), text
    run.finish(code).log.assert_stopped_safely()
    assert command != "check" or "since the check was stopped" in run.output


def test_a_sweep_that_was_killed_tells_of_a_failed_stop_before_it_moves_again(runs):
    first = start(runs, "grid", fault="raise@safe_stop")
    code, text = ask(runs.root_dir, "status")
    assert (code, "1 running, 1 waiting" in text) == (0, True)
    first.process.kill()
    assert "MAY STILL BE MOVING" in runs.start(first.process.args).finish(2).output
    assert first.log.events().count("open") == 1 and not any(map(is_running, first.log.pids()))
    third = runs.start(first.process.args)
    third.wait_for(lambda: first.log.events().count("open") == 2, "the resume")
    ask(runs.root_dir, "stop")
    third.finish(1)


def test_a_wrong_conf_that_shows_after_the_plant_has_moved_is_no_refusal(runs):
    (runs.folder / "late.py").write_text(
        "import alf_async as alf\n"
        "@alf.configurable\n"
        "class Late(alf.Observer):\n"
        "    def on_rows(self, rows):\n"
        "        raise alf.ConfError('this does not fit')\n"
    )
    run = runs.train("import late", "TrainerConfig.observers = [@Late]", async_unroll=False).finish(1)
    assert "reset" in run.log.events() and "this does not fit" in run.output
