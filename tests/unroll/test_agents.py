"""PettingZoo's parallel envs under the plain API: rows, transitions, and what reaches each agent's motor."""

import re
from functools import partial

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from internal.config import TrainerConfig
from internal.core import AgentRows, PlantDescription
from internal.training import build_agent, learner_for, replay
from internal.unroll import UnrollOptions, UnrollSpec, start_sync
from pettingzoo.classic.tictactoe import tictactoe
from pettingzoo.utils.conversions import turn_based_aec_to_parallel
from teams import Counter, Crew, StoppableCrew, noted
from torch import nn
from unrollers import SyncUnroller

from alf_async import AsyncUnroller, ConfError, StepType, UnrollerError
from alf_async.algorithms import SacAlgorithm

COMING_AND_GOING = {"red_0": [(0, 6)], "red_1": [(1, 3), (4, 6)], "blue": [(0, 2)]}


def counters(unroller, **values):
    return {
        name: Counter(own.observation_space, own.action_space, values.get(name, 0))
        for name, own in unroller.policies.items()
    }


def run_for(steps, factory, values=None, **options):
    with SyncUnroller(factory, Counter, max_env_steps=steps, **options) as unroller:
        unroller.update_parameter(counters(unroller, **values or {}))
        return unroller, unroller.gather_unroll_results(10**6).rows


def test_each_agent_gets_its_own_policys_action_and_only_while_it_is_there(tmp_path):
    crew = partial(Crew, COMING_AND_GOING, wide=["blue"], log=tmp_path / "log")
    unroller, _ = run_for(7, crew, {"red": 10, "blue": 50})
    assert unroller.backend != "torch"
    assert unroller.stats().env_steps == 7
    assert noted(tmp_path / "log", "step") == [
        {"red_0": 10, "blue": 50},
        {"red_0": 11, "red_1": 10, "blue": 51},
        {"red_0": 12, "red_1": 11},
        {"red_0": 13},
        {"red_0": 14, "red_1": 10},  # with a new state
        {"red_0": 15, "red_1": 11},
        {"red_0": 10, "blue": 50},
    ]


def test_agents_keep_their_stored_places_when_the_env_lists_them_in_another_order(tmp_path):
    first, expected = run_for(6, partial(Crew, COMING_AND_GOING, log=tmp_path / "a"), {"red": 10, "blue": 50})
    turned = partial(Crew, dict(reversed(COMING_AND_GOING.items())), log=tmp_path / "b")
    spec = UnrollSpec(turned, Counter, None, UnrollOptions(max_env_steps=6))
    with start_sync(spec.with_options(stored_plant=PlantDescription.of(first.layout)), None) as unroller:
        unroller.wait_until_open().update_parameter(counters(unroller, red=10, blue=50))
        rows = unroller.gather_unroll_results(10**6).rows
    assert rows.dtype == expected.dtype
    assert np.array_equal(*(each["observation/agent_steps/step_type"] for each in (rows, expected)))
    assert noted(tmp_path / "b", "step") == noted(tmp_path / "a", "step")


spans = (
    st.lists(st.integers(0, 8), unique=True, max_size=4)
    .map(sorted)
    .map(lambda at: list(zip(at[::2], at[1::2], strict=False)))
)


