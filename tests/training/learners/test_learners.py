import functools
import io
import tracemalloc

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from internal.config import TrainerConfig
from internal.core import ArraySpec, Layout, leaves
from internal.training import build_agent, learner_for, with_defaults
from training.learners.streams import LAYOUT, chunked_streams, play, quick, rows_of, whole_transitions

from alf_async import AlgStep, ConfError, Policy, StepType
from alf_async.algorithms import OffPolicyAlgorithm, OnPolicyAlgorithm, Progress, Update
from alf_async.transformers import FrameStacker, ObservationNormalizer, RewardClipping, RewardNormalizer


class Echo(Policy):
    def rollout_step(self, time_step, state):
        return AlgStep(time_step.observation)

    def predict_step(self, time_step, state):
        return AlgStep(time_step.prev_action)


class OffPolicySpy(OffPolicyAlgorithm):
    gamma = 0.5
    trainer_defaults = {"mini_batch_size": 64}  # noqa: RUF012

    def __init__(self, task):
        super().__init__()
        self.task, self.policy, self.seen = task, Echo(), []

    def make_optimizers(self):
        return {}

    def update(self, batch):
        self.seen.append(batch)
        return Update({}, td_error=batch.observation[:, -1])

    def follow_schedule(self, progress):
        self.progress = progress


class OnPolicySpy(OnPolicyAlgorithm):
    def __init__(self, task):
        super().__init__()
        self.policy, self.seen = Echo(), []

    def make_optimizers(self):
        return {}

    def learn(self, rollout, config):
        self.seen.append(rollout)
        yield {}


def build(ctor, transformers=None, sources=1, device="cpu", layout=LAYOUT, **settings):
    settings = {"initial_collect_steps": 0, **settings}
    config = TrainerConfig(algorithm_ctor=ctor, data_transformer_ctor=transformers, **settings)
    agent = build_agent(config, layout.observation_space, layout.action_space, sources).to(device)
    return agent, learner_for(agent, config, layout, sources, device, seed=0)


def episode(length):
    return play([(0, "step")] * length)


def stack(step, history):
    return [frame.name for frame in step.frames(history)]


@quick
@given(chunked_streams(max_chunk=40), st.integers(0, 2), st.integers(1, 3))
def test_batches_hold_stacked_frames_and_sums_of_transformed_rewards(chunks, history, n):
    transformers = [functools.partial(FrameStacker, stack_size=history + 1), RewardClipping]
    agent, learner = build(OffPolicySpy, transformers, 3, mini_batch_length=n + 1, replay_buffer_length=8)
    for chunk in chunks:
        learner.add(rows_of(chunk))
    kept = [step for chunk in chunks for step in chunk][-24:]
    starts = {step.name: step for step in whole_transitions(kept, history)}
    assert learner.replay_steps == len(starts)
    assert len(list(learner.train(1))) == learner.ready == bool(starts)
    for batch in agent.algorithm.seen:
        for observation, action, reward, discount, next_observation, weight in zip(*batch, strict=True):
            path = [starts[observation[-1].item()]]
            while len(path) <= n and path[-1].after in kept:
                path.append(path[-1].after)
            assert observation.tolist() == stack(path[0], history)
            assert next_observation.tolist() == stack(path[-1], history)
            assert action == -path[1].name
            assert reward == sum(0.5**k * np.clip(step.reward, -1, 1) for k, step in enumerate(path[1:]))
            assert discount == 0.5 ** (len(path) - 1) * path[-1].discount
            assert weight == 1


@quick
@given(chunked_streams(), st.integers(0, 2))
def test_rollouts_hold_each_transition_once_and_in_order(chunks, history):
    layout = Layout(LAYOUT.observation_space, LAYOUT.action_space, policy_info=ArraySpec((), np.dtype("f4")))
    stacker = functools.partial(FrameStacker, stack_size=history + 1)
    agent, learner = build(OnPolicySpy, stacker, 3, layout=layout, replay_buffer_length=30)
    arrived, used = [], set()
    for chunk in chunks:
        rows = rows_of(chunk, layout)
        rows["policy_info"] = rows["observation"][:, 0]
        learner.add(rows)
        arrived += chunk
        new = sorted(set(whole_transitions(arrived, history)) - used, key=lambda s: (s.source, s.name))
        used.update(new)
        assert len(list(learner.train(1))) == bool(new)
        if new:
            rollout = agent.algorithm.seen[-1]
            assert rollout.observation.tolist() == [stack(step, history) for step in new]
            assert rollout.next_observation.tolist() == [stack(step.after, history) for step in new]
            assert rollout.policy_info.tolist() == [step.name for step in new]
            assert rollout.action[:, 0].tolist() == [-step.after.name for step in new]
            assert rollout.reward.tolist() == [step.after.reward for step in new]
            assert rollout.discount.tolist() == [step.after.discount for step in new]
            assert rollout.continued.tolist() == [step.after in new for step in new]


