"""Small algorithms, and batches for them, from spaces alone."""

import torch
from gymnasium import spaces
from gymnasium.vector.utils import concatenate, create_empty_array
from internal.core import leaves, map_nest

from alf_async import TimeStep
from alf_async.algorithms import Batch, DqnAlgorithm, Task

VECTOR = spaces.Box(-1, 1, (3,))


def build(ctor, action_space, observation_space=VECTOR, unrollers=(1, 1), hidden=(16,), **settings):
    torch.manual_seed(0)
    names = (
        ["hidden_sizes"] if issubclass(ctor, DqnAlgorithm) else ["actor_hidden_sizes", "critic_hidden_sizes"]
    )
    task = Task(observation_space, action_space, *unrollers)
    return ctor(task, **{**dict.fromkeys(names, hidden), **settings})


def sample(space, count, seed=0):
    space.seed(seed)
    values = concatenate(space, [space.sample() for _ in range(count)], create_empty_array(space, count))
    return map_nest(torch.tensor, values)


def random_batch(action_space, observation_space=VECTOR, size=6, device="cpu"):
    """Its first transition ends in termination."""
    batch = Batch(
        observation=sample(observation_space, size),
        action=sample(action_space, size),
        reward=torch.linspace(-1, 2, size),
        discount=torch.linspace(0, 0.9, size),
        next_observation=sample(observation_space, size, seed=1),
        weight=torch.linspace(1, 0.25, size),
    )
    return map_nest(lambda leaf: leaf.to(device), batch)


def time_step(observation, env_id=None):
    return TimeStep(
        torch.zeros_like(env_id) if env_id is not None else torch.tensor([0]),
        None,
        None,
        observation,
        None,
        env_id,
        {},
    )


def act(method, step):
    """The action of a policy's `rollout_step` or `predict_step` at an episode's start."""
    state = method.__self__.initial_state(len(leaves(step.observation)[0]))
    return map_nest(torch.detach, method(step, state).output)


def set_outputs(network, outputs):
    """Makes an MLP, or a stack of them, answer every input with `outputs`."""
    *_, weight, bias = network.parameters()
    with torch.no_grad():
        weight.zero_()
        bias.copy_(torch.tensor(outputs).reshape(bias.shape))


def weights(module):
    return torch.cat([parameter.detach().flatten() for parameter in module.parameters()])
