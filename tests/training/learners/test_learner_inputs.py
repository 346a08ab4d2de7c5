"""Odd spaces are learned from, and mistakes in a user's algorithm are named."""

from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from internal.core import Layout
from internal.unroll import probe
from training.learners.streams import rows_of
from training.learners.test_learners import OffPolicySpy, OnPolicySpy, build, episode

from alf_async import ConfError, StepType
from alf_async.algorithms import (
    Batch,
    DqnAlgorithm,
    PpoAlgorithm,
    Rollout,
    SacAlgorithm,
    Task,
    Td3Algorithm,
    Update,
)
from alf_async.networks import make_encoder
from alf_async.transformers import ActionHistory, FrameStacker, ObservationNormalizer


def first_update(ctor, **methods):
    agent, learner = build(ctor)
    vars(agent.algorithm).update(methods)
    learner.add(rows_of(episode(5)))
    return agent.algorithm, next(learner.train(1))


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("ctor", [SacAlgorithm, partial(PpoAlgorithm, recurrent="gru")])
@pytest.mark.parametrize("transformers", [None, [FrameStacker, ActionHistory, ObservationNormalizer]])
def test_empty_and_wide_unsigned_leaves_are_learned_from(ctor, transformers):
    observations = spaces.Dict(
        none=spaces.Box(0, 1, (0,)),
        no_rows=spaces.Box(0, 1, (0, 3)),
        depth=spaces.Box(0, 4000, (8, 8, 1), np.uint16),
        ticks=spaces.Box(0, 9, (2,), np.uint32),
    )
    bare = Layout(observations, spaces.Box(1, 9, (1,), np.uint16))
    agent, _ = build(ctor, transformers, layout=bare, replay_buffer_length=50)
    layout = Layout(
        observations, bare.action_space, {}, *probe(agent.policy, bare.time_step(bare.empty(1)), False)
    )
    _, learner = build(ctor, transformers, layout=layout, replay_buffer_length=50, mini_batch_size=8)
    rows = layout.empty(20)
    rows["sequence"], rows["step_type"][1:], rows["prev_action"][1:] = range(20), StepType.MID, 3
    learner.add(rows)
    assert learner.replay_steps == 19
    assert all(value.isfinite() for value in next(learner.train(1)).values())


@pytest.mark.parametrize(("ctor", "kind"), [(OffPolicySpy, Batch), (OnPolicySpy, Rollout)])
def test_algorithms_get_the_exported_types(ctor, kind):
    algorithm, _ = first_update(ctor)
    assert isinstance(algorithm.seen[0], kind)


def test_any_scalar_is_a_metric():
    metrics = {"a": 1, "b": 0.5, "c": True, "d": np.float32(2), "e": torch.ones(()), "f": torch.ones(1)}
    assert first_update(OffPolicySpy, update=lambda _: Update(metrics))[1] == metrics


@pytest.mark.parametrize(
    ("ctor", "method", "result", "message"),
    [
        (OffPolicySpy, "update", Update({"q": torch.ones(3)}), r"OffPolicySpy.update .* 'q' .* \(3,\)"),
        (OffPolicySpy, "update", Update({"q": "high"}), "'q' as str"),
        (OffPolicySpy, "update", Update(torch.ones(())), "Tensor as its metrics"),
        (OffPolicySpy, "update", {"loss": 1}, "must return Update"),
        (OffPolicySpy, "update", None, "must return Update"),
        (OnPolicySpy, "learn", {"loss": 1}, "must yield"),
        (OnPolicySpy, "learn", None, "must yield"),
        (OnPolicySpy, "learn", iter([None]), "NoneType as its metrics"),
        (OnPolicySpy, "learn", iter([{"q": np.ones(2)}]), "OnPolicySpy.learn .* 'q'"),
        (OffPolicySpy, "make_optimizers", torch.optim.SGD, "dict of optimizers"),
        (OnPolicySpy, "make_optimizers", {"main": None}, "dict of optimizers"),
    ],
)
def test_a_wrong_result_is_named_at_the_first_update(ctor, method, result, message):
    if result is torch.optim.SGD:
        result = result([torch.zeros(1, requires_grad=True)])
    with pytest.raises(ConfError, match=message):
        first_update(ctor, **{method: lambda *_: result})


@pytest.mark.parametrize("ctor", [SacAlgorithm, Td3Algorithm, DqnAlgorithm, PpoAlgorithm])
@pytest.mark.parametrize(
    "encoder", [torch.nn.Identity, partial(make_encoder, image_encoder_ctor=torch.nn.Identity)]
)
def test_an_encoder_needs_an_output_size(ctor, encoder):
    actions = spaces.Discrete(2) if ctor is DqnAlgorithm else spaces.Box(-1, 1, (1,))
    with pytest.raises(ConfError, match="Identity has no integer output_size"):
        ctor(Task(spaces.Box(0, 255, (8, 8), np.uint8), actions), encoder_ctor=encoder)