def test_sampling_images_allocates_little_beyond_the_batch():
    layout = Layout(spaces.Box(0, 255, (64, 64, 3), np.uint8), LAYOUT.action_space)
    agent, learner = build(OffPolicySpy, layout=layout, replay_buffer_length=1000)
    rows = layout.empty(1000)
    rows["sequence"], rows["step_type"] = range(1000), StepType.MID
    tracemalloc.start()
    learner.add(rows)
    list(learner.train(1))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    [batch] = agent.algorithm.seen
    assert batch.observation.dtype == torch.uint8
    assert peak < 1.1 * (batch.observation.nbytes + batch.next_observation.nbytes)


def test_learning_starts_after_the_initial_steps_even_if_replay_is_shorter():
    _, learner = build(OffPolicySpy, initial_collect_steps=20, replay_buffer_length=5)
    rows = rows_of(episode(21))
    learner.add(rows[:20])
    assert not learner.ready
    learner.add(rows[20:])
    assert learner.ready


def test_restoring_reads_columns_by_name_and_leaves_statistics_alone():
    agent, learner = build(OffPolicySpy, [ObservationNormalizer, RewardNormalizer])
    old = Layout(
        LAYOUT.observation_space, LAYOUT.action_space, env_info={"x": ArraySpec((3,), np.dtype("f8"))}
    )
    steps = episode(30)
    learner.restore(rows_of(steps[:20], old))
    observations, rewards = agent.transformers.stages[0].moments[0], agent.transformers.stages[1].moments
    assert (learner.replay_steps, observations.count, rewards.count) == (19, 0, 0)
    learner.add(rows_of(steps[20:]))
    assert learner.replay_steps == 29
    assert observations.mean.item() == pytest.approx(np.mean([step.name for step in steps[19:-1]]))
    assert rewards.variance.item() == pytest.approx(np.var([step.reward for step in steps[20:]]))


@pytest.mark.parametrize("ctor", [OffPolicySpy, OnPolicySpy])
def test_statistics_are_of_the_observations_acted_on_and_the_rewards_that_followed(ctor):
    agent, learner = build(ctor, [ObservationNormalizer, RewardNormalizer])
    steps = play([(0, "step"), (0, "terminate")] * 4)
    learner.add(rows_of(steps))
    observations, rewards = agent.transformers.stages[0].moments[0], agent.transformers.stages[1].moments
    assert observations.mean.item() == pytest.approx(np.mean([step.name for step in steps[::2]]))
    assert rewards.mean.item() == pytest.approx(np.mean([step.reward for step in steps[1::2]]))


def test_an_on_policy_learner_restores_nothing():
    _, learner = build(OnPolicySpy)
    learner.restore(rows_of(episode(10)))
    assert (learner.capacity, learner.replay_steps, learner.ready) == (0, 0, False)


def test_the_random_state_survives_a_checkpoint():
    (agent, learner), file = build(OffPolicySpy), io.BytesIO()
    learner.add(rows_of(episode(50)))
    torch.save(learner.state_dict(), file)
    list(learner.train(1))
    learner.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    list(learner.train(1))
    list(learner.train(1))
    first, again, other = (batch.observation for batch in agent.algorithm.seen)
    assert first.equal(again) and not first.equal(other)


@pytest.mark.parametrize(("fraction", "beta"), [(0.0, 0.4), (0.5, 0.7), (1.0, 1.0)])
def test_td_errors_become_priorities_and_beta_rises_to_one(fraction, beta):
    agent, learner = build(OffPolicySpy, priority_replay=True, num_updates_per_train_iter=2)
    agent.set_progress(0, Progress(0, 0, fraction))
    learner.add(rows_of(episode(5)))
    list(learner.train(1))
    batch = agent.algorithm.seen[1]
    torch.testing.assert_close(batch.weight, batch.observation[:, 0] ** (-0.6 * beta))


def test_priorities_need_td_errors():
    agent, learner = build(OffPolicySpy, priority_replay=True)
    agent.algorithm.update = lambda batch: Update({})
    learner.add(rows_of(episode(5)))
    with pytest.raises(ConfError, match="td_error"):
        next(learner.train(1))


def test_steps_beyond_the_lag_limit_are_left_out_and_counted():
    agent, learner = build(OnPolicySpy, max_policy_lag=1, replay_buffer_length=100)
    rows = rows_of(episode(13))
    rows["policy_version"] = [1] * 7 + [2] * 3 + [3] * 3
    for version, part in enumerate([rows[:3], rows[3:5], rows[5:]], start=1):
        learner.add(part)
        [metrics] = learner.train(version)
    assert (metrics["stale_steps"], metrics["rollout_steps"]) == (3, 5)
    assert agent.algorithm.seen[-1].observation[:, 0].tolist() == [8, 9, 10, 11, 12]