@settings(max_examples=15)
@given(st.lists(spans, min_size=1, max_size=3), st.integers(1, 2))
def test_each_stay_of_each_agent_is_one_episode_of_one_source(stays, envs):
    stays = {"red_0": [(0, 8)]} | {f"red_{number}": own for number, own in enumerate(stays, 1)}
    unroller, joint = run_for(8 * envs, partial(Crew, stays), {"red": 1}, num_envs=envs)
    rows = AgentRows(unroller.layout, "red", unroller.policies["red"])(joint)
    for source in range(envs * len(stays)):
        own, number = rows[rows["source"] == source], source % len(stays)
        expected = [(step, step - a, b - a) for a, b in stays[f"red_{number}"] for step in range(a, b + 1)]
        assert own["observation"].tolist() == [[step, number] for step, _, _ in expected]
        assert own["step_type"].tolist() == [(age > 0) + (age == length) for _, age, length in expected]
        assert own["reward"].tolist() == own["prev_action"][:, 0].tolist() == [age for _, age, _ in expected]
        assert own["episode_return"].tolist() == [age * (age + 1) / 2 for _, age, _ in expected]
        assert own["discount"].tolist() == [age < length for _, age, length in expected]
        acted = own[own["step_type"] != StepType.LAST]
        assert (acted["policy_state"][:, 0] == acted["episode_length"]).all()
        assert (acted["policy_info/before"] == acted["prev_action"]).all()
        assert (acted["policy_info/id"] == source).all()


@pytest.mark.parametrize("options", [{}, {"env_processes": True}, {"inference": "server"}], ids=str)
def test_plain_modules_train_on_the_transitions_of_their_own_agents(options):
    def make(observation_space, action_space, *, policy):
        layer = nn.Linear(*observation_space.shape, *action_space.shape)
        nn.init.zeros_(layer.weight)
        nn.init.constant_(layer.bias, {"first": 1, "second": 2}[policy])
        return layer

    names = {"red_0": "first", "red_1": "second", "blue": "second"}
    crew = partial(Crew, COMING_AND_GOING)
    with AsyncUnroller(crew, make, agent_policies=names, step_interval=0.005, **options) as unroller:
        modules = {name: make(*own[2:], policy=name) for name, own in unroller.policies.items()}
        unroller.update_parameter({"first": modules["first"], "second": modules["second"].state_dict()})
        steps = unroller.gather_transitions(6)
    assert steps["first"].reward.tolist() == [1] * 6
    assert steps["second"].reward.tolist() == [2] * 6
    assert steps["second"].next_observation.tolist() == [[1, 2], [2, 1], [2, 2], [3, 1], [5, 1], [6, 1]]
    assert steps["second"].terminated.tolist() == [False, False, True, True, False, True]


def test_the_envs_reward_and_info_are_means_over_its_agents():
    _, rows = run_for(
        2, partial(Crew, COMING_AND_GOING), {"shared": 3}, info_keys=["number", "red_1/number", "none"]
    )
    assert rows["reward"].tolist() == pytest.approx([0, 6 / 3, 11 / 3])
    np.testing.assert_equal(rows["env_info/number"], [np.nan, 1, 1])
    np.testing.assert_equal(rows["env_info/red_1/number"], [np.nan, 1, 1])
    assert np.isnan(rows["env_info/none"]).all()


@pytest.mark.parametrize(
    "words", [{"intervene_action": [-9]}, {"is_intervention": True, "teleop_action": [-9]}]
)
def test_a_takeover_of_one_agent_is_stored_as_that_agents(words):
    class Helped(Crew):
        def step(self, actions):
            *result, infos = super().step(actions)
            return *result, infos | {
                "red_0": {"is_intervention": False, "teleop_action": [5]},
                "red_1": words,
            }

    unroller, joint = run_for(1, Helped, {"red": 1})
    rows = AgentRows(unroller.layout, "red", unroller.policies["red"])(joint)[2:]
    assert (rows["prev_action"][:, 0].tolist(), rows["intervened"].tolist()) == ([1, -9], [False, True])


def test_an_agent_that_joins_starts_from_rest(tmp_path):
    crew = partial(Crew, COMING_AND_GOING, log=tmp_path / "log")
    run_for(6, crew, {"shared": 50}, max_action_change=2, safe_action=-1)
    assert [each.get("red_1") for each in noted(tmp_path / "log", "step")[:6]] == [None, 1, 3, None, 1, 3]


