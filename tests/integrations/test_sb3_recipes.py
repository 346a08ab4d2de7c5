"""gSDE, VecNormalize and sb3-contrib. Most runs tick in this process, so it is known which weights act.

An action is chosen before its observation reaches the learner, so what the learner sends is one step late.
"""

import copy
import sys

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from internal.core import map_nest
from sb3_contrib import QRDQN, TQC, CrossQ
from stable_baselines3 import SAC, TD3
from stable_baselines3.common.callbacks import BaseCallback, CheckpointCallback, EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    VecFrameStack,
    VecMonitor,
    VecNormalize,
    VecTransposeImage,
)

from alf_async import ConfError
from alf_async.integrations.sb3 import learn_in_real_time

EPISODE = 7  # steps


class Ramp(gym.Env):
    """Observes and earns its count of steps, whatever the actions."""

    def __init__(self):
        self.observation_space, self.action_space = spaces.Box(-1e3, 1e3, (2,)), spaces.Box(-1, 1, (2,))
        self.steps = 0

    def observe(self, value):
        return np.float32([value, value % 3])

    def reset(self, *, seed=None, options=None):
        return self.observe(-self.steps - 5), {}

    def step(self, action):
        self.steps += 1
        return self.observe(self.steps), float(self.steps), self.steps % EPISODE == 0, False, {}


class Still(Ramp):
    def observe(self, value):
        return np.float32([1, 2])


class Camera(Ramp):
    def __init__(self):
        super().__init__()
        image = spaces.Box(0, 255, (36, 40, 3), np.uint8)
        self.observation_space = spaces.Dict({"angles": self.observation_space, "image": image})

    def observe(self, value):
        image = np.arange(36 * 40 * 3).reshape(36, 40, 3) * value % 251
        return {"angles": super().observe(value), "image": image.astype(np.uint8)}


class EachStep(BaseCallback):
    def __init__(self, call):
        super().__init__()
        self.call = call

    def _on_step(self):
        self.call(self)
        return True


def small(kind, env, **keywords):
    policy = "MultiInputPolicy" if isinstance(env.observation_space, spaces.Dict) else "MlpPolicy"
    keywords = {"learning_starts": 0, "gradient_steps": 0, "policy_kwargs": {"net_arch": [16]}, **keywords}
    return kind(policy, env, buffer_size=100, batch_size=4, seed=0, device="cpu", **keywords)


def stored(model, name):
    return map_nest(lambda column: column[: model.replay_buffer.pos, 0], getattr(model.replay_buffer, name))


def changes(model):
    """The steps whose action differs from the one before."""
    return list(np.flatnonzero(np.abs(np.diff(stored(model, "actions"), axis=0)).max(axis=1) > 1e-6) + 1)


def moments(statistics):
    return np.hstack([statistics.mean, statistics.var, statistics.count])


@pytest.mark.parametrize(
    ("train_freq", "sample_freq"), [(1, 4), (5, -1), (10, 4), ((1, "episode"), 3), ((2, "episode"), -1)]
)
def test_gsde_draws_new_noise_at_the_steps_where_learn_does(learn, train_freq, sample_freq):
    def make_model(env):
        return small(SAC, env, use_sde=True, train_freq=train_freq, sde_sample_freq=sample_freq)

    expected = [step for step in changes(make_model(Still()).learn(30)) if step < 30]
    assert expected
    assert changes(learn(Still, make_model, 30)) == expected


@pytest.mark.parametrize("at_warmup", [False, True])
def test_gsde_takes_the_place_of_uniform_actions_only_if_asked_to(learn, at_warmup):
    model = small(SAC, Still(), use_sde=True, use_sde_at_warmup=at_warmup, train_freq=4, learning_starts=6)
    assert changes(learn(Still, model, 12)) == ([4, 8] if at_warmup else list(range(1, 9)))


def test_gsde_keeps_its_matrix_through_new_weights_and_draws_the_next_from_the_newest_log_std(learn):
    model = small(SAC, VecNormalize(make_vec_env(Still)), use_sde=True, train_freq=6)
    actor = model.actor.requires_grad_(False)
    for parameter in actor.parameters():
        parameter.zero_()
    actor.latent_pi[0].bias.fill_(1)  # so the action is the noise alone
    actor.log_std.fill_(-30)

    def change_weights(callback):  # they are sent at each step, with the statistics
        if callback.n_calls == 2:
            actor.log_std.fill_(-3)
        if callback.n_calls == 8:
            actor.latent_pi[0].bias.fill_(2)

    noise = np.arctanh(stored(learn(Still, model, 12, callback=EachStep(change_weights)), "actions"))
    np.testing.assert_allclose(noise[:6], 0, atol=1e-6)
    assert np.abs(noise[6]).max() > 1e-3
    np.testing.assert_allclose(noise[6:], np.outer([1, 1, 1, 2, 2, 2], noise[6]), atol=1e-5)


