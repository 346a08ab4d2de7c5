from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from internal.core import Layout, leaves, map_nest
from internal.training import TransformedPolicy, TransformerChain
from unrollers import Runner

from alf_async import AlgStep, ConfError, Policy, StepType
from alf_async.transformers import ActionHistory, FrameStacker, ObservationNormalizer

VECTOR = spaces.Box(-9, 9, (1,))


def last(count):
    return partial(ActionHistory, num_actions=count)


class Show(Policy):
    traceable = True

    def rollout_step(self, time_step, state):
        return AlgStep(time_step.prev_action, info=time_step.observation)


def shown(chain, action_space, actions):
    """The leaves that a traced policy sees at each step. An action of None stands for a reset."""
    policy, layout = TransformedPolicy(chain, Show()), Layout(VECTOR, action_space)
    time_step = layout.time_step(layout.empty(1))
    runner = Runner(policy, time_step)
    assert (runner.backend, runner.fallback_reason) == ("numpy", None)
    for index, action in enumerate(actions):
        time_step.observation[:] = index
        time_step.step_type[:] = StepType.FIRST if action is None else StepType.MID
        if action is None:
            map_nest(lambda leaf: leaf.fill(0), time_step.prev_action)
        else:
            map_nest(np.copyto, time_step.prev_action, action)
        yield [np.array(leaf[0]) for leaf in runner.step()[1]]


@pytest.mark.parametrize(
    ("space", "actions", "expected"),
    [
        (VECTOR, [5, 6, 7], [[0, 0], [0, 5], [5, 6], [6, 7]]),
        (spaces.Box(1, 9, (1, 2)), [[[5, 6]]], [[1, 1, 1, 1], [1, 1, 5, 6]]),
        (spaces.Discrete(4), [3, 1], [[0, 0], [0, 3], [3, 1]]),
        (spaces.Discrete(4, start=2), [5], [[2, 2], [2, 5]]),
        (spaces.MultiDiscrete([2, 3]), [[1, 2]], [[0, 0, 0, 0], [0, 0, 1, 2]]),
        (spaces.Dict(grip=spaces.Discrete(2)), [{"grip": 1}], [[0, 0], [0, 1]]),
    ],
)
def test_each_episode_starts_at_rest_and_shows_the_oldest_action_first(space, actions, expected):
    chain = TransformerChain(VECTOR, [last(2)], space)
    steps = list(shown(chain, space, [None, *actions] * 2))
    assert [history.tolist() for _, history in steps] == expected * 2
    assert [observation.item() for observation, _ in steps] == list(range(len(steps)))
    history_space = chain.observation_space["action_history"]
    history_space = history_space["grip"] if isinstance(space, spaces.Dict) else history_space
    assert all(history in history_space for _, history in steps)


@pytest.mark.parametrize(
    ("ctors", "history", "expected"),
    [
        ([last(1)], 1, [[4], [8]]),
        ([partial(FrameStacker, stack_size=2), last(4)], 3, [[3, 4], [5, 6, 7, 8]]),
        ([partial(FrameStacker, stack_size=4), last(2)], 3, [[1, 2, 3, 4], [7, 8]]),
        ([last(2), partial(FrameStacker, stack_size=2)], 2, [[3, 4], [6, 7, 7, 8]]),
        ([last(2), ObservationNormalizer], 1, [[4], [7, 8]]),
    ],
)
def test_it_combines_with_the_others_and_keeps_no_more_history_than_needed(ctors, history, expected):
    chain = TransformerChain(VECTOR, ctors, VECTOR)
    *_, final = shown(chain, VECTOR, [None, 5, 6, 7, 8])
    assert (chain.history, [leaf.tolist() for leaf in final]) == (history, expected)


def test_a_normalizer_after_it_learns_the_statistics_of_the_actions():
    chain = TransformerChain(VECTOR, [last(2), ObservationNormalizer], VECTOR)
    window = torch.zeros(2, 2, 1), torch.tensor([[1.0, 2], [3, 8]])[..., None]
    chain.update_statistics(window, torch.zeros(2))
    assert leaves(chain.transform_observation(window))[1].tolist() == [[-1, -1], [1, 1]]


def test_a_dict_keeps_its_entries_and_a_clash_is_refused():
    space = spaces.Dict([("z", VECTOR), ("a", VECTOR)])
    assert list(ActionHistory(space, VECTOR).observation_space) == ["z", "a", "action_history"]
    with pytest.raises(ConfError, match="only once"):
        TransformerChain(VECTOR, [ActionHistory, ActionHistory], VECTOR)
