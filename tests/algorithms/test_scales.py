"""Units, constants, glitches and changed rewards leave the actions, or the learning, as they were."""

import copy
import functools
import logging

import numpy as np
import pytest
import torch
from algorithms.off_policy_support import act, build, time_step
from algorithms.ppo_support import Session
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from training.head_start import cues
from training.learners.test_learners import OffPolicySpy

from alf_async.algorithms import Batch, Progress, XqcAlgorithm
from alf_async.algorithms.algorithm import NewSteps
from alf_async.algorithms.scales import RewardScale
from alf_async.transformers import ObservationNormalizer, RewardNormalizer

seeded = settings(max_examples=15, derandomize=True, deadline=None)
ACTION, READINGS = spaces.Box(-1, 1, (1,)), spaces.Box(-np.inf, np.inf, (4,), np.float64)
STEPS = 1200
PLACES = st.sampled_from([0, 1, 7, 60, 450, 1100])  # of a glitch
GLITCHES = st.sampled_from([-1e7, -300, 50, 65535])
PIECES = st.sampled_from([11, 64, STEPS])  # the steps that come at a time


def noise(*shape, seed=0):
    return torch.tensor(np.random.default_rng(seed).uniform(-1, 1, shape))


def show(algorithm, observations, piece=STEPS):
    for part in observations.split(piece):
        zeros = torch.zeros(len(part))
        algorithm.observe_new_steps(NewSteps(part, zeros, zeros, zeros.int()))
    return algorithm


def xqc(observations, piece=STEPS, space=READINGS):
    """Its weights are always the same, and as large on each reading as a trained actor's."""
    return show(build(XqcAlgorithm, ACTION, space, initial_reach=1), observations, piece)


def reloaded(module, new):
    new.load_state_dict(module.state_dict())
    return new


def gap(algorithm, observations, other, others):
    """The largest difference between two policies' actions, which range from -1 to 1."""
    pairs = (algorithm, observations), (other, others)
    first, second = (act(each.policy.predict_step, time_step(seen)) for each, seen in pairs)
    assert first.std() > 0.01
    return float((first - second).abs().max())


@seeded
@given(st.floats(-1e5, 1e5), st.integers(-9, 9), PIECES)
def test_a_shift_and_a_factor_leave_the_actions_as_they_were(shift, exponent, piece):
    readings = noise(STEPS, 4)
    converted = (readings + shift) * 10.0**exponent
    assert gap(xqc(readings), readings, xqc(converted, piece), converted) < 1e-4


@seeded
@given(st.sampled_from([0, 0.04, 12, -1e6]), st.sampled_from([1e-6, 0.01, 5]), st.floats(-3, 3))
def test_constants_that_ripple_or_are_off_leave_the_actions_as_they_were(level, ripple, offset):
    trained = noise(STEPS, 4)
    trained[:, 1:] = level
    later = trained.clone()
    later[:, 1:] += ripple * (offset + noise(STEPS, 3, seed=1))
    before = xqc(trained)
    assert gap(before, trained, before, later) == 0
    # Another run goes on from it, and learns nothing during the 200 steps of its warm-up.
    after = show(reloaded(before, xqc(trained)), later[:200], piece=10)
    assert (after.policy.encoder(later)[:, 1:]).abs().max() < 0.1


def test_a_zero_with_rounding_errors_is_a_constant_until_it_moves():
    """MuJoCo gives such values in the quaternion of an object that lies still."""
    moving = noise(STEPS, 4)
    resting = moving * torch.tensor([1, 1, 1e-16, 1e-16], dtype=torch.float64)
    algorithm = xqc(resting, piece=11)
    assert gap(algorithm, resting, algorithm, moving) == 0
    for learner in (reloaded(algorithm, xqc(resting)), algorithm):
        show(learner, noise(4000, 4, seed=1), piece=20)
        assert learner.policy.encoder(moving)[:, 2:].std(0).tolist() == pytest.approx([1, 1], rel=0.3)


