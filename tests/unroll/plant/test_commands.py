"""What reaches the motor while it runs."""

import gymnasium as gym
import numpy as np
import pytest
from fake_policies import Constant
from fakes import FakeClock
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from motors import EarlyMotor, LimitInStep, Motor, SmoothsAsAction, commands, motor_logs
from unrollers import SyncUnroller

from alf_async import UnrollerError
from alf_async.envs.delay import ActionDelay
from alf_async.envs.wall_clock import WallClock


def run(make, steps=3, action=0.8, **options):
    with SyncUnroller(
        make, Constant, **{"clock": FakeClock(), "max_env_steps": steps, **options}
    ) as unroller:
        unroller.update_parameter(Constant(action))
        return unroller.gather_transitions(100)


def sent(folder):
    return [np.round(commands(log), 4).tolist() for log in motor_logs(folder)]


@pytest.mark.parametrize(
    ("wrapper", "expected"), [(SmoothsAsAction, [0.4, 0.6, 0.7]), (ActionDelay, [0, 0.8, 0.8])]
)
def test_a_conversion_with_state_runs_once_for_each_command_which_still_leaves_early(
    tmp_path, caplog, wrapper, expected
):
    run(lambda: gym.wrappers.TimeLimit(wrapper(EarlyMotor(tmp_path)), 9))
    assert sent(tmp_path) == [expected]
    assert np.round(motor_logs(tmp_path)[0].actions(), 4).tolist() == expected
    assert not caplog.records


def test_an_action_that_cannot_leave_early_is_told_of_once_and_the_env_is_left_as_it_was(tmp_path, caplog):
    envs = [LimitInStep(EarlyMotor(tmp_path)) for _ in range(2)]
    run(iter(envs).__next__, steps=4, num_envs=2)
    assert sent(tmp_path) == [[0.1, 0.1]] * 2
    assert caplog.text.count("because LimitInStep may change them") == 1
    assert "step" not in vars(envs[0].env)


@pytest.mark.parametrize("is_outside", [True, False])
def test_a_limit_holds_on_either_side_of_wall_clock(tmp_path, is_outside):
    clock = FakeClock()

    def make():
        env = EarlyMotor(tmp_path, episode=99)
        return (
            LimitInStep(WallClock(env, 0.01, clock=clock))
            if is_outside
            else WallClock(LimitInStep(env), 0.01, clock=clock)
        )

    run(make, steps=6, clock=clock, step_interval=0.01)
    assert max(*sent(tmp_path)) == 0.1


def test_a_vector_envs_own_act_now_is_found_under_its_wrappers(tmp_path):
    class Rig(SyncVectorEnv):
        def act_now(self, actions):
            early.append(actions.tolist())

    early = []
    halve = lambda env: gym.wrappers.vector.TransformAction(env, lambda actions: actions / 2)  # noqa: E731
    run(lambda: halve(Rig([lambda: Motor(tmp_path)] * 2)), steps=4, action=1)
    assert early == [[[0.5], [0.5]]] * 2


def test_an_act_now_that_cannot_be_reached_or_that_skips_a_wrapper_is_warned_of(tmp_path, caplog):
    class Eager(gym.Wrapper):
        def act_now(self, action):
            self.unwrapped.act_now(action)

    run(lambda: Eager(LimitInStep(EarlyMotor(tmp_path))))
    assert "Eager.act_now is called, and must itself do what LimitInStep.step does" in caplog.text
    run(lambda: type("Both", (Eager, LimitInStep), {})(EarlyMotor(tmp_path)))
    assert "Both.act_now is called, and must itself do what Both.step does" in caplog.text
    run(lambda: AsyncVectorEnv([lambda: EarlyMotor(tmp_path)], context="fork"))
    assert "in an AsyncVectorEnv is never called" in caplog.text


def test_the_filter_sees_each_envs_observation_comes_last_and_is_stored(tmp_path):
    def brake_late(observation, action):
        assert (observation.shape, action.shape) == ((3,), (1,))
        observation[2] = 7  # only its own copy
        return action if observation[1] < 2 else np.array([-0.9])

    steps = run(
        lambda: Motor(tmp_path), steps=6, num_envs=2, max_action_change=0.25, action_filter=brake_late
    )
    assert sent(tmp_path) == [[0.25, 0.5, -0.9]] * 2
    assert np.round(steps.action[::2, 0].astype(float), 4).tolist() == [0.25, 0.5, -0.9]
    assert (steps.observation[:, 2] < 1).all()


@pytest.mark.parametrize("answer", [None, np.array([np.nan]), np.zeros(2), "stop"])
def test_a_filters_bad_answer_is_named_and_never_sent(tmp_path, answer):
    with pytest.raises(UnrollerError, match="action_filter's action"):
        run(lambda: Motor(tmp_path), action_filter=lambda observation, action: answer, safe_action=0)
    assert sent(tmp_path) == [[0]]
