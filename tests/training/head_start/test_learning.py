"""What the learner makes of a base, of demonstrations and of a reward function."""

import functools
import logging

import numpy as np
import pytest
import torch
from commands import export_dataset
from folders import ROOT
from gymnasium import spaces
from internal.config import TrainerConfig, load_conf
from internal.core import map_nest
from internal.training import with_defaults
from training.head_start.cues import Counting, build, controller, episodes, layout_of, store
from training.learners.test_learners import OffPolicySpy

from alf_async import ConfError
from alf_async.algorithms import (
    DqnAlgorithm,
    PpoAlgorithm,
    Progress,
    SacAlgorithm,
    Td3Algorithm,
    Update,
    XqcAlgorithm,
)
from alf_async.training.learners.relabeling import Relabeler
from alf_async.transformers import ActionHistory, FrameStacker, ObservationNormalizer

SMALL = {"actor_hidden_sizes": (32,), "critic_hidden_sizes": (16,)}
CONTINUOUS = [functools.partial(kind, **SMALL) for kind in (XqcAlgorithm, SacAlgorithm, Td3Algorithm)]
BASED = layout_of(has_base=True)


class Spy(OffPolicySpy):
    def __init__(self, task):
        super().__init__(task)
        self.shown, self.critic_batches, self.policy.weight = [], [], torch.nn.Parameter(torch.ones(1))

    def update(self, batch):
        self.seen.append(batch)
        return Update({})

    def imitation_loss(self, batch):
        self.shown.append(batch)
        return self.policy.weight.sum()

    def update_critics(self, batch):
        self.critic_batches.append(batch)
        return Update({})


def batch_of(agent, learner):
    list(learner.train(1))
    return agent.algorithm.seen[-1]


def rollout(agent, layout, rows):
    step = layout.seen.time_step(layout.as_seen(rows))
    with torch.no_grad():
        policy = agent.policy.eval()
        return policy.rollout_step(
            map_nest(lambda leaf: torch.tensor(leaf.copy()), step), policy.initial_state(len(rows))
        ).output


@pytest.mark.parametrize("transformers", [None, [ObservationNormalizer, FrameStacker, ActionHistory]])
def test_a_batch_has_the_executed_correction_and_both_base_actions(transformers):
    agent, learner = build(
        Spy, BASED, base_policy=controller, residual_scale=0.1, data_transformer_ctor=transformers
    )
    learner.add(episodes(BASED, 4))
    batch = batch_of(agent, learner)
    cue = batch.observation["base_action"] * 4  # 0.5 of a radius of 2
    assert {*cue.flatten().tolist()} == {-1, 1}
    assert torch.allclose(batch.action, 2.5 * cue)  # the 0.5 that was added, in units of 0.2
    assert {*batch.next_observation["base_action"].flatten().tolist()} == {-0.25, 0.25}
    assert agent.algorithm.task.action_space == spaces.Box(-1, 1, (1,))


@pytest.mark.parametrize("recorded", [layout_of(), BASED], ids=["without a base", "with another"])
def test_prior_data_gets_the_actions_of_this_runs_base(recorded, tmp_path):
    rows = np.stack([episodes(recorded, 3, source=source) for source in (0, 1)], 1).ravel()
    agent, learner = build(
        Spy, BASED, base_policy=Counting, prior_data=store(tmp_path / "shown", recorded, rows)
    )
    for seen in ((batch := batch_of(agent, learner)).observation, batch.next_observation):
        assert torch.allclose(12 + 2 * seen["base_action"][:, 0], 10.1 + seen["observation"][:, 1] / 10)


@pytest.mark.parametrize("ctor", CONTINUOUS, ids=["xqc", "sac", "td3"])
def test_the_correction_is_zero_for_the_bases_episodes_and_then_grows_with_steps_and_updates(ctor):
    agent, learner = build(ctor, BASED, base_policy=controller, base_episodes=3, residual_phase_in_steps=100)
    rows = episodes(BASED, 4)
    rows["episode_return"], rows["intervened"][8] = np.arange(24), True

    def largest_at(steps, updates):
        agent.set_progress(0, Progress(steps, updates, 0.0))
        return rollout(agent, BASED, rows).abs().max()

    learner.add(rows[:12])
    assert largest_at(10, 5) == 0
    learner.add(rows[12:18])
    assert largest_at(15, 0) == largest_at(20, 10) == 0
    assert 0 < largest_at(1000, 20) <= 0.1 + 1e-6
    learner.add(rows[18:])
    assert learner.figures() == {"base_return": (5 + 17) / 2, "residual_share": pytest.approx(0.1)}
    largest_at(70, 1000)
    assert learner.figures()["residual_share"] == 0.5
    assert len(list(learner.train(1))) > 0


def test_the_base_does_not_act_alone_for_ever_in_an_endless_episode():
    agent, _ = build(Spy, BASED, base_policy=controller)
    for steps in (0, 19_999, 20_000, 22_000):
        assert agent.residual.share == 0
        agent.set_progress(0, Progress(steps, steps, 0.0))
    assert agent.residual.share == 0.5


