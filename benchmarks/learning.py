"""Trains the shipped confs on several seeds, and prints their returns and times. Exits 1 if one falls short.

Runs that are already in the output folder are not repeated, so the table and the curves can be redone.
"""

import argparse
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from probes import describe_machine, train_once
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator


class Task(NamedTuple):
    conf: str
    target: float
    settings: dict[str, Any] = {}  # noqa: RUF012
    figure: str = "eval_return"  # greedy, over 100 episodes at the end
    seeds: int = 3
    must_fail: bool = False


def on(env_name: str, steps: int) -> dict[str, Any]:
    return {"create_environment.env_name": env_name, "num_env_steps": steps}


TASKS = {
    "sac_pendulum": Task("sac_pendulum", -250, figure="mean_return", seeds=5),
    "sac_pendulum_wall_clock": Task("sac_pendulum_wall_clock", -300, figure="mean_return"),
    "td3_pendulum": Task("td3_pendulum", -175),
    "sac_inverted_pendulum": Task("sac_inverted_pendulum", 950),
    "dqn_cart_pole": Task("dqn_cart_pole", 475),
    "apex_cart_pole": Task("apex_cart_pole", 475),
    "dqn_catch": Task("dqn_catch", 0.9),
    "ppo_cart_pole": Task("ppo_cart_pole", 475),
    "ppo_on_acrobot": Task("ppo_cart_pole", -100, on("Acrobot-v1", 100_000)),
    "ppo_on_pendulum": Task("ppo_cart_pole", -250, on("Pendulum-v1", 250_000)),
    "ppo_recall": Task("ppo_recall", 0.9),
    "ppo_recall_feed_forward": Task("ppo_recall", 0.5, {"PpoAlgorithm.recurrent": None}, must_fail=True),
}


def run(name: str, seed: int, output: Path) -> dict[str, Any]:
    task, root_dir = TASKS[name], output / f"{name}-{seed}"
    settings = {**task.settings, "random_seed": seed}
    if task.figure == "eval_return":
        settings |= {"evaluate": True, "num_eval_episodes": 100, "eval_interval": 10**9}
    summary = train_once(task.conf, root_dir, settings)
    points = EventAccumulator(str(root_dir)).Reload().Scalars("return/mean")
    return {**summary, "curve": [(point.step, point.value) for point in points]}


def plot(results: dict[str, list[dict[str, Any]]], path: Path) -> None:
    import matplotlib.pyplot as plt

    rows = -(-len(results) // 3)
    figure, axes = plt.subplots(rows, 3, figsize=(10, 2.3 * rows), layout="constrained", squeeze=False)
    for axis, (name, runs) in zip(axes.flat, results.items(), strict=False):
        for summary in runs:
            steps, returns = np.transpose(summary["curve"])
            axis.plot(steps / 1000, returns, linewidth=1)
        axis.set(title=name, xlabel="env steps (thousands)", ylabel="training return")
    for axis in axes.flat[len(results) :]:
        axis.set_visible(False)
    figure.savefig(path, dpi=80)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", metavar="TASK", help=f"of {', '.join(TASKS)}; default: all")
    parser.add_argument("--output", type=Path, default=Path("runs/learning"))
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time")
    parser.add_argument("--plot", type=Path, help="an image of the curves; needs matplotlib")
    flags = parser.parse_args()
    with ThreadPoolExecutor(flags.jobs) as pool:
        jobs = {
            name: [pool.submit(run, name, seed, flags.output) for seed in range(1, TASKS[name].seeds + 1)]
            for name in flags.tasks or TASKS
        }
    results = {name: [job.result() for job in each] for name, each in jobs.items()}

    print(
        f"{describe_machine()}\n\n| Task | Steps | Target | Return of each seed | Seconds |\n"
        + "|---" * 5
        + "|"
    )
    short = []
    for name, runs in results.items():
        task = TASKS[name]
        returns, seconds = [each[task.figure] for each in runs], [each["wall_seconds"] for each in runs]
        short += [name] * any((value >= task.target) == task.must_fail for value in returns)
        print(
            f"| `{name}` | {runs[0]['env_steps']:,} | {'<' if task.must_fail else '>='} {task.target} "
            f"| {', '.join(f'{value:.4g}' for value in returns)} | {min(seconds):.0f} to {max(seconds):.0f} |"
        )
    if flags.plot:
        plot(results, flags.plot)
    if short:
        print(f"\nShort of the target: {', '.join(short)}")
    return 1 if short else 0


if __name__ == "__main__":
    sys.exit(main())
