"""Which action a slow policy's chunks put on which step, seen from the motor and on a fake clock."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest
from fakes import FakeClock, Plant
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from hypothesis import given
from hypothesis import strategies as st
from internal.core import Layout
from internal.unroll import (
    ActionPlan,
    Answer,
    ChunkRunner,
    HostedPolicy,
    Mailbox,
    UnrollOptions,
    WeightsLayout,
    batch_closes_at,
)
from unrollers import hosted_unroller

from alf_async import ConfError, StepType, UnrollerError

INTERVAL, SAFE, PERSON = 0.01, -7, 555


class FakeRemote:
    """Each answer takes the next of `delays`, in intervals. Entry i is 1000 * the step asked at + i."""

    def __init__(self, delays, clock, length, time_step, versions):
        self.delays, self.clock, self.length, self.time_step = delays, clock, length, time_step
        self.is_busy, self.questions = False, []
        self.seat = SimpleNamespace(answer=Answer([], []))
        self.start = self.use_weights = self.reset_state = lambda _: None

    def submit(self):
        step = self.time_step
        told = step.env_info.get("committed")
        self.questions.append((step.step_type.copy(), told and [leaf[0].copy() for leaf in told]))
        self.chunk = 1000 * step.observation[:, :1, None] + np.arange(self.length)[:, None]
        self.is_busy, self.ready_at = True, self.clock.now() + (next(self.delays) - 0.2) * INTERVAL

    def poll(self, seconds):
        if self.is_busy and self.ready_at <= self.clock.now() + seconds:
            self.clock.time, self.is_busy = max(self.clock.time, self.ready_at), False
            self.answered_at = self.ready_at
            return Answer([self.chunk], [])
        self.clock.time += seconds
        return None


class Motor(Plant):
    def __init__(self, sent, episode=10**6, takeover=()):
        super().__init__(episode=episode)
        self.sent, self.takeover = sent, takeover

    def step(self, action):
        self.sent.append(int(action[0]))
        *result, info = super().step(action)
        return *result, {"intervene_action": [PERSON]} if self._steps in self.takeover else info


class Bench:
    def __init__(self, delays, env=None, step_interval=INTERVAL, kind=Motor, **options):
        self.sent, self.delays = [], itertools.cycle(delays)
        self.unroller = hosted_unroller(
            lambda: kind(self.sent, **env or {}),
            self._host,
            FakeClock(),
            step_interval=step_interval,
            inference="background",
            **options,
        )

    def _host(self, spec, status, clock):
        def remote(*arguments):
            self.remote = FakeRemote(self.delays, clock, spec.options.chunk_length or 1, *arguments)
            return self.remote

        def connect(layout, staging, deadline, seed):
            runner = ChunkRunner(remote, layout, staging, spec.options, status, clock, deadline)
            mailbox = Mailbox(0)
            return HostedPolicy(runner, None, tuple, mailbox, mailbox, WeightsLayout((), 0))

        return SimpleNamespace(build=lambda bare, size: bare, connect=connect, shutdown_steps=list)

    def run(self, steps):
        with self.unroller as unroller:
            unroller.update_parameter({})
            parts = []
            while len(self.sent) < steps:
                parts.append(unroller.gather_unroll_results(1).rows)
            self.rows, self.stats = np.concatenate(parts), unroller.stats()
        return self.sent[:steps]


def meant_for(action):
    return action // 1000 + action % 1000


@given(
    st.lists(st.integers(1, 10), min_size=1, max_size=8),
    st.integers(1, 40),
    st.integers(1, 22),
    st.booleans(),
)
def test_each_action_is_sent_at_the_step_that_it_was_planned_for(delays, episode, stride, is_paced):
    options = {"chunk_length": 22, "chunk_stride": stride, "step_interval": INTERVAL * is_paced}
    bench = Bench([10, *delays], {"episode": episode}, **options)
    sent = bench.run(60)
    assert [meant_for(action) for action in sent] == list(range(60))
    assert all(action // 1000 >= step - step % episode for step, action in enumerate(sent))  # of this episode
    assert bench.stats.missed_ticks == bench.stats.steps_without_action == 0


def test_rows_have_the_age_of_the_observation_behind_their_action():
    bench = Bench([3], chunk_length=10)
    sent = bench.run(20)
    ages = bench.rows["observation_age"][1:21] / INTERVAL
    # The first answer is waited for. After that, an action leaves one interval after the newest observation.
    expected = [action % 1000 + (1 if action >= 1000 else 2.8) for action in sent]
    assert np.allclose(ages, expected, atol=1e-3)


def test_a_single_action_is_held_until_the_next():
    bench = Bench([3])
    assert bench.run(11) == [0, 0, 0, 0, 1000, 1000, 1000, 4000, 4000, 4000, 7000]
    assert bench.stats.missed_ticks == bench.stats.steps_without_action == 0


def test_a_quick_answer_is_not_a_step_late_even_after_a_slow_one():
    lags = np.arange(12) - np.array(Bench([0.3, 0.3, 0.3, 2, *[0.3] * 20]).run(12)) // 1000
    assert lags[3] > 0 and not lags[:3].any() and not lags[7:].any()


class Blocks(Motor):
    """Each step takes the next of `periods`, on the unroller's clock."""

    def step(self, action):
        self.clock.time += next(self.periods)
        return super().step(action)