def test_a_larger_scale_is_phased_in_and_another_base_starts_over():
    def resumed(**settings):
        agent, learner = build(Spy, BASED, **{"base_policy": controller, "residual_scale": 0.1} | settings)
        agent.load_state_dict(first.state_dict())
        agent.residual.after_loading()
        if not Relabeler(BASED, settings.get("base_policy", controller), None).base_gives_the_same(rows):
            agent.residual.start_over()
        agent.set_progress(0, Progress(50_000, 50_000, 0.0))
        return agent, learner.figures()

    first, learner = build(Spy, BASED, base_policy=controller, residual_scale=0.1)
    learner.add(rows := episodes(BASED, 5))
    rows["base_action"][-1] = 0  # the plant was stopped there
    for steps in (25, 5000):
        first.set_progress(0, Progress(steps, steps, 0.0))
    assert resumed()[1] == resumed(residual_scale=0.05)[1] == {"base_return": 5, "residual_share": 1}
    assert resumed(base_policy=functools.partial(controller, gain=0.6))[1] == {
        "base_return": None,
        "residual_share": 0,
    }
    agent, figures = resumed(residual_scale=0.4)
    assert figures["residual_share"] == 0.25
    agent.set_progress(0, Progress(52_000, 52_000, 0.0))
    assert agent.residual.share == 0.5


def test_an_on_policy_algorithm_is_refused_a_base():
    with pytest.raises(ConfError, match="PpoAlgorithm is on-policy"):
        build(PpoAlgorithm, BASED, base_policy=controller)


@pytest.mark.parametrize(
    "ctor",
    [
        *CONTINUOUS,
        functools.partial(SacAlgorithm, **SMALL),
        functools.partial(DqnAlgorithm, hidden_sizes=(32,)),
    ],
    ids=["xqc", "sac", "td3", "discrete sac", "dqn"],
)
def test_a_pretrained_policy_explores_near_the_demonstrations_from_its_first_step(ctor, tmp_path):
    torch.manual_seed(0)
    layout = layout_of() if ctor in CONTINUOUS else layout_of(action_space=spaces.Discrete(5, start=10))
    rows = episodes(layout, 20)
    agent, learner = build(
        ctor, layout, prior_data=store(tmp_path / "shown", layout, rows), pretrain_updates=200
    )
    agent.algorithm.has_head_start = True
    agent.set_progress(0, Progress(0, 0, 0.0))
    assert len(list(learner.pretrain())) == 200
    errors = rollout(agent, layout, rows).flatten() - 12 - torch.tensor(rows["observation"][:, 0].copy())
    assert errors.abs().mean() < 0.35  # a random policy is 1.25 off


def test_pretraining_resumes_and_then_gives_way(tmp_path):
    layout = layout_of()
    settings = {"prior_data": store(tmp_path / "shown", layout, episodes(layout, 2)), "pretrain_updates": 5}
    _, first = build(Spy, layout, **settings)
    next(first.pretrain())
    agent, learner = build(Spy, layout, imitation_steps=100, num_updates_per_train_iter=100, **settings)
    learner.load_state_dict(first.state_dict())
    assert len(list(learner.pretrain())) == 4
    learner.add(episodes(layout, 2, act=lambda cue: 10 + 0 * cue))
    for steps, least, most in [(0, 85, 100), (50, 30, 65), (100, 0, 0)]:
        agent.algorithm.shown.clear()
        agent.set_progress(0, Progress(steps, 0, 0.0))
        list(learner.train(1))
        assert least <= len(agent.algorithm.shown) <= most
        assert all((batch.action > 10).all() for batch in agent.algorithm.shown)
    assert (agent.algorithm.critic_batches[-1].action == 10).any()


def test_imitation_ends_by_the_middle_of_a_run_and_a_longer_run_does_not_bring_it_back(tmp_path):
    layout = layout_of()
    settings = {"prior_data": store(tmp_path / "shown", layout, episodes(layout, 2)), "pretrain_updates": 5}
    (agent, learner), (resumed, later) = (build(Spy, layout, **settings) for _ in range(2))
    list(learner.pretrain())
    for steps, share in [(1500, 0.5), (3000, 0)]:
        agent.set_progress(0, Progress(steps, 1, steps / 6000))
        assert agent.members[""].stages.imitation_share == share
    later.load_state_dict(learner.state_dict())
    resumed.set_progress(0, Progress(3000, 1, 0.01))
    assert resumed.members[""].stages.imitation_share == 0


@pytest.mark.parametrize(
    ("settings", "ceiling"),
    [
        ({}, 4),
        ({"num_env_steps": 6000}, 4),
        ({"num_env_steps": 1600}, 8),
        ({"init_from": "simulator"}, 16),
        ({"init_from": "simulator", "max_updates_per_env_step": 3}, 3),
    ],
)
def test_a_short_run_and_a_moved_policy_get_more_updates_for_each_step(settings, ceiling):
    assert with_defaults(TrainerConfig(**settings), XqcAlgorithm).max_updates_per_env_step == ceiling


