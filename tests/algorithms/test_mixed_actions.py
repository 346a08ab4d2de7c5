import itertools

import pytest
import torch
from algorithms.off_policy_support import VECTOR, act, build, random_batch, sample, set_outputs, time_step
from algorithms.test_off_policy import MIXED
from algorithms.test_off_policy_acting import runner
from gymnasium import spaces
from internal.core import leaves
from internal.training import BatchRenorm

from alf_async.algorithms import SacAlgorithm, XqcAlgorithm
from alf_async.algorithms.actions import MixedActions
from alf_async.algorithms.optimization import adam, descend, without_denormals

HAND = spaces.Dict(arm=spaces.Box(10, 14, (1,)), grip=spaces.Discrete(3, start=-1), led=spaces.MultiBinary(1))
CUE = spaces.Discrete(2)
each_learner = pytest.mark.parametrize("ctor", [XqcAlgorithm, SacAlgorithm])


def greedy(algorithm):
    action = act(algorithm.policy.predict_step, time_step(torch.tensor([0, 1])))
    return {name: leaf.flatten().tolist() for name, leaf in action.items()}


def test_a_nested_action_survives_the_round_trip():
    actions, original = MixedActions(MIXED, 1.0, "Sac"), sample(MIXED, 20)
    torch.testing.assert_close(actions.to_env(actions.from_env(original)), original, rtol=1e-3, atol=0.1)


@each_learner
def test_acts_in_numpy_as_in_torch(ctor):
    algorithm = build(ctor, HAND)
    replayed, exploring, plain = (
        runner(algorithm, VECTOR, HAND, *f) for f in [(True,), (False,), (True, False)]
    )
    assert (replayed.fallback_reason, exploring.fallback_reason) == (None, None)
    torch.testing.assert_close(replayed.step()[0], plain.step()[0])


@each_learner
@pytest.mark.system
def test_each_part_of_the_action_learns_to_follow_the_cue(ctor):
    options = {"initial_reach": 1.0} if ctor is XqcAlgorithm else {"learning_rate": 0.003}
    algorithm, batch = build(ctor, HAND, CUE, hidden=(64, 64), **options), random_batch(HAND, CUE, size=128)
    arm, grip, led = (leaf.flatten() for leaf in leaves(batch.action))
    reward = ((arm - 12) / 2 + grip - led) * (2.0 * batch.observation - 1)
    for _ in range(300):
        algorithm.update(batch._replace(reward=reward, discount=torch.zeros(128), weight=torch.ones(128)))
    assert greedy(algorithm) == {"arm": pytest.approx([10, 14], abs=0.7), "grip": [-1, 1], "led": [1, 0]}


@each_learner
def test_each_part_of_the_action_is_imitated(ctor):
    algorithm, cue = build(ctor, HAND, CUE), torch.tensor([0, 1])
    shown = {"arm": torch.tensor([[13.0], [11.0]]), "grip": torch.tensor([1, 0]), "led": cue[:, None].char()}
    batch = random_batch(HAND, CUE, size=2)._replace(observation=cue, action=shown)
    optimizer = adam(algorithm.parameters(), 0.01)
    for _ in range(150):
        descend(algorithm.imitation_loss(batch), optimizer)
    assert greedy(algorithm) == {"arm": pytest.approx([13, 11], abs=0.1), "grip": [1, 0], "led": [0, 1]}


def test_xqcs_alternatives_are_the_logits_of_the_actions_that_differ_in_one_branch():
    choices = build(XqcAlgorithm, spaces.MultiDiscrete([3, 3]), num_bins=4).choices
    outputs, made = torch.randn(2, 5, 7 * 4), torch.randint(3, (5, 2))
    for branch, choice in itertools.product(range(2), range(3)):
        other = made.clone().index_fill_(1, torch.tensor(branch), choice)
        torch.testing.assert_close(
            choices.alternatives(outputs, made)[:, :, branch, choice], choices.logits(outputs, other)
        )


def test_xqc_comes_back_from_being_sure_of_the_wrong_choice():
    space = spaces.Discrete(2)
    algorithm, batch = build(XqcAlgorithm, space, CUE, learning_rate=0.02), random_batch(space, CUE, size=32)
    batch = batch._replace(action=torch.arange(32) % 2)  # As sampled, each action would equal its cue.
    for actor in (algorithm.actor, algorithm.policy.actor):
        set_outputs(actor, [25.0, -25.0])
    for _ in range(200):
        algorithm.update(batch._replace(reward=batch.action.float(), discount=torch.zeros(32)))
    assert act(algorithm.policy.predict_step, time_step(torch.tensor([0, 1]))).tolist() == [1, 1]


def test_learned_features_are_standardised_alike_in_learning_and_acting_and_get_no_common_push():
    renorm = BatchRenorm(torch.tensor([True, False]))
    features = (torch.randn(64, 2) * 0.05 + 7).requires_grad_()
    outputs = renorm(features)
    (outputs * torch.rand(64, 2)).sum().backward()
    assert (outputs[:, 0].mean().item(), outputs[:, 0].std().item()) == pytest.approx((0, 1), abs=0.02)
    assert outputs[:, 1].equal(features[:, 1]) and renorm.eval()(features[:1]).allclose(outputs[:1])
    assert features.grad[:, 0].sum().abs() < 1e-3 * features.grad[:, 0].abs().sum()


def test_denormals_are_flushed_only_during_an_update():
    tiny = torch.tensor(1e-30)
    with without_denormals():
        inside = (tiny * 1e-10).item()
    assert inside == 0 < (tiny * 1e-10).item()
