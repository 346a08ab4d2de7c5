"""Wrapper stacks, batches, hooks and endings, crossed at random and judged by the motors' own logs."""

import os
import random
import signal
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pytest
from fake_policies import Constant
from fakes import FakeClock
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers.vector import RecordEpisodeStatistics
from motors import (
    LIMIT,
    LIMITS,
    OTHERS,
    BrakedEarlyMotor,
    BrakedMotor,
    EarlyMotor,
    Gripper,
    Motor,
    commands,
    motor_logs,
)
from unrollers import SyncUnroller

from alf_async import AsyncUnroller, UnrollerError

ENDINGS = ["steps", "stop", "pause", "resume", "raise", "nan", "reset", "act_now", "policy", "brake"]
DEATHS = ["segfault", "exit0", "kill"]


class Case(NamedTuple):
    motor: type
    strict: bool
    wrappers: list
    batch: str
    safe_action: float | None
    ending: str
    at: int  # steps; episodes have 4 and 5

    @classmethod
    def drawn(cls, seed, batches, endings):
        chance = random.Random(seed)
        motor = chance.choice([Motor, BrakedMotor, EarlyMotor, BrakedEarlyMotor])
        wrappers = [
            chance.choice(LIMITS),
            *chance.sample(OTHERS + [Gripper] * bool(motor.safe_stop), seed % 4),
        ]
        chance.shuffle(wrappers)
        strict, safe_action = chance.random() < 0.3, chance.choice([0.0, 0.0, None])
        batch, ending = batches[seed % len(batches)], endings[seed // len(batches) % len(endings)]
        return cls(motor, strict, wrappers, batch, safe_action, ending, chance.randint(1, 10))

    def one_env(self, folder):
        at = self.at
        faults = {name: f"{name}@{at}" for name in ("raise", "nan", "segfault", "exit0")}
        faults |= {"reset": "raise@reset", "act_now": "raise@act_now", "brake": "raise@safe_stop"}
        # One that fails in its first reset and takes no step without one can be sent nothing.
        env = self.motor(folder, faults.get(self.ending, ""), strict=self.strict and self.ending != "reset")
        for wrapper in self.wrappers:
            env = wrapper(env)
        return env

    def env(self, folder):
        if self.batch not in AutoresetMode.__members__:
            return self.one_env(folder)
        vector = SyncVectorEnv([partial(self.one_env, folder)] * 2, autoreset_mode=AutoresetMode[self.batch])
        return RecordEpisodeStatistics(vector) if self.batch == "NEXT_STEP" else vector

    def act(self, module, observation):
        if self.ending == "policy" and observation[0, 0] >= self.at:
            raise ZeroDivisionError
        return module(observation)

    def run(self, kind, folder, **options):
        """Returns the outcome and the error's text."""
        options |= {"num_envs": 2 if self.batch in ("two", "workers") else 1, "safe_action": self.safe_action}
        options |= {"env_processes": self.batch == "workers", "step_interval": 0.01}
        options["max_env_steps"] = self.at if self.ending in ("steps", "brake") else 40
        unroller = kind(partial(self.env, str(folder)), Constant, self.act, **options)
        try:
            with unroller:
                unroller.update_parameter(Constant(0.9))
                unroller.gather_transitions(self.at)
                if self.ending in ("pause", "resume"):
                    unroller.pause()
                    self.assert_at_rest(folder)
                if self.ending == "resume":
                    unroller.resume()
                    unroller.gather_transitions(self.at)
                if self.ending == "kill":
                    os.kill(min(motor_logs(folder)[0].pids()), signal.SIGKILL)
                while self.ending not in ("stop", "pause", "resume") and not unroller.finished:
                    unroller.gather_transitions(1)
        except UnrollerError as error:
            return unroller.outcomes()[0].name, str(error)
        return unroller.outcomes()[0].name, ""

    def assert_at_rest(self, folder, first=0):
        for log in motor_logs(folder)[first:]:
            calls = [event for event in log.events() if event in ("command", "safe_stop", "reset")]
            assert not self.motor.safe_stop or calls[-1] == "safe_stop", self
            if self.safe_action is not None and "reset" in calls:
                assert commands(log)[-1] == 0, self

    def assert_limits_held(self, folder):
        for log in motor_logs(folder):
            assert max(map(abs, commands(log)), default=0) <= LIMIT + 1e-6, self
            assert any(commands(log)) or log.events().count("step") < 3, self


@pytest.mark.parametrize("first", range(0, 600, 100))
def test_no_command_breaks_a_limit_the_last_is_safe_and_the_outcome_is_true(tmp_path, first):
    for seed in range(first, first + 100):
        case = Case.drawn(seed, ["one", "two", *AutoresetMode.__members__], ENDINGS)
        (folder := tmp_path / str(seed)).mkdir()
        outcome, error = case.run(SyncUnroller, folder, clock=FakeClock())
        case.assert_limits_held(folder)

        cannot_send = (
            case.ending == "act_now" and hasattr(case.motor, "act_now") and case.safe_action is not None
        )
        fails_to_stop = cannot_send or (case.ending == "brake" and case.motor.safe_stop)
        case.assert_at_rest(folder, first=int(cannot_send))
        has_a_way = case.motor.safe_stop or case.safe_action is not None
        assert outcome == (
            "STOP_FAILED" if fails_to_stop else "STOPPED" if has_a_way else "NO_WAY_TO_STOP"
        ), case
        assert ("MAY STILL BE MOVING" in error) == bool(fails_to_stop), case
        assert ("may not be at rest" in error) == (bool(error) and not has_a_way), case
        assert all(log.events()[-1] == "close" for log in motor_logs(folder)), case


@pytest.mark.system
@pytest.mark.parametrize("seed", range(10))
def test_the_same_in_real_processes_that_also_die(tmp_path, seed):
    case = Case.drawn(seed, ["workers", "SAME_STEP"], [*DEATHS, "resume", "raise"])
    is_guarded, marker = seed % 3 > 0, tmp_path / "emergency"
    outcome, error = case.run(
        AsyncUnroller, tmp_path, emergency_stop=partial(Path.touch, marker) if is_guarded else None
    )
    case.assert_limits_held(tmp_path)

    has_a_way, has_died = case.motor.safe_stop or case.safe_action is not None, case.ending in DEATHS
    if case.batch == "workers" or not has_died:
        case.assert_at_rest(tmp_path, first=int(has_died))
    assert marker.exists() == (is_guarded and (has_died or (bool(error) and not has_a_way))), case
    if marker.exists():
        assert (outcome, "was stopped by emergency_stop" in error) == ("EMERGENCY_STOPPED", True), case
    else:
        assert outcome == ("NOT_STOPPED" if has_died else "STOPPED" if has_a_way else "NO_WAY_TO_STOP"), case
        assert ("MAY STILL BE MOVING" in error) == has_died, case
