"""Mistakes that no single setting's type shows."""

import re

import pytest
from internal.config import EnvironmentConfig, load_conf
from internal.training import load_run_conf
from unrollers import SyncUnroller

from alf_async import ConfError

BASE = """import fakes
create_environment.env_name = 'Pendulum-v1'
TrainerConfig.algorithm_ctor = @SacAlgorithm
"""


@pytest.fixture
def load(tmp_path):
    def load(lines):
        (tmp_path / "my.gin").write_text(BASE + lines)
        return load_run_conf(tmp_path / "my.gin")

    yield load
    (tmp_path / "my.gin").write_text("")
    load_conf(tmp_path / "my.gin")


@pytest.mark.parametrize(
    "lines",
    [
        "TrainerConfig.device = 'cuda:99'",
        "TrainerConfig.mini_batch_length = 1",
        "TrainerConfig.replay_buffer_length = 1",
        "TrainerConfig.unroll_max_action_change = -1",
        "TrainerConfig.unroll_cores = [9999]",
        "TrainerConfig.eval_on_same_env = True",
        "TrainerConfig.prior_data = './nowhere'",
        "TrainerConfig.algorithm_ctor = @FrameStacker",
        "TrainerConfig.algorithm_ctor = None",
        "TrainerConfig.data_transformer_ctor = @SacAlgorithm",
        "TrainerConfig.action_filter = 3",
        "TrainerConfig.unroll_swap_between_episodes = True\ncreate_environment.num_parallel_environments = 2",
    ],
)
def test_an_impossible_conf_is_refused_at_its_line(load, lines):
    with pytest.raises(ConfError, match=r"my\.gin:4: "):
        load(lines)


def test_a_refusal_from_the_unrollers_process_points_at_its_line(runs):
    run = runs.train("create_environment.safe_action = [1, 2]").finish(2)
    assert re.search(r"run0\.gin:10: .*safe_action has shape", run.output)


def test_arguments_that_the_env_does_not_take_are_the_confs_fault():
    with pytest.raises(ConfError, match=r"env_kwargs do not fit.*speed"):
        EnvironmentConfig(env_name="Pendulum-v1", env_kwargs={"speed": 1}).open()


def test_a_bug_in_the_envs_constructor_is_not():
    with pytest.raises(TypeError):
        EnvironmentConfig(env_name="fakes:Plant-v0", env_kwargs={"log": 1.5}).open()


def test_an_env_whose_wrapper_fails_is_stopped_safely(log):
    config = EnvironmentConfig(
        env_name="fakes:Plant-v0", env_kwargs={"log": log.path}, wrappers=[lambda env: 1 / 0]
    )
    with pytest.raises(ZeroDivisionError):
        config.open()
    log.assert_stopped_safely()


@pytest.mark.parametrize(
    ("conf", "overrides", "rows"),
    [
        ("sac_pendulum", ["unroll_step_interval=0"], 4096),
        ("sac_pendulum", ["unroll_step_interval=0", "unroll_length=1"], 256),
        ("sac_pendulum", ["unroll_step_interval=0", "max_unroll_length=8"], 256),
        ("ppo_recall", [], 1024),
    ],
)
def test_a_free_running_queue_holds_one_iteration(conf, overrides, rows):
    spec = load_run_conf(conf, [f"TrainerConfig.{each}" for each in overrides]).spec()
    with SyncUnroller(spec.env_factory, spec.policy_factory, **vars(spec.options)) as unroller:
        assert unroller.stats().queue_capacity == rows
