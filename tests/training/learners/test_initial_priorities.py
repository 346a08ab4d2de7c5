from functools import partial

import numpy as np
import pytest
import torch
from algorithms.off_policy_support import build as build_algorithm
from algorithms.off_policy_support import random_batch
from gymnasium import spaces
from training.learners.streams import rows_of
from training.learners.test_learners import OffPolicySpy, build, episode

from alf_async import ConfError
from alf_async.algorithms import DqnAlgorithm

prioritised = partial(build, priority_replay=True, priority_replay_alpha=1.0, mini_batch_size=3000)


class KnowsItsErrors(OffPolicySpy):
    def td_error(self, batch):
        return batch.observation[:, -1]


@pytest.mark.parametrize(("initial", "shares"), [("highest", [1, 1, 1, 1]), ("td_error", [1, 2, 3, 4])])
def test_new_transitions_are_drawn_by_their_initial_priority(initial, shares):
    agent, learner = prioritised(KnowsItsErrors, priority_replay_initial=initial)
    learner.add(rows_of(episode(5)))
    next(learner.train(1))
    counts = np.bincount(agent.algorithm.seen[0].observation[:, 0].long())[1:]
    assert counts == pytest.approx(3000 * np.array(shares) / sum(shares), abs=2)


def test_an_algorithm_that_cannot_tell_its_errors_is_refused():
    with pytest.raises(ConfError, match="define td_error"):
        prioritised(OffPolicySpy, priority_replay_initial="td_error")


def test_dqns_errors_are_those_of_its_update():
    dqn, batch = build_algorithm(DqnAlgorithm, space := spaces.Discrete(3)), random_batch(space)
    torch.testing.assert_close(dqn.td_error(batch), dqn.update(batch).td_error)
