import numpy as np
from hypothesis import given
from internal.core import NO_ROW, PredecessorFinder, TransitionPairer
from training.learners.streams import LAYOUT, chunked_streams, play, quick, rows_of

from alf_async import StepType


@quick
@given(chunked_streams())
def test_linker_finds_the_row_that_each_env_step_started_from(chunks):
    numbers = {step: number for number, step in enumerate(step for chunk in chunks for step in chunk)}
    finder = PredecessorFinder()
    for chunk in chunks:
        assert finder.find(rows_of(chunk)).tolist() == [numbers.get(step.before, NO_ROW) for step in chunk]
        assert len(finder.find(LAYOUT.empty())) == 0


@quick
@given(chunked_streams())
def test_pairer_gives_each_whole_transition_once(chunks):
    arrived = {step for chunk in chunks for step in chunk}
    pairer = TransitionPairer(LAYOUT)
    for chunk in chunks:
        got = pairer.transitions(rows_of(chunk))
        ends = [step for step in chunk if step.before in arrived]
        assert got.observation[:, 0].tolist() == [step.before.name for step in ends]
        assert got.next_observation[:, 0].tolist() == [step.name for step in ends]
        assert got.action[:, 0].tolist() == [-step.name for step in ends]
        assert got.reward.tolist() == [step.reward for step in ends]
        assert got.terminated.tolist() == [step.discount == 0 for step in ends]
        assert got.truncated.tolist() == [s.step_type == StepType.LAST and s.discount == 1 for s in ends]


def test_pairer_does_not_depend_on_rows_that_the_caller_reuses():
    first, second = play([(0, "step"), (0, "step")])
    pairer = TransitionPairer(LAYOUT)
    rows = rows_of([first])
    pairer.pair(rows)
    rows[:] = rows_of([second])
    np.testing.assert_array_equal(pairer.transitions(rows).observation, [[first.name]])
