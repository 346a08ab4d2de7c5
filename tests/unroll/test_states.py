"""The tick's state machine, driven by hand, and judged by what the motor got and what the queue holds."""

import contextlib

import numpy as np
import pytest
from fake_policies import Constant
from fakes import FakeClock, Plant
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from hypothesis import given, settings
from hypothesis import strategies as st
from internal.unroll import (
    Heartbeat,
    State,
    Status,
    UnrollOptions,
    UnrollSpec,
    Watchdog,
    WeightsPacker,
    new_records,
)
from unrollers import LateRunner, SyncUnroller

from alf_async import StepType, UnrollerError
from alf_async.unroll.build import build_tick


class Motor(Plant):
    def __init__(self, calls, episode=2):
        self.calls = calls
        super().__init__(episode=episode)

    def _note(self, event, value=0):
        self.calls.append(event)


class EarlyMotor(Motor):
    def act_now(self, action):
        self.calls.append("act_now")


@pytest.fixture(autouse=True, scope="module")
def no_real_waits():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("alf_async.unroll.tick.wait_readable", lambda *_: None)
        yield


class Bench:
    """A tick, and the trainer's end of it."""

    def __init__(self, env_factory, **options):
        self.status, self.heartbeat, self.errors, self.rows = Status(), Heartbeat(), [], []
        self.watchdog = Watchdog(self.heartbeat, self.errors.append, lambda: None)
        spec = UnrollSpec(env_factory, Constant, None, UnrollOptions(**options), [LateRunner])
        self.tick, self.ends = build_tick(
            spec, self.status, new_records(1), self.watchdog, lambda: self.heartbeat.stop, FakeClock()
        )

    def send_weights(self):
        version = self.status.posted_version + 1
        self.ends.mailbox.post(
            version, lambda slot: WeightsPacker(self.ends.weights).pack(Constant(version), slot)
        )
        self.status.posted_version = version

    def gather(self):
        self.rows += list(self.ends.ring.take(1000).view(self.ends.layout.dtype))

    def advance(self, times):
        states = []
        for _ in range(times):
            self.tick.advance()
            states += [self.tick.state.name] * (states[-1:] != [self.tick.state.name])
        return states

    def close(self):
        self.watchdog.shut_down()
        self.gather()
        assert not self.errors


def test_the_states_follow_the_diagram():
    with contextlib.closing(Bench(lambda: EarlyMotor([], episode=1), max_env_steps=2)) as bench:
        assert bench.advance(2) == ["IDLE"]
        bench.send_weights()
        episode = ["RESETTING", "ASKING", "AWAITING", "COMMANDING", "QUEUEING", "STEPPING", "ENDING"]
        assert bench.advance(30) == [*episode, *episode, "FINISHED"]


PLANTS = {
    "one": (lambda calls: Motor(calls), 1),
    "early": (lambda calls: EarlyMotor(calls), 1),
    "two": (lambda calls: Motor(calls, episode=2 + calls.count("open")), 2),
    **{
        mode.name: (
            lambda calls, mode=mode: SyncVectorEnv(
                [lambda: Motor(calls, 2), lambda: Motor(calls, 3)], autoreset_mode=mode
            ),
            1,
        )
        for mode in AutoresetMode
    },
}


@settings(max_examples=150)
@given(
    st.sampled_from(list(PLANTS)),
    st.lists(st.tuples(st.sampled_from(["pause", "weights", "gather"]), st.integers(0, 25)), max_size=5),
)
def test_a_pause_or_stop_in_any_state_is_the_motors_next_call_and_loses_no_step(kind, events):
    calls, (make, num_envs) = [], PLANTS[kind]
    bench = Bench(
        lambda: make(calls), num_envs=num_envs, queue_size=4, step_interval=0.02, on_full_queue="wait"
    )
    bench.send_weights()
    envs = bench.ends.num_envs
    with contextlib.closing(bench):
        for event, advances in events:
            bench.advance(advances)
            before, was_at_rest = len(calls), bench.tick.state in (State.IDLE, State.PAUSED)
            if event == "pause":
                bench.status.pause_wanted = True
                bench.tick.obey()
                assert bench.status.paused
                assert calls[before:] == ([] if was_at_rest else ["safe_stop"] * envs)
                bench.status.pause_wanted = False
            else:
                (bench.send_weights if event == "weights" else bench.gather)()
        before = len(calls)
        bench.heartbeat.ask_to_stop()
        assert bench.advance(2) == ["FINISHED"]
    assert calls[before:] == ["safe_stop"] * envs + ["close"] * envs

    rows = np.array(bench.rows, bench.ends.layout.dtype)
    assert (rows["step_type"] != StepType.FIRST).sum() == calls.count("step") == bench.status.env_steps
    for source in range(envs):
        sequence = rows["sequence"][rows["source"] == source].tolist()
        assert sequence == list(range(len(sequence)))
    answered = rows[rows["action"][:, 0] != 0]
    assert (answered["action"][:, 0] == answered["policy_version"]).all()


def test_a_real_time_plant_is_stopped_when_a_full_queue_outlasts_the_step_timeout(caplog):
    calls = []
    options = {"step_interval": 0.1, "queue_size": 2, "on_full_queue": "wait", "step_timeout": 1}
    with contextlib.closing(Bench(lambda: Motor(calls, episode=9), **options)) as bench:
        bench.send_weights()
        while calls.count("step") < 2:
            bench.advance(1)
        bench.tick.clock.time += 0.9
        assert bench.advance(6)[-1] == "QUEUEING"
        bench.tick.clock.time += 0.1
        assert bench.advance(3) == ["PAUSED", "IDLE"]
        bench.gather()
        bench.advance(2)
        assert (calls[-3:], len(bench.rows)) == (["step", "safe_stop", "reset"], 3)
    assert "Because of a full queue" in caplog.text


def test_weights_that_come_while_an_answer_is_awaited_wait_for_it():
    with contextlib.closing(Bench(Plant)) as bench:
        bench.send_weights()
        assert bench.advance(3)[-1] == "AWAITING"
        bench.send_weights()
        bench.advance(10)
    assert [row["action"][0] for row in bench.rows[:2]] == [1, 2]


def test_a_runner_that_never_answers_runs_into_the_step_timeout(log):
    clock = FakeClock()

    class Silent(LateRunner):
        def start(self, seed):
            super().start(seed)
            self.has_started = seed is not None

        def poll(self, seconds):
            return clock.sleep(seconds) if self.has_started else super().poll(seconds)

    with SyncUnroller(lambda: Plant(log.path), Constant, clock=clock, runners=[Silent]) as unroller:
        unroller.update_parameter(Constant())
        with pytest.raises(UnrollerError, match="has not answered for over 10 s"):
            unroller.gather_transitions(1), unroller.gather_transitions(1)
    assert log.events() == ["open", "reset", "safe_stop", "close"]


@pytest.mark.parametrize(
    "wrap", [lambda make: make(), lambda make: SyncVectorEnv([make])], ids=["one", "vector"]
)
def test_no_reset_follows_the_last_of_a_set_number_of_episodes(wrap, log):
    with SyncUnroller(lambda: wrap(lambda: Plant(log.path, episode=2)), Constant, max_episodes=2) as unroller:
        unroller.update_parameter(Constant())
        assert unroller.gather_transitions(100).truncated.tolist() == [False, True] * 2
    assert log.events() == ["open", *["reset", "step", "step"] * 2, "safe_stop", "close"]
