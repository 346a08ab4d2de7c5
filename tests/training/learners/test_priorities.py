from itertools import accumulate

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from internal.training import PrioritizedBuffer, SumTree
from training.learners.streams import LAYOUT, chunked_streams, play, quick, rows_of, whole_transitions


@quick
@given(st.sampled_from([1, 7, 4097, 70_001]), st.data())
def test_tree_agrees_with_a_linear_search(size, data):
    tree, weights = SumTree(size), {}
    changes = st.dictionaries(st.integers(0, size - 1), st.integers(0, 50), min_size=1)
    for change in data.draw(st.lists(changes, min_size=1, max_size=4)):
        tree[np.array(list(change))] = np.array(list(change.values()))
        weights.update(change)
    leaves = sorted(leaf for leaf in weights if weights[leaf])
    sums = list(accumulate(weights[leaf] for leaf in leaves))
    if leaves:
        fractions = np.arange(64) / 64
        expected = [next(i for i, s in zip(leaves, sums, strict=True) if s > f * sums[-1]) for f in fractions]
        assert tree.find(fractions).tolist() == expected


def test_rounding_never_leads_to_an_empty_leaf():
    random = np.random.default_rng(0)
    tree = SumTree(100_000)
    for _ in range(50):
        leaves = random.choice(100_000, 20, replace=False)
        tree[leaves] = 10 ** random.uniform(-12, 12, 20)
        edges = tree[np.sort(leaves)].cumsum(dtype=float)
        fractions = np.append(0, np.outer(edges / edges[-1], [1 - 1e-8, 1, 1 + 1e-8])).clip(0, 1)
        assert set(tree.find(fractions)) <= set(leaves)
        tree[leaves] = 0.0


@quick
@given(chunked_streams(), st.integers(8, 40), st.integers(0, 2), st.floats(0, 1), st.floats(0, 1))
def test_draws_and_weights_follow_the_paper(chunks, capacity, history, alpha, beta):
    buffer, random = PrioritizedBuffer(LAYOUT, capacity, history, alpha), np.random.default_rng(0)
    steps, priorities, highest = [], {}, 1.0
    for chunk in chunks:
        buffer.add(rows_of(chunk))
        steps += chunk
        held = whole_transitions(steps[-capacity:], history)
        if not held:
            continue
        priorities = {step: priorities.get(step, highest) for step in held}
        indices = buffer.held_indices()
        chances = np.array([priorities[step] ** alpha for step in held])
        chances /= chances.sum()
        counts = np.bincount(buffer.draw(2000, random), minlength=capacity)
        np.testing.assert_allclose(counts[indices], 2000 * chances, atol=2.01)  # the draw is stratified
        weights = (len(held) * chances) ** -beta
        np.testing.assert_allclose(buffer.importance(indices, beta), weights / weights.max(), rtol=1e-3)

        errors = random.uniform(0.1, 5, len(held[::2])) * random.choice([-1, 1])
        buffer.set_errors(indices[::2], errors)
        priorities.update(zip(held[::2], abs(errors), strict=True))
        highest = max(highest, *abs(errors))


@pytest.mark.parametrize("error", [0.0, np.nan, np.inf, 3e38])
def test_extreme_errors_leave_sampling_intact(error):
    buffer = PrioritizedBuffer(LAYOUT, 16, 0, alpha=2.0)
    indices = buffer.add(rows_of(play([(0, "step")] * 9)))
    buffer.set_errors(indices, np.full(8, error, np.float32))
    drawn = buffer.draw(64, np.random.default_rng(0))
    assert set(drawn) == set(indices)
    assert (buffer.importance(drawn, 0.5) == 1).all()
