"""A stop arrives whole and first. test_generated_stops.py has the common cases."""

import logging
import signal
import time
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from fake_policies import Constant
from fakes import FakeClock, misbehave, wait_until
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from motors import (
    Adapter,
    BrakedEarlyMotor,
    BrakedMotor,
    EarlyMotor,
    Motor,
    Refuses,
    Smooths,
    commands,
    motor_logs,
)
from unrollers import SyncUnroller

from alf_async import AsyncUnroller, StepType, UnrollerError
from alf_async.envs.delay import ActionDelay


def run(make, steps, **options):
    with SyncUnroller(make, Constant, max_env_steps=steps, **options) as unroller:
        unroller.update_parameter(Constant(0.8))
        unroller.gather_transitions(100)
    return unroller.outcomes()[0].name


def test_the_safe_action_is_converted_but_not_diluted_and_is_one_command(tmp_path):
    run(lambda: Smooths(gym.wrappers.RescaleAction(Motor(tmp_path), 0, 1)), 2, safe_action=0.25)
    assert commands(*motor_logs(tmp_path))[2:] == [-0.5]


def test_a_monitor_neither_refuses_the_safe_action_nor_counts_it(tmp_path):
    env = pytest.importorskip("stable_baselines3.common.monitor").Monitor(Motor(tmp_path))
    run(lambda: env, 4, safe_action=0.5)
    [log] = motor_logs(tmp_path)
    assert (commands(log)[-1], log.events().count("reset"), env.total_steps) == (0.5, 1, 4)


class Throttles(gym.ActionWrapper):
    """Takes a new action at most 20 times a second."""

    held, taken_at = None, 0.0

    def action(self, action):
        if time.monotonic() > self.taken_at + 0.05:
            self.held, self.taken_at = action.copy(), time.monotonic()
        return self.held.copy()


class SkipsSteps(gym.Wrapper):
    count = 0

    def step(self, action):
        self.count += 1
        if self.count % 4 == 1:
            self.result = self.env.step(action)
        return self.result


class WaitsForTheSensor(gym.Wrapper):
    seen = 0

    def step(self, action):
        while (result := self.env.step(action.copy()))[0][0] == self.seen:
            pass
        self.seen = result[0][0]
        return result


class SmoothingAdapter(Adapter):
    held = np.zeros(1, np.float32)

    def step(self, action):
        self.held = 0.7 * self.held + 0.3 * action
        return self._inner.step(self.held.copy())


class RefusesAndLimits(Refuses):
    def step(self, action):
        return super().step(np.clip(action, 0.3, 1))


@pytest.mark.parametrize(
    ("wrapper", "expected"),
    [
        *(
            (each, 0)
            for each in (Throttles, SkipsSteps, WaitsForTheSensor, SmoothingAdapter, gym.wrappers.Autoreset)
        ),
        (lambda env: ActionDelay(env, 100, rest_action=0.5), 0),
        (RefusesAndLimits, 0.3),
    ],
)
def test_the_safe_action_gets_past_a_wrapper_at_an_episodes_end_without_a_reset(tmp_path, wrapper, expected):
    assert run(lambda: wrapper(Motor(tmp_path)), 4, safe_action=0) == "STOPPED"
    [log] = motor_logs(tmp_path)
    assert (commands(log)[-1], log.events().count("reset")) == (pytest.approx(expected), 1)


@pytest.mark.parametrize("motor", [BrakedMotor, BrakedEarlyMotor])
def test_an_env_that_a_wrapper_makes_anew_gets_the_commands_and_the_stop(tmp_path, motor):
    class Reconnects(gym.Wrapper):
        def reset(self, **options):
            self.env = motor(tmp_path, episode=2)
            return self.env.reset(**options)

    run(lambda: Reconnects(motor(tmp_path)), 4, safe_action=0)
    *_, last = motor_logs(tmp_path)
    assert (commands(last)[:2], last.events()[-2:]) == (pytest.approx([0.8, 0]), ["safe_stop", "close"])


