"""Batches in hindsight, held against what the env itself would have given for their goals."""

import dataclasses
import enum
import functools
import os
import re
from collections import Counter
from typing import NamedTuple

import gymnasium as gym
import numpy as np
import pytest
import torch
from goal_envs import Corridor, Costly, SaysWhereItEnds
from gymnasium import wrappers
from internal.config import TrainerConfig
from internal.training import build_agent, learner_for
from training.learners.test_learners import Echo
from unrollers import SyncUnroller

from alf_async import StepType
from alf_async.algorithms import OffPolicyAlgorithm, Update, XqcAlgorithm
from alf_async.transformers import FrameStacker, ObservationNormalizer, RewardNormalizer

GAMMA = 0.9


class Spy(OffPolicyAlgorithm):
    gamma = GAMMA

    def __init__(self, task):
        super().__init__()
        self.policy = Echo()

    def make_optimizers(self):
        return {}

    def update(self, batch):
        self.batch = batch
        return Update({}, td_error=torch.ones(len(batch.reward)))


class Still(torch.nn.Module):
    def forward(self, observation):
        return torch.zeros(len(torch.utils._pytree.tree_leaves(observation)[0]), 1)


def gather(make_env, steps=600, **options):
    with SyncUnroller(make_env, lambda *spaces: Still(), seed=0, **options) as unroller:
        unroller.update_parameter(Still())
        return unroller.layout, unroller.gather_unroll_results(steps).rows


def whole_episodes(make, **options):
    layout, rows = gather(make, **options)
    ends = rows[rows["step_type"] == StepType.LAST]
    last = np.array(
        [ends["sequence"][ends["source"] == source].max() for source in np.unique(ends["source"])]
    )
    return layout, rows[rows["sequence"] <= last[rows["source"]]]


def learn(layout, rows, ctor=Spy, resumes=False, **settings):
    settings = {"initial_collect_steps": 0, "mini_batch_size": 500, **settings}
    config = TrainerConfig(algorithm_ctor=ctor, **settings)
    agent = build_agent(config, layout.observation_space, layout.action_space, 3)
    learner = learner_for(agent, config, layout, 3)
    for start in range(0, len(rows), 30):
        (learner.restore if resumes else learner.add)(rows[start : start + 30])
    list(learner.train(0))
    return next(iter(agent.members.values()))


def assert_true_to_the_env(batch, env, steps=1, reward=lambda plain, place: plain, share=0.8):
    """Plays each sample's steps again for the goal that it has. Returns how many ended in which way."""
    seen, after = (
        {key: value.flatten(1) for key, value in each.items()}
        for each in (batch.observation, batch.next_observation)
    )
    assert (seen["desired_goal"] == after["desired_goal"][:, :1]).all()
    assert (after["desired_goal"] == seen["desired_goal"][:, :1]).all()
    kinds = Counter()
    for index, goal in enumerate(seen["desired_goal"][:, 0].tolist()):
        episode, at = env.history[int(seen["observation"][index, -1])]
        assert goal in [episode[0]["goal"], *(step["place"] for step in episode[at + 1 :])]
        total, discount = 0.0, 1.0
        for step in episode[at + 1 : at + 1 + steps]:
            total += discount * reward(env.miss + (step["place"] == goal), step["place"])
            discount *= GAMMA * (step["place"] not in (env.pit, goal if env.ends_at_goal else None))
            if not discount:
                break
        assert (batch.reward[index], batch.discount[index]) == pytest.approx((total, discount), abs=1e-5)
        assert after["observation"][index, -1] == step["name"]
        kinds["other goal"] += goal != step["goal"]
        kinds["far goal"] += goal not in (step["goal"], step["place"])
        kinds["fell"] += step["place"] == env.pit
    assert 0.5 * share <= kinds["other goal"] / len(batch.reward) <= share + 0.05
    return kinds


