import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from internal.core import Layout
from internal.training import PrioritizedBuffer, ReplayBuffer, follow
from training.learners.streams import LAYOUT, chunked_streams, play, quick, rows_of, whole_transitions


def names(buffer, indices):
    return buffer.column("observation", indices)[:, 0].tolist()


def fill(buffer, chunks):
    """Yields the steps that should be in the buffer after each chunk."""
    steps = []
    for chunk in chunks:
        buffer.add(rows_of(chunk))
        steps += chunk
        yield steps[-buffer.capacity :]


@quick
@given(chunked_streams(), st.integers(8, 40), st.integers(0, 3), st.booleans())
def test_holds_and_draws_exactly_the_whole_transitions(chunks, capacity, history, prioritised):
    buffer = (
        PrioritizedBuffer(LAYOUT, capacity, history, 0.6)
        if prioritised
        else ReplayBuffer(LAYOUT, capacity, history)
    )
    random = np.random.default_rng(0)
    for steps in fill(buffer, chunks):
        expected = whole_transitions(steps, history)
        indices = buffer.held_indices()
        assert buffer.held == len(expected)
        assert names(buffer, indices) == [step.name for step in expected]
        for at, seen in [(indices, expected), (buffer.successor(indices), [step.after for step in expected])]:
            observation = buffer.observation(at)
            if history:
                observation, prev_action = observation
                assert (prev_action == -observation).all()
            stacks = observation.reshape(-1, history + 1).tolist()
            assert stacks == [[frame.name for frame in step.frames(history)] for step in seen]
        if expected:
            assert set(buffer.draw(1000, random)) == set(indices)


@quick
@given(chunked_streams(), st.integers(8, 40), st.integers(1, 5), st.sampled_from([0.0, 0.5, 0.99, 1.0]))
def test_n_step_returns_follow_the_formula(chunks, capacity, n, gamma):
    buffer = ReplayBuffer(LAYOUT, capacity)
    for steps in fill(buffer, chunks):
        paths = follow(buffer, buffer.held_indices(), n, gamma)
        for index, start in enumerate(whole_transitions(steps)):
            step, total, k = start, 0.0, 0
            while k < n and step.after in steps:
                step = step.after
                total += gamma**k * step.reward
                k += 1
            assert paths.rewards[:, index] @ paths.reward_weights[:, index] == pytest.approx(total, abs=1e-5)
            assert paths.discount[index] == pytest.approx(gamma**k * step.discount)
            assert names(buffer, paths.last)[index] == step.name


def test_small_draws_from_a_large_buffer_are_uniform():
    buffer = ReplayBuffer(LAYOUT, 400)
    buffer.add(rows_of(play([(0, "step"), (0, "step"), (0, "terminate")] * 100)))
    random = np.random.default_rng(0)
    counts = np.bincount(np.concatenate([buffer.draw(50, random) for _ in range(2000)]), minlength=400)
    assert np.flatnonzero(counts).tolist() == buffer.held_indices().tolist()
    np.testing.assert_allclose(counts[buffer.held_indices()], 100_000 / buffer.held, rtol=0.2)


def test_keeps_each_frame_once_whatever_the_history():
    layout = Layout(spaces.Box(0, 255, (84, 84), np.uint8), spaces.Discrete(4))
    buffer = ReplayBuffer(layout, 100, history=3)
    arrays = [*buffer._columns.values(), *(v for v in vars(buffer).values() if isinstance(v, np.ndarray))]
    used = sum(array.nbytes for array in arrays)
    assert used == pytest.approx(100 * ReplayBuffer.bytes_per_row(layout, history=3), abs=4)
    assert used < 1.01 * 100 * 84 * 84
