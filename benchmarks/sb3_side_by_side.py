"""Stable-Baselines3's SAC on Pendulum-v1 at a fixed rate: under its own `learn`, and in real time.

Both runs use SAC's 256x256 networks and batches of 256, and are timed inside the env. Prints a Markdown
table, and exits with 1 if the real-time run misses the rate by over 0.5%.
"""

import argparse
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3 import SAC

from alf_async.integrations.sb3 import learn_in_real_time


class Logged(gym.Wrapper):
    """Writes the time and reward of each step, and whether it ended an episode, to a file at the close."""

    def __init__(self, path: Path) -> None:
        super().__init__(gym.make("Pendulum-v1"))
        self._path, self._log = path, []

    def step(self, action):
        now = time.monotonic()
        _, reward, terminated, truncated, _ = result = super().step(action)
        self._log.append((now, reward, terminated or truncated))
        return result

    def close(self) -> None:
        np.save(self._path, self._log)
        super().close()


class Paced(gym.Wrapper):
    """The best that a synchronous loop can do: sleep until an absolute deadline, and never burst."""

    def __init__(self, env: gym.Env, interval: float) -> None:
        super().__init__(env)
        self._interval, self._deadline = interval, 0.0

    def step(self, action):
        now = time.monotonic()
        self._deadline = max(self._deadline + self._interval, now)
        time.sleep(self._deadline - now)
        return super().step(action)


def report(name: str, path: Path, model: SAC) -> float:
    """Prints a row of the table and returns the rate."""
    times, rewards, ends = np.load(path).T
    gaps = np.diff(times) * 1000
    returns = np.diff(rewards.cumsum()[ends == 1], prepend=0)
    rate = 1000 / gaps.mean()
    print(
        f"| {name} | {rate:.2f} | {np.percentile(gaps, 99):.1f} | {gaps.max():.1f} "
        f"| {model._n_updates:,} | {returns[-10:].mean():.0f} |",
        flush=True,
    )
    return rate


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=7000, help="at least 200, which is one episode")
    parser.add_argument("--rate", type=float, default=100, help="env steps per second")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    make_model = partial(SAC, "MlpPolicy", learning_rate=1e-3, gamma=0.98, tau=0.02, seed=args.seed)

    print(f"{args.steps:,} steps at {args.rate:g} Hz. `learn` has {torch.get_num_threads()} torch threads.\n")
    print("| | Rate (Hz) | p99 gap (ms) | Longest gap (ms) | Updates | Return, last 10 episodes |")
    print("|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "steps.npy")
        with Paced(Logged(log), 1 / args.rate) as env:
            model = make_model(env).learn(args.steps)
        report("`model.learn`", log, model)

        model = learn_in_real_time(
            lambda: Logged(log), make_model, args.steps, step_interval=1 / args.rate, seed=args.seed
        )
        rate = report("`learn_in_real_time`", log, model)
    return 0 if abs(rate / args.rate - 1) <= 0.005 else 1


if __name__ == "__main__":
    sys.exit(main())