@pytest.mark.parametrize("steps", [1, 3])
@pytest.mark.parametrize("kind", [Corridor, SaysWhereItEnds])
@pytest.mark.parametrize(("ends_at_goal", "miss"), [(False, -1), (False, 0), (True, -1), (True, 0)])
def test_rewards_and_endings_are_those_of_the_new_goal(kind, ends_at_goal, miss, steps, caplog):
    """Three envs share a replay that wraps around."""
    make = functools.partial(kind, {}, ends_at_goal, -2, miss)
    layout, rows = whole_episodes(make, num_envs=3, steps=400)
    batch = learn(layout, rows, mini_batch_length=steps + 1, replay_buffer_length=100).algorithm.batch
    kinds = assert_true_to_the_env(batch, make(), steps)
    assert kinds["far goal"] and kinds["fell"] and not caplog.messages


def test_the_new_goals_reach_a_batch_from_a_replay_that_is_kept_on_the_device(monkeypatch):
    monkeypatch.setattr("alf_async.training.learners.device_columns.spare_bytes", lambda device: 10**6)
    make = functools.partial(Corridor, {}, False, -2, -1)
    batch = learn(*whole_episodes(make, steps=200), replay_buffer_length=100).algorithm.batch
    assert assert_true_to_the_env(batch, make())["far goal"]


def test_the_step_that_reached_the_real_goal_does_not_end_the_way_to_another():
    """The real goal lies at 1, and the episode ends only on the second visit."""

    class Twice(Corridor):
        def step(self, action):
            seen, reward, _, truncated, info = super().step(action)
            return seen, reward, [each["place"] for each in self.episode].count(1) == 2, truncated, info

    layout, rows = whole_episodes(lambda: Twice(goals=[1]))
    last = rows["observation/observation"][rows["discount"] == 0]
    batch = learn(layout, rows, mini_batch_length=4).algorithm.batch
    has_ended = np.isin(batch.next_observation["observation"][:, 0], last)
    is_real = (batch.observation["desired_goal"][:, 0] == 1).numpy()
    assert (has_ended & ~is_real).any()
    assert ((batch.discount == 0).numpy() == (has_ended & is_real)).all()


@pytest.mark.parametrize(
    "settings",
    [
        {"data_transformer_ctor": functools.partial(FrameStacker, stack_size=3), "mini_batch_length": 3},
        {"priority_replay": True},
        {"resumes": True},
        {"hindsight_share": 0.3},
        {"hindsight_share": 0},
    ],
)
def test_it_goes_with_the_learners_other_settings(settings):
    env = Corridor()
    batch = learn(*whole_episodes(lambda: env), **settings).algorithm.batch
    steps, share = settings.get("mini_batch_length", 2) - 1, settings.get("hindsight_share", 0.8)
    assert assert_true_to_the_env(batch, env, steps, share=share)["other goal"] or not share


class Bonus(gym.Wrapper):
    """Its `step` changes the reward, and nothing says how."""

    def step(self, action):
        seen, reward, *rest = self.env.step(action)
        return seen, reward + 5 * (reward == 0), *rest


class DeclaredBonus(Bonus):
    def compute_reward(self, achieved_goal, desired_goal, info):
        reward = self.env.get_wrapper_attr("compute_reward")(achieved_goal, desired_goal, info)
        return 5.0 if reward == 0 else reward  # which takes no batch


class LikeSb3(Corridor):
    def compute_reward(self, achieved_goal, desired_goal, info):
        cost = info["cost"] if isinstance(info, dict) else np.array([each["cost"] for each in info])
        # For a batch with a dict as its info, this is wrong and has the right shape.
        return super().compute_reward(achieved_goal, desired_goal, info) - (
            np.max(cost) if isinstance(info, dict) else cost
        )


def less_the_cost(plain, place):
    return plain - place % 3 / 8


@pytest.mark.parametrize(
    ("kind", "wrap", "reward"),
    [
        (
            Corridor,
            lambda env: wrappers.ClipReward(wrappers.TransformReward(env, lambda r: 4 * r + 1), -2, 2),
            lambda plain, place: max(4 * plain + 1, -2),
        ),
        (Corridor, DeclaredBonus, lambda plain, place: plain or 5),
        (Corridor, lambda env: wrappers.FrameStackObservation(env, 3), lambda plain, place: plain),
        (Costly, gym.Wrapper, less_the_cost),
        (LikeSb3, gym.Wrapper, less_the_cost),
    ],
)
def test_it_follows_wrappers_and_info(kind, wrap, reward, caplog):
    env = kind()
    batch = learn(*whole_episodes(lambda: wrap(env), info_keys=["cost"])).algorithm.batch
    assert_true_to_the_env(batch, env, reward=reward)
    assert not caplog.messages


