import itertools
import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from alf_async.unroll.policy.compiled.program import CompiledProgram, NotCompiled
from alf_async.unroll.policy.numpy_replay.runner import trace
from alf_async.unroll.policy.numpy_replay.values import Program, UntraceableError

torch.manual_seed(0)
LINEAR, NORM, EMBEDDING = nn.Linear(4, 4), nn.LayerNorm(4), nn.Embedding(4, 2)
GRU, LSTM, PLAIN_GRU = nn.GRUCell(4, 4), nn.LSTMCell(4, 4), nn.GRUCell(4, 4, bias=False)
WEIGHTS = list(enumerate(nn.ModuleList([LINEAR, NORM, EMBEDDING, GRU, LSTM, PLAIN_GRU]).parameters()))
TABLE = torch.arange(12.0).view(4, 3)


def inputs(batch_size, seed):
    """Two float arrays [B, 4] and integers [B] below 4."""
    rng = np.random.default_rng(seed)
    x, y = rng.normal(0, 2, (2, batch_size, 4)).astype(np.float32)
    return [x, y, rng.integers(4, size=batch_size)]


def as_list(function):
    return lambda *tensors: list(r) if isinstance(r := function(*tensors), tuple | list) else [r]


def bound(program, seed=0):
    program.draw_from(np.random.default_rng(seed))
    return program.bind(*(WEIGHTS[position][1].detach().numpy() for position in program.weight_positions))


