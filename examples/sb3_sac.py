"""Stable-Baselines3's SAC learns Pendulum-v1 while the env keeps a 100 Hz clock. Needs the extra `sb3`.

Exits with 1 if the mean return of the last 10 episodes is under -300.
"""

import argparse
import sys

import gymnasium as gym
import numpy as np
from stable_baselines3 import SAC
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from alf_async.integrations.sb3 import learn_in_real_time

# Small networks, so that one core keeps up with an update for each step.
SETTINGS = {"policy_kwargs": {"net_arch": [64, 64]}, "learning_rate": 3e-3, "gamma": 0.98, "tau": 0.02}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=8000, help="at least 200, which is one episode")
    parser.add_argument("--rate", type=float, default=100, help="env steps per second")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--sde", action="store_true", help="explore with gSDE, with new noise every 8 steps")
    parser.add_argument("--normalize", action="store_true", help="normalise observations and rewards")
    parser.add_argument("--save", help="a file for the model; any statistics go to SAVE.vecnormalize.pkl")
    args = parser.parse_args()

    def make_model(env: gym.Env) -> SAC:
        wrapped = VecNormalize(DummyVecEnv([lambda: env]), gamma=SETTINGS["gamma"]) if args.normalize else env
        # Each rollout begins with new noise, so gSDE is smooth only with rollouts of several steps.
        exploration = {"use_sde": True, "train_freq": 8, "gradient_steps": 8} if args.sde else {}
        return SAC("MlpPolicy", wrapped, seed=args.seed, verbose=1, **exploration, **SETTINGS)

    model = learn_in_real_time(
        lambda: gym.make("Pendulum-v1"),
        make_model,
        total_timesteps=args.steps,
        step_interval=1 / args.rate,
        seed=args.seed,
    )
    if args.save:
        model.save(args.save)
        if args.normalize:
            model.get_vec_normalize_env().save(f"{args.save}.vecnormalize.pkl")

    rate = model.logger.name_to_value["real_time/rate"]
    mean_return = np.mean([episode["r"] for episode in model.ep_info_buffer][-10:])
    print(f"Rate: {rate:.2f} Hz. Mean return of the last 10 episodes: {mean_return:.0f}")
    return 0 if mean_return >= -300 else 1


if __name__ == "__main__":
    sys.exit(main())
