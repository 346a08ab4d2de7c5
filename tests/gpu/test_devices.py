"""Replay, shifts and statistics give on another device what they give on the CPU."""

from functools import partial

import numpy as np
import pytest
import torch
from algorithms.off_policy_support import sample
from gymnasium import spaces
from internal.config import TrainerConfig
from internal.core import Layout, leaves, map_nest
from internal.training import build_agent, learner_for
from internal.unroll import WeightsLayout, WeightsLoader, WeightsPacker, probe
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from training.learners.test_learners import OffPolicySpy

from alf_async import StepType
from alf_async.algorithms import PpoAlgorithm, Update, XqcAlgorithm
from alf_async.algorithms.xqc import project
from alf_async.training.learners import device_columns
from alf_async.transformers import ActionHistory, FrameStacker, ObservationNormalizer, RewardNormalizer
from alf_async.unroll.policy import devices

CAMERAS = spaces.Dict(
    eye=spaces.Box(0, 255, (10, 12, 3), np.uint8),
    joints=spaces.Box(-1, 1, (2,), np.float64),
    nothing=spaces.Box(0, 1, (0,)),
)
WITH_DEPTH = spaces.Dict({**CAMERAS, "depth": spaces.Box(0, 65535, (1, 10, 10), np.uint16)})
HAND = spaces.Dict(arm=spaces.Box(-1, 1, (2,)), gripper=spaces.Discrete(3))


def random_rows(layout, count):
    """They form episodes of six steps."""
    rows, age = layout.example(count), np.arange(count) % 7
    for group, space in [("observation", layout.observation_space), ("prev_action", layout.action_space)]:
        values = sample(space, count)
        map_nest(lambda column, new: np.copyto(column, new.numpy()), layout.view(rows, group), values)
    rows["step_type"] = np.select([age == 0, age == 6], [StepType.FIRST, StepType.LAST], StepType.MID)
    rows["sequence"], rows["reward"], rows["discount"] = np.arange(count), age, 1
    return rows


def batches(device, observation_space, **settings):
    """Replay wraps around twice on the way."""
    settings |= {"mini_batch_size": 8, "mini_batch_length": 3, "replay_buffer_length": 20, "image_shift": 0.2}
    config = TrainerConfig(algorithm_ctor=OffPolicySpy, initial_collect_steps=0, **settings)
    agent, layout = (
        build_agent(config, observation_space, HAND, 1).to(device),
        Layout(observation_space, HAND),
    )
    agent.algorithm.update = lambda batch: agent.algorithm.seen.append(batch) or Update({}, batch.reward)
    learner = learner_for(agent, config, layout, device=device)
    for rows in np.split(random_rows(layout, 54), 3):
        learner.add(rows)
        next(learner.train(1))
    return agent.algorithm.seen


@pytest.mark.parametrize("device", ["cpu", "lazy", "cuda"])
@pytest.mark.parametrize("fits", [True, False])
@pytest.mark.parametrize(
    "settings", [{}, {"data_transformer_ctor": [FrameStacker, ActionHistory], "priority_replay": True}]
)
def test_batches_are_those_of_the_cpu_wherever_replay_is_kept(device, fits, settings, monkeypatch):
    space = CAMERAS if device == "lazy" else WITH_DEPTH  # The lazy device lacks uint16.
    expected, taken = batches("cpu", space, **settings), []
    if not (fits and device == "cuda"):
        monkeypatch.setattr(device_columns, "spare_bytes", lambda _: 10**6 * fits)
    take = device_columns.DeviceColumns.take
    monkeypatch.setattr(device_columns.DeviceColumns, "take", lambda *given: taken.append(1) or take(*given))
    seen = batches(device, space, **settings)
    assert bool(taken) == fits
    for ours, theirs in zip(leaves(tuple(seen)), leaves(tuple(expected)), strict=True):
        assert ours.device.type == device
        np.testing.assert_allclose(ours.cpu().numpy(), theirs.numpy(), rtol=1e-5, strict=True)


