"""A CUDA graph learns as the eager update does, and a capture that fails costs nothing but speed."""

import copy
import random

import numpy as np
import pytest
import torch
from algorithms.off_policy_support import VECTOR, build, random_batch
from gpu.pretend import PretendedGpu
from gymnasium import spaces
from internal.core import leaves
from torch import nn

from alf_async.algorithms import DqnAlgorithm, Progress, SacAlgorithm, Td3Algorithm, XqcAlgorithm
from alf_async.training.compiling.cuda_graph import CudaGraph
from alf_async.training.compiling.state import NotCompilableError, UpdateState

pytestmark = pytest.mark.parametrize("device", ["cpu", "cuda"], indirect=True)

BOX, CHOICES = spaces.Box(10, 14, (2,)), spaces.MultiDiscrete([2, 3])
MASKED_CAMERA = spaces.Dict(
    action_mask=spaces.MultiBinary(5), camera=spaces.Box(0, 255, (8, 8, 3), np.uint8), joints=VECTOR
)


@pytest.fixture
def device(request, monkeypatch):
    """Of several GPUs it takes the last, which is not the current one."""
    if request.param == "cuda":
        monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
        yield torch.device("cuda", torch.cuda.device_count() - 1)
    else:
        with PretendedGpu(monkeypatch):
            yield torch.device("cpu")


class PlainAdamSac(SacAlgorithm):
    def make_optimizers(self):
        return {
            name: torch.optim.Adam(own.param_groups[0]["params"], 1e-3)
            for name, own in super().make_optimizers().items()
        }


KINDS = {
    "xqc": (XqcAlgorithm, BOX, VECTOR),
    "xqc_with_a_camera_and_masked_mixed_actions": (XqcAlgorithm, spaces.Tuple([BOX, CHOICES]), MASKED_CAMERA),
    "sac_with_a_plain_adam": (PlainAdamSac, BOX, VECTOR),
    "td3": (Td3Algorithm, BOX, VECTOR),
    "dqn": (DqnAlgorithm, CHOICES, VECTOR),
}


def after_an_update(device, ctor, action_space, observation_space=VECTOR, **settings):
    """Returns the algorithm, its batch, and the arguments with which it has called each compiled method."""
    algorithm = build(ctor, action_space, observation_space, final_learning_rate=1e-5, **settings).to(device)
    batch, calls = random_batch(action_space, observation_space, 16, device), {}
    for optimizer in algorithm.optimizers.values():
        # A bias before a batch norm has a gradient of 0 but for rounding, which Adam would turn into steps.
        optimizer.param_groups[0]["eps"] = 1e-4
    for name in algorithm.compiled_methods:

        def noted(*arguments, name=name):
            calls[name] = arguments
            return getattr(ctor, name)(algorithm, *arguments)

        setattr(algorithm, name, noted)
    algorithm.update(batch)
    for name in algorithm.compiled_methods:
        delattr(algorithm, name)
    return algorithm, batch, calls


def use_graphs(algorithm, calls):
    state = UpdateState(algorithm)
    graphs = {name: CudaGraph(state, name, arguments) for name, arguments in calls.items()}
    for name, graph in graphs.items():
        setattr(algorithm, name, lambda *given, graph=graph: (state.read_rates(), graph(leaves(given)))[1])


def learned(algorithm):
    optimizers = [each.state_dict()["state"] for each in algorithm.optimizers.values()]
    return copy.deepcopy([algorithm.state_dict(), optimizers])


def go_on(algorithm, batch):
    torch.manual_seed(1)
    results = []
    for step in range(4):
        algorithm.follow_schedule(Progress(1, 1, step / 4))
        results.append(algorithm.update(batch._replace(reward=batch.reward + step)))
    return results, learned(algorithm)


@pytest.mark.parametrize("kind", KINDS)
def test_it_learns_as_the_eager_update_does(device, kind):
    eager, batch, _ = after_an_update(device, *KINDS[kind])
    captured, _, calls = after_an_update(device, *KINDS[kind])
    before = learned(captured)
    use_graphs(captured, calls)
    torch.testing.assert_close(learned(captured), before, rtol=0, atol=0, check_device=False)
    results = go_on(captured, batch)
    torch.testing.assert_close(results, go_on(eager, batch), rtol=1e-3, atol=5e-5, check_device=False)
    with pytest.raises(AssertionError):  # The tolerance is well below what these updates have changed.
        torch.testing.assert_close(results[1][0], before[0], rtol=1e-2, atol=2e-4)


def test_a_seed_gives_the_very_same_weights(device):
    kind = KINDS["xqc_with_a_camera_and_masked_mixed_actions"]
    first, second = (go_on(*after_an_update(device, *kind)[:2]) for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


class Habit(nn.Module):
    """An encoder that does what a graph cannot."""

    output_size = 3

    def __init__(self, habit):
        super().__init__()
        self.habit, self.draw = habit, np.random.default_rng(0).random
        self.register_buffer("mean", torch.zeros(3))

    def forward(self, observation):
        match self.habit:
            case "branches":
                return observation if observation.sum() > 0 else -observation
            case "uploads":
                return observation + torch.tensor([1.0, 2.0, 3.0], device=observation.device)
            case "draws on the CPU":
                return observation + torch.rand(())
            case "draws with a generator of its own":
                return observation + self.draw()
            case "draws with random":
                return observation + random.random()
            case "rebinds":
                self.mean = 0.9 * self.mean + observation.mean(0)
                return observation - self.mean
            case "breaks only the capture":
                if torch.cuda.is_current_stream_capturing():
                    observation.sum().item()
        return observation


@pytest.mark.parametrize(
    ("habit", "cause"),
    [
        ("branches", "waits for the GPU"),
        ("uploads", "waits for the GPU"),
        ("draws on the CPU", "random numbers on the CPU"),
        ("draws with a generator of its own", "same constants"),
        ("draws with random", "same constants|outside torch"),
        ("rebinds", "Habit.mean is changed"),
        ("breaks only the capture", "CUDA cannot capture _update_critics.*captur"),
    ],
)
def test_a_failed_capture_names_its_cause_and_leaves_all_fit_to_go_on(device, habit, cause):
    other, _, calls = after_an_update(device, SacAlgorithm, BOX)
    use_graphs(other, calls)  # as another policy of the run may have
    algorithm, batch, calls = after_an_update(device, PlainAdamSac, BOX, encoder_ctor=lambda _: Habit(habit))
    weights, optimizers = copy.deepcopy(list(algorithm.parameters())), learned(algorithm)[1]
    with pytest.raises(NotCompilableError, match=cause):
        use_graphs(algorithm, calls)
    now = [list(algorithm.parameters()), learned(algorithm)[1]]
    torch.testing.assert_close(now, [weights, optimizers], rtol=0, atol=0)
    assert all(weight.grad is None or weight.grad.isfinite().all() for weight in algorithm.parameters())
    if device.type == "cuda":
        assert torch.cuda.current_stream(device) == torch.cuda.default_stream(device)
        torch.cuda.empty_cache()  # It fails while the allocator believes in a capture.
    for each in (algorithm, other):
        before = copy.deepcopy(list(each.policy.parameters()))
        go_on(each, batch)
        assert all(weight.isfinite().all() for weight in each.parameters())
        assert not any(map(torch.equal, before, each.policy.parameters()))
