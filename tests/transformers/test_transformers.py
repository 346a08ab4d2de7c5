from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from internal.core import Layout, is_image, leaves, map_nest
from internal.training import ReplayBuffer, TransformedPolicy, TransformerChain
from internal.unroll import probe
from training.learners.streams import LAYOUT, chunked_streams, quick, rows_of
from unrollers import Runner

from alf_async import AlgStep, ConfError, Policy, StepType
from alf_async.networks import ImageEncoder, make_encoder
from alf_async.transformers import (
    ActionHistory,
    DataTransformer,
    FrameStacker,
    ObservationNormalizer,
    RewardClipping,
    RewardNormalizer,
    RewardScaling,
)

VECTOR = spaces.Box(-np.inf, np.inf, (2,))
NEST = spaces.Dict(
    z=VECTOR,
    camera=spaces.Box(0, 255, (8, 8, 3), np.uint8),
    arm=spaces.Tuple([spaces.Discrete(3, start=-1), spaces.Box(0, 1, (), np.float64)]),
)


def image(*shape):
    return spaces.Box(0, 255, shape, np.uint8)


def stacker(size):
    return partial(FrameStacker, stack_size=size)


def tensors(arrays):
    return map_nest(lambda array: torch.tensor(np.array(array)), arrays)


class Show(Policy):
    """Records what it was shown."""

    traceable = True

    def rollout_step(self, time_step, state):
        return AlgStep(time_step.prev_action, info=(time_step.observation, time_step.reward))


class Difference(DataTransformer):
    history = 1

    def transform_observation(self, observation):
        return map_nest(lambda leaf: leaf[:, 1] - leaf[:, 0], observation)


@pytest.mark.parametrize(
    ("space", "join"),
    [
        (VECTOR, np.concatenate),
        (spaces.Box(0, 1, ()), np.stack),
        (image(9, 12), np.stack),
        (image(3, 9, 12), np.concatenate),
        (image(9, 12, 3), partial(np.concatenate, axis=2)),
        (image(2, 2, 5), np.ravel),
        (spaces.Box(0, 1, (8, 10)), np.ravel),
        (spaces.MultiBinary([2, 3]), np.ravel),
        (image(2, 9, 9, 3), np.concatenate),
        (spaces.Discrete(3, start=-1), np.stack),
        (spaces.MultiDiscrete([2, 5], start=[7, 0]), np.concatenate),
        (spaces.MultiBinary(3), np.concatenate),
    ],
)
@pytest.mark.parametrize("size", [1, 3])
def test_frames_are_joined_as_their_kind_asks(space, join, size):
    space.seed(0)
    frames = [space.sample() for _ in range(size)]
    transformer = FrameStacker(space, size)
    window = np.stack(frames if size > 1 else frames[0][None])
    stacked = transformer.transform_observation(
        torch.tensor(window)[None] if size > 1 else torch.tensor(window)
    )
    np.testing.assert_array_equal(stacked[0].numpy(), join(frames), strict=True)
    assert stacked[0].numpy() in transformer.observation_space


@pytest.mark.parametrize(
    "shape", [(84, 84, 3), (3, 84, 84), (48, 64, 1), (4, 48, 64), (8, 8, 17), (32, 32), (9, 9)]
)
def test_transformers_and_the_encoder_agree_on_what_an_image_is(shape):
    space = spaces.Box(0, 1, shape)
    assert (ObservationNormalizer(space).observation_space is space) == is_image(space)
    assert is_image(FrameStacker(space).observation_space) == is_image(space)


@pytest.mark.parametrize(
    ("shape", "size", "stated", "channels"),
    [
        ((20, 24, 3), 8, None, 24),
        ((24, 32, 3), 10, None, 30),
        ((3, 10, 12), 6, None, 18),
        ((10, 12), 16, None, 16),
        ((10, 12), 2, True, 2),
        ((9, 12, 16), 2, True, 32),
    ],
)
@pytest.mark.parametrize("later", [[], [partial(ObservationNormalizer, fields=["camera"])], [stacker(1)]])
def test_the_encoder_finds_the_channels_of_a_stack_of_any_depth(shape, size, stated, channels, later):
    ctors = [partial(stacker(size), channels_last=stated), *later]
    space = TransformerChain(spaces.Dict(camera=image(*shape)), ctors).observation_space
    assert make_encoder(space).parts[0].layers[0].in_channels == channels


