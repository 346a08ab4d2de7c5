"""learn_in_real_time against the real library. Each run spawns a process, so each checks several things."""

import json
import subprocess
import sys
import time

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import DDPG, DQN, PPO, SAC, TD3, HerReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback, CheckpointCallback, EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.logger import KVWriter, Logger
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack

from alf_async import ConfError
from alf_async.integrations.sb3 import learn_in_real_time

pytestmark = pytest.mark.system

STEPS = spaces.Box(0, 1e6, (1,))
TORQUES = spaces.Box(np.float32([0.25, -1.25]), np.float32([0.75, 0]))
CAMERA = spaces.Dict(steps=STEPS, image=spaces.Box(0, 255, (36, 40, 3), np.uint8))


def small():
    """Made anew for each model, since SAC adds to its policy_kwargs."""
    return {
        "buffer_size": 1000,
        "batch_size": 8,
        "policy_kwargs": {"net_arch": [8]},
        "seed": 0,
        "device": "cpu",
    }


def counting_env(action_space=TORQUES, observation_space=STEPS, log=None):
    """A factory of envs whose course does not depend on the actions. Local, so that it is pickled whole."""

    class Counting(gym.Env):
        """Episodes take 10 steps, and end in turn by termination and by a time limit."""

        def __init__(self):
            self.observation_space, self.action_space, self.steps = observation_space, action_space, 0
            self.note("open")

        def note(self, event):
            if log:
                with open(log, "a") as file:
                    print(json.dumps(event), file=file)

        def observe(self, value):
            if not isinstance(self.observation_space, spaces.Dict):
                return np.float32([value])
            image = np.arange(36 * 40 * 3).reshape(36, 40, 3) + int(value)
            return {"steps": np.float32([value]), "image": image.astype(np.uint8)}

        def reset(self, *, seed=None, options=None):
            return self.observe(self.steps + 0.5), {}

        def step(self, action):
            self.note(np.asarray(action).tolist())
            self.steps += 1
            terminated, truncated = self.steps % 20 == 10, self.steps % 20 == 0
            info = {"is_success": terminated} if terminated or truncated else {"height": 2.0}
            return self.observe(self.steps), float(self.steps), terminated, truncated, info

        def safe_stop(self):
            self.note("safe_stop")

        def close(self):
            self.note("close")

    return Counting


def events(log):
    return [json.loads(line) for line in log.read_text().splitlines()]


class Watch(BaseCallback, KVWriter):
    """Keeps what `look(callback)` gives at each step, and what the model logs."""

    def __init__(self, look):
        super().__init__()
        self.look, self.seen = look, []
        self.dumps = []

    def _init_callback(self):
        self.model.set_logger(Logger(None, [self]))

    def write(self, key_values, key_excluded, step=0):
        self.dumps.append(dict(key_values))

    def _on_step(self):
        self.seen.append(self.look(self))
        return True


def assert_same_replay(ours, theirs):
    for name in ("pos", "observations", "next_observations", "rewards", "dones", "timeouts"):
        np.testing.assert_equal(getattr(ours.replay_buffer, name), getattr(theirs.replay_buffer, name), name)


def test_sac_stores_logs_and_saves_what_learn_does(tmp_path):
    log = tmp_path / "env.log"

    def make_model(env):
        return SAC("MlpPolicy", env, learning_rate=lambda left: left * 1e-3, learning_starts=20, **small())

    def look(callback):
        return callback.num_timesteps, callback.locals["infos"][0].get("height"), callback.model._n_updates

    their_watch, watch = Watch(look), Watch(look)
    theirs = make_model(counting_env()()).learn(80, their_watch, log_interval=2)
    evaluation = EvalCallback(Monitor(counting_env()()), n_eval_episodes=1, eval_freq=80, verbose=0)
    callbacks = [watch, CheckpointCallback(40, tmp_path, save_replay_buffer=True)]
    options = {"step_interval": 0, "queue_size": 4, "info_keys": ["height"], "log_interval": 2}
    ours = learn_in_real_time(
        counting_env(log=log), make_model, 80, callback=[*callbacks, evaluation], **options
    )

    opened, *actions, stopped, closed = events(log)
    assert (opened, len(actions), stopped, closed) == ("open", 80, "safe_stop", "close")
    assert_same_replay(ours, theirs)
    np.testing.assert_allclose(
        ours.replay_buffer.actions[:80, 0], (8 * np.array(actions) - [4, -5]) / [2, 5], atol=1e-6
    )
    assert watch.seen == their_watch.seen
    assert ours._n_updates == theirs._n_updates == 60
    keys = ["rollout/ep_rew_mean", "rollout/ep_len_mean", "rollout/success_rate", "time/total_timesteps"]
    logged = [[dump[key] for key in keys] for dump in watch.dumps if keys[0] in dump]
    assert logged == [[dump[key] for key in keys] for dump in their_watch.dumps]
    assert watch.dumps[1]["train/learning_rate"] == their_watch.dumps[1]["train/learning_rate"] < 1e-3
    assert watch.dumps[1]["real_time/rate"] > 0
    assert evaluation.last_mean_reward == 55

    checkpoint = SAC.load(tmp_path / "rl_model_40_steps.zip", counting_env()())
    checkpoint.load_replay_buffer(tmp_path / "rl_model_replay_buffer_40_steps.pkl")
    assert checkpoint.learn(10, reset_num_timesteps=False).num_timesteps == 50
    assert vars(ours).keys() == vars(theirs).keys()
    with pytest.raises(ConfError, match="make another env"):
        evaluate_policy(ours, ours.get_env())


