"""How many env steps SAC needs on Pendulum-v1 with 10 good episodes as prior data, and without.

The good episodes are the last 10 of a trained run. Its best 10 would be those that happen to start upright,
and show no swing-up. Each run is conf/sac_pendulum, async and free-running at one update per step.

A run has reached the goal at the end of the first episode at which the mean return of its last 3, or last 10,
training episodes is -250 or more. Episodes have 200 steps, so that is step 600, or 2,000, at the earliest.
Prints a Markdown table. Needs the extra `minari`.
"""

import argparse
import math
import os
import statistics
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import probes

from alf_async.core.steps import StepType
from alf_async.runs.experience import StoredExperience

GOAL = -250
WINDOWS = (3, 10)  # episodes
EPISODE_STEPS = 200
DATASET = "pendulum/good-v0"
SOURCE_SEED = 1000  # none of the measured runs', so that they do not start where the good episodes did
FREE_RUNNING = {
    "unroll_step_interval": 0,
    "unroll_length": 2,
    "num_updates_per_train_iter": 2,
    "unroll_queue_size": 16,  # or the env would run a whole episode ahead of the weights
    "learner_threads": 1,
}
# The middle one tells what the data gives from what skipping the warm-up gives.
VARIANTS = {
    "None, after 1,000 random steps": {"initial_collect_steps": 1000},
    "None, learning at once": {"initial_collect_steps": 0},
    "10 good episodes, learning at once": {"initial_collect_steps": 0, "prior_data": DATASET},
}


def train(root_dir: Path, **settings: object) -> np.ndarray:
    """The return of each episode."""
    probes.train("sac_pendulum", root_dir, FREE_RUNNING | settings)
    segments = StoredExperience(root_dir).segments()
    returns = np.concatenate(
        [rows["episode_return"][rows["step_type"] == StepType.LAST] for rows in segments]
    )
    print(f"{root_dir.name}: {returns.round().astype(int).tolist()}", file=sys.stderr)
    return returns


def steps_to_goal(returns: np.ndarray, window: int) -> float:
    ends = range(window, len(returns) + 1)
    return next((end * EPISODE_STEPS for end in ends if returns[end - window : end].mean() >= GOAL), math.inf)


def table_row(name: str, runs: list[np.ndarray], steps: int) -> str:
    def show(count: float) -> str:
        return f"{count:,.0f}" if count <= steps else f"over {steps:,}"

    cells = [name]
    for window in WINDOWS:
        counts = [steps_to_goal(returns, window) for returns in runs]
        cells.append(f"**{show(statistics.median(counts))}** ({'; '.join(map(show, counts))})")
    cells.append("; ".join(f"{returns[-10:].mean():.0f}" for returns in runs))
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--source", type=Path, help="a trained run on Pendulum-v1; by default one is trained")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--steps", type=int, default=6000, help="of each measured run")
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time; each needs about a core")
    options = parser.parse_args()
    if options.steps < EPISODE_STEPS or options.jobs < 1:
        parser.error(f"--steps must be {EPISODE_STEPS} or more, and --jobs 1 or more")

    with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor(options.jobs) as pool:
        folder = Path(name)
        os.environ["MINARI_DATASETS_PATH"] = str(folder / "datasets")
        source = options.source or folder / "source"
        if not options.source:
            train(source, random_seed=SOURCE_SEED, num_env_steps=7000)
        exported = probes.output_of("export", f"--root_dir={source}", f"--dataset_id={DATASET}", "--last=10")
        futures = {
            variant: [
                pool.submit(
                    train,
                    folder / f"variant{index}-seed{seed}",
                    random_seed=seed,
                    num_env_steps=options.steps,
                    **settings,
                )
                for seed in options.seeds
            ]
            for index, (variant, settings) in enumerate(VARIANTS.items())
        }
        try:
            rows = [
                table_row(name, [run.result() for run in runs], options.steps)
                for name, runs in futures.items()
            ]
        finally:
            pool.shutdown(cancel_futures=True)

    print(f"Prior data: {exported.partition(' to ')[0].removeprefix('Wrote ')}.")
    print(f"Env steps until the mean return is {GOAL} or more: the median, and seeds {options.seeds}.\n")
    means = " | ".join(f"Mean of {window} episodes" for window in WINDOWS)
    print(f"| Prior data | {means} | Final mean of 10 |")
    print("|---" * (len(WINDOWS) + 2) + "|", *rows, sep="\n")


if __name__ == "__main__":
    main()
