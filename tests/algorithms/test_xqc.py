import copy

import numpy as np
import pytest
import torch
from algorithms.off_policy_support import VECTOR, act, build, random_batch, time_step, weights
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from alf_async import ConfError, StepType
from alf_async.algorithms import Progress, SacAlgorithm, Task, Td3Algorithm, XqcAlgorithm
from alf_async.algorithms.algorithm import NewSteps
from alf_async.algorithms.scales import RewardScale
from alf_async.algorithms.xqc import project
from alf_async.training.compiling.state import UpdateState

BOX = spaces.Box(10, 14, (1,))


def observe(algorithm, batch):
    ended = torch.zeros_like(batch.reward)
    algorithm.observe_new_steps(NewSteps(batch.observation, batch.reward, ended, ended.int()))


@given(st.lists(st.tuples(st.floats(-9, 9), st.floats(0.01, 1)), min_size=2, max_size=9))
def test_the_projection_keeps_the_total_and_the_mean(pairs):
    values, weights = torch.tensor(pairs).T[:, None]
    probabilities = weights / weights.sum()
    projected = project(values, probabilities)
    assert projected.min() >= -1e-6 and float(projected.sum()) == pytest.approx(1, abs=1e-5)
    mean = (projected * torch.linspace(-5, 5, len(pairs))).sum()
    assert float(mean) == pytest.approx(float((values.clamp(-5, 5) * probabilities).sum()), abs=1e-4)


@pytest.mark.parametrize(
    ("unit", "rewarded"), [(1e-9, 1), (1e9, 1), (1, 0.1)], ids=["tiny", "huge", "sparse"]
)
@pytest.mark.system
def test_learns_to_follow_a_cue_in_any_units_beside_constants(unit, rewarded):
    algorithm = build(XqcAlgorithm, BOX, hidden=(32, 32), learning_rate=0.005, initial_reach=1)
    batch = random_batch(BOX, size=200)
    cue = torch.arange(200) % 2 * 2.0 - 1
    observation = torch.stack([cue + 5, 0 * cue, 0 * cue + 0.7], dim=1) * unit
    reward = (((batch.action.flatten() - 12) * cue + 2) / 4 - (1 - rewarded)).relu() * unit
    batch = batch._replace(
        observation=observation, next_observation=observation, reward=reward, discount=0 * cue
    )
    observe(algorithm, batch)
    for _ in range(200):
        algorithm.update(batch)
    assert algorithm.policy.encoder(observation)[:2].flatten().tolist() == pytest.approx(
        [-1, 0, 0, 1, 0, 0], abs=1e-3
    )
    assert act(algorithm.policy.predict_step, time_step(observation[:2])).flatten().tolist() == pytest.approx(
        [10, 14], abs=0.5
    )


def test_rewards_of_zero_leave_everything_finite():
    algorithm, batch = build(XqcAlgorithm, BOX), random_batch(BOX)._replace(reward=torch.zeros(6))
    observe(algorithm, batch)
    algorithm.update(batch)
    assert all(value.isfinite().all() for value in algorithm.state_dict().values())


def test_each_envs_value_fits_the_critics_range_and_termination_cuts_it():
    source = torch.arange(4000) % 4
    reward = (source == 0).float()
    endless, ending = RewardScale(0.99), RewardScale(0.99)
    endless.observe(reward, torch.ones(4000), source)
    ending.observe(reward, torch.zeros(4000), source)
    assert 2 < float(endless(torch.tensor(100.0))) <= 4
    assert 2 < float(ending(torch.tensor(1.0))) <= 4


