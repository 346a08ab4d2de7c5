import pytest
import torch
from torch import nn

from alf_async.networks import StackedMlp, mlp


def test_an_mlp_without_hidden_layers_is_linear():
    assert [layer.weight.shape for layer in mlp(3, (), 2)] == [(2, 3)]


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("layer_norm", [False, True])
def test_each_member_of_a_stack_is_a_network_of_its_own(layer_norm, size):
    torch.manual_seed(0)
    stack = StackedMlp(3, 4, (8,), size, layer_norm=layer_norm)
    for parameter in stack.parameters():
        nn.init.normal_(parameter)
    inputs = torch.randn(5, 4)
    for member, outputs in enumerate(stack(inputs)):
        alone = nn.Sequential(nn.Linear(4, 8), *[nn.LayerNorm(8)] * layer_norm, nn.ReLU(), nn.Linear(8, size))
        for own, stacked in zip(alone.parameters(), stack.parameters(), strict=True):
            own.data = stacked[member].T.reshape(own.shape)
        torch.testing.assert_close(outputs, alone(inputs))


def test_dropout_acts_only_while_training():
    torch.manual_seed(0)
    stack, inputs = StackedMlp(2, 4, (64,), 1, dropout=0.5), torch.randn(5, 4)
    assert not torch.equal(stack(inputs), stack(inputs))
    stack.eval()
    assert torch.equal(stack(inputs), stack(inputs))
