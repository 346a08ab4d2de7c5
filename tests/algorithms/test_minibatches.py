import torch
from hypothesis import given
from hypothesis import strategies as st
from training.learners.streams import quick

from alf_async.algorithms.rollouts import Windows


@quick
@given(st.lists(st.integers(1, 12), min_size=1), st.integers(1, 6), st.integers(1, 5), st.booleans())
def test_windows_cover_each_run_and_stay_inside_it(run_lengths, length, size, shuffle):
    continued, expected = [], []
    for run_length in run_lengths:
        run = list(range(len(continued), len(continued) + run_length))
        expected += [run[start : start + length] for start in range(0, run_length, length)]
        continued += [True] * (run_length - 1) + [False]

    got = []
    for steps, grid, cells in Windows(torch.tensor(continued), length).deal(size, shuffle):
        assert grid.shape[1] <= size
        assert steps[grid].flatten()[cells].equal(steps)
        windows = [window.unique_consecutive().tolist() for window in steps[grid].T]
        assert steps.tolist() == [step for window in windows for step in window]
        assert (cells // grid.shape[1]).tolist() == [t for window in windows for t in range(len(window))]
        got += windows
    assert (sorted(got) if shuffle else got) == expected