def test_steps_that_were_stored_without_the_info_keep_their_goals(caplog):
    env = Costly()
    (_, old), (layout, _) = whole_episodes(lambda: env), gather(Costly, 1, info_keys=["cost"])
    batch = learn(layout, old, resumes=True).algorithm.batch
    assert_true_to_the_env(batch, env, reward=less_the_cost, share=0)
    assert not caplog.messages


class Kind(enum.Enum):
    SPARSE = enum.auto()


class Limits(NamedTuple):
    near: float


@dataclasses.dataclass(slots=True)
class Task:
    limits: Limits
    kind: Kind = Kind.SPARSE

    def reward(self, achieved_goal, desired_goal, info):
        is_near = self.distance(achieved_goal, desired_goal) < self.limits.near
        return is_near - 1.0 if self.kind is Kind.SPARSE else None

    @staticmethod
    def distance(*goals):
        return np.linalg.norm(np.subtract(*goals), axis=-1)


class Delegates(Corridor):
    def __init__(self):
        super().__init__()
        self.port = open(os.devnull)  # noqa: SIM115
        self.compute_reward = Task(Limits(0.5)).reward

    def close(self):
        self.port.close()


def test_the_reward_may_come_from_a_helper_of_an_env_that_cannot_be_pickled():
    env = Delegates()
    assert_true_to_the_env(learn(*whole_episodes(lambda: env)).algorithm.batch, env)


class AsksThePlant(Corridor):
    def __init__(self, port):
        super().__init__()
        self.port = port

    def compute_reward(self, *arguments):
        os.write(self.port, b"?")
        return super().compute_reward(*arguments)


class OpensThePlant(AsksThePlant):
    def compute_reward(self, *arguments):
        with open(self.port, "wb", closefd=False) as port:
            port.write(b"?")
        return Corridor.compute_reward(self, *arguments)


@pytest.mark.parametrize("kind", [AsksThePlant, OpensThePlant])
def test_the_learner_never_reaches_the_plant(kind, tmp_path, caplog):
    with open(tmp_path / "port", "wb") as port:
        layout, rows = gather(lambda: kind(port.fileno()), 100)
        before = (tmp_path / "port").read_bytes()
        learn(layout, rows)
        assert (tmp_path / "port").read_bytes() == before != b""
    assert ["cannot reach the plant" in message for message in caplog.messages] == [True]


class IgnoresItsArguments(Corridor):
    def compute_reward(self, achieved_goal, desired_goal, info):
        return info["cost"]


class WithoutTheMethod(gym.Env):
    observation_space, action_space = Corridor.observation_space, Corridor.action_space

    def __init__(self):
        self.reset, self.step = (env := Corridor()).reset, env.step


def in_other_units(env):
    return wrappers.TransformObservation(env, lambda seen: {key: seen[key] / 10 for key in seen}, None)


@pytest.mark.parametrize(
    ("make", "keys", "reason"),
    [
        (lambda: Bonus(Corridor()), [], "gives 0 for a step whose reward is 5"),
        (lambda: in_other_units(Corridor()), [], "gives 0 for a step whose reward is -1"),
        (Costly, [], "KeyError: 'cost'"),
        (IgnoresItsArguments, ["cost"], "must judge by its first two arguments"),
        (WithoutTheMethod, [], "no compute_reward"),
        (lambda: wrappers.FlattenObservation(Corridor()), [], "a wrapper takes achieved_goal"),
    ],
)
def test_where_it_cannot_be_used_the_run_says_why_once_and_learns_the_real_goals(make, keys, reason, caplog):
    layout, rows = gather(make, info_keys=keys)
    batch = learn(layout, rows).algorithm.batch
    assert [reason in message for message in caplog.messages] == [True]
    plain = learn(layout, rows, hindsight_share=0).algorithm.batch
    torch.testing.assert_close(batch[:2], plain[:2])
    torch.testing.assert_close(batch[2:], plain[2:])
    assert len(caplog.messages) == 1


