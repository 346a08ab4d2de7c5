import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from training.learners.streams import quick

from alf_async.algorithms.rollouts import vtrace

number = st.floats(-10, 10)
step = st.fixed_dictionaries(
    {
        "reward": number,
        "value": number,
        "final_value": number,  # of the next observation, where the next entry does not start there
        "ratio": st.floats(0, 3),
        "end": st.sampled_from([None] * 8 + ["terminated", "cut"]),
    }
)
rollouts = st.lists(step, min_size=1, max_size=40).map(lambda s: [*s[:-1], {**s[-1], "end": "cut"}])


def trajectories(steps):
    """Each unbroken run, with its values V(x_0) to V(x_n). A terminal state is worth 0."""
    run = []
    for step in steps:
        run.append(step)
        if step["end"]:
            yield run, [*(s["value"] for s in run), 0 if step["end"] == "terminated" else step["final_value"]]
            run = []


def fast(steps, gamma, *settings):
    def column(values):
        return torch.tensor(list(values), dtype=torch.float64)

    return vtrace(
        column(s["reward"] for s in steps),
        column(0 if s["end"] == "terminated" else gamma for s in steps),
        torch.tensor([not s["end"] for s in steps]),
        column(s["value"] for s in steps),
        column(s["final_value"] if s["end"] else steps[t + 1]["value"] for t, s in enumerate(steps)),
        column(s["ratio"] for s in steps),
        *settings,
    )


@quick
@given(rollouts, st.floats(0, 1), st.floats(0, 1), st.floats(0.5, 3), st.floats(0.5, 1.5))
def test_agrees_with_equation_1_of_the_paper(steps, gamma, td_lambda, rho_bar, c_bar):
    targets, advantages = [], []
    for run, values in trajectories(steps):
        c = [td_lambda * min(c_bar, s["ratio"]) for s in run]
        deltas = [
            min(rho_bar, s["ratio"]) * (s["reward"] + gamma * values[t + 1] - values[t])
            for t, s in enumerate(run)
        ]
        v = [
            values[s] + sum(gamma ** (t - s) * math.prod(c[s:t]) * deltas[t] for t in range(s, len(run)))
            for s in range(len(values))
        ]
        targets += v[:-1]
        for s, step in enumerate(run):
            ahead = td_lambda * v[s + 1] + (1 - td_lambda) * values[s + 1]
            advantages.append(step["reward"] + gamma * ahead - values[s])
    got = fast(steps, gamma, td_lambda, rho_bar, c_bar)
    assert got.targets.tolist() == pytest.approx(targets, abs=1e-6)
    assert got.advantages.tolist() == pytest.approx(advantages, abs=1e-6)


@quick
@given(rollouts, st.floats(0, 1), st.floats(0, 1))
def test_is_gae_without_lag(steps, gamma, td_lambda):
    expected = []
    for run, values in trajectories(steps):
        deltas = [s["reward"] + gamma * values[t + 1] - values[t] for t, s in enumerate(run)]
        for t in range(len(run)):
            expected.append(sum((gamma * td_lambda) ** k * delta for k, delta in enumerate(deltas[t:])))
    got = fast([{**step, "ratio": 1.0} for step in steps], gamma, td_lambda)
    assert got.advantages.tolist() == pytest.approx(expected, abs=1e-6)


def test_a_long_trace_does_not_overflow():
    ones, zeros = torch.ones(5000), torch.zeros(5000)
    ratios = torch.tensor([1.5] * 10 + [0.0] * 10).repeat(250)
    got = vtrace(ones, ones, torch.arange(5000) < 4999, zeros, zeros, ratios, 1.0, 2.0, 1.5)
    assert got.targets.isfinite().all()
