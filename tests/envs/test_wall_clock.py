import gymnasium as gym
import numpy as np
import pytest
from envs.tape import DT, Tape
from fakes import FakeClock
from hypothesis import given
from hypothesis import strategies as st

from alf_async import ConfError
from alf_async.envs.delay import ActionDelay
from alf_async.envs.wall_clock import WallClock


class Bench:
    def __init__(self, length=None, **options):
        self.clock, self.tape = FakeClock(), Tape(length)
        self.env = WallClock(self.tape, clock=self.clock, **options)
        self.env.reset()
        self._origin = self.clock.time

    def at(self, steps):
        self.clock.time = self._origin + steps * DT
        return self.env

    def counts(self, times):
        return [self.at(time).step(0)[4]["simulator_steps"] for time in times]


def jitter(count):
    return np.random.default_rng(0).uniform(-1e-3, 1e-3, count)


@pytest.mark.parametrize("ratio", [1, 2, 5])
def test_a_steady_caller_gets_a_steady_count_at_every_phase(ratio):
    for phase in np.linspace(0, 1, 101):
        counts = Bench().counts(phase + ratio * np.arange(1, 41) + jitter(40))
        assert counts[1:] == [ratio] * 39, phase


def test_a_caller_at_twice_the_rate_sees_every_other_reading_change():
    assert Bench().counts(np.arange(1, 41) / 2 + jitter(40)) == [0, 1] * 20


@given(st.lists(st.tuples(st.floats(0, 4), st.floats(0, 4)), max_size=40))
def test_the_simulator_keeps_to_the_clock_and_no_reward_is_lost(waits):
    bench, time, paid = Bench(), 0.0, 0.0
    for thinking, waiting in waits:
        bench.at(time + thinking).act_now(1)
        time += thinking + waiting
        steps, reward, *_ = bench.at(time).step(1)
        paid += reward
        assert paid == steps == pytest.approx(time, abs=0.78)


def test_a_command_holds_from_when_it_is_given():
    bench = Bench()
    bench.at(0.1).act_now(1)  # in time for the step that has just begun
    assert bench.at(1).step(1)[:2] == (1, 1.0)
    bench.at(1.7).act_now(2)  # too late for it
    assert bench.at(5).step(3)[:2] == (5, 4.0)
    bench.at(6).step(4)
    assert bench.tape.actions == [1, 1, 2, 2, 2, 3]


def test_the_rest_action_holds_after_a_reset_and_after_a_safe_stop():
    bench = Bench(rest_action=7)
    bench.at(1).act_now(1)
    bench.at(3).safe_stop()
    bench.at(5).step(2)
    assert (bench.tape.actions, bench.tape.stops) == ([7, 1, 1, 7, 7], 1)
    bench.at(900).reset()
    assert bench.at(901).step(2)[:2] == (1, 1.0)
    assert bench.tape.actions == [7]


def test_an_episode_that_ends_between_calls_is_reported_by_the_next_step():
    bench = Bench(length=3)
    bench.at(1e9).act_now(1)
    assert bench.at(2e9).step(1)[:4] == (3, 3.0, True, False)
    assert bench.at(3e9).step(1)[:4] == (3, 0.0, True, False)


def test_a_simulator_that_cannot_catch_up_ends_the_episode_and_warns_once(caplog):
    bench = Bench()
    bench.tape.on_step = lambda: bench.clock.sleep(2 * DT)
    for _ in range(2):
        bench.env.reset()
        bench.clock.sleep(DT)
        assert any(bench.env.step(0)[3] for _ in range(10))
    assert caplog.text.count("raise WallClock.dt") == 1


def test_what_a_step_between_readings_said_is_reported_once():
    class SaysOnce(gym.Wrapper):
        infos = iter([{"intervene_action": 1}, {}])

        def step(self, action):
            return *self.env.step(action)[:4], next(self.infos)

    clock = FakeClock()
    env = WallClock(SaysOnce(Tape()), dt=DT, clock=clock)
    env.reset()
    clock.time += 2 * DT
    assert env.step(0)[4] == {"intervene_action": 1, "simulator_steps": 2}
    assert env.step(0)[4] == {"simulator_steps": 0}


def test_a_takeover_between_readings_is_not_hidden_by_the_steps_after_it():
    taken, free = ({"is_intervention": each, "teleop_action": int(each)} for each in (True, False))

    class Gamepad(gym.Wrapper):
        infos = iter([taken, free, taken])

        def step(self, action):
            return *self.env.step(action)[:4], next(self.infos)

    clock = FakeClock()
    env = WallClock(Gamepad(Tape()), dt=DT, clock=clock)
    env.reset()
    for steps in (2, 1, 0):  # the person is still in control at the last reading
        clock.time += steps * DT
        assert env.step(0)[4] == {**taken, "simulator_steps": steps}


def test_before_a_reset_nothing_moves():
    tape = Tape()
    env = WallClock(tape)
    env.safe_stop()
    assert tape.stops == 1
    with pytest.raises(gym.error.ResetNeeded):
        env.step(0)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: WallClock(gym.make("CartPole-v1")), "Set WallClock.dt"),
        (lambda: WallClock(Tape(), dt=0), "WallClock.dt must be"),
        (lambda: WallClock(Tape(), rest_action=100), "WallClock.rest_action is outside"),
        (lambda: ActionDelay(Tape(), -1), "ActionDelay.steps must be"),
    ],
)
def test_bad_settings_are_named(make, message):
    with pytest.raises(ConfError, match=message):
        make()


@pytest.mark.parametrize(("steps", "expected"), [(0, [1, 2, 3, 4]), (3, [0, 0, 0, 1])])
def test_delayed_actions_arrive_late_and_never_in_the_next_episode(steps, expected):
    env = ActionDelay(tape := Tape(), steps)
    for _ in range(2):
        env.reset()
        for action in [1, 2, 3, 4]:
            env.step(action)
        assert tape.actions == expected