def test_a_learner_that_is_always_a_version_behind_does_not_starve():
    agent, learner = build(OnPolicySpy, max_policy_lag=0, initial_collect_steps=8)
    rows = rows_of(episode(200))
    for version in range(1, 21):
        part = rows[10 * (version - 1) : 10 * version]
        part["policy_version"] = max(version - 1, 1)
        learner.add(part)
        list(learner.train(version))
    assert len(agent.algorithm.seen) == 10


def test_steps_that_a_slow_learner_cannot_use_give_way_to_newer_ones():
    agent, learner = build(OnPolicySpy, initial_collect_steps=4)
    learner.add(rows_of(episode(1001)))
    [metrics] = learner.train(1)
    assert metrics["rollout_steps"] < 100
    assert metrics["rollout_steps"] + metrics["stale_steps"] == 1000
    assert agent.algorithm.seen[0].next_observation[-1] == 1001


@pytest.mark.parametrize("device", ["lazy", "cuda"])
@pytest.mark.parametrize(("ctor", "priority"), [(OffPolicySpy, True), (OnPolicySpy, False)])
def test_everything_reaches_the_device(device, ctor, priority):
    transformers = [ObservationNormalizer, FrameStacker, RewardNormalizer]
    agent, learner = build(ctor, transformers, device=device, priority_replay=priority, mini_batch_length=3)
    learner.add(rows_of(episode(10)))
    list(learner.train(1))
    tensors = [*leaves(agent.algorithm.seen[0]), *agent.policy.state_dict().values()]
    assert {tensor.device.type for tensor in tensors} == {device}


def test_the_agent_holds_each_tensor_once_and_its_policy_shares_them():
    agent, _ = build(OffPolicySpy, [FrameStacker, ObservationNormalizer], sources=5, num_unrollers=2)
    sent = {tensor.data_ptr() for tensor in agent.policy.state_dict().values()}
    assert sorted(tensor.data_ptr() for tensor in agent.state_dict().values()) == sorted(sent)
    task = agent.algorithm.task
    assert (task.observation_space.shape, task.num_unrollers, task.envs_per_unroller) == ((4,), 2, 5)
    agent.set_progress(3, Progress(40, 7, 0.5))
    assert (agent.policy.iteration, agent.policy.env_steps, agent.algorithm.progress.updates) == (3, 40, 7)


def test_without_transformers_the_algorithms_own_policy_acts():
    agent, _ = build(OffPolicySpy)
    assert agent.policy is agent.algorithm.policy


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"algorithm_ctor": lambda task: Echo()}, "gave Echo"),
        ({"algorithm_ctor": lambda task: OffPolicyAlgorithm()}, "no Policy"),
        ({"algorithm_ctor": OffPolicySpy, "data_transformer_ctor": lambda space: space}, "DataTransformer"),
    ],
)
def test_constructors_that_give_something_else_are_refused(settings, message):
    with pytest.raises(ConfError, match=message):
        build_agent(TrainerConfig(**settings), spaces.Discrete(2), spaces.Discrete(2), 1)


@pytest.mark.parametrize("source", [OffPolicySpy, OffPolicySpy(None), functools.partial(OffPolicySpy)])
def test_the_conf_beats_the_algorithms_defaults_which_beat_the_generic_ones(source):
    config = with_defaults(TrainerConfig(unroll_length=7), source)
    assert (config.unroll_length, config.mini_batch_size, config.mini_batch_length) == (7, 64, 2)
    assert with_defaults(TrainerConfig(mini_batch_size=3), source).mini_batch_size == 3


def test_a_plain_function_gets_the_generic_defaults():
    assert with_defaults(TrainerConfig(), lambda task: OffPolicySpy(task)).mini_batch_size == 256


@pytest.mark.parametrize(
    ("ctor", "settings", "message"),
    [
        (OffPolicySpy, {"mini_batch_length": 1}, "mini_batch_length"),
        (OffPolicySpy, {"max_policy_lag": 2}, "max_policy_lag"),
        (OnPolicySpy, {"priority_replay": True}, "priority_replay"),
        (type("Typo", (OnPolicySpy,), {"trainer_defaults": {"unrol_length": 1}}), {}, "'unroll_length'"),
    ],
)
def test_impossible_combinations_are_refused(ctor, settings, message):
    with pytest.raises(ConfError, match=message):
        with_defaults(TrainerConfig(**settings), ctor)
