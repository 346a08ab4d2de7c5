import signal
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from fake_policies import Constant
from fakes import PlantLog, is_running, wait_until
from folders import FIXTURES
from hypothesis import given, settings
from hypothesis import strategies as st
from levels import Levels, played
from unrollers import SyncUnroller

from alf_async import AsyncUnroller, ConfError

LEVELS = "create_environment.env_name = 'levels:Levels-v0'"


def used_levels(root_dir):
    _, *seeds = (root_dir / "used_levels.txt").read_text().splitlines()
    return {*map(int, seeds)}


@settings(max_examples=25)
@given(st.lists(st.integers(0, 20), unique=True, min_size=1), st.integers(1, 5), st.sets(st.integers(0, 20)))
def test_the_shares_are_even_and_hold_each_unused_seed_once(tmp_path_factory, pool, count, used):
    log = PlantLog(tmp_path_factory.mktemp("levels") / "log")
    options = {"level_seeds": pool, "num_unrollers": count, "used_levels": used}
    with SyncUnroller(partial(Levels, log.path, episode=1), Constant, **options) as unroller:
        unroller.update_parameter(Constant())
        rows = unroller.gather_unroll_results(1000).rows
    assert sorted(played(log)) == sorted({*pool} - used)
    assert np.ptp(np.bincount(rows["source"][rows["step_type"] == 0], minlength=count)) <= 1


@pytest.mark.parametrize("pool", [0, True, [], [1, 1], [-1], [0.5], "12", {1, 2}, range(3, -2, -1), 10**30])
def test_a_bad_pool_is_refused(pool):
    with pytest.raises(ConfError, match="Give a count, a range"):
        AsyncUnroller(Levels, Constant, level_seeds=pool)


def test_envs_and_unrollers_use_up_the_pool_and_stop_safely(log):
    options = {"level_seeds": range(100, 112), "num_envs": 2, "num_unrollers": 2}
    with SyncUnroller(partial(Levels, log.path, episode=3), Constant, **options) as unroller:
        unroller.update_parameter(Constant())
        assert len(unroller.gather_transitions(1000).reward) == 12 * 3 and unroller.finished
    assert sorted(played(log)) == list(range(100, 112)) and log.events().count("safe_stop") == 4


def test_a_plant_that_waits_too_long_for_a_grant_is_stopped_once_and_then_goes_on(log):
    options = {
        "level_seeds": 9,
        "levels_are_granted": True,
        "step_interval": 0.01,
        "step_timeout": 2,
    }
    with SyncUnroller(partial(Levels, log.path, episode=3), Constant, **options) as unroller:
        unroller.update_parameter(Constant())
        unroller.statuses[0].levels_granted = 1
        assert len(unroller.gather_unroll_results(4).rows) == 4
        assert not len(unroller.gather_unroll_results(1, timeout=3).rows)
        assert (played(log), log.events().count("safe_stop")) == ([0], 1)
        unroller.statuses[0].levels_granted = 2
        unroller.gather_unroll_results(4)
    assert played(log) == [0, 1]


def test_a_vector_env_is_refused_and_closed(log):
    with pytest.raises(ConfError, match="VectorEnv"):
        SyncUnroller(lambda: gym.vector.SyncVectorEnv([partial(Levels, log.path)]), Constant, level_seeds=5)
    assert log.events()[-1] == "close"


def test_format_1_is_read_without_a_line_that_a_kill_cut_short(runs):
    def train(text):
        (runs.root_dir / "used_levels.txt").write_text(text)
        pool = "create_environment.level_seeds = [1, 3, 70, 700, 8]"
        return runs.train(LEVELS, pool, env={"episode": 2}, async_unroll=False)

    runs.root_dir.mkdir()
    for text in ("", "version 2\n1\n", "version 1\n\0\0\n"):
        assert "played twice" in train(text).finish(2).output
    assert played(train((FIXTURES / "used_levels.txt").read_text() + "70").finish().log) == [70, 8]


def test_no_level_comes_twice_across_a_restart_a_kill_and_resumes(runs):
    def train(pool, episode, fault="", **more):
        line = f"create_environment.level_seeds = {pool}"
        return runs.train(LEVELS, line, env={"episode": episode, "fault": fault}, **more)

    first = train(1000, 10, "raise@25", unroll_max_restarts=5).wait_for_steps(30).signal(signal.SIGKILL)
    wait_until(lambda: not any(map(is_running, first.log.pids())), "the unroller's end")
    granted = used_levels(runs.root_dir)
    assert played(first.log) == list(range(len(played(first.log)))) and {*played(first.log)} < granted

    pool = len(granted) + 30
    evaluation = {
        "evaluate": True,
        "eval_level_seeds": [5000, 5001],
        "num_eval_episodes": 3,
    }
    second = train(pool, 4, num_unrollers=2, async_unroll=False, **evaluation).finish()
    assert sorted(seed for seed in played(second.log) if seed < 5000) == list(range(len(granted), pool))
    assert [seed for seed in played(second.log) if seed >= 5000][:3] == [5000, 5001, 5000]
    assert "level_seeds are used up" in second.output and second.summary["status"] == "done"

    third = train(pool + 100, 4, async_unroll=False, num_env_steps=second.summary["env_steps"] + 6).finish()
    assert played(third.log) == [pool, pool + 1] and "used up" not in third.output
    assert used_levels(runs.root_dir) == {*range(pool + 2)}