CASES = {
    "arithmetic": lambda x, y, i: (x + y, 1 - x, 2 * x, x / y, 3 / x, -x, x**2, 2**x, x % 3, x // 2, x - 1),
    "scaled": lambda x, y, i: (
        x.add(y, alpha=2),
        x.sub(y, alpha=3),
        x.addcmul(x, y, value=2),
        x.lerp(y, 0.3),
    ),
    "roots": lambda x, y, i: (x.sqrt(), x.rsqrt(), x.square(), x.reciprocal(), x.abs(), abs(x), x.pow(3)),
    "logs": lambda x, y, i: (x.exp(), x.expm1(), x.log(), x.log1p(), x.tanh(), x.atanh(), x.sigmoid()),
    "angles": lambda x, y, i: (x.sin(), x.cos(), x.atan2(y), x.floor(), x.ceil(), x.round(), x.sign()),
    "promotion": lambda x, y, i: (
        i / 2,
        i * 0.5,
        i.sqrt(),
        x * i[:, None],
        x + y.double(),
        x * y.double().amax(),
    ),
    "bytes": lambda x, y, i: (
        i.to(torch.uint8) - 2,
        i.to(torch.uint8) / 255,
        i.to(torch.uint8).sum(),
        i // 2,
    ),
    "casts": lambda x, y, i: (
        i.float(),
        i.bool(),
        i.int(),
        i.type_as(x),
        i.to(x),
        torch.as_tensor(x),
        x.clone(),
    ),
    "comparisons": lambda x, y, i: (
        x < y,
        x <= 0,
        x > y,
        x >= 0.5,
        i == 1,
        i != 2,
        i < 1.5,
        x.isnan(),
        x.isfinite(),
    ),
    "logic": lambda x, y, i: (
        (x > 0) & (y > 0),
        (x > 0) | ~(y > 0),
        x.logical_and(y),
        i.logical_not(),
        i.logical_or(i),
    ),
    "clamps": lambda x, y, i: (
        x.clamp(-1, 1),
        x.clamp(max=y),
        x.clamp_min(0),
        x.clamp_max(0),
        i.clip(0.5, 2),
    ),
    "choices": lambda x, y, i: (torch.where(x > 0, x, 0), x.where(y > 0, y), x.masked_fill(y > 0, -math.inf)),
    "extremes": lambda x, y, i: (torch.maximum(x, y), torch.min(x, y), *x.max(-1), *x.min(1, True), x.max()),
    "sums": lambda x, y, i: (
        x.sum(-1),
        x.sum(),
        x.sum((0, 1), keepdim=True),
        (x > 0).sum(0),
        x.mean(-1),
        x.cumsum(1),
    ),
    "searches": lambda x, y, i: (x.argmax(-1), x.argmin(1, keepdim=True), x.amin(0), (x > 0).any(1), i.all()),
    "softmax": lambda x, y, i: (
        x.softmax(-1),
        functional.log_softmax(x, dim=1),
        x.logsumexp(-1),
        x.nan_to_num(),
    ),
    "shapes": lambda x, y, i: (
        x.view(-1, 2, 2),
        x.flatten(),
        i.unsqueeze(1),
        x.unflatten(1, (2, 2)),
        x.view_as(y),
    ),
    "axes": lambda x, y, i: (
        x.T,
        x.mT,
        x.view(-1, 2, 2).movedim(0, -1),
        x.t(),
        x.transpose(0, 1),
        x.view(-1, 2, 2).permute(2, 0, 1),
        x.roll(1, -1),
    ),
    "copies": lambda x, y, i: (i[:, None].expand(-1, 3), i[:, None].expand_as(x), x.repeat(2, 1, 3)),
    "joins": lambda x, y, i: (
        torch.cat([x, i[:, None]], dim=-1),
        torch.stack([x, y], 1),
        torch.stack((x, y), -1),
    ),
    "splits": lambda x, y, i: (*x.chunk(3, -1), *x.split([1, 3], 1), *torch.split(x, 3, dim=1), *x.unbind(1)),
    "indices": lambda x, y, i: (
        x[:, 1:],
        x[..., 0],
        x[:, [2, 0]],
        TABLE[i],
        x[torch.arange(len(i)), i],
        x[0, 0],
    ),
    "lookups": lambda x, y, i: (
        x.gather(-1, i[:, None]),
        x.index_select(1, i),
        functional.one_hot(i, 4),
        EMBEDDING(i),
    ),
    "products": lambda x, y, i: (
        x @ TABLE,
        x @ y.T,
        torch.addmm(y, x, LINEAR.weight),
        x[None].bmm(y.T[None]),
    ),
    "layers": lambda x, y, i: (
        LINEAR(x),
        LINEAR(torch.stack([x, y])),
        NORM(x),
        functional.layer_norm(x, (4,)),
    ),
    "activations": lambda x, y, i: [f()(x) for f in (nn.ReLU, nn.ELU, nn.LeakyReLU, nn.SiLU, nn.LogSigmoid)],
    "softplus": lambda x, y, i: (functional.softplus(x), nn.Softplus()(x * 30), nn.Softplus(2)(x)),
    "cells": lambda x, y, i: (GRU(x, y), GRU(x), PLAIN_GRU(x, y), *LSTM(x, (y, x))),
    "constants": lambda x, y, i: (
        torch.zeros_like(x),
        x.new_ones(2),
        x + torch.linspace(0, 1, 4),
        TABLE.std(0),
    ),
    "weights alone": lambda x, y, i: (LINEAR.bias, LINEAR.bias.exp().expand_as(x)),
    "temporaries in place": lambda x, y, i: (nn.ReLU(inplace=True)(x + 1), (x * 2).add_(y).clamp_(max=1)),
    "a constant made variable": lambda x, y, i: torch.zeros_like(x).add_(y) * 2,
}


@pytest.mark.parametrize("batch_size", [1, 3])
@pytest.mark.parametrize("case", CASES)
def test_numpy_agrees_with_torch_on_other_inputs_and_weights(case, batch_size):
    function = as_list(CASES[case])
    program = trace(function, inputs(batch_size, 0), WEIGHTS)
    for seed, extreme in enumerate([0.0, 1e4, -1e4, math.nan], start=1):
        torch.manual_seed(seed)
        for _, weight in WEIGHTS:
            weight.data.normal_(0, 0.5)
        arrays = inputs(batch_size, seed)
        arrays[0][0, 1] = extreme
        with np.errstate(all="ignore"), torch.no_grad():
            results, expected = bound(program)(*arrays), function(*map(torch.from_numpy, arrays))
        torch.testing.assert_close(
            [torch.tensor(r) for r in results], expected, equal_nan=True, rtol=1e-4, atol=1e-5
        )


def test_compiled_code_agrees_with_numpy_or_declines():
    compiled = []
    for case, batch_size in itertools.product(CASES, [1, 3]):
        whole = trace(as_list(CASES[case]), inputs(batch_size, 0), WEIGHTS)
        for output in whole.outputs:  # one by one, so that one that is declined hides no other
            program = Program(whole.inputs, whole.weights, [output])
            try:
                twin = CompiledProgram(program)
            except NotCompiled:
                compiled.append(False)
                continue
            compiled.append(True)
            for seed, extreme in enumerate([0.0, 1e4, -1e4, math.nan], start=1):
                arrays = inputs(batch_size, seed)
                arrays[0][0, 1] = extreme
                with np.errstate(all="ignore"):
                    results = [torch.tensor(bound(each)(*arrays)[0]) for each in (twin, program)]
                torch.testing.assert_close(*results, equal_nan=True, rtol=1e-4, atol=1e-5, msg=case)
    assert 0.7 < np.mean(compiled) < 1


def test_compiled_code_reads_the_weights_in_place():
    x = inputs(1, 0)[0]
    step = bound(CompiledProgram(trace(lambda x: [LINEAR(x)], [x], WEIGHTS)))
    for weight in LINEAR.parameters():
        weight.data.normal_()
    torch.testing.assert_close(torch.tensor(step(x)[0]), LINEAR(torch.tensor(x)).detach())


@pytest.mark.parametrize(
    ("draw", "mean", "deviation"),
    [
        (lambda x: torch.randn_like(x), 0, 1),
        (lambda x: torch.randn(x.shape, dtype=torch.float64), 0, 1),
        (lambda x: torch.empty_like(x).normal_(2, 3), 2, 3),
        (lambda x: torch.rand_like(x), 0.5, 12**-0.5),
        (lambda x: torch.rand(3, 4, device=x.device), 0.5, 12**-0.5),
        (lambda x: torch.empty_like(x).uniform_(-1, 3), 1, 4 * 12**-0.5),
        (lambda x: torch.empty_like(x).exponential_(2), 0.5, 0.5),
        (lambda x: torch.randint_like(x, 2), 0.5, 0.5),
        (lambda x: torch.randint(3, 5, (3, 4)), 3.5, 0.5),
        (lambda x: torch.bernoulli(torch.full_like(x, 0.2)), 0.2, 0.4),
    ],
)
def test_random_draws_have_torchs_distribution(draw, mean, deviation):
    x = np.zeros((3, 4), np.float32)
    step = bound(trace(lambda x: [draw(x)], [x], []))
    samples = np.array([step(x)[0] for _ in range(2000)])
    assert samples.dtype == draw(torch.tensor(x)).numpy().dtype
    assert samples.mean() == pytest.approx(mean, abs=0.03 * deviation)
    assert samples.std(0).mean() == pytest.approx(deviation, rel=0.03)


def changes_a_view(x, y, i):
    total = x + y
    total[:, 0].zero_()
    return total


def changes_the_base(x, y, i):
    total = x + y
    column = total[:, 0]
    total += 1
    return column


def assigns_to_a_part(x, y, i):
    result = torch.zeros(3, 4)
    result[:, 0] = x[:, 0]
    return result


def swallows_errors(x, y, i):
    try:
        return x.sort().values
    except Exception:
        return x


MEMORY = [torch.zeros(3, 4)]


def remembers(x, y, i):
    MEMORY.append(x + MEMORY[-1])
    return MEMORY[-1]


REFUSED = {
    "branch": lambda x, y, i: x if x.sum() > 0 else y,
    "branch on a weight": lambda x, y, i: x if LINEAR.bias[0] > 0 else y,
    "item": lambda x, y, i: x * y[0, 0].item(),
    "through NumPy": lambda x, y, i: torch.from_numpy(x.numpy() + 1),
    "NumPy's noise": lambda x, y, i: x + torch.from_numpy(np.random.default_rng().random(4)),
    "unknown call": lambda x, y, i: x.sort().values,
    "unknown argument": lambda x, y, i: x.div(2, rounding_mode="trunc"),
    "unknown draw": lambda x, y, i: x[torch.randperm(3)],
    "own generator": lambda x, y, i: x + torch.randn(4, generator=torch.Generator()),
    "dropout": lambda x, y, i: functional.dropout(x, 0.5),
    "mask": lambda x, y, i: x[x > 0],
    "slice by data": lambda x, y, i: x[:, : i[0]],
    "size by data": lambda x, y, i: x.view(i[0] * 0 + 2, -1),
    "zeros by data": lambda x, y, i: x.new_zeros(i[0]),
    "classes by data": lambda x, y, i: functional.one_hot(i),
    "classes by data, spelt out": lambda x, y, i: functional.one_hot(i, -1),
    "index order": lambda x, y, i: x[:, :3].expand(2, 3, 3).transpose(0, 1)[0, :, i[:2] % 3],
    "other dtype's view": lambda x, y, i: x.view(torch.int32),
    "bfloat16": lambda x, y, i: x.bfloat16().float(),
    "input in place": lambda x, y, i: x[:, 0].add_(1),
    "weight in place": lambda x, y, i: x + LINEAR.bias.mul_(1),
    "constant in place": lambda x, y, i: x @ TABLE.data.mul_(1),
    "convolution": lambda x, y, i: functional.conv1d(x[:, None], y[:1, None]),
    "large": lambda x, y, i: x.repeat(1, 100_000).exp(),
    "no tensor": lambda x, y, i: 1,
    **{
        f.__name__: f
        for f in (changes_a_view, changes_the_base, assigns_to_a_part, swallows_errors, remembers)
    },
}


@pytest.mark.parametrize("case", REFUSED)
def test_what_numpy_might_get_wrong_is_refused(case):
    with pytest.raises(UntraceableError):
        trace(as_list(REFUSED[case]), inputs(3, 0), WEIGHTS)


@pytest.mark.parametrize("index", [-1, 4])
@pytest.mark.parametrize(
    "lookup",
    [
        lambda x, y, i: functional.one_hot(i, 4),
        lambda x, y, i: EMBEDDING(i),
        lambda x, y, i: x.gather(1, i[None]),
    ],
)
def test_an_index_that_torch_would_refuse_is_refused(lookup, index):
    x, y, i = inputs(1, 0)
    step = bound(trace(as_list(lookup), [x, y, i], WEIGHTS))
    with pytest.raises(IndexError):
        step(x, y, np.array([index]))


def test_a_step_holds_neither_work_on_weights_nor_dead_code():
    def function(x, y, i):
        GRU(x, y)
        return [x * LINEAR.bias.exp().clamp(0, 1)]

    program = trace(function, inputs(1, 0), WEIGHTS)
    assert program.weight_positions == [1]
    assert program.source.partition("def step")[2].count(" = ") == 1