@pytest.mark.cuda
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize("fits", [True, False])
def test_neither_storing_nor_sampling_waits_for_the_gpu(fits, monkeypatch):
    if not fits:
        monkeypatch.setattr(device_columns, "spare_bytes", lambda _: 0)
    config = TrainerConfig(algorithm_ctor=OffPolicySpy, initial_collect_steps=0, image_shift=0.2)
    agent, layout = build_agent(config, CAMERAS, HAND, 1).cuda(), Layout(CAMERAS, HAND)
    agent.algorithm.update = lambda batch: Update({"mean": batch.observation["eye"].float().mean()})
    learner, rows = learner_for(agent, config, layout, device="cuda"), random_rows(layout, 30)
    torch.cuda.set_sync_debug_mode("error")
    try:
        learner.add(rows)
        metrics = next(learner.train(1))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert 100 < metrics["mean"] < 155


@pytest.mark.parametrize("device", ["lazy", "cuda"])
def test_xqc_shares_out_probabilities_as_on_the_cpu(device):
    values, probabilities = 4 * torch.randn(32, 11), torch.randn(32, 11).softmax(1)
    values[0] = torch.linspace(-5, 5, 11)  # right on the bins
    projected = project(values.to(device), probabilities.to(device))
    torch.testing.assert_close(projected.cpu(), project(values, probabilities))


class NoFloat64(TorchFunctionMode):
    """In here the lazy device refuses float64, as Apple's MPS does."""

    def __torch_function__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        for leaf in tree_leaves(result):
            assert not torch.is_tensor(leaf) or leaf.is_cpu or leaf.dtype is not torch.float64, operation
        return result


@pytest.mark.parametrize("device", ["lazy"])
@pytest.mark.parametrize(("ctor", "base"), [(XqcAlgorithm, lambda seen: [0.0]), (PpoAlgorithm, None)])
def test_a_device_without_float64_learns_acts_and_shares_weights_with_the_cpu(
    device, ctor, base, monkeypatch
):
    monkeypatch.setattr(devices, "LACKING_FLOAT64", {device})
    seen, acts, device = (
        spaces.Box(4, 6, (2,), np.float64),
        spaces.Box(-1, 1, (1,), np.float64),
        torch.device(device),
    )
    config = TrainerConfig(
        algorithm_ctor=partial(ctor, actor_hidden_sizes=(4,), critic_hidden_sizes=(4,)),
        data_transformer_ctor=[FrameStacker, ObservationNormalizer, RewardNormalizer],
        initial_collect_steps=1,
        mini_batch_size=8,
        base_policy=base,
    )
    learning, on_cpu, acting = (build_agent(config, seen, acts, 1) for _ in range(3))
    bare = Layout(seen, acts, has_base=bool(base))
    time_step = bare.seen.time_step(bare.as_seen(random_rows(bare, 1)))
    layout = Layout(seen, acts, {}, *probe(on_cpu.policy, time_step, False), has_base=bool(base))
    weights = WeightsLayout.of(on_cpu.policy)
    slot = np.zeros(weights.nbytes, np.uint8)
    with NoFloat64():
        learner = learner_for(devices.place(learning, device), config, layout, device=device, base=base)
        learning.start_around(np.zeros(1))
        learner.add(random_rows(layout, 21))
        metrics = next(learner.train(1))
        torch._lazy.mark_step()  # Otherwise each read would make the update again, with other draws.
        assert all(value.cpu().isfinite() for value in metrics.values())
        if base:
            learning.residual.share.fill_(1)
        WeightsPacker(weights).pack(learning.policy, slot)
        WeightsLoader(devices.place(acting.policy, device), weights, [slot], device).load(0)
        inputs = map_nest(lambda array: devices.upload(array.copy(), device), time_step)
        action = acting.policy.eval().predict_step(inputs, acting.policy.initial_state(1)).output
    on_cpu.load_state_dict(map_nest(torch.Tensor.cpu, learning.state_dict()))  # as from its checkpoint
    inputs = map_nest(torch.tensor, time_step)
    expected = on_cpu.policy.eval().predict_step(inputs, on_cpu.policy.initial_state(1)).output
    assert expected.abs() > 1e-4
    torch.testing.assert_close(action.cpu(), expected.float(), rtol=1e-4, atol=1e-6)
    means = on_cpu.transformers.stages[1].state_dict()["moments.0.mean"]
    assert means.dtype is torch.float64 and (means - 5).abs().max() < 0.6