def blocking_bench(delays, periods, **options):
    bench = Bench(delays, kind=Blocks, **options)
    Blocks.clock, Blocks.periods = bench.remote.clock, itertools.cycle(periods)
    return bench


def test_a_slow_step_is_not_held_against_the_policy():
    assert blocking_bench([0.3], [0, 0, 3]).run(7)[-1] >= 5000


def test_on_an_envs_own_clock_of_unknown_period_the_next_chunk_is_asked_for_in_time():
    options = {"step_interval": 0, "has_own_clock": True, "chunk_length": 40, "chunk_stride": 35}
    bench = blocking_bench([10], [INTERVAL], **options)
    assert [meant_for(action) for action in bench.run(150)] == list(range(150))
    assert len(bench.remote.questions) < 12


def test_no_tick_waits_for_the_first_chunk_of_a_vector_env_that_has_reset_itself():
    vector = lambda sent, **env: SyncVectorEnv([lambda: Motor(sent, **env)])  # noqa: E731
    bench = Bench([3], {"episode": 8}, kind=vector, chunk_length=20, safe_action=SAFE)
    assert SAFE in bench.run(16)[8:] and bench.stats.missed_ticks == 0


@pytest.mark.parametrize(
    ("options", "instead"),
    [({}, 3), ({"safe_action": SAFE}, SAFE), ({"safe_action": SAFE, "on_no_action": "hold"}, 3)],
)
def test_actions_that_run_out_are_counted_and_replaced_as_set(options, instead, caplog):
    bench = Bench([1, 6, *[1] * 20], chunk_length=4, **options)
    # A plant that was held has got no further, so the late answer still has an entry for it.
    eighth, without = (SAFE, 4) if instead == SAFE else (1003, 3)
    assert bench.run(10) == [0, 1, 2, 3, instead, instead, instead, eighth, 7001, 8001]
    assert bench.stats.steps_without_action == without and bench.stats.missed_ticks == 0
    assert f"{without} without an action" in str(bench.stats)
    assert caplog.text.count("have run out") == 1 and "unroll_chunk_length" in caplog.text


@pytest.mark.parametrize("length", [None, 4])
def test_the_plant_is_stopped_once_it_has_had_no_action_for_too_long(length, caplog):
    bench = Bench(
        [1, 10**6], chunk_length=length, action_timeout=0.095, safe_action=SAFE, on_no_action="hold"
    )
    with pytest.raises(UnrollerError, match=r"no action that can be used for over 0\.095 s.*action_timeout"):
        bench.run(100)
    assert bench.sent[-1] == SAFE and len(bench.sent) - 1 - (length or 1) in (10, 11)


