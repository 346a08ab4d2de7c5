import pytest
import torch
from algorithms.off_policy_support import build, random_batch, set_outputs, time_step, weights
from gymnasium import spaces

from alf_async.algorithms import DqnAlgorithm, Progress

THREE = spaces.Discrete(3, start=5)


@pytest.mark.parametrize(("double", "next_value"), [(True, 20), (False, 30)])
@pytest.mark.parametrize("huber_delta", [None, 2])
def test_the_target_and_the_loss(double, next_value, huber_delta):
    dqn = build(DqnAlgorithm, THREE, dueling=False, double=double, huber_delta=huber_delta)
    set_outputs(dqn.policy.network.advantage, [1, 4, 2])
    set_outputs(dqn.target.network.advantage, [10, 20, 30])
    batch = random_batch(THREE)
    update = dqn.update(batch)
    errors = (torch.tensor([1, 4, 2])[batch.action - 5] - batch.reward - batch.discount * next_value).abs()
    losses = errors**2 if huber_delta is None else torch.where(errors < 2, errors**2 / 2, 2 * (errors - 1))
    torch.testing.assert_close(update.td_error, errors)
    torch.testing.assert_close(update.metrics["loss"], (batch.weight * losses).mean())


def test_dueling_branches_add_centred_advantages_to_the_state_value():
    space = spaces.MultiDiscrete([2, 3])
    dqn = build(DqnAlgorithm, space)
    for network in (dqn.policy.network, dqn.target.network):
        set_outputs(network.advantage, [[1, 3, 99], [9, 0, 0]])  # 99 is padding
        set_outputs(network.state_value, [10])
    batch = random_batch(space)
    value = 10 + torch.tensor([-1, 1])[batch.action[:, 0]] + torch.tensor([6, -3, -3])[batch.action[:, 1]]
    assert dqn.policy.predict_step(time_step(batch.observation), ()).output.tolist() == [[1, 0]] * 6
    torch.testing.assert_close(dqn.update(batch).td_error, (value - batch.reward - batch.discount * 17).abs())


def test_the_target_is_copied_once_in_each_period():
    dqn = build(DqnAlgorithm, THREE, target_update_tau=1, target_update_period=3)
    copied = []
    for _ in range(5):
        dqn.update(random_batch(THREE))
        copied.append(weights(dqn.target).equal(weights(dqn.policy)))
    assert copied == [True, False, False, True, False]


@pytest.mark.parametrize(
    ("decay_steps", "progress", "epsilon"),
    [
        (100, Progress(50, 0, 0.5), 1.0),
        (100, Progress(50, 1, 0.9), 0.5),
        (100, Progress(500, 1, 0.0), 0.1),
        (None, Progress(50, 1, 0.1), 0.5),
        (None, Progress(5000, 1, 0.0), 0.5),
    ],
    ids=["warm-up", "half-way", "afterwards", "share-of-the-run", "endless-run"],
)
def test_the_epsilon_schedule(decay_steps, progress, epsilon):
    dqn = build(DqnAlgorithm, THREE, initial_epsilon=0.9, final_epsilon=0.1, epsilon_decay_steps=decay_steps)
    dqn.follow_schedule(progress)
    assert dqn.policy.state_dict()["epsilon"].item() == pytest.approx(epsilon)


@pytest.mark.parametrize(
    ("unroller_epsilons", "expected"),
    [((0.9, 0.1), [0.9, 0.9, 0.3, 0.3, 0.1, 0.1]), (None, [0.2] * 6)],
    ids=["ape-x", "shared"],
)
def test_each_unroller_explores_with_its_own_epsilon(unroller_epsilons, expected):
    dqn = build(DqnAlgorithm, THREE, unrollers=(3, 2), unroller_epsilons=unroller_epsilons, final_epsilon=0.2)
    dqn.follow_schedule(Progress(10**6, 1, 1.0))
    set_outputs(dqn.policy.network.advantage, [1, 0, 0])
    env_id = torch.arange(6, dtype=torch.int32).repeat(5000)
    actions = dqn.policy.rollout_step(time_step(torch.zeros(len(env_id), 3), env_id), ()).output
    explored = (actions != 5).reshape(-1, 6).float().mean(0) * 3 / 2  # a third of random actions are the best
    assert explored.tolist() == pytest.approx(expected, abs=0.03)


def test_a_run_resumes_with_another_number_of_unrollers():
    old, new = build(DqnAlgorithm, THREE), build(DqnAlgorithm, THREE, unrollers=(4, 2))
    old.update(random_batch(THREE))
    new.load_state_dict(old.state_dict())
    assert weights(new).equal(weights(old))
