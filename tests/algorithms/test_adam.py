import copy

import pytest
import torch
from torch import nn

from alf_async.algorithms.optimization import adam, descend


@pytest.mark.parametrize(
    "options", [{}, {"lr": 0.5, "eps": 0.1, "betas": (0.5, 0.6)}, {"maximize": True}, {"weight_decay": 0.1}]
)
def test_adam_takes_the_same_steps_as_torch_s(options):
    torch.manual_seed(0)
    ours = nn.ModuleList([nn.Linear(3, 2), nn.Linear(3, 2)])
    theirs, inputs = copy.deepcopy(ours), torch.randn(8, 3)
    optimizers = adam(ours.parameters(), 0.01), torch.optim.Adam(theirs.parameters(), 0.01, fused=True)
    for layers, optimizer in zip((ours, theirs), optimizers, strict=True):
        optimizer.param_groups[0].update(options)
        for used in (0, 0, 1, 0, 1, 1):  # the other layer has no gradient
            descend(layers[used](inputs).square().mean(), optimizer)
            optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(*(each.state_dict()["state"] for each in optimizers), rtol=0, atol=0)
