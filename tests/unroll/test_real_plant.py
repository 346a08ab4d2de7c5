"""What a plant on the bench needs of the tick."""

import os
import resource
import time

import gymnasium as gym
import numpy as np
import psutil
import pytest
from fake_policies import Constant
from fakes import FakeClock, Plant, wait_until
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from unrollers import SyncUnroller

from alf_async import AlgStep, AsyncUnroller, ConfError, Policy, StepType, UnrollerError
from alf_async.unroll.realtime import machine


class Recording(Plant):
    """Takes 1 ms to sense and 3 s to reset."""

    def __init__(self, clock):
        super().__init__(episode=2)
        self.clock, self.calls = clock, []

    def note(self, call, action):
        self.calls.append((call, round(self.clock.time - 1000, 6), float(action[0])))

    def reset(self, **options):
        self.clock.time += 3
        return super().reset(**options)

    def step(self, action):
        self.note("step", action)
        self.clock.time += 0.001
        return super().step(action)


class Split(Recording):
    def act_now(self, action):
        self.note("apply", action)


def run_with_inference_of_2_ms(kind, wrap=lambda env: env):
    clock = FakeClock()
    env = kind(clock)

    def act(module, observation):
        clock.time += 0.002
        return observation[:, :1] + 1

    with SyncUnroller(
        lambda: wrap(env), Constant, act, clock=clock, step_interval=0.1, max_env_steps=3
    ) as unroller:
        clock.time = 1000
        unroller.update_parameter(Constant())
        rows = unroller.gather_unroll_results(100).rows
    return env.calls, rows["observation_age"][rows["step_type"] != StepType.FIRST]


def test_an_env_that_separates_sensing_from_acting_gets_both_in_one_tick():
    calls, ages = run_with_inference_of_2_ms(
        Split, lambda env: gym.wrappers.TransformAction(env, np.negative, None)
    )
    assert calls == [
        ("apply", 3.002, -1),
        ("step", 3.102, -1),
        ("apply", 3.105, -2),
        ("step", 3.202, -2),
        ("apply", 6.205, -3),
        ("step", 6.305, -3),
    ]
    np.testing.assert_allclose(ages, 0.002, atol=1e-6)


def test_a_safe_action_goes_through_act_now():
    env = Split(FakeClock())
    with SyncUnroller(lambda: env, Constant, max_env_steps=1, safe_action=-7) as unroller:
        unroller.update_parameter(Constant(1))
        unroller.gather_transitions(1)
    assert [(call, action) for call, _, action in env.calls] == [("apply", 1), ("step", 1), ("apply", -7)]


def test_any_other_env_acts_on_an_observation_that_is_a_period_old():
    _, ages = run_with_inference_of_2_ms(Recording)
    np.testing.assert_allclose(ages, [0.002, 0.099, 0.002], atol=1e-6)


class Person(gym.Wrapper):
    def step(self, action):
        *result, info = super().step(action)
        return *result, {"intervene_action": [-9]} if info["age"] == 2 else {}


@pytest.mark.parametrize("make", [lambda: Person(Plant()), lambda: SyncVectorEnv([lambda: Person(Plant())])])
def test_a_takeover_is_stored_as_executed_and_the_change_limit_goes_on_from_it(make):
    with SyncUnroller(make, Constant, max_env_steps=4, max_action_change=2, safe_action=10) as unroller:
        unroller.update_parameter(Constant(100))
        rows = unroller.gather_unroll_results(100).rows
    assert rows["action"][:4, 0].tolist() == [12, 14, -7, -5]
    assert rows["prev_action"][1:, 0].tolist() == [12, -9, -7, -5]
    assert rows["intervened"].tolist() == [False, False, True, False, False]


class Gamepad(gym.Wrapper):
    """As gym-hil's, it names the executed action at every step."""

    def __init__(self, key, at):
        super().__init__(Plant(episode=3))
        self._key, self._at = key, at

    def step(self, action):
        *result, info = super().step(action)
        is_helping = info["age"] == self._at
        return *result, {"is_intervention": is_helping, self._key: np.float32([-9]) if is_helping else action}


@pytest.mark.parametrize("key", ["teleop_action", "action_intervention"])
@pytest.mark.parametrize("mode", [None, *AutoresetMode])
def test_a_takeover_in_the_words_of_gym_hil_is_stored_as_executed(key, mode):
    def make():
        envs = [lambda: Gamepad(key, 3), lambda: Gamepad(key, 1)]
        return SyncVectorEnv(envs, autoreset_mode=mode) if mode else envs[0]()

    with SyncUnroller(make, Constant) as unroller:
        unroller.update_parameter(Constant(5))
        rows = unroller.gather_unroll_results(16).rows
    for source, expected in enumerate([[0, 5, 5, -9] * 2, [0, -9, 5, 5] * 2][: unroller.num_envs]):
        own = rows[rows["source"] == source][:8]
        assert own["prev_action"][:, 0].tolist() == expected
        assert own["intervened"].tolist() == [action == -9 for action in expected]


