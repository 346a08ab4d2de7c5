"""Any chain of torch's operators gives the same compiled as it does eagerly, for any shapes and processor."""

import logging
import math

import pytest
import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from internal.training import CompiledUpdates
from torch import nn
from torch.nn import functional

from alf_async.algorithms import OffPolicyAlgorithm

CPU = "alf_async.training.compiling.cpu"


class Formula(OffPolicyAlgorithm):
    compiled_methods = ("compute",)

    def __init__(self, function):
        super().__init__()
        self.function, self.weight = function, nn.Parameter(torch.zeros(1))

    def make_optimizers(self):
        return {}

    def update(self, batch):
        raise NotImplementedError

    def compute(self, *tensors):
        return self.function(*tensors)


def assert_same_when_compiled(caplog, function, draw, **tolerance):
    """It is compiled for one set of values, and compared on that and on another."""
    caplog.clear()
    caplog.set_level(logging.INFO, "alf_async")
    compiled = Formula(function)
    CompiledUpdates(compiled)
    for seed in range(2):
        torch.manual_seed(seed)
        tensors, results = draw(), []
        for method in (compiled.compute, function):
            torch.manual_seed(seed)
            results.append(method(*tensors))
        torch.testing.assert_close(*results, equal_nan=True, check_stride=False, **tolerance)
    assert [message[:20] for message in caplog.messages] == ["Updates are compiled"]


def in_place(x, y):
    z = x.clone()
    earlier = z * 2
    z[..., ::2] += y[..., ::2]
    z.mul_(0.5)[0].zero_()
    return z + earlier


def shifted(x, y):
    z = x.clone()
    z[:, 1:] = z[:, :-1] + y[:, 1:]
    return z


# Each takes two tensors [a, b, c] and gives a third. None lets rounding grow or flips on it.
STEPS = [
    lambda x, y: x * y.tanh() - 0.5,
    lambda x, y: torch.addcmul(x, y.sigmoid(), x, value=-0.5),
    lambda x, y: x.lerp(y, 0.3) / (1 + y.square()),
    lambda x, y: (x.square() + 1).log() + (y.abs() + 1).rsqrt(),
    lambda x, y: functional.softplus(x, beta=2).add(y, alpha=-1),
    lambda x, y: x - y.mean(1, keepdim=True) + y.sum((0, 2), keepdim=True) / y[:, 0].numel(),
    lambda x, y: x - y.mean() + y[0, :, :1],
    lambda x, y: x.softmax(2) + y.log_softmax(1) + y.softmax(0),
    lambda x, y: functional.layer_norm(x, x.shape[2:], y[0, 0], y[-1, -1], eps=0.1),
    lambda x, y: x @ (y.mT @ x).tanh() / x.shape[2],
    lambda x, y: torch.baddbmm(y[:, :1], (x @ y.mT).tanh() / x.shape[1], y),
    lambda x, y: functional.linear(x, (y[0].T @ y[0]).tanh() / x.shape[2], y[0, 0]),
    lambda x, y: torch.cat([x[..., 1:], y[..., :1]], 2),
    lambda x, y: x.permute(2, 0, 1).contiguous().permute(1, 2, 0) + y,
    lambda x, y: (x.double().clamp(-30, 30).exp() + 1).log().float() + y.flip(1),
    lambda x, y: functional.mse_loss(x, y, reduction="none").tanh() + functional.mse_loss(x, y).tanh(),
    lambda x, y: functional.gelu(x) + torch.randn_like(y) * torch.rand_like(y),
    lambda x, y: x + torch.tensor([1.0]).mul_(2) * y.cumsum(2) / x.shape[2],
    in_place,
    shifted,
]
SIZES = st.tuples(st.integers(1, 3), st.integers(1, 21), st.integers(1, 41))