def test_dqn_with_images_keeps_its_schedules_and_acts_on_them(tmp_path):
    def make_model(env):
        return DQN(
            "MultiInputPolicy",
            env,
            learning_starts=20,
            learning_rate=1e-6,
            target_update_interval=15,
            exploration_fraction=0.4,
            exploration_final_eps=0,
            **small(),
        )

    def look(callback):
        model = callback.model
        synced = torch.equal(model.q_net.q_net[-1].weight, model.q_net_target.q_net[-1].weight)
        return model.exploration_rate, model._n_updates, synced

    factory = counting_env(spaces.Discrete(50), CAMERA)
    their_watch, watch = Watch(look), Watch(look)
    theirs = make_model(factory()).learn(100, their_watch)
    ours = make_model(factory())
    with torch.no_grad():
        for network in (ours.q_net, ours.q_net_target):
            network.q_net[-1].bias[7] = 1000  # only the learner's weights know that 7 is best
    own_env = ours.env
    assert learn_in_real_time(factory, ours, 100, step_interval=0, queue_size=4, callback=watch) is ours

    assert ours.env is own_env
    assert_same_replay(ours, theirs)
    assert ours.replay_buffer.observations["image"].shape[2:] == (3, 36, 40)
    assert watch.seen == their_watch.seen
    assert {synced for *_, synced in watch.seen[30:]} == {True, False}
    actions = ours.replay_buffer.actions[:100].ravel()
    assert len(set(actions[:20])) > 5
    assert set(actions[55:]) == {7}
    ours.save(tmp_path / "dqn")
    assert DQN.load(tmp_path / "dqn").predict(factory().reset()[0], deterministic=True)[0] == 7


