import copy
import pickle
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from internal.unroll import WeightsLayout, WeightsLoader, WeightsPacker
from torch import nn
from torch.overrides import TorchFunctionMode

from alf_async import WeightsError

CPU = torch.device("cpu")


class Assorted(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.body = nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5))
        self.encoder, self.decoder = nn.Linear(5, 5), nn.Linear(5, 5)
        self.decoder.weight = self.encoder.weight
        self.short = nn.Parameter(torch.randn(3).bfloat16())
        self.transposed = nn.Parameter(torch.randn(2, 7, dtype=torch.float64).T)
        self.register_buffer("mask", torch.rand(9) < 0.5)
        self.register_buffer("count", torch.tensor(2**40 + seed))
        self.register_buffer("every_other", torch.randn(8)[::2])
        self.register_buffer("nothing", torch.empty(0, 4))
        self.register_buffer("high", torch.tensor([1.0 + seed, torch.inf]))
        self.register_buffer("scratch", torch.randn(2), persistent=False)


class Compiled(nn.Module):
    """Has the keys of a torch.compile'd module, without the seconds that importing the compiler takes."""

    def __init__(self, module):
        super().__init__()
        self._orig_mod = module


@pytest.fixture(params=["lazy", "cuda"])
def device(request):
    return torch.device(request.param)


def transfer(source, target, device=CPU):
    layout = WeightsLayout.of(target)
    slot = np.zeros(layout.nbytes, np.uint8)
    WeightsPacker(layout).pack(source, slot)
    WeightsLoader(target, layout, [slot], device).load(0)
    return slot


def assert_same_weights(one, other):
    torch.testing.assert_close(one.state_dict(), other.state_dict(), rtol=0, atol=0, check_device=False)


@pytest.mark.parametrize(
    "as_source",
    [
        lambda module: module,
        lambda module: module.state_dict(),
        lambda module: {key: value.clone() for key, value in reversed(module.state_dict().items())},
        lambda module: SimpleNamespace(policy=module),
        lambda module: nn.ModuleDict({"policy": module, "critic": nn.Linear(2, 1)}),
        Compiled,
        lambda module: Compiled(module).state_dict(),
    ],
)
def test_every_kind_of_tensor_arrives_from_every_kind_of_source(as_source):
    source, target = Assorted(1), Assorted(2)
    transfer(as_source(source), target)
    assert_same_weights(source, target)
    assert target.decoder.weight is target.encoder.weight
    assert not torch.equal(source.scratch, target.scratch)


def test_a_module_that_has_a_policy_is_used_whole_if_its_keys_fit():
    source, target = (nn.ModuleDict({"policy": nn.Linear(2, 2), "value": nn.Linear(2, 1)}) for _ in range(2))
    transfer(source, target)
    assert_same_weights(source, target)


def test_compiled_modules_fit_plain_ones_at_any_depth():
    source, inner = nn.Sequential(nn.Linear(2, 2)), nn.Linear(2, 2)
    target = torch.compile(nn.Sequential(torch.compile(inner)))
    assert WeightsLayout.of(target) == WeightsLayout.of(source)
    transfer(source, target)
    assert_same_weights(source[0], inner)


def test_the_layout_is_a_value_that_stores_tied_tensors_once():
    layout = WeightsLayout.of(Assorted(1))
    assert pickle.loads(pickle.dumps(layout)) == WeightsLayout.of(Assorted(2))
    assert layout != WeightsLayout.of(Assorted(1).double())
    assert ("encoder.weight", "decoder.weight") in [entry.keys for entry in layout.entries]
    assert all(entry.offset % 64 == 0 and entry.end <= layout.nbytes for entry in layout.entries)


def test_a_module_without_weights_takes_no_bytes():
    assert transfer(nn.Tanh(), nn.Tanh()).size == 0


def test_a_swap_on_the_cpu_copies_nothing():
    target = nn.Linear(2, 2)
    slot = transfer(nn.Linear(2, 2), target)
    assert np.shares_memory(target.weight.detach().numpy(), slot)


def test_the_packer_sees_every_change_to_the_source():
    source, target = (nn.Sequential(nn.Linear(2, 2)) for _ in range(2))
    layout = WeightsLayout.of(target)
    slots = np.zeros((2, layout.nbytes), np.uint8)
    packer, loader = WeightsPacker(layout), WeightsLoader(target, layout, list(slots), CPU)
    changes = [
        lambda: source[0].weight.data.add_(1),
        lambda: setattr(source[0].weight, "data", torch.randn(2, 2)),
        lambda: setattr(source[0], "bias", nn.Parameter(torch.randn(2))),
        lambda: source.__setitem__(0, nn.Linear(2, 2)),
    ]
    for number, change in enumerate(changes):
        change()
        packer.pack(source, slots[number % 2])
        loader.load(number % 2)
        assert_same_weights(source, target)
    source.register_buffer("late", torch.zeros(1))
    with pytest.raises(WeightsError, match="extra 'late'"):
        packer.pack(source, slots[0])