def test_a_flagged_step_without_its_action_is_not_stored_as_the_policys():
    with SyncUnroller(lambda: Gamepad("stick", 2), Constant) as unroller:
        unroller.update_parameter(Constant(5))
        with pytest.raises(UnrollerError, match=r"a person took over, but not what they did.*teleop_action"):
            for _ in range(5):
                assert unroller.gather_unroll_results(1).rows["episode_length"].max() < 2


def test_a_takeover_outside_the_space_is_clipped_with_one_warning(caplog):
    def make():
        env = Person(Plant(episode=2))
        env.action_space = gym.spaces.Box(-1, 1, (1,))
        return env

    with SyncUnroller(make, Constant, max_env_steps=4) as unroller:
        unroller.update_parameter(Constant())
        assert unroller.gather_transitions(4).action[:, 0].tolist() == [0, -1, 0, -1]
    assert caplog.text.count("stored clipped") == 1


@pytest.mark.parametrize("limit", [0, -1, [1, 2], "fast"])
def test_an_impossible_change_limit_is_refused(limit):
    with pytest.raises(ConfError, match="max_action_change"):
        SyncUnroller(Plant, Constant, max_action_change=limit)


class Signed(Policy):
    """Its greedy action is the negative of the other."""

    def rollout_step(self, time_step, state):
        return AlgStep(self.iteration.reshape(1, 1))

    def predict_step(self, time_step, state):
        return AlgStep(-self.iteration.reshape(1, 1))


def actions_with_new_weights_for_each_step(steps, ask_at=None, **options):
    policy, actions = Signed(), []
    with SyncUnroller(lambda: Plant(episode=3), Signed, **options) as unroller:
        for step in range(1, steps + 1):
            policy.iteration += 1
            unroller.update_parameter(policy)
            actions += unroller.gather_transitions(1).action[:, 0].tolist()
            if step == ask_at:
                unroller.statuses[0].greedy_episodes_wanted += 2
    return actions


def test_weights_can_be_kept_for_a_whole_episode():
    assert actions_with_new_weights_for_each_step(9) == [1, 1, 2, 3, 4, 5, 6, 7, 8]
    assert (
        actions_with_new_weights_for_each_step(9, swap_between_episodes=True) == [1] * 3 + [3] * 3 + [6] * 3
    )


def test_greedy_episodes_come_between_the_others_and_share_one_set_of_weights():
    actions = actions_with_new_weights_for_each_step(11, ask_at=1, greedy_episodes=True)
    assert actions == [1, 1, 2, *[-3] * 6, 9, 10]


def make_rtgym_env():
    import rtgym

    class Robot(rtgym.RealTimeGymInterface):
        def get_observation_space(self):
            return gym.spaces.Tuple([gym.spaces.Box(0, np.inf, (1,), np.float64)])

        def get_action_space(self):
            return Plant.action_space

        def get_default_action(self):
            return np.zeros(1, np.float32)

        def send_control(self, control):
            pass

        def reset(self, seed=None, options=None):
            return [np.array([time.monotonic()])], {}

        def get_obs_rew_terminated_info(self):
            return [np.array([time.monotonic()])], 0.0, False, {}

    timing = {"time_step_duration": 0.02, "start_obs_capture": 0.02, "ep_max_length": 1000}
    return gym.make("real-time-gym-v1", config={**rtgym.DEFAULT_CONFIG_DICT, "interface": Robot, **timing})


@pytest.mark.system
def test_an_rtgym_env_keeps_its_own_clock_and_never_waits_for_the_queue():
    act = lambda module, observation: module(observation[0])  # noqa: E731
    with AsyncUnroller(make_rtgym_env, Constant, act, has_own_clock=True, queue_size=30) as unroller:
        unroller.update_parameter(Constant())
        wait_until(lambda: unroller.stats().dropped_steps > 5, "it goes on past a full queue")
        steps = unroller.gather_transitions()
    assert np.median(steps.next_observation[0] - steps.observation[0]) == pytest.approx(0.02, rel=0.25)


@pytest.mark.system
def test_tuning_takes_effect_or_warns_once(log, caplog):
    path, core = log.path, max(os.sched_getaffinity(0))
    with AsyncUnroller(lambda: Plant(path), Constant, cores=[core], priority=5, lock_memory=True):
        [pid] = log.pids()
        assert {
            *map(frozenset, (os.sched_getaffinity(each.id) for each in psutil.Process(pid).threads()))
        } == {frozenset([core])}
        with open(f"/proc/{pid}/status") as status:
            locked = next(int(line.split()[1]) for line in status if line.startswith("VmLck"))
        assert (os.sched_getparam(pid).sched_priority == 5) == ("rtprio" not in caplog.text)
        assert (locked > 0) == ("memlock" not in caplog.text)
    assert len(caplog.records) <= 1


def test_without_the_privilege_one_warning_says_how_to_get_it(runs):
    script = f"""
import os, resource
from {machine.__name__} import tune_for_real_time
for limit in {resource.RLIMIT_RTPRIO, resource.RLIMIT_MEMLOCK}:
    resource.setrlimit(limit, (0, 0))
if os.getuid() == 0:
    os.setuid(65534)
print(tune_for_real_time(5, True, 0))
"""
    [warning] = runs.script(script).finish().output.splitlines()
    assert "--ulimit rtprio=99 --ulimit memlock=-1" in warning
