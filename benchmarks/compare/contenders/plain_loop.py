"""A plain torch loop: SAC's 256x256 policy and the env in one process, with no transport and no learner.

It is written as leanly as plain torch allows: one thread, inference mode and no `torch.distributions`.
"""

import sys
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium as gym
import torch
from torch import nn

from compare.envs import stamped_env


def make_actor(env: gym.Env) -> nn.Sequential:
    """As in our runs: 64x64 for CartPole's logits, and 256x256 for a Gaussian's mean and log std."""
    space = env.action_space
    width, outputs = (64, space.n) if isinstance(space, gym.spaces.Discrete) else (256, 2 * space.shape[0])
    first, second = nn.Linear(env.observation_space.shape[0], width), nn.Linear(width, width)
    return nn.Sequential(first, nn.ReLU(), second, nn.ReLU(), nn.Linear(width, int(outputs)))


def _categorical(outputs: torch.Tensor) -> Any:
    return outputs.softmax(0).multinomial(1).item()


def _squashed_gaussian(outputs: torch.Tensor) -> Any:
    mean, log_std = outputs.chunk(2)
    return torch.addcmul(mean, log_std.clamp(-10, 2).exp(), torch.randn_like(mean)).tanh().numpy()


def transitions(env: gym.Env, actor: Callable[[torch.Tensor], torch.Tensor]) -> Iterator[tuple]:
    """Without end. Call it in inference mode."""
    sample = _categorical if isinstance(env.action_space, gym.spaces.Discrete) else _squashed_gaussian
    while True:
        (observation, _), terminated, truncated = env.reset(), False, False
        while not (terminated or truncated):
            action = sample(actor(torch.from_numpy(observation)))
            next_observation, reward, terminated, truncated, _ = env.step(action)
            yield observation, action, reward, terminated, next_observation
            observation = next_observation


if __name__ == "__main__":
    torch.set_num_threads(1)
    env = stamped_env(sys.argv[1])
    with torch.inference_mode():
        for _ in transitions(env, make_actor(env)):
            pass
