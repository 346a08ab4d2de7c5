import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from replay.streams import LAYOUT, chunked_streams, play, quick, rows_of, whole_transitions

from alf_async.core.layout import Layout
from alf_async.replay.n_step import follow
from alf_async.replay.priorities import PriorityRing
from alf_async.replay.ring import Ring


def names(ring, slots):
    return ring.column("observation", slots)[:, 0].tolist()


def fill(ring, chunks):
    """Yields the steps that should be in the ring after each chunk."""
    steps = []
    for chunk in chunks:
        ring.add(rows_of(chunk))
        steps += chunk
        yield steps[-ring.capacity :]


@quick
@given(chunked_streams(), st.integers(8, 40), st.integers(0, 3), st.booleans())
def test_holds_and_draws_exactly_the_whole_transitions(chunks, capacity, history, prioritised):
    ring = PriorityRing(LAYOUT, capacity, history, 0.6) if prioritised else Ring(LAYOUT, capacity, history)
    random = np.random.default_rng(0)
    for steps in fill(ring, chunks):
        expected = whole_transitions(steps, history)
        slots = ring.held_slots()
        assert ring.held == len(expected)
        assert names(ring, slots) == [step.name for step in expected]
        for at, seen in [(slots, expected), (ring.successor(slots), [step.after for step in expected])]:
            observation = ring.observation(at)
            if history:
                observation, prev_action = observation
                assert (prev_action == -observation).all()
            stacks = observation.reshape(-1, history + 1).tolist()
            assert stacks == [[frame.name for frame in step.frames(history)] for step in seen]
        if expected:
            assert set(ring.draw(1000, random)) == set(slots)


@quick
@given(chunked_streams(), st.integers(8, 40), st.integers(1, 5), st.sampled_from([0.0, 0.5, 0.99, 1.0]))
def test_n_step_returns_follow_the_formula(chunks, capacity, n, gamma):
    ring = Ring(LAYOUT, capacity)
    for steps in fill(ring, chunks):
        paths = follow(ring, ring.held_slots(), n, gamma)
        for index, start in enumerate(whole_transitions(steps)):
            step, total, k = start, 0.0, 0
            while k < n and step.after in steps:
                step = step.after
                total += gamma**k * step.reward
                k += 1
            assert paths.rewards[:, index] @ paths.reward_weights[:, index] == pytest.approx(total, abs=1e-5)
            assert paths.discount[index] == pytest.approx(gamma**k * step.discount)
            assert names(ring, paths.last)[index] == step.name
            assert names(ring, paths.second)[index] == start.after.name


def test_small_draws_from_a_large_ring_are_uniform():
    ring = Ring(LAYOUT, 400)
    ring.add(rows_of(play([(0, "step"), (0, "step"), (0, "terminate")] * 100)))
    random = np.random.default_rng(0)
    counts = np.bincount(np.concatenate([ring.draw(50, random) for _ in range(2000)]), minlength=400)
    assert np.flatnonzero(counts).tolist() == ring.held_slots().tolist()
    np.testing.assert_allclose(counts[ring.held_slots()], 100_000 / ring.held, rtol=0.2)


def test_keeps_each_frame_once_whatever_the_history():
    layout = Layout(spaces.Box(0, 255, (84, 84), np.uint8), spaces.Discrete(4))
    ring = Ring(layout, 100, history=3)
    arrays = [*ring._columns.values(), *(v for v in vars(ring).values() if isinstance(v, np.ndarray))]
    used = sum(array.nbytes for array in arrays)
    assert used == pytest.approx(100 * Ring.bytes_per_row(layout, history=3), abs=4)
    assert used < 1.01 * 100 * 84 * 84