def test_no_chunk_outlives_a_takeover():
    sent = Bench([3], {"takeover": (6, 7)}, chunk_length=20).run(20)
    assert sent[6:10] == [PERSON] * 4
    assert sent[10] == 7000  # the plant has stood since that question, so the plan begins at its start
    assert all(action // 1000 >= 7 for action in sent[10:])


class Servo(Motor):
    """It observes where it was last sent."""

    def step(self, action):
        observation, *result = super().step(action)
        return np.full_like(observation, action[0] / 1000), *result


@given(st.lists(st.integers(1, 30), min_size=1, max_size=8), st.integers(1, 12), st.integers(0, 4))
def test_a_plan_that_comes_late_goes_on_from_where_the_plant_was_held(delays, stride, blend):
    """Each plan begins at the pose and moves one unit a step."""
    bench = Bench(delays, kind=Servo, chunk_length=12, chunk_stride=stride, chunk_blend=blend)
    sent = bench.run(90)
    assert np.abs(np.diff(sent)).max() <= 1 and sent[-1] >= 10


def test_no_chunk_outlives_a_pause():
    bench = Bench([3], chunk_length=50)
    with bench.unroller as unroller:
        unroller.update_parameter({})
        unroller.gather_transitions(5)
        unroller.pause()
        steps = len(bench.sent)
        unroller.resume()
        unroller.gather_transitions(5)
    assert bench.sent[steps : steps + 2] == [1000 * steps, 1000 * steps + 1]


def test_limits_and_the_filter_apply_to_every_action_of_a_chunk():
    limits = {"max_action_change": 100, "action_filter": lambda observation, action: np.minimum(action, 450)}
    assert Bench([2], chunk_length=9, **limits).run(10) == [0, 1, 2, 102, 202, 302, 402, 450, 450, 450]


def test_the_policy_is_told_what_is_sent_while_it_works():
    bench = Bench([3], chunk_length=8, safe_action=SAFE)
    sent = bench.run(12)
    told = [committed for _, committed in bench.remote.questions]
    assert [(count, delay) for _, count, delay in told[:4]] == [(0, 0), (7, 0), (5, 3), (5, 3)]
    assert told[2][0][:, 0].tolist() == [1003, 1004, 1005, 1006, 1007, SAFE, SAFE, SAFE]
    assert sent[4:7] == [1003, 1004, 1005]


def test_one_envs_reset_holds_up_no_other_and_the_policy_hears_of_it():
    episodes, logs = iter([5, 10**6]), ([], [])
    envs, bench = iter(logs), Bench.__new__(Bench)
    bench.delays, bench.sent = itertools.repeat(3), logs[1]
    options = {"step_interval": INTERVAL, "chunk_length": 20, "num_envs": 2, "safe_action": SAFE}
    bench.unroller = hosted_unroller(
        lambda: Motor(next(envs), next(episodes)), bench._host, FakeClock(), **options
    )
    assert [meant_for(action) for action in bench.run(10)] == list(range(10))
    assert logs[0][5:10] == [SAFE] * 5 and bench.stats.missed_ticks == 0
    firsts = [(step_type == StepType.FIRST).tolist() for step_type, _ in bench.remote.questions]
    assert firsts[:4] == [[True, True], [False, False], [False, False], [True, False]]


def test_floats_fade_from_one_chunk_to_the_next_and_choices_do_not():
    space = spaces.Tuple([spaces.Box(-9, 9, (1,)), spaces.Discrete(9)])
    plan = ActionPlan(Layout(space, space), 1, UnrollOptions(chunk_length=8, chunk_blend=3))
    env = np.array([0])
    plan.adopt(env, [np.zeros((1, 8, 1)), np.zeros((1, 8))], env, env)
    plan.adopt(env, [np.full((1, 8, 1), 8), np.full((1, 8), 8)], env + 1, env + 3)
    sent = [[leaf.item() for leaf in plan.actions_at(env + step)] for step in range(3, 8)]
    assert sent == [[2, 8], [4, 8], [6, 8], [8, 8], [8, 8]]
    with pytest.raises(ConfError, match="needs a Box of floats"):
        ActionPlan(Layout(space, space[1]), 1, UnrollOptions(chunk_length=8, chunk_blend=3))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"inference": "server", "chunk_length": 4}, "does not work with chunks"),
        ({"inference": "server", "nodes": "robot"}, "Ray nodes"),
        ({"inference": "server", "num_unrollers": 2, "swap_between_episodes": True}, "one set of weights"),
        ({"chunk_blend": 2}, "needs chunk_length"),
        ({"chunk_length": 4, "chunk_stride": 5}, "chunk_stride.*not be more than"),
        ({"chunk_length": 4, "on_no_action": "safe_action"}, "create_environment.safe_action"),
        ({"chunk_length": 0}, "chunk_length must be"),
    ],
)
def test_options_that_cannot_work_are_refused(options, message):
    with pytest.raises(ConfError, match=message):
        UnrollOptions(**options)


@given(st.lists(st.floats(0, 200) | st.just(np.inf), min_size=1), st.floats(0, 10))
def test_waiting_for_a_fuller_batch_makes_no_answer_late(deadlines, batch_seconds):
    closes_at = batch_closes_at(100, deadlines, batch_seconds)
    assert 100 <= closes_at <= 100 + batch_seconds
    assert closes_at == 100 or closes_at + batch_seconds <= min(deadlines) + 1e-9


@pytest.mark.parametrize(
    ("conf", "setting", "message"),
    [
        ("sac_pendulum", "unroll_chunk_length=20", "needs a base_policy or an algorithm of your own"),
        ("ppo_cart_pole", "unroll_inference='background'", "Use an off-policy algorithm"),
    ],
)
def test_confs_that_cannot_work_are_refused_before_the_env_opens(conf, setting, message, runs):
    assert message in runs.command(f"--conf={conf}", f"--conf_param=TrainerConfig.{setting}").finish(2).output