@pytest.mark.parametrize("jitter", [0, 1e-12])
@pytest.mark.parametrize("share", [1, 0.05])
def test_a_reading_that_begins_to_move_comes_to_be_seen_in_full(jitter, share):
    resting, moving = jitter * noise(STEPS, 4), noise(8000, 4)
    moving *= torch.arange(8000)[:, None] % 200 < 200 * share
    algorithm = show(reloaded(xqc(resting), xqc(resting)), moving, piece=20)
    probes = torch.tensor([[-0.8, -0.4, 0.4, 0.8]], dtype=torch.float64)
    expected = probes / torch.cat([resting, moving]).std(0)
    assert algorithm.policy.encoder(probes)[0].tolist() == pytest.approx(expected[0].tolist(), rel=0.4)


@pytest.mark.parametrize(("start", "pace", "later_start"), [(0, 37, 0), (1.8e9, 0.1, 1.9e9), (100, -1, 5)])
def test_a_reading_that_only_grows_or_falls_leaves_the_actions_as_they_were(start, pace, later_start):
    without = noise(STEPS, 4) * torch.tensor([1, 1, 1, 0])
    trained, later, clock = without.clone(), without.clone(), (pace * torch.arange(STEPS)).floor()
    trained[:, 3], later[:, 3] = start + clock.double(), later_start + clock.double()
    before = xqc(trained, piece=11)
    assert gap(xqc(without), without, before, later) < 1e-6
    assert gap(xqc(without), without, show(reloaded(before, xqc(trained)), later, piece=10), later) < 0.05


def test_the_time_within_an_episode_is_no_clock_once_an_episode_has_ended():
    readings = noise(STEPS, 4)
    readings[:, 3] = torch.arange(STEPS) % 500
    assert float(xqc(readings, piece=10).policy.encoder(readings)[:, 3].std()) == pytest.approx(1, abs=0.01)


def test_a_reading_is_never_taken_for_more_than_it_was_in_training():
    readings = noise(STEPS, 4)
    algorithm, edge, beyond = xqc(readings), readings.clone(), readings.clone()
    edge[:, 3], beyond[:, 3] = readings[:, 3].max(), 65535
    assert gap(algorithm, edge, algorithm, beyond) == 0


@seeded
@given(GLITCHES, PLACES, PIECES)
def test_one_error_code_leaves_the_actions_as_they_were(code, at, piece):
    readings = noise(STEPS, 4)
    readings[:, 3] = 12
    glitched = readings.clone()
    glitched[at] = code
    assert gap(xqc(readings), readings, xqc(glitched, piece), readings) < 0.02


@pytest.mark.parametrize("steps", [slice(0, 60), slice(1050, 1100), slice(0, None, 40)], ids=str)
def test_an_error_code_that_lasts_or_comes_again_leaves_over_half_of_the_contrast(steps):
    readings = noise(3000, 4)
    glitched = readings.clone()
    glitched[steps] = 65535
    assert xqc(glitched, piece=10).policy.encoder(readings).std(0).min() > 0.5


@seeded
@given(GLITCHES, PLACES)
def test_the_observation_normalizer_holds_up_too(code, at):
    readings, normalizer = noise(STEPS, 4), ObservationNormalizer(READINGS)
    readings[:, 3] = 12
    glitched, later = readings.clone(), readings.clone()
    glitched[at], later[:, 3] = code, 11.99
    for part in glitched.split(50):
        normalizer.update_statistics(part, None)
    expected = ((readings - readings.mean(0)) / readings.std(0)).nan_to_num()
    assert (normalizer.transform_observation(later) - expected).abs().max() < 0.05