def test_vec_normalize_counts_stores_saves_and_evaluates_as_under_learn(learn, tmp_path):
    made = []

    def make_model(env):
        made.append(VecNormalize(DummyVecEnv([lambda: env]), clip_obs=1.2, clip_reward=2, gamma=0.9))
        return small(SAC, made[-1], learning_starts=25, gradient_steps=1)

    def watch(rewards):
        return EachStep(lambda callback: rewards.append(callback.locals["rewards"].item()))

    their_rewards, rewards = [], []
    theirs = make_model(Ramp()).learn(30, watch(their_rewards))
    evaluation = EvalCallback(VecNormalize(make_vec_env(Ramp), training=False), None, None, 1, 30, verbose=0)
    callbacks = [watch(rewards), CheckpointCallback(30, tmp_path, save_vecnormalize=True), evaluation]
    ours = learn(Ramp, make_model, 30, callback=callbacks)

    assert ours.get_vec_normalize_env() is ours.env is made[-1]
    assert type(made[-1].venv) is DummyVecEnv
    made[-1].save(tmp_path / "after.pkl")
    files = [tmp_path / "after.pkl", tmp_path / "rl_model_vecnormalize_30_steps.pkl"]
    for each in [made[-1], evaluation.eval_env, *(VecNormalize.load(f, make_vec_env(Ramp)) for f in files)]:
        np.testing.assert_allclose(moments(each.obs_rms), moments(made[0].obs_rms))
        np.testing.assert_allclose(moments(each.ret_rms), moments(made[0].ret_rms))
    assert rewards == their_rewards
    for name in ("observations", "rewards", "dones"):
        np.testing.assert_array_equal(stored(ours, name), stored(theirs, name))
    np.testing.assert_array_equal(stored(ours, "next_observations")[:, 0], np.arange(1, 31))  # none clipped


@pytest.mark.parametrize(
    ("env_class", "wrap"),
    [
        (Ramp, lambda env: VecNormalize(env, clip_obs=0.8, epsilon=0.5)),
        (Ramp, lambda env: VecNormalize(env, norm_obs=False)),
        (Camera, lambda env: VecNormalize(env, norm_obs_keys=["angles"])),
        (Camera, lambda env: VecNormalize(VecTransposeImage(env), norm_obs_keys=["angles"])),
        (Camera, lambda env: VecNormalize(VecTransposeImage(env))),
        (Camera, VecNormalize),
    ],
    ids=["clipped", "rewards", "keys", "keys-transposed", "images-transposed", "images"],
)
def test_the_env_gets_the_action_for_the_current_statistics(learn, env_class, wrap):
    def make_model(env):
        return small(TD3, wrap(DummyVecEnv([lambda: env])), train_freq=5)

    expected, earlier = {}, []

    def predict(callback):
        vec_normalize = callback.model.get_vec_normalize_env()
        if earlier and not callback.locals["dones"][0]:
            observation = earlier[-1].normalize_obs(vec_normalize.get_original_obs())
            expected[callback.n_calls] = callback.model.predict(observation)[0][0]
        earlier.append(copy.deepcopy(vec_normalize))
        assert callback.training_env.unroller.observation_space == env_class().observation_space

    model = learn(env_class, make_model, 12, callback=EachStep(predict))
    del expected[12]
    np.testing.assert_allclose(stored(model, "actions")[list(expected)], list(expected.values()), atol=1e-5)
    model.train(1, 4)
    if env_class is Camera:
        images, raw = stored(model, "next_observations")["image"], Camera().observe(EPISODE)["image"]
        is_transposed = model.observation_space["image"].shape[0] == 3
        np.testing.assert_array_equal(images[EPISODE - 1], raw.transpose(2, 0, 1) if is_transposed else raw)


def test_statistics_count_each_observation_once_and_the_return_restarts_after_a_gap(learn):
    def lose_a_row(callback):
        """The row of the third step is taken away, and with it the steps into it and out of it."""
        if callback.n_calls == 2:
            callback.training_env.unroller.gather_unroll_results(1)

    vec_normalize = VecNormalize(VecMonitor(DummyVecEnv([Ramp])), gamma=1)
    model = learn(Ramp, small(SAC, vec_normalize), 6, callback=EachStep(lose_a_row))
    np.testing.assert_array_equal(stored(model, "observations")[:, 0], [-5, 1, 4, 5])
    for statistics, values in [
        (vec_normalize.obs_rms, [-5, 1, 2, 4, 5, 6]),
        (vec_normalize.ret_rms, [1, 3, 5, 11]),
    ]:
        assert statistics.count == pytest.approx(len(values), abs=1e-3)
        assert statistics.mean.flat[0] == pytest.approx(np.mean(values), abs=1e-3)


