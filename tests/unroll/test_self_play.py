"""Who acts for whom in self-play, and whose steps are learned from."""

from functools import partial

import numpy as np
import pytest
import torch
from internal.core import CURRENT, LEARNER, AgentRows, agent_column, assign_policies
from internal.training import self_play_seating
from teams import Counter, Crew, noted
from unrollers import SyncUnroller

from alf_async import ConfError
from alf_async.unroll.plant.joint_env import as_one_env, open_seated
from alf_async.unroll.policy.joint import JointPolicy, OpponentPool, SelfPlayPolicy

POOL = 3


def make_policy(observation_space, action_space):
    agents = assign_policies(observation_space, action_space, None)
    current = JointPolicy({name: Counter(*own[2:]) for name, own in agents.items()}, agents)
    return SelfPlayPolicy(current, OpponentPool(current, POOL))


def start(crew, current_share=0.25, **options):
    env = partial(open_seated, partial(self_play_seating, None, POOL, current_share), crew)
    unroller = SyncUnroller(env, make_policy, builds_joint_policy=True, seed=0, **options)
    return unroller, make_policy(unroller.observation_space, unroller.action_space)


def improve(policy, to):
    """The version before it enters the pool."""
    policy.pool.add(policy.current)
    with torch.no_grad():
        policy.current.policies["red"].value.fill_(to)


def test_opponents_are_the_current_policy_and_the_newest_of_the_pool_and_are_not_learned_from(tmp_path):
    unroller, policy = start(partial(Crew, {"red_0": [(0, 2)], "red_1": [(0, 2)]}))
    with unroller:
        for version in (10, 20, 30, 40, 50):
            improve(policy, version)
        unroller.update_parameter(policy)
        rows = unroller.gather_unroll_results(3 * 200).rows
    players, bids = agent_column(rows, "player")[1::3], agent_column(rows, "reward")[1::3]
    assert ((players == LEARNER).sum(1) == 1).all()
    assert 70 < (players[:, 0] == LEARNER).sum() < 130
    assert set(bids[players == LEARNER]) == {50}
    versions, counts = np.unique(bids[players != LEARNER], return_counts=True)
    assert versions.tolist() == [20, 30, 40, 50]
    assert counts.min() > 30
    assert (agent_column(rows, "reward")[2::3] == bids + 1).all()  # each with a state of its own

    learned = AgentRows(unroller.layout, "red", unroller.policies["red"])(rows)
    assert learned["reward"].tolist() == [0, 50, 51] * 200 == rows["reward"].tolist()
    assert learned["policy_state"][:, 0].tolist() == [0, 1, 0] * 200


def test_an_evaluation_between_the_episodes_meets_no_earlier_version():
    crew = partial(Crew, {"red_0": [(0, 2)], "red_1": [(0, 2)]})
    unroller, policy = start(crew, current_share=0, greedy_episodes=True)
    with unroller:
        improve(policy, 50)
        unroller.update_parameter(policy)
        unroller.statuses[0].greedy_episodes_wanted += 4
        rows = unroller.gather_unroll_results(3 * 8).rows
    assert rows["greedy"].tolist() == [True] * 12 + [False] * 12
    assert agent_column(rows, "player")[:12].max() == CURRENT
    bids = np.sort(agent_column(rows, "reward")[1::3])
    assert bids.tolist() == [[50, 50]] * 4 + [[0, 50]] * 4


@pytest.mark.parametrize("versions_before", range(1, 2 * POOL))
def test_an_opponent_stays_the_same_when_the_pool_changes_in_mid_episode(tmp_path, versions_before):
    unroller, policy = start(partial(Crew, log=tmp_path / "log"), current_share=0)
    with unroller:
        for version in range(1, versions_before + 1):
            improve(policy, 10 * version)
        unroller.update_parameter(policy)
        [players] = agent_column(unroller.gather_unroll_results(2).rows[:1], "player")
        improve(policy, 90)
        unroller.update_parameter(policy)
        unroller.gather_unroll_results(4)
    steps = noted(tmp_path / "log", "step")[:5]
    learners, opponents = ([each[f"red_{seat}"] for each in steps] for seat in players.argsort())
    assert learners[-1] == 94
    assert np.diff(opponents).tolist() == [1] * 4


def test_a_side_is_played_by_one_player():
    draw = self_play_seating([["a", "c"], ["b", "d"]], POOL, 1.0, ["a", "b", "c", "d"])
    random = np.random.default_rng(0)
    assert {tuple(draw(random)) for _ in range(50)} == {(LEARNER, CURRENT) * 2, (CURRENT, LEARNER) * 2}


@pytest.mark.parametrize(
    ("sides", "complaint"),
    [([["red_0", "red_1"]], "two sides or more"), ([["red_0"], ["red_0", "red_1"]], "'red_0' 2 times")],
)
def test_bad_sides_are_refused_and_the_env_is_closed(tmp_path, sides, complaint):
    with pytest.raises(ConfError, match=complaint):
        as_one_env(Crew(log=tmp_path / "log"), partial(self_play_seating, sides, POOL, 0.5))
    assert noted(tmp_path / "log") == [("close", None)]


def test_the_opponent_does_not_go_with_a_level_that_is_drawn_from_the_same_seed():
    env, seeds = open_seated(partial(self_play_seating, None, POOL, 0.5), Crew), range(1000)
    meets_itself = [CURRENT in env.reset(seed=seed)[0]["agent_steps"]["player"] for seed in seeds]
    levels = np.array([np.random.default_rng(seed).random(6) for seed in seeds])
    assert np.abs(np.corrcoef(meets_itself, levels.T)[0, 1:]).max() < 0.15