@pytest.mark.parametrize(
    ("high", "dtype", "convert"),
    [
        (65535, np.uint16, lambda levels: 760 + 2 * levels),
        (255, np.float32, lambda levels: levels / 255),
        (np.inf, np.float32, lambda levels: 0.8 + levels * torch.tensor([1e-3, 1, 40])),
    ],
    ids=["millimetres", "divided", "a unit for each channel"],
)
def test_the_units_of_a_picture_and_one_frame_of_codes_leave_its_features_as_they_were(high, dtype, convert):
    levels = ((noise(200, 8, 8, 3) + 1) * 128).floor()
    converted = torch.tensor(convert(levels).numpy().astype(dtype))
    glitched = torch.cat([torch.full_like(converted[:1], 65535), converted])
    encoder = xqc(levels.byte(), space=spaces.Box(0, 255, (8, 8, 3), np.uint8)).policy.encoder.eval()
    other = xqc(glitched, 30, spaces.Box(0, high, (8, 8, 3), dtype)).policy.encoder.eval()
    assert (encoder(levels.byte()) - other(converted)).std() < 0.3 * encoder(levels.byte()).std(0).mean()


def scaled(kind, rewards, piece=STEPS, stored=None):
    """What a reward of 1 becomes after `rewards`, and the module."""
    module = RewardNormalizer(READINGS) if kind == "normalizer" else RewardScale(0.99)
    if stored:
        reloaded(stored, module)
    for part in rewards.float().split(piece):
        if kind == "normalizer":
            module.update_statistics(None, part)
        else:
            module.observe(part, torch.full_like(part, kind == "endless"), torch.zeros(len(part), dtype=int))
    transform = module.transform_reward if kind == "normalizer" else module
    return float(transform(torch.tensor(1e-3))) * 1e3, module


KINDS = pytest.mark.parametrize("kind", ["endless", "one step", "normalizer"])


@KINDS
@seeded
@given(GLITCHES, PLACES, PIECES, st.booleans())
def test_one_large_reward_leaves_the_scale_as_it_was(kind, glitch, at, piece, is_sparse):
    rewards = (torch.arange(STEPS) % 100 == 99).double() if is_sparse else (noise(STEPS) + 1) / 2
    glitched = rewards.clone()
    glitched[at] = glitch
    assert scaled(kind, glitched, piece)[0] == pytest.approx(scaled(kind, rewards)[0], rel=0.3)


@KINDS
def test_a_bonus_that_comes_again_sets_the_scale(kind):
    shaping, bonus = 0.01 * noise(4000), 100.0 * (torch.arange(4000) % 400 == 399)
    assert scaled(kind, shaping + bonus, 50)[0] == pytest.approx(scaled(kind, bonus, 50)[0], rel=0.2)


@KINDS
@pytest.mark.parametrize(("factor", "is_kept"), [(1e4, False), (50, False), (3, True)])
def test_another_runs_scale_is_kept_unless_the_rewards_are_much_smaller(kind, factor, is_kept):
    rewards = (noise(STEPS) + 1) / 2
    before, stored = scaled(kind, factor * rewards)
    expected = before if is_kept else scaled(kind, rewards[:200])[0]
    assert scaled(kind, rewards[:200], 10, stored)[0] == pytest.approx(expected, rel=0.2)


@pytest.mark.system
@pytest.mark.parametrize(("reading", "reward"), [(65535, 0), (0, 1e4), (0, -1e4)])
def test_xqc_learns_despite_one_wild_reading_or_reward_at_the_first_step(reading, reward):
    algorithm = build(XqcAlgorithm, ACTION, READINGS, hidden=(64, 64), initial_reach=1)
    cue, action, zeros = torch.arange(250) % 2 * 2.0 - 1, noise(250, 1).float(), torch.zeros(250)
    seen, earned = cue[:, None] * torch.eye(4)[0].double(), 1 - (action[:, 0] - cue / 2).abs()
    seen[0] += reading
    earned[0] += reward
    steps = Batch(seen, action, earned, zeros, seen, zeros + 1)
    algorithm.observe_new_steps(NewSteps(seen, earned, zeros, zeros.int()))
    for chosen in torch.randint(250, (250, 64)):
        algorithm.update(Batch(*(column[chosen] for column in steps)))
    greedy = act(algorithm.policy.predict_step, time_step(seen[2:4])).flatten()
    assert (greedy - cue[2:4] / 2).abs().mean() < 0.2  # it is 0.5 or more if the cue is ignored


