import os
import signal
import time

import numpy as np
import pytest
from folders import ROOT

from examples.device_env import DeviceEnv, SerialLine
from examples.device_plant import WATCHDOG_SECONDS, Plant

FULL = np.ones(1, np.float32)


@pytest.fixture
def env():
    made = DeviceEnv()
    yield made
    made.close()
    assert made.stand_in.poll() is not None


@pytest.fixture
def wire():
    """The device's end of a terminal, and the terminal's path."""
    device, port = os.openpty()
    yield device, os.ttyname(port)
    os.close(device)
    os.close(port)


def test_the_watchdog_cuts_the_motor_until_the_plant_is_homed():
    plant = Plant(0.0)
    for command in range(5):
        plant.answer("1 torque 1")
        plant.advance((command + 1) * 0.9 * WATCHDOG_SECONDS)
    assert (plant.torque, plant.tripped) == (1, False)
    plant.advance(plant.time + WATCHDOG_SECONDS)
    plant.answer("2 torque 1")
    assert (plant.torque, plant.tripped) == (0, True)
    plant.answer("3 home 0")
    plant.answer("4 torque 1")
    assert (plant.torque, plant.tripped) == (1, False)


@pytest.mark.parametrize("line", ["7 torque 2", "7 torque nan", "7 torque x", "7 home inf", "7 fly", "7"])
def test_the_plant_refuses_bad_commands(line):
    plant = Plant(0.0)
    assert plant.answer(line).startswith("7 error")
    assert plant.torque == 0


def test_it_is_a_gymnasium_env(env):
    observation, _ = env.reset(seed=0)
    assert observation in env.observation_space
    observation, reward, terminated, *_ = env.step(FULL)
    assert observation in env.observation_space and reward < 0 and not terminated


@pytest.mark.parametrize("stopped", [False, True])
def test_silence_trips_the_watchdog_unless_the_env_was_stopped(env, stopped):
    env.safe_stop()
    env.reset(seed=0)
    env.act_now(FULL)
    if stopped:
        env.safe_stop()
    time.sleep(1.1 * WATCHDOG_SECONDS)
    assert env.step(FULL)[3:] == (not stopped, {"tripped": not stopped})


def test_a_plant_that_dies_is_an_error(env):
    env.stand_in.send_signal(signal.SIGKILL)
    env.stand_in.wait()
    with pytest.raises(OSError):
        env.step(FULL)


def test_a_silent_device_times_out_and_its_late_reply_is_skipped(wire):
    device, port = wire
    line = SerialLine(port, timeout=0.2)
    with pytest.raises(TimeoutError, match="did not answer 'read'"):
        line.ask("read")
    os.write(device, b"1 ok late\n\xff\n\n2 ok fresh\n3 error too hot\n")
    assert line.ask("read") == ["fresh"]
    with pytest.raises(OSError, match="refused 'torque 1': error too hot"):
        line.ask("torque 1")
    line.close()


def test_the_conf_trains_through_the_terminal(runs):
    settings = {"num_env_steps": 40, "initial_collect_steps": 10, "mini_batch_size": 4}
    run = runs.command(
        f"--conf={ROOT / 'examples/device_env.gin'}",
        f"--root_dir={runs.root_dir}",
        *(f"--conf_param=TrainerConfig.{name}={value}" for name, value in settings.items()),
    )
    summary = run.finish().summary
    assert (summary["env_steps"], summary["dropped_steps"]) == (40, 0) and summary["updates"] > 0
