"""Stable-Baselines3's SAC learns Pendulum-v1 while the env keeps a 100 Hz clock. Needs the extra `sb3`.

Exits with 1 if the mean return of the last 10 episodes is under -300.
"""

import argparse
import sys

import gymnasium as gym
import numpy as np
from stable_baselines3 import SAC

from alf_async.integrations.sb3 import learn_in_real_time

# Small networks, so that one core keeps up with an update for each step.
SETTINGS = {"policy_kwargs": {"net_arch": [64, 64]}, "learning_rate": 3e-3, "gamma": 0.98, "tau": 0.02}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=8000, help="at least 200, which is one episode")
    parser.add_argument("--rate", type=float, default=100, help="env steps per second")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--save", help="a file to save the model in")
    args = parser.parse_args()

    model = learn_in_real_time(
        lambda: gym.make("Pendulum-v1"),
        lambda env: SAC("MlpPolicy", env, seed=args.seed, verbose=1, **SETTINGS),
        total_timesteps=args.steps,
        step_interval=1 / args.rate,
        seed=args.seed,
    )
    if args.save:
        model.save(args.save)

    rate = model.logger.name_to_value["real_time/rate"]
    mean_return = np.mean([episode["r"] for episode in model.ep_info_buffer][-10:])
    print(f"Rate: {rate:.2f} Hz. Mean return of the last 10 episodes: {mean_return:.0f}")
    return 0 if mean_return >= -300 else 1


if __name__ == "__main__":
    sys.exit(main())
