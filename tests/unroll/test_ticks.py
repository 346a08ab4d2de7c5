"""Exact claims about the tick, on a fake clock. Sync and async unrollers run the same one."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from fake_policies import Constant, Noisy
from fakes import FakeClock, Plant
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from unrollers import SyncUnroller

from alf_async import ConfError, StepType, UnrollerError


class TakesTime(gym.Wrapper):
    def __init__(self, env, clock, step_seconds, reset_seconds):
        super().__init__(env)
        self.clock, self.step_seconds, self.reset_seconds = clock, iter(step_seconds), reset_seconds
        self.times = []

    def reset(self, **options):
        self.clock.time += self.reset_seconds
        return super().reset(**options)

    def step(self, action):
        self.times.append(self.clock.time)
        self.clock.time += next(self.step_seconds)
        return super().step(action)


def timed_run(step_seconds, reset_seconds=0.0, episode=100, policy_seconds=()):
    clock, delays = FakeClock(oversleep=0.0001), iter(policy_seconds)
    env = TakesTime(Plant(episode=episode), clock, step_seconds, reset_seconds)

    def act(module, observation):
        clock.time += next(delays, 0) if env.times else 0
        return module(observation)

    options = {"step_interval": 0.01, "max_env_steps": len(step_seconds)}
    with SyncUnroller(lambda: env, Constant, act, clock=clock, **options) as unroller:
        unroller.update_parameter(Constant())
        rows = unroller.gather_unroll_results(10_000).rows
    return np.array(env.times) - env.times[0], rows[rows["step_type"] != StepType.FIRST], unroller.stats()


def gather_all(env_factory, policy=Constant, **options):
    with SyncUnroller(env_factory, policy, **options) as unroller:
        unroller.update_parameter(policy())
        return unroller.gather_unroll_results(10_000)


def test_neither_the_envs_nor_the_policys_time_moves_a_step():
    random = np.random.default_rng(0)
    step_seconds, policy_seconds = random.uniform(0, 0.004, (2, 500))
    times, rows, stats = timed_run(step_seconds, 0.001, policy_seconds=policy_seconds)
    np.testing.assert_allclose(times, np.arange(500) * 0.01, rtol=0, atol=1e-9)
    np.testing.assert_allclose(rows["env_step_time"], step_seconds, atol=1e-7)
    assert (rows["lateness"].max(), stats.missed_ticks) == (0, 0)
    assert stats.rate == pytest.approx(100)


def test_an_overrun_is_recorded_on_the_step_that_it_delayed():
    times, rows, stats = timed_run([0, 0.033, 0, 0])
    np.testing.assert_allclose(times, [0, 0.01, 0.043, 0.05], atol=1e-9)
    np.testing.assert_allclose(rows["lateness"], [0, 0, 0.023, 0], atol=1e-7)
    np.testing.assert_allclose(rows["step_time"], [0, 0.01, 0.033, 0.007], atol=1e-6)
    assert (rows["missed_ticks"].tolist(), stats.missed_ticks) == ([0, 0, 2, 0], 2)


def test_a_reset_is_off_the_clock():
    times, _, stats = timed_run([0] * 4, reset_seconds=3, episode=2)
    np.testing.assert_allclose(times, [0, 0.01, 3.01, 3.02], atol=1e-9)
    assert stats.missed_ticks == 0
    assert stats.rate == pytest.approx(100, rel=1e-4)


def test_rows_follow_alfs_episodes_and_carry_the_policys_state():
    results = gather_all(lambda: Plant(episode=2), Noisy, max_env_steps=5, info_keys=["age", "absent"])
    columns = results.columns
    step, actions = columns.time_step, columns.policy_step.output[:, 0]
    assert step.step_type.tolist() == [0, 1, 2, 0, 1, 2, 0, 1]
    assert step.observation[:, 1].tolist() == [0, 1, 2, 0, 1, 2, 0, 1]
    assert columns.policy_state["count"].tolist() == [0, 1, 0, 0, 1, 0, 0, 0]
    assert columns.sequence.tolist() == list(range(8))
    assert step.reward.tolist() == step.prev_action[:, 0].tolist() == [0, *actions[:-1]]
    assert results.rows["episode_return"][5] == pytest.approx(actions[3] + actions[4])
    np.testing.assert_equal(step.env_info["age"][:3], [np.nan, 1, 2])
    assert np.isnan(step.env_info["absent"]).all()
    assert results[4].policy_step.info["mean"] == columns.policy_step.info["mean"][4]
    assert len(results[2:5]) == 3


class ReusesItsArray(gym.ObservationWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.array = np.zeros(3)

    def observation(self, observation):
        self.array[:] = observation
        return self.array


def test_an_env_may_reuse_its_array():
    results = gather_all(lambda: ReusesItsArray(Plant(episode=2)), max_env_steps=4)
    assert results.columns.time_step.observation[:, 1].tolist() == [0, 1, 2, 0, 1, 2]


@pytest.mark.parametrize("mode", list(AutoresetMode))
def test_a_vector_env_gives_the_same_episodes_in_every_autoreset_mode(mode, log):
    def make():
        factories = [lambda: Plant(log.path, episode=2, terminates=True), lambda: Plant(log.path, episode=3)]
        return SyncVectorEnv(factories, autoreset_mode=mode)

    rows = gather_all(make, max_env_steps=20, info_keys=["age"]).rows
    first, second = (rows[rows["source"] == source][:7] for source in (0, 1))
    assert first["step_type"].tolist() == first["observation"][:, 1].tolist() == [0, 1, 2, 0, 1, 2, 0]
    assert first["discount"].tolist() == [1, 1, 0, 1, 1, 0, 1]
    np.testing.assert_equal(first["env_info/age"][:4], [np.nan, 1, 2, np.nan])
    assert second["observation"][:, 1].tolist() == second["episode_length"].tolist() == [0, 1, 2, 3, 0, 1, 2]
    assert second["discount"].min() == 1
    assert (rows["step_type"] != StepType.FIRST).sum() == len(log.times())
    assert log.events()[-4:] == ["safe_stop", "safe_stop", "close", "close"]


def test_a_native_vector_env_runs():
    def push_left(_, observation):  # a random linear policy sometimes balances, and then no episode ends
        return torch.zeros(len(observation), dtype=torch.int64)

    rows = gather_all(lambda: gym.make_vec("CartPole-v1", 3), act=push_left, max_env_steps=600).rows
    ended = rows[rows["step_type"] == StepType.LAST]
    assert set(ended["source"]) == {0, 1, 2}
    assert (ended["episode_return"] == ended["episode_length"]).all()


def test_every_env_has_its_own_repeatable_seed():
    def first_noise(seed):
        rows = gather_all(Plant, num_envs=2, num_unrollers=2, max_env_steps=4, seed=seed).rows
        return rows[rows["step_type"] == StepType.FIRST]["observation"][:, 2].tolist()

    assert first_noise(1) == first_noise(1)
    assert len({*first_noise(1), *first_noise(2)}) == 8


def test_a_safe_action_is_sent_and_does_not_turn_the_hook_off(log):
    gather_all(lambda: Plant(log.path), max_env_steps=2, safe_action=-7)
    assert log.actions().tolist() == [0, 0, -7]
    assert log.events()[-3:] == ["step", "safe_stop", "close"]


def test_a_safe_action_reaches_a_vector_env_whose_episode_has_just_ended(log):
    gather_all(lambda: SyncVectorEnv([lambda: Plant(log.path, episode=2)]), max_env_steps=2, safe_action=-7)
    assert log.actions().tolist() == [0, 0, -7]


def test_an_envs_own_helper_is_not_taken_for_a_hook():
    class Robot(Plant):
        def apply_action(self, joint, torque):
            raise AssertionError

    assert len(gather_all(Robot, max_env_steps=2)) == 3


def test_a_slow_reset_that_holds_up_other_envs_is_warned_of(caplog):
    clock, episodes = FakeClock(), iter([2, 100])
    make = lambda: TakesTime(Plant(episode=next(episodes)), clock, [0] * 9, 3)  # noqa: E731
    gather_all(make, clock=clock, num_envs=2, step_interval=0.01, max_env_steps=18)
    assert caplog.text.count("wait on their last action") == 1


def test_the_hook_is_found_under_wrappers(log):
    gather_all(lambda: gym.wrappers.ClipReward(gym.make("Plant-v0", log=log.path), 0, 1), max_env_steps=2)
    log.assert_stopped_safely()


def test_envs_that_did_open_are_closed_when_the_next_does_not(log):
    faults = iter(["", "raise@open"])
    with pytest.raises(UnrollerError, match="too hot"):
        SyncUnroller(lambda: Plant(log.path, fault=next(faults)), Constant, num_envs=2)
    log.assert_stopped_safely()


def test_a_non_finite_action_stops_the_run_and_the_step_before_it_is_kept(log):
    def act(module, observation):
        return 1 / (observation[:, :1] - 3)

    with SyncUnroller(lambda: Plant(log.path), Constant, act) as unroller:
        unroller.update_parameter(Constant())
        assert len(unroller.gather_transitions(100).reward) == 3
        with pytest.raises(UnrollerError, match="At step 3, the policy's action is not finite"):
            unroller.gather_transitions(100)
    assert np.isfinite(log.actions()).all()
    log.assert_stopped_safely()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"step_intervall": 1}, "Did you mean 'step_interval'"),
        ({"step_interval": -1}, "step_interval"),
        ({"device": "cuda:99"}, "cannot use here"),
    ],
)
def test_a_bad_option_is_refused_before_the_env_opens(log, options, message):
    with pytest.raises(ConfError, match=message):
        SyncUnroller(lambda: Plant(log.path), Constant, **options)
    assert not log.events()