SMALL = functools.partial(XqcAlgorithm, actor_hidden_sizes=(16,), critic_hidden_sizes=(16,))


@pytest.mark.parametrize("transformers", [(), (RewardNormalizer,)], ids=["xqc", "normalizer"])
@pytest.mark.parametrize("function", [None, lambda *_: 1.0], ids=["same", "smaller"])
def test_a_resume_scales_by_the_rewards_in_replay_before_its_first_update(function, transformers):
    layout = cues.layout_of()
    rows = cues.episodes(layout, 100)
    rows["reward"] *= 1e4

    def unit(agent, reward):
        reward = agent.transformers.transform_reward(torch.tensor(reward))
        return float(agent.algorithm.reward_scale(reward))

    first, learner = cues.build(SMALL, layout, data_transformer_ctor=transformers)
    learner.add(rows)
    resumed, learner = cues.build(SMALL, layout, data_transformer_ctor=transformers, reward_function=function)
    reloaded(first, resumed)
    learner.restore(rows)
    assert unit(resumed, 1.0 if function else 1e4) == pytest.approx(unit(first, 1e4), rel=1e-3)


@pytest.mark.parametrize("origin", ["new", "stored", "prior"])
def test_a_wild_result_of_the_reward_function_is_left_out_and_named(origin, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("alf_async"), "propagate", True)
    layout = cues.layout_of()
    rows = cues.episodes(layout, 3)
    rows["prev_action"][8] = 12
    prior = {"prior_data": cues.store(tmp_path / "shown", layout, rows)} if origin == "prior" else {}

    def closeness(observation, action, next_observation, info):
        return 1 / (abs(float(action[0]) - 12) + 1e-12)

    agent, learner = cues.build(OffPolicySpy, layout, reward_function=closeness, mini_batch_size=500, **prior)
    if not prior:
        (learner.add if origin == "new" else learner.restore)(rows)
    list(learner.train(1))
    assert agent.algorithm.seen[-1].reward.unique().tolist() == [1]
    assert "reward from TrainerConfig.reward_function is 1e+12" in caplog.text


def test_a_constant_of_the_demonstrations_may_ripple_after_pretraining(tmp_path):
    layout = cues.layout_of()
    rows = cues.episodes(layout, 100)
    rows["observation"][:, 1] = 5
    shown = cues.store(tmp_path / "shown", layout, rows)
    agent, learner = cues.build(SMALL, layout, prior_data=shown, pretrain_updates=5)
    agent.algorithm.has_head_start = True
    list(learner.pretrain())
    pretrained, exact = copy.deepcopy(agent.algorithm), torch.tensor(rows["observation"].copy())
    rows["observation"][:, 1] += 0.1 * noise(len(rows)).numpy()
    for part in np.split(rows[:200], 20):
        learner.add(part)
    assert gap(pretrained, exact, agent.algorithm, torch.tensor(rows["observation"].copy())) < 0.1


def timed(layout, episodes, start=0, source=0, length=5):
    """The rows of one launch, whose second reading is the time since it began."""
    rows = cues.episodes(layout, episodes, source=source, length=length)
    rows["observation"][:, 1] = start + np.arange(len(rows))
    return rows


def clock_contrast(agent):
    """How much the second reading moves what the networks see."""
    seen = agent.transformers.transform_observation(torch.tensor([[1.0, 0], [1.0, 1e4]]))
    encoder = getattr(agent.algorithm.policy, "encoder", None) if not agent.transformers.stages else None
    return float((encoder(seen) if encoder else seen)[:, 1].diff().abs())


