import copy
import math

import pytest
import torch
from algorithms.off_policy_support import build, random_batch, set_outputs, time_step, weights
from gymnasium import spaces
from torch.distributions import Normal, TanhTransform

from alf_async.algorithms import SacAlgorithm

BOX = spaces.Box(10, 14, (2,))
TWO = spaces.Discrete(2)


def squashed_sample(actor, observation):
    mean, log_std = actor(observation).chunk(2, dim=1)
    normal = Normal(mean, log_std.exp())
    raw = mean + normal.scale * torch.randn_like(mean)
    return raw.tanh(), (normal.entropy() + TanhTransform().log_abs_det_jacobian(raw, raw.tanh())).sum(1)


def test_a_continuous_update_follows_the_paper():
    sac = build(SacAlgorithm, BOX, initial_temperature=0.5, target_update_tau=0.25)
    batch = random_batch(BOX)
    sac.update(batch)  # so that the targets differ from the critics
    old = copy.deepcopy(sac)
    torch.manual_seed(1)
    update = sac.update(batch)

    torch.manual_seed(1)
    temperature = old.log_temperature.exp().detach()
    action, entropy = squashed_sample(old.policy.actor, batch.next_observation)
    first, second = old.target_critics(torch.cat([batch.next_observation, action], 1))[..., 0]
    target = batch.reward + batch.discount * (torch.minimum(first, second) + temperature * entropy)
    errors = old.critics(torch.cat([batch.observation, (batch.action - 12) / 2], 1))[..., 0] - target
    torch.testing.assert_close(update.metrics["critic_loss"], (batch.weight * errors**2).mean())
    torch.testing.assert_close(update.td_error, errors.abs().mean(0))

    action, entropy = squashed_sample(old.policy.actor, batch.observation)
    first, second = sac.critics(torch.cat([batch.observation, action], 1))[..., 0]
    actor_loss = -(torch.minimum(first, second) + temperature * entropy).mean()
    expected = torch.autograd.grad(actor_loss, list(old.policy.actor.parameters()))
    torch.testing.assert_close([weight.grad for weight in sac.policy.actor.parameters()], list(expected))
    torch.testing.assert_close(sac.log_temperature.grad, entropy.mean() + 2)
    trailing = 0.75 * weights(old.target_critics) + 0.25 * weights(sac.critics)
    torch.testing.assert_close(weights(sac.target_critics), trailing)


def test_the_discrete_target_is_an_exact_expectation_over_real_choices():
    space = spaces.MultiDiscrete([2, 1], start=[5, 0])
    sac = build(SacAlgorithm, space, initial_temperature=0.5)
    set_outputs(sac.policy.actor, [0, math.log(3), 0, 99])
    set_outputs(sac.critics, [[1, 2, 10, 99]] * 2)
    set_outputs(sac.target_critics, [[4, 8, 1, 99], [0, 12, 1, 99]])
    batch = random_batch(space)
    entropy = -(0.25 * math.log(0.25) + 0.75 * math.log(0.75))
    target = batch.reward + batch.discount * (0.25 * 4 + 0.75 * 8 + 1 + 0.5 * entropy)
    value = torch.where(batch.action[:, 0] == 5, 11, 12)
    torch.testing.assert_close(sac.update(batch).td_error, (value - target).abs())


def test_discrete_actions_are_drawn_from_the_softmax():
    sac = build(SacAlgorithm, spaces.Discrete(3))
    set_outputs(sac.policy.actor, [math.log(share) for share in (0.1, 0.2, 0.7)])
    actions = sac.policy.rollout_step(time_step(torch.zeros(10_000, 3)), ()).output
    assert (actions.bincount() / 10_000).tolist() == pytest.approx([0.1, 0.2, 0.7], abs=0.02)


def test_an_ensemble_takes_its_target_from_a_random_pair():
    sac = build(SacAlgorithm, TWO, num_critics=4, initial_temperature=1e-9)
    batch = random_batch(TWO)._replace(reward=torch.zeros(6), discount=torch.ones(6))
    seen = set()
    for _ in range(40):
        set_outputs(sac.critics, [[0, 0]] * 4)
        set_outputs(sac.target_critics, [[1, 1], [2, 2], [3, 3], [4, 4]])
        seen.add(round(sac.update(batch).td_error.mean().item(), 3))
    assert seen == {1, 2, 3}


@pytest.mark.parametrize(
    ("options", "value"),
    [({}, 1), ({"num_target_critics": 1}, 2), ({"critic_dropout": 0.1}, 2)],
    ids=["sac", "redq", "droq"],
)
def test_the_actor_climbs_the_lower_critic_or_the_mean(options, value):
    sac = build(SacAlgorithm, BOX, initial_temperature=1e-9, learning_rate=1e-9, **options)
    set_outputs(sac.critics, [1, 3])
    assert sac.update(random_batch(BOX)).metrics["actor_loss"].item() == pytest.approx(-value, abs=1e-4)


@pytest.mark.parametrize(("target_entropy", "direction"), [(-50, -1), (50, 1)])
def test_the_temperature_steers_towards_the_target_entropy(target_entropy, direction):
    sac = build(SacAlgorithm, BOX, initial_temperature=1, target_entropy=target_entropy)
    sac.update(random_batch(BOX))
    assert sac.log_temperature.sign() == direction


def test_the_actor_waits_for_its_period():
    sac = build(SacAlgorithm, BOX, actor_update_period=3)
    moved = []
    for _ in range(5):
        before = weights(sac.policy)
        sac.update(random_batch(BOX))
        moved.append(not weights(sac.policy).equal(before))
    assert moved == [True, False, False, True, False]


def test_only_the_critic_loss_trains_the_encoder():
    camera = spaces.Box(0, 255, (8, 8), "uint8")
    sac = build(SacAlgorithm, BOX, camera)
    encoder, actor = weights(sac.policy.encoder), weights(sac.policy.actor)
    sac.update(random_batch(BOX, camera)._replace(weight=torch.zeros(6)))
    assert weights(sac.policy.encoder).equal(encoder)
    assert not weights(sac.policy.actor).equal(actor)