def test_another_runs_actor_rests_until_the_critics_have_learned_this_plant():
    agent, learner = build(Spy, layout_of())
    agent.algorithm.has_head_start = True
    learner.add(episodes(layout_of(), 2))
    for updates, whole in [(0, 0), (999, 0), (1000, 1)]:
        agent.set_progress(0, Progress(10, updates, 0.0))
        list(learner.train(1))
        assert len(agent.algorithm.seen) == whole
    assert len(agent.algorithm.critic_batches) == 2


def test_an_algorithm_that_cannot_imitate_is_refused_pretraining():
    with pytest.raises(ConfError, match="OffPolicySpy to define imitation_loss"):
        build(OffPolicySpy, layout_of(), pretrain_updates=1)


def test_takeovers_join_the_demonstrations_until_replay_forgets_them(tmp_path):
    layout = layout_of()
    shown = store(tmp_path / "shown", layout, episodes(layout, 1))
    settings = {"prior_data_share": 1, "mini_batch_size": 400, "replay_buffer_length": 24}
    agent, learner = build(Spy, layout, prior_data=shown, **settings)
    rows = episodes(layout, 8, act=lambda cue: 10 + 0 * cue)
    rows["intervened"][1:6], rows["prev_action"][1:6] = True, 14
    learner.add(rows[:24])
    actions = batch_of(agent, learner).action
    assert 160 < (actions == 14).sum() < 240
    assert not (actions == 10).any()
    learner.add(rows[24:])
    assert {*batch_of(agent, learner).action.flatten().tolist()} == {11, 13}


def new_reward(observation, action, next_observation, info):
    return observation[1] + 10 * action[0] + 1000 * next_observation[1] + 10_000 * info["heat"]


@pytest.mark.parametrize("origin", ["new", "stored", "prior", "minari"])
def test_the_reward_function_reaches_steps_of_every_origin_and_changes_no_row(origin, tmp_path, monkeypatch):
    layout, recorded = (
        layout_of(info=["heat"]),
        layout_of(info=["heat"] if origin == "new" else ["old", "heat"]),
    )
    rows = episodes(recorded, 3)
    rows["env_info/heat"] = 2 * rows["observation"][:, 1]
    before, settings = rows.copy(), {}
    if origin in ("prior", "minari"):
        settings["prior_data"] = store(tmp_path / "shown", recorded, rows)
    if origin == "minari":
        monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
        settings["prior_data"] = str(export_dataset(tmp_path / "shown", dataset_id="cue-v0"))
    agent, learner = build(Spy, layout, reward_function=new_reward, **settings)
    for part in np.array_split(rows, 5) if origin in ("new", "stored") else ():
        (learner.add if origin == "new" else learner.restore)(part)
    batch = batch_of(agent, learner)
    age = batch.observation[:, 1]
    assert torch.equal(batch.reward, age + 10 * batch.action[:, 0] + 21_000 * (age + 1))
    assert (rows == before).all()


@pytest.mark.parametrize(
    ("keys", "function", "words"),
    [
        (["heat"], new_reward, r"its result is nan.*has no \['heat'\]"),
        ([], new_reward, "looked for the key 'heat'.*info_keys"),
        ([], lambda *_: [1, 2], "has shape"),
        ([], lambda *_: None, "not numeric"),
    ],
)
def test_a_reward_that_cannot_be_computed_is_refused(keys, function, words, tmp_path):
    shown = store(tmp_path / "shown", layout_of(), episodes(layout_of(), 1))
    with pytest.raises(ConfError, match=f"reward_function failed on a step from .*shown.*{words}"):
        build(Spy, layout_of(info=keys), reward_function=function, prior_data=shown)


@pytest.mark.parametrize(("reward", "warnings"), [(1.0, 0), (2.0, 1)])
def test_a_function_that_disagrees_with_the_env_is_told_once(reward, warnings, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("alf_async"), "propagate", True)
    _, learner = build(Spy, layout_of(), reward_function=lambda *_: reward)
    learner.add(episodes(layout_of(), 2))
    assert caplog.text.count("for a step that the env rewards with 1") == warnings


@pytest.mark.parametrize("ctor", CONTINUOUS[:2], ids=["xqc", "sac"])
def test_a_quiet_imitation_is_not_taught_that_staying_alive_costs(ctor, tmp_path):
    layout = layout_of()
    rows = episodes(layout, 20)
    rows["reward"] = 0
    agent, learner = build(
        ctor, layout, prior_data=store(tmp_path / "shown", layout, rows), pretrain_updates=3
    )
    list(learner.pretrain())
    assert agent.algorithm.log_temperature.exp() < 1e-3


@pytest.mark.parametrize("name", ["cart_simulator", "cart_robot", "pendulum_demonstrations"])
def test_an_examples_conf_loads(name, tmp_path):
    assert load_conf(ROOT / f"examples/{name}.gin").name == name
    (tmp_path / "empty.gin").touch()
    load_conf(tmp_path / "empty.gin")
