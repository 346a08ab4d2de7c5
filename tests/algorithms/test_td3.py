import copy

import pytest
import torch
from algorithms.off_policy_support import build, random_batch, set_outputs, time_step, weights
from gymnasium import spaces

from alf_async.algorithms import Progress, Td3Algorithm

BOX = spaces.Box(10, 14, (2,))


@pytest.mark.parametrize(
    ("options", "critics", "noise"),
    [({}, 2, 0.2), ({"ddpg": True}, 1, 0), ({"ddpg": True, "num_critics": 3, "target_noise": 5}, 3, 5)],
    ids=["td3", "ddpg", "ddpg-overridden"],
)
def test_an_update_follows_the_paper(options, critics, noise):
    td3 = build(
        Td3Algorithm, BOX, target_update_tau=0.25, target_noise_clip=0.9, learning_rate=0.05, **options
    )
    batch = random_batch(BOX)
    for _ in range(2):  # so that the targets differ from the networks
        td3.update(batch)
    old = copy.deepcopy(td3)
    torch.manual_seed(1)
    update = td3.update(batch)

    torch.manual_seed(1)
    action = old.target_actor(batch.next_observation).tanh() + (noise * torch.randn(6, 2)).clamp(-0.9, 0.9)
    values = old.target_critics(torch.cat([batch.next_observation, action.clamp(-1, 1)], 1))[..., 0]
    assert len(values) == critics
    target = batch.reward + batch.discount * values.min(0).values
    errors = old.critics(torch.cat([batch.observation, (batch.action - 12) / 2], 1))[..., 0] - target
    torch.testing.assert_close(update.metrics["critic_loss"], (batch.weight * errors**2).mean())
    torch.testing.assert_close(update.td_error, errors.abs().mean(0))

    values = td3.critics(torch.cat([batch.observation, old.policy.actor(batch.observation).tanh()], 1))
    expected = torch.autograd.grad(-values[0].mean(), list(old.policy.actor.parameters()))
    torch.testing.assert_close([weight.grad for weight in td3.policy.actor.parameters()], list(expected))
    for name, network in [("target_actor", td3.policy.actor), ("target_critics", td3.critics)]:
        trailing = 0.75 * weights(getattr(old, name)) + 0.25 * weights(network)
        torch.testing.assert_close(weights(getattr(td3, name)), trailing)


@pytest.mark.parametrize(("ddpg", "expected"), [(False, [True, False, True, False]), (True, [True] * 4)])
def test_the_actor_and_the_targets_are_delayed(ddpg, expected):
    td3 = build(Td3Algorithm, BOX, ddpg=ddpg)
    parts = [td3.policy, td3.target_actor, td3.target_critics]
    for moves in expected:
        before = [weights(part) for part in parts]
        td3.update(random_batch(BOX))
        assert [not weights(part).equal(old) for part, old in zip(parts, before, strict=True)] == [moves] * 3


def test_a_saturated_actor_is_drawn_back():
    td3 = build(Td3Algorithm, BOX)
    set_outputs(td3.policy.actor, [30, -30])
    td3.update(random_batch(BOX))
    assert td3.policy.actor[-1].bias.abs().max() < 30


def test_exploration_noise_is_a_share_of_half_the_range():
    td3 = build(Td3Algorithm, BOX, exploration_noise=0.25)
    td3.follow_schedule(Progress(1, 1, 0.0))
    set_outputs(td3.policy.actor, [0, 0])
    step = time_step(torch.zeros(5000, 3))
    assert td3.policy.rollout_step(step, ()).output.std().item() == pytest.approx(0.5, rel=0.03)
    assert (td3.policy.predict_step(step, ()).output == 12).all()
