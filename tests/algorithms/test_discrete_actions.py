import torch
from gymnasium import spaces

from alf_async.algorithms.actions import DiscreteActions


def test_samples_probabilities_and_entropy_are_those_of_a_softmax_over_the_real_choices():
    torch.manual_seed(0)
    actions = DiscreteActions(spaces.MultiDiscrete([2, 3]))
    logits = torch.tensor([[[0.0, 1, 50], [1, -1, 0]]], requires_grad=True)
    branches = [torch.distributions.Categorical(logits=each) for each in (logits[0, 0, :2], logits[0, 1])]
    expected = torch.stack([torch.cat([branches[0].probs, torch.zeros(1)]), branches[1].probs])

    log_probabilities = actions.log_probabilities(logits)
    torch.testing.assert_close(log_probabilities[0].exp(), expected)
    entropy = actions.entropy(log_probabilities)[0]
    torch.testing.assert_close(entropy, sum(branch.entropy() for branch in branches))
    assert torch.autograd.grad(entropy, logits)[0].isfinite().all()
    shares = torch.nn.functional.one_hot(actions.sample(logits.expand(5000, -1, -1)), 3).float().mean(0)
    torch.testing.assert_close(shares, expected, atol=0.03, rtol=0)