def test_one_arm_with_a_stop_is_not_enough(tmp_path):
    def make():
        env = Adapter(BrakedMotor(tmp_path))
        env.other_arm = Motor(tmp_path)
        return env

    assert run(make, 2) == "NO_WAY_TO_STOP"
    assert "safe_stop" in motor_logs(tmp_path)[0].events()


def test_a_hook_that_hangs_at_a_pause_holds_up_the_devices_only_once(tmp_path):
    class Stuck(gym.Wrapper):
        def safe_stop(self):
            self.env._note("outer")
            misbehave("hang")

    with pytest.raises(UnrollerError, match=r"Stuck in env\.safe_stop"):  # noqa: SIM117
        with SyncUnroller(lambda: Stuck(BrakedMotor(tmp_path)), Constant, stop_timeout=0.1) as unroller:
            unroller.update_parameter(Constant())
            unroller.gather_transitions(1)
            unroller.pause()
    assert motor_logs(tmp_path)[0].events()[-5:] == ["outer", "safe_stop", "outer", "safe_stop", "close"]


def test_a_wrapper_that_adds_actions_up_is_not_driven_to_its_limit(tmp_path, caplog):
    class Relative(gym.Wrapper):
        position = np.zeros(1, np.float32)

        def step(self, action):
            self.position = np.clip(self.position + 0.1 * action, -1, 1)
            return self.env.step(self.position.copy())

    assert run(lambda: Relative(Motor(tmp_path)), 2, safe_action=-0.5) == "STOP_IN_DOUBT"
    assert commands(*motor_logs(tmp_path)) == pytest.approx([0.08, 0.16, 0.11])
    assert "Relative does not settle" in caplog.text
    assert run(lambda: Relative(Motor(tmp_path)), 2, safe_action=0) == "STOP_IN_DOUBT"


@pytest.mark.parametrize("mode", list(AutoresetMode))
def test_the_safe_action_reaches_an_async_vector_env_at_an_episodes_end(tmp_path, mode):
    make = partial(Motor, tmp_path, episode=3)  # gymnasium opens one more, first
    run(lambda: AsyncVectorEnv([make], context="fork", autoreset_mode=mode), 4, safe_action=0)
    assert commands(motor_logs(tmp_path)[1])[-2:] == pytest.approx([0.8, 0])


def test_the_hooks_come_before_a_safe_action_and_a_dead_device_comes_last(tmp_path):
    with pytest.raises(UnrollerError, match="MAY STILL BE MOVING"):
        make = partial(BrakedMotor, tmp_path, "raise@2 hang@3")
        run(make, 9, num_envs=2, safe_action=0, stop_timeout=0.25)
    dead, healthy = motor_logs(tmp_path)
    assert dead.events()[-6:] == ["fault", "safe_stop", "step", "fault", "safe_stop", "close"]
    assert healthy.times("command")[-1] < dead.times("safe_stop")[0]


def test_a_vector_env_that_had_just_reset_itself_is_reset_after_a_pause(tmp_path):
    env = SyncVectorEnv([lambda: BrakedMotor(tmp_path, episode=1)], autoreset_mode=AutoresetMode.SAME_STEP)

    class PausesInStep(gym.vector.VectorWrapper):
        def step(self, actions):
            unroller.ask_to_pause(True)
            return self.env.step(actions)

    with SyncUnroller(lambda: PausesInStep(env), Constant) as unroller:
        unroller.update_parameter(Constant())
        unroller.gather_transitions(1, timeout=5)
        unroller.pause(), unroller.resume()
        unroller.gather_transitions(1, timeout=5)
    [log] = motor_logs(tmp_path)
    assert log.events()[log.events().index("safe_stop") + 1] == "reset"


