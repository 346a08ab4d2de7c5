"""What a joint is sent, when a policy that takes steps wishes it to go back and forth."""

import numpy as np
import pytest
import torch
from algorithms.off_policy_support import time_step
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from alf_async import AlgStep, Policy
from alf_async.training.agent.steps import SteppingPolicy, Steps


class Wishing(Policy):
    def rollout_step(self, time_step, state):
        return AlgStep(time_step.observation)


def moves(wishes, smoothness=1.0):
    """At 50 Hz, and with a whole step of 1."""
    policy = SteppingPolicy(Wishing(), Steps(spaces.Box(-9, 9, (1,)), {(): np.ones(1)}, 0.02), smoothness)
    state, sent = policy.initial_state(1), []
    for wish in wishes:
        step = time_step(torch.tensor([[float(wish)]]))._replace(prev_action=torch.zeros(1, 1))
        action, state, _ = policy.rollout_step(step, state)
        sent.append(float(action))
    return np.array(sent)


@given(st.lists(st.floats(-1, 1, width=32, allow_subnormal=False), max_size=40), st.floats(0, 3))
def test_a_joint_makes_the_step_that_was_wished_or_none(wishes, smoothness):
    sent = moves(wishes, smoothness)
    assert ((sent == wishes) | (sent == 0)).all() and (smoothness or (sent == wishes).all())


@pytest.mark.parametrize(("smoothness", "a_second"), [(1, 4), (2, 2)])
def test_jitter_reverses_a_joint_a_few_times_a_second(smoothness, a_second):
    sent = moves([0.9, -0.9] * 250, smoothness)
    assert np.count_nonzero(np.diff(np.sign(sent[sent != 0]))) / 10 == pytest.approx(a_second, abs=0.2)


def test_a_strong_and_lasting_wish_to_go_back_cuts_the_wait_short():
    assert moves([0.5, -0.5, 1, 1, 1, 1, 0.25]).tolist() == [0.5, -0.5, 0, 0, 0, 1, 0.25]


def test_a_quick_sway_of_whole_steps_reverses_a_joint_at_most_five_times_a_second():
    sent = moves(([1] * 3 + [-1] * 3) * 100)
    assert 0 < np.count_nonzero(np.diff(np.sign(sent[sent != 0]))) / 12 <= 5


@pytest.mark.parametrize("fault", [np.nan, np.inf])
def test_a_fault_is_not_withheld_from_the_gate(fault):
    assert np.isnan(moves([0.5, -0.5, fault])[-1])