def test_a_module_with_its_own_way_of_saving_transfers():
    class Scheduled(nn.Module):
        def __init__(self, epsilon):
            super().__init__()
            self.epsilon = epsilon

        def get_extra_state(self):
            return torch.tensor(self.epsilon)

        def set_extra_state(self, state):
            self.epsilon = state.item()

    target = Scheduled(1.0)
    transfer(Scheduled(0.25), target)
    assert target.epsilon == 0.25


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("count", None, "missing 'count'"),
        ("surplus", torch.zeros(1), "extra 'surplus'"),
        ("body.0.bias", torch.zeros(1), r"'body.0.bias' has shape \(1,\).*shape \(5,\)"),
        ("short", torch.zeros(3), "'short'.*float32.*bfloat16"),
        ("count", 3, "'count' is of type int"),
        ("body.0.bias", torch.zeros(5, device="meta"), "'body.0.bias' has no values"),
        ("body.0.bias", torch.zeros(5).to_sparse(), "'body.0.bias' is sparse"),
        ("decoder.weight", torch.zeros(5, 5), "'encoder.weight' and 'decoder.weight' differ"),
        ("body.0.bias", torch.tensor([0, 0, 0, 0, torch.nan]), "'body.0.bias'.*NaN"),
        ("every_other", torch.tensor([torch.inf, -torch.inf, 0, 0]), "'every_other'.*inf"),
        ("short", torch.tensor([0, -torch.inf, 0]).bfloat16(), "'short'.*inf"),
        ("transposed", torch.full((7, 2), torch.nan).double(), "'transposed'.*NaN"),
        ("high", torch.tensor([torch.nan, torch.inf]), "'high'.*NaN"),
    ],
)
def test_weights_that_do_not_fit_are_refused_by_key(key, value, message):
    state = {**Assorted().state_dict(), key: value}
    if value is None:
        del state[key]
    with pytest.raises(WeightsError, match=message):
        transfer(state, Assorted())


def test_what_holds_no_weights_is_refused():
    with pytest.raises(WeightsError, match="not from list"):
        transfer([torch.zeros(1)], nn.Linear(1, 1))


def test_a_policy_whose_state_dict_is_not_all_tensors_is_refused():
    class Noted(nn.Module):
        def get_extra_state(self):
            return {"note": 1}

    with pytest.raises(WeightsError, match="'_extra_state' is of type dict"):
        WeightsLayout.of(Noted())
    with pytest.raises(WeightsError, match="'weight' has no values yet"):
        WeightsLayout.of(nn.LazyLinear(2))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_huge_finite_weights_pass(dtype):
    source, target = (nn.Linear(8, 8, dtype=dtype) for _ in range(2))
    source.weight.data.fill_(torch.finfo(dtype).max)
    transfer(source, target)
    assert_same_weights(source, target)


class CountTransfers(TorchFunctionMode):
    count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        from_device = any(isinstance(arg, torch.Tensor) and not arg.is_cpu for arg in args)
        if from_device and ((isinstance(result, torch.Tensor) and result.is_cpu) or func.__name__ == "item"):
            self.count += 1
        return result


def test_weights_leave_a_device_in_one_transfer(device):
    expected, target = Assorted(1), Assorted(2)
    source = copy.deepcopy(expected).to(device)
    source.decoder.weight = source.encoder.weight
    source.count = expected.count  # counters often stay on the CPU
    layout = WeightsLayout.of(target)
    slot = np.zeros(layout.nbytes, np.uint8)
    with CountTransfers() as transfers:
        WeightsPacker(layout).pack(source, slot)
    WeightsLoader(target, layout, [slot], CPU).load(0)
    assert transfers.count == 1
    assert_same_weights(expected, target)


def test_weights_reach_a_device(device):
    source, target = Assorted(1), Assorted(2)
    layout = WeightsLayout.of(target)
    slot = np.zeros(layout.nbytes, np.uint8)
    WeightsPacker(layout).pack(source, slot)
    WeightsLoader(target.to(device), layout, [slot], device).load(0)
    assert target.short.device.type == device.type
    assert_same_weights(source, target.cpu())
