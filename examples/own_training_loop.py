"""A single-file SAC learner that learns Pendulum-v1 while the env keeps a 100 Hz clock.

The lines marked ASYNC are all that differs from a loop that calls `env.step` itself.
Exits with 1 if the mean return of the last 10 episodes is under -300.
"""

import argparse
import copy
import math
import sys

import gymnasium as gym
import numpy as np
import torch
from torch import nn
from torch.nn import functional

from alf_async import AsyncUnroller  # ASYNC

LEARNING_STARTS = 200
BATCH_SIZE = 128
LEARNING_RATE = 3e-3
GAMMA = 0.98
TAU = 0.02


def mlp(inputs, outputs, width=64):
    return nn.Sequential(
        nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, outputs)
    )


class Actor(nn.Module):
    def __init__(self, observation_space, action_space):
        super().__init__()
        self.net = mlp(observation_space.shape[0], 2 * action_space.shape[0])
        self.register_buffer("centre", torch.tensor((action_space.high + action_space.low) / 2))
        self.register_buffer("reach", torch.tensor((action_space.high - action_space.low) / 2))

    def forward(self, observation):
        """A sampled action, and its log-probability before it is scaled to the env's bounds."""
        mean, log_std = self.net(observation).chunk(2, dim=-1)
        log_std, noise = log_std.clamp(-5, 2), torch.randn_like(mean)
        squashed = torch.tanh(mean + log_std.exp() * noise)
        log_prob = -(noise**2 + math.log(2 * math.pi)) / 2 - log_std - torch.log(1 - squashed**2 + 1e-6)
        return self.centre + self.reach * squashed, log_prob.sum(-1)


class Critics(nn.Module):
    def __init__(self, observation_space, action_space):
        super().__init__()
        self.nets = nn.ModuleList(
            mlp(observation_space.shape[0] + action_space.shape[0], 1) for _ in range(2)
        )

    def forward(self, observation, action):
        """Both critics' values, [2, batch]."""
        inputs = torch.cat([observation, action], dim=-1)
        return torch.stack([net(inputs).squeeze(-1) for net in self.nets])


class Sac:
    def __init__(self, observation_space, action_space):
        self.actor = Actor(observation_space, action_space)
        self.critics = Critics(observation_space, action_space)
        self.targets = copy.deepcopy(self.critics)
        self.log_alpha = torch.zeros((), requires_grad=True)
        self.target_entropy = -action_space.shape[0]
        self.critic_optimizer = torch.optim.Adam(self.critics.parameters(), LEARNING_RATE)
        self.actor_optimizer = torch.optim.Adam([*self.actor.parameters(), self.log_alpha], LEARNING_RATE)

    def update(self, observation, action, reward, next_observation, terminated):
        alpha = self.log_alpha.exp().item()
        with torch.no_grad():
            next_action, log_prob = self.actor(next_observation)
            next_value = self.targets(next_observation, next_action).amin(0) - alpha * log_prob
            target = reward + GAMMA * (1 - terminated) * next_value
        descend(
            self.critic_optimizer,
            functional.mse_loss(self.critics(observation, action), target.expand(2, -1)),
        )

        new_action, log_prob = self.actor(observation)
        actor_loss = alpha * log_prob - self.critics(observation, new_action).amin(0)
        alpha_loss = -self.log_alpha * (log_prob.detach() + self.target_entropy)
        descend(self.actor_optimizer, (actor_loss + alpha_loss).mean())

        with torch.no_grad():
            for old, new in zip(self.targets.parameters(), self.critics.parameters(), strict=True):
                old.lerp_(new, TAU)


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward(inputs=optimizer.param_groups[0]["params"])
    optimizer.step()


def sample(replay):
    batch = [replay[index] for index in np.random.randint(len(replay), size=BATCH_SIZE)]
    return [torch.tensor(np.array(column), dtype=torch.float32) for column in zip(*batch, strict=True)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=8000, help="at least 200, which is one episode")
    parser.add_argument("--rate", type=float, default=100, help="env steps per second")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    np.random.seed(args.seed)
    torch.manual_seed(args.seed)
    torch.set_num_threads(1)  # ASYNC: leave the unroller a core

    with AsyncUnroller(  # ASYNC: was env = gym.make("Pendulum-v1")
        lambda: gym.make("Pendulum-v1"),
        Actor,
        act=lambda actor, observation: actor(observation)[0],
        step_interval=1 / args.rate,
        max_env_steps=args.steps,
        seed=args.seed,
    ) as unroller:
        sac = Sac(unroller.observation_space, unroller.action_space)  # ASYNC: were the env's spaces
        replay, returns, episode_return = [], [], 0.0

        unroller.update_parameter(sac.actor)  # ASYNC: was env.reset()
        while not unroller.finished:  # ASYNC: was for _ in range(args.steps)
            steps = unroller.gather_transitions(timeout=1)  # ASYNC: was env.step(action)
            for *transition, terminated, truncated in zip(*steps, strict=True):  # ASYNC: may be several
                observation, action, reward, next_observation = transition
                replay.append((observation, action, reward, next_observation, terminated))
                episode_return += reward
                if terminated or truncated:
                    returns.append(episode_return)
                    print(f"Step {len(replay):,}: return {episode_return:.0f}")
                    episode_return = 0.0

            if len(replay) >= LEARNING_STARTS:
                sac.update(*sample(replay))
                unroller.update_parameter(sac.actor)  # ASYNC

    mean_return = np.mean(returns[-10:])
    print(f"Rate: {unroller.stats().rate:.2f} Hz. Mean return of the last 10 episodes: {mean_return:.0f}")
    return 0 if mean_return >= -300 else 1


if __name__ == "__main__":  # ASYNC: required, since the unroller's process imports this file
    sys.exit(main())
