"""What a plant that does not wait, or obeys late, does to learning. Prints Markdown tables.

Each run is kept in a folder of its own under --output. One that is complete is not run again, so repeating a
command only redoes the table and the figure.
"""

import argparse
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from probes import train_once

from alf_async.core.imports import require_extra
from alf_async.core.steps import StepType
from alf_async.runs.experience import StoredExperience

# The sizes of the SAC paper, which are SacAlgorithm's defaults too. In sync mode it takes one update a step.
STANDARD_LEARNER = {
    "SacAlgorithm.actor_hidden_sizes": (256, 256),
    "SacAlgorithm.critic_hidden_sizes": (256, 256),
    "SacAlgorithm.learning_rate": 1e-3,
    "mini_batch_size": 256,
}
# One update a step, as fast as the machine goes, so that the result does not depend on its speed.
FREE_RUNNING = {"async_unroll": False, "unroll_step_interval": 0, "learner_threads": 1}
COLORS = {"sync": "#d55e00", "async": "#0072b2"}


@dataclass
class Run:
    name: str
    seed: int
    summary: dict[str, Any]
    episode_ends: np.ndarray  # seconds since the first reset
    returns: np.ndarray
    gaps: np.ndarray  # seconds between the steps of an episode


def train(conf: str, name: str, seed: int, settings: dict[str, Any], args: argparse.Namespace) -> Run:
    folder = args.output / f"{conf}-{name.replace(' ', '_')}-{seed}"
    summary = train_once(conf, folder, {**settings, "random_seed": seed})
    rows = np.concatenate(list(StoredExperience(folder).segments()))
    last = rows[rows["step_type"] == StepType.LAST]
    if not len(last):
        sys.exit(f"The run in {folder} finished no episode. Give it more steps.")
    ends, gaps = last["time"] - rows["time"][0], rows["step_time"][rows["step_time"] > 0]
    return Run(name, seed, summary, ends, last["episode_return"], gaps)


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    for cells in [header, ["---"] * len(header), *rows]:
        print("|", " | ".join(map(str, cells)), "|")


def trailing_mean(values: np.ndarray, count: int) -> np.ndarray:
    return np.array([values[max(end - count, 0) : end].mean() for end in range(1, len(values) + 1)])


def sync_async(args: argparse.Namespace) -> None:
    require_extra("bench", "matplotlib")
    learner = STANDARD_LEARNER if args.learner == "standard" else {}
    runs = [
        train("sac_pendulum_wall_clock", name, seed, {**learner, "async_unroll": flag}, args)
        for seed in args.seeds
        for name, flag in [("sync", False), ("async", True)]
    ]
    header = ["Mode", "Seed", "Final return", "To -300 (s)", "Run (s)", "Updates", "Missed ticks"]
    header += ["Median gap (ms)", "p99 gap (ms)", "Longest gap (ms)"]
    print_table(header, [timing_cells(run) for run in sorted(runs, key=lambda run: run.name)])
    print("\nFinal return: the last 10 episodes. To -300: when the mean of 5 episodes first reached it.")
    save_figure(runs, args.figure)


def timing_cells(run: Run) -> list[object]:
    reached = run.episode_ends[4:][trailing_mean(run.returns, 5)[4:] >= -300]
    return [
        run.name,
        run.seed,
        f"{run.summary['mean_return']:.0f}",
        f"{reached[0]:.0f}" if len(reached) else "never",
        f"{run.summary['seconds']:.0f}",
        f"{run.summary['updates']:,}",
        f"{run.summary['missed_ticks']:,}",
        *(f"{gap * 1e3:.2f}" for gap in np.percentile(run.gaps, [50, 99, 100])),
    ]


def save_figure(runs: Sequence[Run], path: Path) -> None:
    from matplotlib.figure import Figure
    from PIL import Image

    figure = Figure(figsize=(9, 3.2), layout="constrained")
    plot(runs, *figure.subplots(1, 2))
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)
    if path.suffix == ".png":  # a palette makes the file much smaller
        Image.open(path).convert("RGB").quantize(256).save(path, optimize=True)


def plot(runs: Sequence[Run], returns: Any, gaps: Any) -> None:
    asked = 1e3 / runs[0].summary["rate_asked"]
    longest = max(2 * asked, 1e3 * max(run.gaps.max() for run in runs))
    # Bins of equal ratio, with the period that was asked for in the middle of one.
    edges = asked * 1.04 ** (np.arange(-20, np.log(longest / asked) / np.log(1.04) + 2) - 0.5)
    for name, color in COLORS.items():
        chosen = [run for run in runs if run.name == name]
        for run in chosen:
            label = name if run is chosen[0] else None
            returns.plot(run.episode_ends, trailing_mean(run.returns, 3), color=color, alpha=0.8, label=label)
        pooled = 1e3 * np.concatenate([run.gaps for run in chosen])
        shares = np.histogram(pooled.clip(edges[0]), edges)[0] * 100 / len(pooled)
        gaps.stairs(shares, edges, color=color, fill=True, alpha=0.6, label=name)
    returns.set(title="Learning, one line per seed", xlabel="Wall time (s)")
    returns.set(ylabel="Return (mean of 3 episodes)")
    gaps.set(title=f"Gaps between steps, {asked:g} ms asked for", xlabel="Gap (ms)")
    gaps.set(ylabel="Share of steps (%)", xscale="log", yscale="log")
    ticks = [step * 10.0**power for power in range(-2, 5) for step in (1, 2, 5)]
    ticks = [tick for tick in ticks if edges[0] <= tick <= edges[-1]]
    gaps.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    gaps.yaxis.set_major_formatter("{x:g}")
    gaps.minorticks_off()
    for axes in (returns, gaps):
        axes.legend(frameon=False)
        axes.spines[["top", "right"]].set_visible(False)


def delay(args: argparse.Namespace) -> None:
    variants = {"with history": {}, "without history": {"data_transformer_ctor": None}}
    with ThreadPoolExecutor(args.jobs) as pool:
        futures = [
            pool.submit(train, "sac_pendulum_delayed", name, seed, FREE_RUNNING | settings, args)
            for name, settings in variants.items()
            for seed in args.seeds
        ]
        runs = [future.result() for future in futures]
    rows = []
    for name in variants:
        finals = [run.summary["mean_return"] for run in runs if run.name == name]
        rows.append([name, *(f"{value:.0f}" for value in [*finals, np.mean(finals)])])
    print_table(["Delayed plant", *(f"Seed {seed}" for seed in args.seeds), "Mean"], rows)
    print(f"\nThe mean return of the last 10 episodes of {runs[0].summary['env_steps']:,} steps.")


def main() -> None:
    shared = argparse.ArgumentParser(add_help=False)
    shared.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    shared.add_argument("--output", type=Path, default=Path("runs/real_plant"), help="where runs are kept")
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)

    command = commands.add_parser("sync-async", parents=[shared], help="both modes on the wall-clock plant")
    command.add_argument("--figure", type=Path, default=Path("docs/results/images/sync_vs_async.png"))
    command.add_argument(
        "--learner",
        choices=["standard", "conf"],
        default="standard",
        help="256x256 networks and batches of 256, or the conf's own 64x64 and 128",
    )
    command.set_defaults(run=sync_async)

    command = commands.add_parser("delay", parents=[shared], help="a 3-step delay, with and without history")
    command.add_argument("--jobs", type=int, default=1, help="runs at a time")
    command.set_defaults(run=delay)
    args = parser.parse_args()
    args.run(args)


if __name__ == "__main__":
    main()
