import numpy as np
import pytest
from training.learners.streams import LAYOUT

from alf_async import StepType
from alf_async.training.learners import focus
from alf_async.training.learners.replay import ReplayBuffer


def test_a_focus_favours_good_states_and_starts_and_not_lucky_outcomes():
    """Rewards are noise, so only what has led to a state may differ from the mean."""
    random, rows = np.random.default_rng(0), LAYOUT.empty(20_000)
    rows["sequence"], rows["reward"] = np.arange(len(rows)), random.normal(size=len(rows))
    rows["episode_length"] = rows["sequence"] % 1000
    rows["step_type"] = np.where(rows["episode_length"], StepType.MID, StepType.FIRST)
    (buffer := ReplayBuffer(LAYOUT, len(rows), extras=focus.COLUMNS)).add(rows)
    drawn = focus.draw_with_focus(buffer, 10_000, 0.5, random)
    assert len(drawn) == 10_000 and buffer.holds(drawn).all()
    assert rows["reward"][drawn].mean() == pytest.approx(0.4 * 1.54, abs=0.05)  # the mean of the best of 10
    assert rows["episode_length"][drawn].mean() == pytest.approx(0.9 * 499 + 0.1 * 90, abs=15)
    assert rows["reward"][drawn + 1].mean() == pytest.approx(0, abs=0.05)


@pytest.mark.parametrize("share", [0, 0.5])
@pytest.mark.parametrize("fresh", [0, 500])
def test_after_a_change_no_old_step_is_drawn_however_well_they_paid(share, fresh):
    random, rows = np.random.default_rng(0), LAYOUT.empty(20_000)
    rows["sequence"], rows["step_type"] = np.arange(len(rows)), StepType.MID
    rows["reward"][:-500] = 1
    buffer = ReplayBuffer(LAYOUT, 15_000, extras=focus.COLUMNS)
    for part in np.split(rows, 4):
        buffer.add(part)
    drawn = focus.draw_with_focus(buffer, 8000, share, random, fresh)
    assert len(drawn) == 8000 and buffer.holds(drawn).all()
    assert buffer.column("reward", drawn).mean() == pytest.approx(0 if fresh else 1, abs=0.04 * (not fresh))