@pytest.mark.filterwarnings("ignore:`n_steps=3` is ignored")  # said by every load, though it is not
def test_a_loaded_td3_goes_on_across_a_gap_and_makes_up_its_updates_until_a_callback_stops_it(tmp_path):
    class SlowAtFirst(TD3):
        def train(self, gradient_steps, batch_size):
            if self._n_updates == first._n_updates:
                super().train(gradient_steps, batch_size)
                while self.env.unroller.stats().dropped_steps < 15:
                    time.sleep(0.01)
            else:
                self._n_updates += gradient_steps  # takes no time, so that any machine catches up

    owed = []

    class StopWhenMadeUp(BaseCallback):
        def _on_step(self):
            owed.append((self.n_calls - 1) // 2 * 3 - (model._n_updates - first._n_updates))
            return self.n_calls <= 60 or owed[-1] > 0

        def _on_training_end(self):
            self.events_by_now = events(log)

    log = tmp_path / "env.log"
    settings = {"learning_starts": 10, "n_steps": 3, "train_freq": 2, "gradient_steps": 3}
    first = TD3("MlpPolicy", counting_env()(), **settings, **small() | {"buffer_size": 10_000}).learn(26)
    first.save(tmp_path / "td3")
    first.save_replay_buffer(tmp_path / "replay")
    model = SlowAtFirst.load(tmp_path / "td3")
    model.load_replay_buffer(tmp_path / "replay")

    callback = StopWhenMadeUp()
    options = {"step_interval": 0.005, "queue_size": 20, "reset_num_timesteps": False}
    learn_in_real_time(counting_env(log=log), model, 100_000, callback=callback, **options)

    assert max(owed) >= 9
    assert min(owed) == owed[-1] == 0
    assert callback.events_by_now[-2:] == ["safe_stop", "close"]
    stored = 26 + len(owed) - 1  # all but the step at which the callback stopped it
    assert (model.num_timesteps, model.replay_buffer.pos, model.env) == (stored + 1, stored, None)
    assert not torch.equal(next(model.critic.parameters()), next(first.critic.parameters()))
    replay = model.replay_buffer
    before, after = replay.observations[:stored].ravel(), replay.next_observations[:stored].ravel()
    np.testing.assert_array_equal(before // 1 + 1, after)
    assert (np.diff(after[26:]) > 1).any()
    # An n-step return ends exactly where the next stored step does not follow on.
    ends = np.logical_or(replay.dones, replay.timeouts)[: stored - 1].ravel()
    np.testing.assert_array_equal(ends, after[:-1] != before[1:])
    assert all(episode["l"] == 10 for episode in model.ep_info_buffer)


@pytest.mark.parametrize("kind", [TD3, DDPG])
def test_action_noise_is_added_to_the_scaled_action_and_restarts_with_each_episode(learn, kind, tmp_path):
    class Ramp(ActionNoise):
        def reset(self):
            self.level = 0

        def __call__(self):
            self.level += 0.4
            return np.full(2, self.level)

    model = kind(
        "MlpPolicy", counting_env()(), action_noise=Ramp(), learning_starts=0, gradient_steps=0, **small()
    )
    for parameter in model.policy.parameters():
        parameter.detach().zero_()
    learn(counting_env(log=tmp_path / "log"), model, 11)
    actions = np.array(events(tmp_path / "log")[1:12])[[0, 1, 2, 10]]
    np.testing.assert_allclose(8 * actions, [[4.8, -3], [5.6, -1], [6, 0], [4.8, -3]], atol=1e-6)


def sac(env=None, **keywords):
    return SAC("MlpPolicy", env or counting_env()(), **small(), **keywords)


def her():
    goals = spaces.Dict(observation=STEPS, achieved_goal=STEPS, desired_goal=STEPS)
    return SAC(
        "MultiInputPolicy", counting_env(TORQUES, goals)(), replay_buffer_class=HerReplayBuffer, **small()
    )


class OwnActions(SAC):
    def predict(self, *args, **kwargs):
        return super().predict(*args, **kwargs)


REFUSED = {
    "PPO": lambda: PPO("MlpPolicy", counting_env()(), device="cpu"),
    "HerReplayBuffer": her,
    "optimize_memory_usage": lambda: sac(
        optimize_memory_usage=True, replay_buffer_kwargs={"handle_timeout_termination": False}
    ),
    "n_envs=2": lambda: sac(make_vec_env(counting_env(), 2)),
    "OwnActions.predict": lambda: OwnActions("MlpPolicy", counting_env()(), **small()),
    "neither a model nor a function": lambda: SAC,
}


@pytest.mark.parametrize("name", REFUSED)
def test_unsupported_models_are_refused_before_the_env_is_opened(name, tmp_path):
    with pytest.raises(ConfError, match=name):
        learn_in_real_time(counting_env(log=tmp_path / "log"), REFUSED[name](), 10, step_interval=0.01)
    assert not (tmp_path / "log").exists()


@pytest.mark.parametrize(
    "option", ["num_envs", "num_unrollers", "max_env_steps", "greedy", "greedy_episodes", "queue_sise"]
)
def test_unsupported_options_are_refused(option):
    with pytest.raises(ConfError, match=option):
        learn_in_real_time(counting_env(), sac, 10, step_interval=0, **{option: "greedy" in option or 2})


@pytest.mark.parametrize(
    ("name", "wrap"),
    [
        ("TimeLimit", lambda env, _: gym.wrappers.TimeLimit(env, 5)),
        ("VecFrameStack", lambda env, _: VecFrameStack(DummyVecEnv([lambda: env]), 2)),
        ("Monitor", lambda env, folder: Monitor(env, str(folder))),
        ("Counting", lambda *_: counting_env()()),
    ],
)
def test_the_model_must_be_built_on_the_bare_stand_in(learn, name, wrap, tmp_path):
    with pytest.raises(ConfError, match=f"built on {name}"):
        learn(counting_env(), lambda env: sac(wrap(env, tmp_path)), 1)


def test_a_model_for_another_env_is_refused_before_anything_moves(learn, tmp_path):
    with pytest.raises(ConfError, match=r"made for another env.*Action spaces"):
        learn_in_real_time(counting_env(spaces.Box(-1, 1), log=tmp_path / "log"), sac(), 10, step_interval=0)
    assert [event for event in events(tmp_path / "log") if event != "safe_stop"] == ["open", "close"]
    with pytest.raises(ConfError, match="vector env of 2"):
        learn(lambda: gym.vector.SyncVectorEnv([counting_env()] * 2), sac(), 1)


def test_a_missing_extra_gives_its_install_command():
    code = "import sys; sys.modules['stable_baselines3'] = None; import alf_async.integrations.sb3"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert 'pip install ".[sb3]"' in result.stderr.splitlines()[-1]