@pytest.mark.parametrize(
    ("steps", "safe_action", "last"),
    [
        (3, -1, [("step", {"red_0": -1, "red_1": -1})]),
        (3, {"red_0": -1, "red_1": [-2]}, [("step", {"red_0": -1, "red_1": -2})]),
        (5, -1, [("reset", None), ("step", {"red_0": -1, "red_1": -1})]),
    ],
)
def test_the_safe_action_reaches_every_agent(tmp_path, steps, safe_action, last):
    unroller, _ = run_for(steps, partial(Crew, log=tmp_path / "log"), safe_action=safe_action)
    assert noted(tmp_path / "log")[-len(last) - 1 :] == [*last, ("close", None)]
    assert unroller.outcomes()[0].name == "STOPPED"


@pytest.mark.parametrize(
    ("steps", "reached", "missed"),
    [(3, ["red_0"], "blue, red_1"), (6, ["red_0", "blue"], "red_1"), (7, ["red_0", "red_1", "blue"], None)],
    ids=["two have left", "between episodes", "all are back"],
)
def test_a_stop_that_cannot_reach_an_agent_is_not_called_safe(tmp_path, caplog, steps, reached, missed):
    unroller, _ = run_for(steps, partial(Crew, COMING_AND_GOING, log=tmp_path / "log"), safe_action=-1)
    assert noted(tmp_path / "log", "step")[-1] == dict.fromkeys(reached, -1)
    assert unroller.outcomes()[0].name == ("STOP_IN_DOUBT" if missed else "STOPPED")
    assert caplog.text.count(f"did not reach {missed},") == bool(missed)


@pytest.mark.parametrize(
    ("flagged", "safe_action", "commands"),
    [(range(2, 9), -1, [1, 3, -1, -1]), (range(2, 9), None, [2, 4, 2, 0]), ([2], -1, [1, 3, -1, 1])],
    ids=["stays ended", "without a safe action", "is back at once"],
)
def test_an_ended_agent_that_is_still_listed_is_held_at_rest(tmp_path, flagged, safe_action, commands):
    class Listed(Crew):
        def step(self, actions):
            observations, rewards, ended, *rest = super().step(actions)
            return observations, rewards, ended | {"red_1": self._age in flagged}, *rest

    crew = partial(Listed, log=tmp_path / "log")
    _, rows = run_for(4, crew, {"red": 50}, max_action_change=2, safe_action=safe_action)
    assert [each["red_1"] for each in noted(tmp_path / "log", "step")[:4]] == commands
    assert rows["prev_action/red_1"][1:, 0].tolist() == commands


def test_act_now_gets_the_commands_of_those_present_and_the_safe_action(tmp_path):
    class Early(Crew):
        def act_now(self, actions):
            self.note("act_now", {agent: action[0].item() for agent, action in actions.items()})

    stays = {"red_0": [(0, 9)], "red_1": [(1, 9)]}
    run_for(2, partial(Early, stays, log=tmp_path / "log"), {"red": 10}, safe_action=-1, step_interval=0.002)
    sent = [{"red_0": 10}, {"red_0": 11, "red_1": 10}, {"red_0": -1, "red_1": -1}]
    assert noted(tmp_path / "log", "act_now") == sent


def test_a_failing_env_is_stopped_under_its_wrappers(tmp_path):
    from pettingzoo.utils import BaseParallelWrapper

    with pytest.raises(UnrollerError, match="too hot"):
        run_for(20, lambda: BaseParallelWrapper(StoppableCrew(log=tmp_path / "log", fault="raise")))
    assert [event for event, _ in noted(tmp_path / "log")[-3:]] == ["step", "safe_stop", "close"]


def test_agents_may_be_numbers():
    unroller, rows = run_for(2, partial(Crew, {0: [(0, 5)], 1: [(0, 5)]}))
    assert unroller.policies["shared"].agents == ("0", "1")
    assert rows["observation/agents/1"].tolist() == [[0, 1], [1, 1], [2, 1]]