def test_scales_cover_a_reward_that_never_came_and_a_goal_that_never_varied():
    steps = whole_episodes(lambda: SaysWhereItEnds(miss=0, goals=[100]))
    batch = learn(*steps, data_transformer_ctor=[ObservationNormalizer, RewardNormalizer]).algorithm.batch
    assert 1 < batch.reward.max() < 2 and len(batch.observation["desired_goal"].unique()) > 5
    assert batch.observation["desired_goal"].abs().max() < 2
    xqc = learn(*steps, XqcAlgorithm, mini_batch_size=8).algorithm
    assert 1 < xqc.reward_scale(torch.tensor(1 / (1 - xqc.gamma))) < 5  # the value of staying at the goal


SPY = """
import sys
from alf_async import config
from alf_async.algorithms import {0}Algorithm

class Watched({0}Algorithm):
    def update(self, batch):
        goals = batch.observation["desired_goal"]
        print(f"reached {{int((goals < 100).sum())}}, imported {{'goal_envs' in sys.modules}}")
        return super().update(batch)

config("TrainerConfig", algorithm_ctor=Watched, initial_collect_steps=60, mini_batch_size=64)
config("TrainerConfig", unroll_length=20)
config("TrainerConfig", num_updates_per_train_iter=1, compile_updates=False, random_seed=1, learner_threads=1)
"""


def train(runs, algorithm, root, *settings, env=None):
    (conf := runs.folder / f"{algorithm}.py").write_text(SPY.format(algorithm))
    kwargs = {"log": str(runs.folder / "opened"), "goals": [100], **(env or {})}
    lines = ["create_environment.env_name='goal_envs:Corridor-v0'", f"create_environment.env_kwargs={kwargs}"]
    lines += [line if line.startswith("create_") else f"TrainerConfig.{line}" for line in settings]
    flags = [f"--conf_param={line}" for line in lines]
    run = runs.command(f"--conf={conf}", f"--root_dir={runs.folder / root}", *flags).finish()
    run.reached = [int(count) for count in re.findall(r"reached (\d+)", run.output)]
    return run


def test_runs_learn_in_hindsight_by_default_and_open_the_plant_once(runs):
    workers = "create_environment.env_processes=True"
    first = train(runs, "Xqc", "first", "num_env_steps=100", "async_unroll=True", workers)
    assert "imported False" in first.output and "imported True" not in first.output
    prior = f"prior_data={str(runs.folder / 'first')!r}", "num_env_steps=100"
    only_prior = train(runs, "Td3", "second", *prior, "prior_data_share=1")
    for run in first, only_prior:
        assert min(run.reached) > 32 and "hindsight" not in run.output.replace(str(runs.folder), "")

    other_rewards = train(runs, "Sac", "third", *prior, env={"miss": 0})
    assert 16 < min(other_rewards.reached) <= max(other_rewards.reached) <= 32
    assert other_rewards.output.count("The prior data is not learned from in hindsight") == 1
    assert len((runs.folder / "opened").read_text().split()) == 3


def test_an_on_policy_run_says_that_it_does_not(runs):
    run = train(runs, "Ppo", "root", "num_env_steps=20")
    assert run.output.count("since the algorithm is on-policy") == 1


@pytest.mark.slow
def test_a_goal_that_chance_hardly_finds_is_learned(runs):
    (conf := runs.folder / "bits.gin").write_text(
        """import goal_envs
create_environment.env_factory = @Bits
TrainerConfig.algorithm_ctor = @DqnAlgorithm
DqnAlgorithm.gamma = 0.9
TrainerConfig.num_env_steps = 8000
TrainerConfig.compile_updates = False
TrainerConfig.learner_threads = 1
TrainerConfig.random_seed = 1
TrainerConfig.evaluate = True
TrainerConfig.eval_interval = 1000000
TrainerConfig.num_eval_episodes = 50
"""
    )
    run = runs.command(f"--conf={conf}", f"--root_dir={runs.root_dir}")
    assert run.finish().summary["eval_return"] > 0.8