def test_a_layout_that_is_stated_only_to_the_encoder_is_refused():
    space = FrameStacker(image(9, 12, 16)).observation_space
    with pytest.raises(ConfError, match=r"Set FrameStacker\.channels_last = True"):
        ImageEncoder(space, channels_last=True)


@pytest.mark.parametrize("dtype", [np.uint16, np.uint32, np.uint64])
def test_wide_unsigned_integers_are_stacked_and_reset(dtype):
    top = int(np.iinfo(dtype).max)
    space = spaces.Box(np.array([2], dtype), np.array([top], dtype), dtype=dtype)
    policy = TransformedPolicy(
        TransformerChain(space, [stacker(2), partial(ActionHistory, num_actions=2)], space), Show()
    )
    layout = Layout(space, space)
    time_step = layout.time_step(layout.empty(2))
    runner = Runner(policy, time_step)
    time_step.step_type[:], time_step.observation[:] = StepType.FIRST, top
    runner.step()
    time_step.step_type[:], time_step.observation[:], time_step.prev_action[:] = StepType.MID, 5, top
    runner.reset_state(np.array([1]))
    frames, actions, _ = runner.step()[1]
    assert (frames.tolist(), actions.tolist()) == ([[top, 5], [0, 5]], [[2, top]] * 2)


def test_fields_choose_entries_and_dicts_keep_their_order():
    transformer = FrameStacker(NEST, 2, fields=["camera", "arm/0"])
    space = transformer.observation_space
    assert list(space) == ["z", "camera", "arm"]
    assert [space["z"].shape, space["camera"].shape, space["arm"][0].shape] == [(2,), (8, 8, 6), (2,)]
    old, new = NEST.sample(), NEST.sample()
    output = transformer.transform_observation(tensors(map_nest(lambda *pair: [pair], old, new)))
    assert output["z"][0].tolist() == new["z"].tolist()
    assert map_nest(lambda leaf: leaf[0].numpy(), output) in space
    with pytest.raises(ConfError, match="Did you mean 'camera'"):
        FrameStacker(NEST, fields=["cam3ra"])


@quick
@given(
    chunked_streams(),
    st.lists(
        st.sampled_from([stacker(2), stacker(3), Difference, ObservationNormalizer]), min_size=1, max_size=3
    ),
    st.integers(0, 4),
    st.integers(0, 3),
)
def test_acting_and_learning_see_identical_observations(chunks, ctors, num_actions, place):
    if num_actions:
        ctors.insert(place, partial(ActionHistory, num_actions=num_actions))
    chain = TransformerChain(LAYOUT.observation_space, ctors, LAYOUT.action_space)
    window = torch.arange(5.0 * (chain.history + 1)).square().reshape(5, -1, 1)
    chain.update_statistics((window, -window) if chain.history else window[:, 0], torch.zeros(5))
    policy = TransformedPolicy(chain, Show())

    def shown(step):
        """The state and the observation at `step`. The policy also saw the rows that were dropped."""
        # The state that FIRST starts from must not matter.
        state = shown(step.before)[0] if step.before else map_nest(lambda x: x + 9, policy.initial_state(1))
        answer = policy.rollout_step(tensors(LAYOUT.time_step(rows_of([step]))), state)
        return answer.state, answer.info[0]

    buffer, steps = (
        ReplayBuffer(LAYOUT, 20, chain.history),
        {step.name: step for chunk in chunks for step in chunk},
    )
    for chunk in chunks:
        buffer.add(rows_of(chunk))
    for index in buffer.held_indices()[::3, None]:
        step = steps[buffer.column("observation", index).item()]
        learned = chain.transform_observation(tensors(buffer.observation(index)))
        torch.testing.assert_close(learned, shown(step)[1], rtol=0, atol=0)


