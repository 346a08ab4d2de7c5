"""On the real clock, with bounds loose enough for a busy machine."""

import gc
import multiprocessing
import os
import threading
import time

import gymnasium as gym
import numpy as np
import psutil
import pytest
import torch
from fake_policies import Constant, Spread
from fakes import Plant, wait_until

import alf_async as alf
from alf_async import AsyncUnroller, ConfError, UnrollerError

pytestmark = pytest.mark.system


def test_rate_and_latencies(log):
    path, interval = log.path, 0.02
    step_to_trainer, sent_at = [], {}
    with AsyncUnroller(lambda: Plant(path, episode=1000), Constant, step_interval=interval) as unroller:
        unroller.update_parameter(Constant(0))
        for index in range(1, 101):
            [result] = unroller.gather_unroll_results(1)
            step_to_trainer.append(time.time() - result.time)
            if index % 5 == 0:
                sent_at[index] = time.monotonic()
                unroller.update_parameter(Constant(index))
        stats = unroller.stats()
    times, actions = log.times(), log.actions()
    weight_to_action = [
        times[actions >= value][0] - at for value, at in sent_at.items() if value <= actions.max()
    ]
    assert np.median(np.diff(times)) == pytest.approx(interval, rel=0.1)
    assert np.median(step_to_trainer) < interval
    assert np.median(weight_to_action) < 4 * interval
    assert stats.lateness_median < interval / 2
    assert "of 50 Hz" in str(stats)


def test_no_action_sees_mixed_weights():
    weights, spreads, versions = Spread(), [], set()
    with AsyncUnroller(Plant, Spread, queue_size=100_000) as unroller:
        while len(versions) < 40:
            for part in weights.parts:
                part.data += 1
            unroller.update_parameter(weights)
            columns = unroller.gather_unroll_results().columns
            spreads.extend(columns.policy_step.output[:, 0])
            versions.update(columns.policy_version)
    assert set(spreads) == {0}


def test_a_full_queue_blocks_neither_weights_nor_close_and_nothing_leaks(log):
    path = log.path
    multiprocessing.resource_tracker.ensure_running()
    gc.collect()
    descriptors = psutil.Process().num_fds()
    with AsyncUnroller(lambda: Plant(path), Constant, queue_size=3) as unroller:
        unroller.update_parameter(Constant())
        wait_until(lambda: unroller.get_queue_size() == 3, "the queue fills")
        for version in range(2, 50):
            assert unroller.update_parameter(Constant(), wait=True) == version
        assert unroller.get_queue_size() == 3
        assert len(unroller.gather_unroll_results(0, 2)) == 2
    log.assert_stopped_safely()
    gc.collect()
    assert psutil.Process().num_fds() <= descriptors


def test_a_paced_unroller_drops_counts_and_no_transition_spans_a_drop(log, caplog):
    path, gathered = log.path, []
    with AsyncUnroller(
        lambda: Plant(path, episode=7), Constant, step_interval=0.001, queue_size=5
    ) as unroller:
        unroller.update_parameter(Constant())
        for _ in range(10):
            dropped = unroller.stats().dropped_steps
            wait_until(lambda: unroller.stats().dropped_steps > dropped + 3, "drops")  # noqa: B023
            gathered.append(unroller.gather_transitions(6))
        unroller.stop()
        gathered.append(unroller.gather_transitions())
    before, _, reward, after, *_ = map(np.concatenate, zip(*gathered, strict=True))
    assert (after[:, :2] - before[:, :2] == 1).all()
    assert len(reward) + unroller.stats().dropped_steps == len(log.times())
    assert "steps dropped" in caplog.text


def test_a_full_queue_can_fail_the_run_and_close_raises_what_nothing_else_has(log):
    path = log.path
    unroller = AsyncUnroller(lambda: Plant(path), Constant, queue_size=3, on_full_queue="fail")
    unroller.update_parameter(Constant())
    wait_until(lambda: "close" in log.events(), "it stops")
    with pytest.raises(UnrollerError, match="queue of 3 steps is full"):
        unroller.close()
    log.assert_stopped_safely()


class ForksAHelper(gym.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.helper = multiprocessing.Process(target=lambda: time.sleep(600))  # only a fork can run this
        self.helper.start()

    def close(self):
        self.helper.terminate()
        self.helper.join()
        super().close()


def test_an_env_may_start_processes_and_print_and_none_outlives_it(log, capsys):
    path, made = log.path, []

    def start():
        make = lambda: ForksAHelper(Plant(path, helper=True, fault="print@2"))  # noqa: E731
        made.append(AsyncUnroller(make, Constant))

    starter = threading.Thread(target=start)
    starter.start()
    starter.join()
    with made[0] as unroller:  # it outlives the thread that started it
        unroller.update_parameter(Constant())
        assert len(unroller.gather_transitions(500).reward) == 500
    log.assert_stopped_safely()
    assert "[unroller] the motor is humming" in capsys.readouterr().err


class Mixed(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = torch.nn.Linear(3, 3), torch.nn.Linear(3, 3)
        self.second.weight = self.first.weight
        self.head = torch.nn.Linear(3, 1, dtype=torch.bfloat16)
        self.register_buffer("offset", torch.tensor(0))

    def forward(self, observation):
        return self.head(self.second(self.first(observation)).bfloat16()) + self.offset


def test_any_module_transfers():
    module = Mixed()
    module.offset += 5
    with AsyncUnroller(Plant, lambda observation_space, action_space: Mixed()) as unroller:
        unroller.update_parameter(torch.compile(module))
        steps = unroller.gather_transitions(5)
    expected = torch.cat([module(row[None]) for row in torch.from_numpy(steps.observation)])
    np.testing.assert_allclose(steps.action, expected.detach().float())


def test_from_a_conf_through_the_constructor_of_a_subclass():
    class WithOwnQueue(AsyncUnroller):
        def __init__(self, env_factory, policy_factory, **options):
            super().__init__(env_factory, policy_factory, **options | {"queue_size": 512})

    overrides = ["TrainerConfig.unroll_step_interval=0", "SacAlgorithm.actor_hidden_sizes=(7,)"]
    with WithOwnQueue.from_conf("sac_pendulum", overrides) as unroller:
        assert unroller.stats().queue_capacity == 512
        algorithm = alf.create_algorithm(unroller.observation_space, unroller.action_space)
        assert any(7 in parameter.shape for parameter in algorithm.policy.parameters())
        unroller.update_parameter(algorithm)
        assert len(unroller.gather_unroll_results(300, 0)) == 300


def test_objects_in_place_of_factories_are_refused():
    with pytest.raises(ConfError, match="two functions"):
        AsyncUnroller(Plant, Constant())
    lock = threading.Lock()
    with pytest.raises(ConfError, match="cannot be sent"):
        AsyncUnroller(lambda: lock, Constant)


def test_a_queue_that_cannot_fit_is_refused_with_its_size(log):
    path = log.path
    with pytest.raises(ConfError, match=r"needs [\d,]+ bytes"):
        AsyncUnroller(lambda: Plant(path), Constant, queue_size=10**13)
    assert log.events() == ["open", "safe_stop", "close"]
    assert os.getpid() not in log.pids()


def test_an_option_of_the_packages_own_commands_is_no_keyword():
    with pytest.raises(ConfError, match="no option 'levels_are_granted'"):
        AsyncUnroller(Plant, Constant, levels_are_granted=True)