def test_hidden_units_keep_weights_of_length_one():
    algorithm = build(XqcAlgorithm, BOX, learning_rate=0.1)
    algorithm.update(random_batch(BOX))
    for weight in (algorithm.critics.hidden[0].weight, algorithm.actor[0].weight):
        assert weight.detach().norm(dim=1).flatten().tolist() == pytest.approx(
            [1] * (weight.numel() // weight.shape[1])
        )


@pytest.mark.parametrize(
    ("interval", "gamma", "steps", "warm_up"),
    [
        (1, 0.99, 1, 400),
        (0.05, 0.99, 1, 400),
        (0, 0.99, 2, 500),
        (0.008, 0.995, 5, 1000),
        (1e-4, 0.995, 5, 1000),
    ],
)
def test_the_defaults_follow_the_rate(interval, gamma, steps, warm_up):
    algorithm = XqcAlgorithm(Task(VECTOR, BOX, step_interval=interval))
    defaults = algorithm.trainer_defaults
    assert (algorithm.gamma, defaults["mini_batch_length"] - 1, defaults["initial_collect_steps"]) == (
        gamma,
        steps,
        warm_up,
    )


def test_the_range_of_actions_opens_and_never_closes():
    algorithm, step = build(XqcAlgorithm, BOX), time_step(torch.zeros(5000, 3))
    for progress, reach in [
        ((900, 0, 0.9), 0.3),
        ((1000, 2, 0.1), 0.3),
        ((3000, 9, 0), 0.65),
        ((3000, 9, 0.375), 0.825),
        ((3001, 9, 0.01), 0.825),
        ((6000, 9, 0), 1),
    ]:
        algorithm.follow_schedule(Progress(*progress))
        algorithm.policy.trained.zero_()
        widest = (act(algorithm.policy.rollout_step, step) - 12).abs().max() / 2
        assert reach - 0.01 < widest <= reach + 1e-6


@pytest.mark.parametrize(("calm", "low", "high"), [(10.0, 10, 11.2), (13.0, 12.1, 13.3), (14.0, 12.8, 14)])
def test_the_range_opens_from_the_calm_command_to_all_of_the_space(calm, low, high):
    algorithm, step = build(XqcAlgorithm, BOX), time_step(torch.zeros(5000, 3))
    algorithm.start_around(torch.tensor([[calm]]))
    for reach, expected in [(0.3, (low, high)), (1, (10, 14))]:
        algorithm.policy.reach.fill_(reach)
        algorithm.policy.trained.zero_()
        actions = act(algorithm.policy.rollout_step, step)
        assert (float(actions.min()), float(actions.max())) == pytest.approx(expected, abs=0.02)


def test_a_policy_that_was_stored_without_a_calm_command_opens_from_the_middle():
    algorithm = build(XqcAlgorithm, BOX)
    stored = {key: value for key, value in algorithm.state_dict().items() if key != "policy.calm"}
    algorithm.start_around(torch.tensor([[10.0]]))
    algorithm.load_state_dict(stored)
    assert algorithm.policy.calm.tolist() == [0]


def warm_up_actions(algorithm, steps=200, envs=500):
    algorithm.follow_schedule(Progress(10**6, 0, 1))
    policy, actions = algorithm.policy, []
    state = policy.initial_state(envs)
    for index in range(steps):
        step_type = torch.full([envs], StepType.MID if index % 100 else StepType.FIRST)
        with torch.no_grad():
            action, state, _ = policy.rollout_step(
                time_step(torch.zeros(envs, 3))._replace(step_type=step_type), state
            )
        actions.append(action.flatten().numpy())
    assert policy.recorded_state(state) == ()
    return np.array(actions)


@pytest.mark.parametrize("ctor", [XqcAlgorithm, SacAlgorithm, Td3Algorithm])
def test_pink_noise_goes_as_far_as_white_in_steps_under_half_as_large(ctor):
    pink, white = (warm_up_actions(build(ctor, BOX, noise_color=color)) for color in ("pink", "white"))
    assert np.abs(np.diff(pink, axis=0)).mean() < 0.5 * np.abs(np.diff(white, axis=0)).mean()
    assert [pink[0].std(), pink[50].std()] == pytest.approx([white.std()] * 2, rel=0.1)
    assert np.corrcoef(pink[98], pink[99])[0, 1] > 0.7 > 0.15 > abs(np.corrcoef(pink[99], pink[100])[0, 1])


def test_discrete_actions_have_no_pink_noise():
    with pytest.raises(ConfError, match="noise_color is for Box actions"):
        build(SacAlgorithm, spaces.Discrete(2), noise_color="pink")


def test_the_weights_that_act_are_an_average_of_those_that_learn():
    algorithm, batch = build(XqcAlgorithm, BOX, actor_update_period=1), random_batch(BOX)
    algorithm.updates.count = 10**6
    before = weights(algorithm.policy.actor)
    algorithm.update(batch)
    moved = weights(algorithm.actor) - before
    assert moved.abs().max() > 1e-3
    assert torch.allclose(weights(algorithm.policy.actor) - before, 0.005 * moved, atol=1e-7)


def test_learning_and_the_range_go_on_from_a_policy_that_was_put_back():
    algorithm = build(XqcAlgorithm, BOX)
    for steps in (1000, 2000):
        algorithm.follow_schedule(Progress(steps, 9, 0))
    kept = copy.deepcopy(algorithm.policy.state_dict())
    algorithm.update(random_batch(BOX))
    algorithm.follow_schedule(Progress(9000, 9, 0))
    algorithm.policy.load_state_dict(kept)
    algorithm.go_on_from_policy(Progress(9000, 9, 0))
    assert torch.equal(weights(algorithm.actor), weights(algorithm.policy.actor))
    algorithm.follow_schedule(Progress(10_000, 9, 0))
    assert float(algorithm.policy.reach) == pytest.approx(0.65, abs=1e-3)


def feed(algorithm, rewards, discount=1.0):
    reward = torch.as_tensor(rewards, dtype=torch.float32)
    seen = torch.zeros(len(reward), algorithm.policy.encoder.output_size)
    algorithm.observe_new_steps(NewSteps(seen, reward, discount + 0 * reward, 0 * reward.int()))


@pytest.mark.parametrize("reason", [None, "a fall", "has_head_start", "corrects_a_base", "many inputs"])
def test_pessimism_fades_unless_there_is_a_reason_for_it(reason):
    algorithm = build(XqcAlgorithm, BOX, spaces.Box(-1, 1, (60 if reason == "many inputs" else 3,)))
    if reason in ("has_head_start", "corrects_a_base"):
        setattr(algorithm, reason, True)
    feed(algorithm, [1], discount=float(reason != "a fall"))
    for steps, pessimism in [(3000, 1), (4500, 0.5), (6000, 0)]:
        algorithm.follow_schedule(Progress(steps, 9, 0))
        assert float(algorithm.pessimism) == (1 if reason else pessimism)


@pytest.mark.parametrize(
    ("settings", "has_head_start", "gammas"),
    [({}, False, [0.99, 0.9925, 0.995]), ({}, True, [0.995] * 3), ({"gamma": 0.9}, False, [0.9] * 3)],
)
def test_at_a_high_rate_the_horizon_grows_unless_the_policy_knows_its_way(settings, has_head_start, gammas):
    algorithm = XqcAlgorithm(Task(BOX, BOX, step_interval=0.008), **settings)
    algorithm.has_head_start = has_head_start
    compiled_in = UpdateState(algorithm)
    for steps, gamma in zip([6000, 10_500, 15_000], gammas, strict=True):
        algorithm.follow_schedule(Progress(steps, 9, 0))
        assert algorithm.gamma == pytest.approx(gamma)
        compiled_in.require_unchanged()


def is_curious(algorithm):
    usual, unusual = algorithm.curiosity(torch.tensor([[1.0], [3.0]]), torch.tensor(0.9))
    assert usual == 0 <= unusual
    return bool(unusual)


@pytest.mark.parametrize("nothing", [0, -1])
def test_curiosity_comes_while_no_reward_does_and_goes_when_one_has(nothing, caplog):
    algorithm = build(XqcAlgorithm, BOX)
    caplog.set_level("INFO")
    for rewards, expected in [([nothing] * 1000, False), ([nothing] * 1000, True), ([1] * 1001, False)]:
        feed(algorithm, rewards)
        assert is_curious(algorithm) == expected
    assert caplog.text.count("XqcAlgorithm.curiosity = 0") == 1


@pytest.mark.parametrize(
    "case", ["alive", "costs", "falls", "found often", "turned off", "has_head_start", "corrects_a_base"]
)
def test_a_policy_with_something_to_go_by_is_not_curious(case):
    algorithm = build(XqcAlgorithm, BOX, curiosity=float(case != "turned off"))
    if case in ("has_head_start", "corrects_a_base"):
        setattr(algorithm, case, True)
    if case == "found often":
        feed(algorithm, [0, 0, 1] * 50)
    rewards = {"alive": [1] * 3000, "costs": -torch.rand(3000)}.get(case, [0] * 3000)
    feed(algorithm, rewards, discount=float(case != "falls"))
    assert not is_curious(algorithm)


@pytest.mark.parametrize(("real_steps", "imagined_reward", "searches"), [(600, 0, False), (1100, 1, True)])
def test_steps_that_hindsight_imagines_neither_begin_nor_end_a_search(real_steps, imagined_reward, searches):
    algorithm = build(XqcAlgorithm, BOX)
    observation, ones = random_batch(BOX, size=100).observation, torch.ones(100)
    for _ in range(real_steps // 100):
        algorithm.observe_new_steps(NewSteps(observation, 0 * ones, ones, 0 * ones.int()))
        algorithm.observe_new_steps(NewSteps(observation, imagined_reward * ones, ones, -ones.int()))
    assert bool(algorithm.curiosity.weight) == searches


def test_curiosity_that_came_before_a_head_start_does_not_stay():
    algorithm = build(XqcAlgorithm, BOX)
    feed(algorithm, [0] * 3000)
    algorithm.has_head_start = True
    algorithm.follow_schedule(Progress(0, 0, 0))
    assert not is_curious(algorithm)


@pytest.mark.system
def test_smoothness_trades_a_quick_answer_for_a_steady_one():
    """The cue changes its sign at each step, and the best action with it."""

    def swing(smoothness):
        algorithm = build(XqcAlgorithm, BOX, learning_rate=0.005, initial_reach=1, smoothness=smoothness)
        batch, cue = random_batch(BOX, size=200), torch.arange(200) % 2 * 2.0 - 1
        seen, reward = cue[:, None].expand(-1, 3), (batch.action.flatten() - 12) * cue
        batch = batch._replace(observation=seen, next_observation=-seen, reward=reward, discount=0 * cue)
        observe(algorithm, batch)
        for _ in range(150):
            algorithm.update(batch)
        return float(act(algorithm.policy.predict_step, time_step(seen[:2])).flatten().diff())

    assert swing(0) > 3 and abs(swing(1000)) < 0.5


@pytest.mark.parametrize(
    ("corrects", "settings", "share", "temperature"),
    [
        (True, {}, 1, 0.002),
        (True, {}, 0.5, 0.008),
        (True, {"target_entropy": -1}, 1, 0.01),
        (False, {}, 1, 0.01),
    ],
)
def test_the_noise_that_a_correction_brings_to_the_plant_costs_little(corrects, settings, share, temperature):
    algorithm = XqcAlgorithm(Task(BOX, BOX), **settings)
    algorithm.corrects_a_base = corrects
    algorithm.follow_schedule(Progress(2000, 9, 0, share))
    assert float(algorithm.log_temperature.detach().exp()) == pytest.approx(temperature)