def test_each_stage_sees_the_output_of_the_one_before():
    ctors = [Difference, ObservationNormalizer, stacker(2), partial(RewardScaling, scale=3), RewardNormalizer]
    chain = TransformerChain(spaces.Box(0, 99, (1,)), ctors)
    windows = torch.tensor([[0.0, 1, 3], [0, 2, 8]])[..., None], ()
    chain.update_statistics(windows, torch.tensor([1.0, 3]))
    assert (chain.stages[1].moments[0].mean, chain.stages[4].moments.mean) == (4, 6)
    assert chain.transform_observation(windows).tolist() == [[-1, -1], [-1, 1]]  # -1.5 is outside the range


@quick
@given(st.lists(st.integers(1, 300), min_size=1, max_size=9))
def test_running_statistics_equal_those_of_all_steps(sizes):
    random = np.random.default_rng(0)
    batches = [random.uniform(-100, 100, size) for size in sizes]
    normalizer = ObservationNormalizer(spaces.Box(-np.inf, np.inf, (), np.float64), clipping=2)
    for batch in batches:
        normalizer.update_statistics(torch.tensor(batch, dtype=torch.float64) + 1e4, None)
    values = np.concatenate(batches) + 1e4
    expected = ((values - values.mean()) / np.sqrt(values.var() + 1e-8)).clip(-2, 2)
    np.testing.assert_allclose(normalizer.transform_observation(torch.tensor(values)), expected, atol=1e-4)


def test_the_normalizer_leaves_images_and_integers_alone():
    normalizer = ObservationNormalizer(NEST)
    observation = tensors(map_nest(lambda *steps: list(steps), NEST.sample(), NEST.sample()))
    normalizer.update_statistics(observation, None)
    output = normalizer.transform_observation(observation)
    assert output["camera"] is observation["camera"] and output["arm"][0] is observation["arm"][0]
    assert output["arm"][1].dtype == torch.float32
    assert map_nest(lambda leaf: leaf[0].numpy(), output) in normalizer.observation_space


def test_rewards_are_scaled_clipped_and_normalised_without_a_shift():
    rewards = torch.tensor([-1.0, 7])
    assert RewardScaling(VECTOR, 0.5).transform_reward(rewards).tolist() == [-0.5, 3.5]
    assert RewardClipping(VECTOR, (0, 2)).transform_reward(rewards).tolist() == [0, 2]
    normalizer = RewardNormalizer(VECTOR)
    normalizer.update_statistics(None, rewards)
    assert normalizer.transform_reward(torch.tensor([-1.0, 7, 99])).tolist() == pytest.approx([-0.2, 1.4, 10])
    with pytest.raises(ConfError, match="lower bound first"):
        RewardClipping(VECTOR, (1, -1))


@pytest.mark.parametrize("greedy", [False, True])
def test_the_built_in_transformers_run_in_numpy_and_record_no_frames(greedy):
    chain = TransformerChain(NEST, [ObservationNormalizer, FrameStacker, RewardNormalizer, RewardClipping])
    policy, layout = TransformedPolicy(chain, Show()), Layout(NEST, VECTOR)
    time_step = layout.time_step(layout.empty(2))
    assert probe(policy, time_step, greedy)[0] == ()
    runner = Runner(policy, time_step, greedy=greedy)
    assert (runner.backend, runner.fallback_reason) == ("numpy", None)
    state = policy.initial_state(2)
    for step_type in [StepType.FIRST, StepType.MID, StepType.MID, StepType.FIRST]:
        time_step.step_type[:] = step_type
        map_nest(np.copyto, time_step.observation, NEST.sample())
        expected = policy.rollout_step(tensors(time_step), state)
        state = expected.state
        for got, wanted in zip(runner.step()[1], leaves(expected.info), strict=True):
            np.testing.assert_allclose(got, wanted, rtol=1e-6)


def test_a_users_transformer_is_not_traced_unless_it_says_so():
    assert not TransformedPolicy(TransformerChain(VECTOR, [Difference]), Show()).traceable


def test_the_weights_keep_the_order_that_stored_fingerprints_of_bases_have():
    policy = TransformedPolicy(TransformerChain(VECTOR, [ObservationNormalizer]), Show())
    assert list(dict.fromkeys(key.partition(".")[0] for key in policy.state_dict())) == [
        "transformers",
        "inner",
    ]