@pytest.mark.parametrize("transformers", [(), (ObservationNormalizer,)], ids=["xqc", "normalizer"])
def test_a_clock_may_start_anew_in_each_launch_recording_and_env(tmp_path, transformers):
    layout = cues.layout_of()
    launches = np.concatenate([timed(layout, 20), timed(layout, 20)])
    shown = [cues.store(tmp_path / name, layout, launches) for name in "ab"]
    agent, learner = cues.build(SMALL, layout, prior_data=shown, data_transformer_ctor=transformers)
    assert clock_contrast(agent) == 0
    envs = np.stack([timed(layout, 20, 500 * source, source) for source in range(3)], 1).ravel()
    for part in np.split(envs, 20) * 2:  # The envs' process is restarted once.
        learner.add(part)
    assert clock_contrast(agent) == 0
    learner.add(cues.episodes(layout, 20))  # Here it is the time within an episode.
    assert clock_contrast(agent) > 0.01


def test_the_progress_of_demonstrations_that_were_each_a_launch_is_no_clock(tmp_path):
    layout = cues.layout_of()
    shown = cues.store(tmp_path / "shown", layout, np.concatenate([timed(layout, 1, length=60)] * 3))
    assert clock_contrast(cues.build(SMALL, layout, prior_data=shown)[0]) > 3


def test_a_clock_that_seldom_ticks_stays_ignored_after_a_resume():
    readings = noise(STEPS, 4)
    readings[:, 3] = torch.arange(STEPS) // 50
    resumed = show(reloaded(xqc(readings), xqc(readings)), readings, piece=10)
    assert resumed.policy.encoder(readings)[:, 3].abs().max() == 0


def test_in_a_run_from_scratch_a_constant_opens_slowly_and_other_readings_at_once():
    layout = cues.layout_of()
    rows = cues.episodes(layout, 120)
    rows["observation"][:, 1] = 5
    rows["observation"][600:] *= [4, 0.999]
    agent, learner = cues.build(SMALL, layout)
    learner.add(rows[:600])
    agent.set_progress(0, Progress(600, 1000, 0))
    learner.add(rows[600:])
    cue, constant = agent.algorithm.policy.encoder(torch.tensor([[4, 4.995]]))[0]
    assert cue > 2 and abs(constant) < 0.1


def test_pretraining_from_another_run_sees_all_that_the_demonstrations_cover(tmp_path):
    layout = cues.layout_of()
    rows = cues.episodes(layout, 20)
    shown = cues.store(tmp_path / "shown", layout, rows)
    source, learner = cues.build(SMALL, layout)
    rows["observation"][:, 1] = 0
    learner.add(rows)
    agent, learner = cues.build(SMALL, layout, prior_data=shown, pretrain_updates=1, init_from="source")
    reloaded(source, agent)
    list(learner.pretrain())
    ages = torch.tensor([[1.0, age] for age in range(5)])
    assert agent.algorithm.policy.encoder(ages)[:, 1].diff().min() > 0.5


class Paid(cues.Cue):
    """Its rewards are in units of `unit`, and the first step earns `extra` besides."""

    unit = 1.0

    def __init__(self, extra=0.0):
        super().__init__()
        self._extra = extra

    def step(self, action):
        observation, reward, _, is_over, info = super().step(action)
        extra, self._extra = self._extra, 0.0
        return observation, self.unit * reward + extra, is_over, False, info


@pytest.mark.parametrize(("extra", "unit"), [(1e6, 1), (-1e6, 1), (0, 1e4)])
def test_ppo_learns_after_one_large_reward_and_after_a_resume_with_a_smaller_one(extra, unit):
    options = {"initial_collect_steps": 200, "mini_batch_size": 50, "num_updates_per_train_iter": 4}
    options["ppo"] = {"learning_rate": 3e-3}
    first = Session(functools.partial(Paid, extra), 1, **options)
    first.envs[0].unit = unit
    first.train(2)
    second = Session(Paid, 1, **options)
    reloaded(first.agent, second.agent)
    assert second.train(5) > 2.7  # an undisturbed run earns 3.1
    assert second.iterate()[-1]["explained_variance"] > 0.5