@settings(
    max_examples=20,
    deadline=None,
    derandomize=True,
    suppress_health_check=list(HealthCheck),
    phases=[Phase.generate],
)
@given(SIZES, st.lists(st.tuples(st.sampled_from(STEPS), st.integers(0, 9)), min_size=3, max_size=7))
@pytest.mark.parametrize(("lanes", "threads"), [(4, 1), (8, 3), (16, 1)])
def test_any_chain_and_its_gradients_agree(caplog, monkeypatch, lanes, threads, shape, steps):
    monkeypatch.setattr(f"{CPU}.llvm.lanes", lambda: lanes)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    monkeypatch.setattr(f"{CPU}.threads.LEAST_ELEMENTS", 100)
    monkeypatch.setattr(f"{CPU}.threads.LEAST_MULTIPLICATIONS", 100)

    def chain(*tensors):
        values = [tensor.clone().requires_grad_() for tensor in tensors]
        for step, earlier in steps:
            values.append(step(values[-1], values[earlier % len(values)]))
        loss = (values[-1] * tensors[0]).sum() + (values[0] * values[1]).sum()
        return values[-1].detach(), values[3].detach(), *torch.autograd.grad(loss, values[:2])

    assert_same_when_compiled(caplog, chain, lambda: torch.randn(2, *shape), rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize("shape", [(1, 600, 1), (7, 513, 35), (1, 5, 3), (13, 1, 50), (50, 260, 64)])
def test_products_of_any_layout_agree(caplog, shape):
    def products(left, right, bias):
        lefts, rights = ([each, each.T.contiguous().T, each.repeat(2, 2)[::2, ::2]] for each in (left, right))
        results = [torch.addmm(bias, one, other) for one in lefts for other in rights]
        return (
            *results,
            left @ right,
            torch.addmm(bias, left, right, alpha=2),
            torch.addmm(bias[:1], left, right),
        )

    def draw():
        return torch.randn(shape[:2]), torch.randn(shape[1:]), torch.randn(shape[2])

    assert_same_when_compiled(caplog, products, draw, rtol=1e-4, atol=1e-4)


def test_functions_keep_their_precision_and_their_nans_at_the_extremes(caplog):
    sizes = torch.cat([torch.logspace(-20, 30, 301), torch.linspace(0, 87, 500), torch.tensor([math.inf])])
    values = torch.cat([sizes, -sizes, torch.tensor([math.nan])])

    def functions(x):
        one = torch.ones_like(x)
        smooth = x.exp(), x.tanh(), x.sigmoid(), functional.softplus(x), x.log(), x.sqrt(), x.rsqrt(), x**3
        kinked = x.relu(), x.clamp(-1, 2), x.maximum(one), one.minimum(x), functional.softshrink(x), x.abs()
        reduced = x.amax(), x[:-1].amin(), x[:-1].softmax(0)
        return *smooth, *kinked, *reduced, one.lerp(x.tanh(), 1), torch.where(x > 0, x, 0)

    assert_same_when_compiled(caplog, functions, lambda: [values], rtol=2e-6, atol=1e-37)


def test_kinks_and_ties_have_torchs_gradients(caplog):
    def gradients(x):
        x = x.clone().requires_grad_()
        kinked = [x.relu(), x.abs(), x.clamp(-1, 1), x.amin(0), x.max(1).values, functional.softshrink(x, 1)]
        return tuple(torch.autograd.grad(each.sum(), x)[0] for each in [*kinked, x.maximum(x.flip(0))])

    assert_same_when_compiled(caplog, gradients, lambda: [torch.randint(-2, 3, (4, 11)).float()])


@pytest.mark.parametrize(
    "dtype", [torch.bool, torch.uint8, torch.int16, torch.int32, torch.int64, torch.float16]
)
def test_other_dtypes_are_promoted_and_wrap_as_in_torch(caplog, dtype):
    def mixed(x, y):
        whole = (
            x + x,
            x * 3,
            x / 2,
            x * y,
            x + 0.5,
            x.maximum(x.flip(0)),
            x.sum(0),
            x.clamp(1, 100),
            x.long() // 3,
        )
        flags = x > 130, x == x[0], (x > 0) & (y > 0), ~(y > 0), x.bool().any(1), x.logical_and(y), x < y
        return *whole, *flags, (y * 50).long(), (y.abs() * 20).to(dtype), x.double(), x[:0].sum(0), x[:0] + 1

    def draw():
        return torch.randint(-200, 200, (5, 13)).to(dtype), torch.randn(5, 13)

    assert_same_when_compiled(caplog, mixed, draw)


def test_a_layer_that_torch_runs_keeps_its_running_statistics(caplog):
    (eager, compiled), batches = (
        (Formula(nn.BatchNorm1d(3, affine=False)) for _ in range(2)),
        torch.randn(3, 8, 3),
    )
    CompiledUpdates(compiled)
    for batch in batches:
        torch.testing.assert_close(compiled.compute(batch), eager.compute(batch))
    torch.testing.assert_close(compiled.state_dict(), eager.state_dict())
    assert not [record for record in caplog.records if record.levelno == logging.WARNING]


def test_distributions_one_hots_and_a_recurrent_target_compile(caplog):
    memory = nn.LSTM(4, 4)

    @torch.no_grad()
    def usual(x):
        normal, choices = torch.distributions.Normal(x, x.exp()), torch.distributions.Categorical(logits=x)
        return normal.log_prob(normal.rsample()), functional.one_hot(choices.sample(), 4), memory(x)[0]

    assert_same_when_compiled(caplog, usual, lambda: [torch.randn(3, 2, 4)])
    with pytest.raises(ValueError, match="scale"):  # Elsewhere the arguments are still checked.
        torch.distributions.Normal(0, -1)