def test_a_turn_based_env_is_refused_with_a_conversion_that_works():
    class FirstFree(nn.Module):
        def forward(self, observation):
            return observation["action_mask"].argmax(1)

    with pytest.raises(ConfError, match="turn_based_aec_to_parallel"):
        SyncUnroller(tictactoe.env, FirstFree)
    with SyncUnroller(lambda: turn_based_aec_to_parallel(tictactoe.env()), FirstFree) as unroller:
        unroller.update_parameter(FirstFree())
        steps = unroller.gather_transitions(7)["player"]
    assert steps.reward.tolist() == [0] * 12 + [1, -1]
    assert steps.terminated.tolist() == [False] * 12 + [True] * 2


def changed(**changes):
    """A Crew whose step gives other values for some of its five results."""

    class Changed(Crew):
        def step(self, actions):
            self.agents, result = (super().step(actions), changes.get("agents", self.agents))[::-1]
            fields = ["observations", "rewards", "terminations", "truncations", "infos"]
            return tuple(changes.get(name, own) for name, own in zip(fields, result, strict=True))

    return Changed


@pytest.mark.parametrize(
    ("env", "complaint"),
    [
        (changed(rewards={"red_0": 1, "red_1": np.nan}), "reward of red_1 is not finite"),
        (changed(rewards={"red_0": 1}), "no reward for 'red_1'"),
        (changed(rewards=1.0), "1.0 as its reward, instead of a dict by agent"),
        (changed(observations={"red_0": np.zeros(2)}), "no observation for 'red_1'"),
        (changed(observations=dict.fromkeys(["red_0", "red_1"], np.zeros(5))), "agents/red_0 has shape"),
        (changed(agents=["red_0", "green"]), "'green', which is not among its possible_agents"),
    ],
)
def test_a_bad_result_is_named(env, complaint):
    with pytest.raises(UnrollerError, match=complaint):
        run_for(3, env)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"agent_policies": {"red_0": "a", "red_l": "b"}}, "names 'red_l'.*Did you mean"),
        ({"agent_policies": {"red_0": "a"}}, "names 'red_1' 0 times"),
        ({"agent_policies": {"red_0": "a", "red_1": "a"}}, "'a' to agents whose spaces differ"),
        ({"agent_policies": {"red_0": "a.b", "red_1": "c"}}, "refuses a policy's name"),
        ({"base_policy": lambda observation: 0}, "base_policy .* does not work with a PettingZoo env"),
        ({"safe_action": {"red_0": 0}}, "safe_action/red_1 is missing"),
    ],
)
def test_bad_options_are_refused_before_anything_moves(tmp_path, options, complaint):
    with pytest.raises(ConfError, match=complaint):
        SyncUnroller(partial(StoppableCrew, wide=["red_1"], log=tmp_path / "log"), Counter, **options)
    assert {event for event, _ in noted(tmp_path / "log")} == {"safe_stop", "close"}


def test_agent_policies_are_refused_for_an_env_of_one_agent():
    from fakes import Plant

    with pytest.raises(ConfError, match="is for a PettingZoo parallel env"):
        SyncUnroller(Plant, Counter, agent_policies={"a": "b"})


def test_a_space_of_no_fixed_size_is_refused_with_its_agent():
    class Talking(Crew):
        def observation_space(self, agent):
            return spaces.Text(5)

    with pytest.raises(ConfError, match="observation of red_0 is Text"):
        SyncUnroller(Talking, Counter)


def test_the_default_replays_of_all_policies_fit_in_memory_together(monkeypatch, caplog):
    monkeypatch.setattr(replay, "available_memory", lambda: 1_000_000)
    unroller, _ = run_for(1, partial(Crew, COMING_AND_GOING, wide=["blue"]))
    config, layout = TrainerConfig(algorithm_ctor=SacAlgorithm, num_env_steps=0), unroller.layout
    agent = build_agent(config, layout.observation_space, layout.action_space, 1)
    with caplog.at_level("INFO", "alf_async"):
        learner_for(agent, config, layout)
    planned = [int(size.replace(",", "")) for size in re.findall(r"rows, ([\d,]+) bytes", caplog.text)]
    assert len(planned) == 2 and 500_000 < sum(planned) <= 800_000
