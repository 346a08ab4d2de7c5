"""The shipped off-policy confs, and the example, build an agent that acts in their env and learns."""

import gin
import numpy as np
import pytest
import torch
from algorithms.off_policy_support import act, random_batch, time_step, weights
from folders import ROOT
from internal.training import load_run_conf

from alf_async import create_algorithm, get_config_value

EXAMPLE = ROOT / "examples" / "custom_algorithm.py"
NEEDS = {
    "xqc_half_cheetah": ["mujoco", "imageio"],
    "sac_inverted_pendulum": ["mujoco", "imageio"],
    "dqn_atari": ["ale_py", "cv2"],
}
PLAIN = [
    "xqc_pendulum",
    "sac_pendulum",
    "droq_pendulum",
    "td3_pendulum",
    "dqn_cart_pole",
    "apex_cart_pole",
    "dqn_catch",
]


@pytest.fixture(autouse=True)
def forget_the_conf():
    yield
    gin.clear_config()


@pytest.mark.parametrize("conf", [*PLAIN, *NEEDS, pytest.param(EXAMPLE, id="example")])
def test_acts_and_updates(conf):
    for module in NEEDS.get(conf, []):
        pytest.importorskip(module)
    with load_run_conf(conf).open_env() as env:
        agent = create_algorithm(env.observation_space, env.action_space)
    batch = random_batch(env.action_space, agent.transformers.observation_space)
    before = weights(agent.algorithm.policy)
    agent.algorithm.update(batch)
    assert not weights(agent.algorithm.policy).equal(before)
    actions = act(agent.algorithm.policy.rollout_step, time_step(batch.observation, torch.arange(6) % 3))
    assert all(env.action_space.contains(np.asarray(action)) for action in actions.numpy())


def test_the_gin_and_python_pendulum_confs_are_the_same():
    def settings(name):
        conf = load_run_conf(name)
        sac = {key: get_config_value(f"SacAlgorithm.{key}") for key in gin.get_bindings("SacAlgorithm")}
        return conf.trainer, conf.environment, sac

    assert settings("sac_pendulum.gin") == settings("sac_pendulum_conf.py")