def slow_policy(log, how):
    def act(module, observation):
        if observation[0, 0] == 2 and not log.entries("thinking"):
            with open(log.path, "a") as file:
                file.write(f"thinking 0 {time.monotonic()} 0\n")
            if how == "deaf":
                signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGRTMAX])
            time.sleep(4)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGRTMAX])
        return module(observation)

    return act


@pytest.mark.system
@pytest.mark.parametrize("how", ["python", "deaf"])
@pytest.mark.parametrize("request_", ["pause", "stop"])
def test_no_request_waits_for_a_slow_policy_or_is_followed_by_its_answer(tmp_path, log, how, request_):
    make = partial(EarlyMotor, str(tmp_path))
    with AsyncUnroller(make, Constant, slow_policy(log, how), step_interval=0.01, safe_action=0) as unroller:
        unroller.update_parameter(Constant(0.5))
        wait_until(log.events, "the slow step")
        getattr(unroller, request_)()
        [motor] = motor_logs(tmp_path)
        assert commands(motor) == [0.5, 0.5, 0]
        assert motor.times("command")[-1] - log.times("thinking")[0] < 3
        assert len(unroller.gather_transitions().reward) == 2
        if request_ == "pause":
            unroller.resume()
            assert unroller.gather_unroll_results(2).rows["step_type"].tolist() == [
                StepType.FIRST,
                StepType.MID,
            ]


class SlowSecondReset(BrakedMotor):
    resets = 0

    def reset(self, **options):
        self.resets += 1
        if self.resets == 2 and self._episode == 4:
            self._note("waiting")
            misbehave("slow")
        return super().reset(**options)


@pytest.mark.system
@pytest.mark.parametrize("batch", ["plain", "workers", "vector"])
def test_a_pause_does_not_wait_for_a_reset(tmp_path, batch):
    make, env_processes = partial(SlowSecondReset, str(tmp_path)), batch == "workers"
    make = partial(SyncVectorEnv, [make] * 2) if batch == "vector" else make
    with AsyncUnroller(
        make, Constant, step_interval=0.01, num_envs=2, env_processes=env_processes
    ) as unroller:
        unroller.update_parameter(Constant())
        slow = motor_logs(tmp_path)[0]
        wait_until(lambda: slow.entries("waiting"), "the reset")
        unroller.pause()
        assert all(log.times("safe_stop")[0] - slow.times("waiting")[0] < 4 for log in motor_logs(tmp_path))
        unroller.gather_transitions()
        unroller.resume()
        assert len(unroller.gather_transitions(20).reward) == 20


@pytest.mark.system
def test_no_env_is_left_on_its_last_command_through_anothers_reset(tmp_path, caplog):
    with SyncUnroller(
        partial(SlowSecondReset, tmp_path), Constant, step_interval=0.01, num_envs=2, step_timeout=0.5
    ) as unroller:
        unroller.update_parameter(Constant())
        assert len(unroller.gather_transitions(20).reward) == 20
    slow, other = motor_logs(tmp_path)
    assert other.times("safe_stop")[0] - slow.times("waiting")[0] < 4
    assert "Because of another env's reset" in caplog.text


@pytest.mark.parametrize(
    ("motor", "options", "level", "words"),
    [
        (Motor, {}, logging.WARNING, "Found no way to stop the plant"),
        (BrakedMotor, {"safe_action": 0}, logging.INFO, "by its safe_stop() and the safe_action"),
        (
            lambda folder: SyncVectorEnv([partial(BrakedMotor, folder), partial(Motor, folder)]),
            {},
            logging.WARNING,
            "no way",
        ),
    ],
)
def test_a_paced_run_says_how_it_will_stop(tmp_path, caplog, motor, options, level, words):
    caplog.set_level(logging.INFO)
    SyncUnroller(partial(motor, tmp_path), Constant, clock=FakeClock(), step_interval=0.1, **options).close()
    assert [(record.levelno, words in record.message) for record in caplog.records] == [(level, True)]