def test_a_call_without_steps_leaves_the_statistics_alone(learn):
    model = learn(Ramp, lambda env: small(SAC, VecNormalize(DummyVecEnv([lambda: env]))), 0)
    np.testing.assert_array_equal(moments(model.env.obs_rms), [0, 0, 1, 1, 1e-4])


@pytest.mark.parametrize("kind", [TQC, CrossQ])
def test_contrib_models_learn_and_act_on_their_updates(learn, kind):
    def make_model(env):
        return small(kind, env, use_sde=True, train_freq=6, gradient_steps=3, learning_rate=0.01)

    errors = []

    def compare(callback):
        model = callback.model
        model.actor.log_std.data.fill_(-30)
        greedy, _ = model.predict(model._last_obs, deterministic=True)
        errors.append(np.abs(callback.locals["actions"] - greedy).max())

    model = learn(Ramp, make_model, 18, callback=EachStep(compare))
    assert model._n_updates >= 6
    assert min(errors[:6]) > 1e-4  # exploration, before the log_std above is sent
    assert errors[12] > 1e-4  # chosen before the second round of updates
    assert max(errors[13:]) < 1e-5


@pytest.mark.system
def test_a_loaded_crossq_with_frozen_statistics_acts_the_same_in_a_spawned_unroller(tmp_path):
    first = small(CrossQ, VecNormalize(make_vec_env(Ramp)), use_sde=True, learning_starts=8, gradient_steps=3)
    first.learn(12).actor.log_std.data.fill_(-30)
    first.save(tmp_path / "model")
    first.env.save(tmp_path / "statistics")
    vec_normalize = VecNormalize.load(tmp_path / "statistics", make_vec_env(Ramp))
    vec_normalize.training = False
    model = CrossQ.load(tmp_path / "model", vec_normalize, gradient_steps=0)

    def make_env():  # the unroller cannot import this module
        return gym.wrappers.TransformObservation(
            gym.wrappers.TransformAction(gym.make("Pendulum-v1"), lambda a: a[:1], spaces.Box(-1, 1, (2,))),
            lambda observation: observation[1:],
            spaces.Box(-1e3, 1e3, (2,)),
        )

    learn_in_real_time(make_env, model, 20, step_interval=0.002, reset_num_timesteps=False)
    for name in ("obs_rms", "ret_rms"):
        np.testing.assert_array_equal(
            moments(getattr(vec_normalize, name)), moments(getattr(first.env, name))
        )
    expected, _ = first.predict(first.env.normalize_obs(stored(model, "observations")), deterministic=True)
    assert len(expected) == 20
    np.testing.assert_allclose(stored(model, "actions"), expected, atol=1e-5)


class OwnFormula(VecNormalize):
    def normalize_obs(self, obs):
        return obs


@pytest.mark.parametrize(
    ("message", "wrap"),
    [
        ("VecFrameStack around VecNormalize", lambda env: VecFrameStack(VecNormalize(env), 2)),
        ("VecFrameStack inside VecNormalize", lambda env: VecNormalize(VecFrameStack(env, 2))),
        ("VecNormalize inside VecNormalize", lambda env: VecNormalize(VecNormalize(env))),
        ("OwnFormula.normalize_obs", OwnFormula),
    ],
)
def test_observations_that_the_unroller_could_not_reproduce_are_refused(learn, message, wrap):
    with pytest.raises(ConfError, match=message):
        learn(Ramp, small(SAC, wrap(make_vec_env(Ramp))), 1)


def test_statistics_for_another_env_are_refused(learn):
    with pytest.raises(ConfError, match="made for another env"):
        learn(Ramp, small(SAC, VecNormalize(make_vec_env(Camera))), 1)


def test_other_contrib_algorithms_are_refused(learn):
    with pytest.raises(ConfError, match=r"QRDQN.*TQC or CrossQ"):
        learn(Ramp, small(QRDQN, gym.make("CartPole-v1")), 1)


def test_sb3_contrib_is_optional(learn, monkeypatch):
    monkeypatch.setitem(sys.modules, "sb3_contrib", None)  # as if it were not installed
    assert learn(Ramp, small(SAC, Ramp()), 1).num_timesteps == 1
