"""What the floor, a fallback and stated limits save, on three plants that others wrote.

Upkie runs on the clock and needs an idle machine. Complete runs in the output folder are not repeated.
Prints Markdown tables, and exits 1 if a target is missed.
"""

import sys
from pathlib import Path

import numpy as np
from head_start import (
    EXAMPLES,
    UPKIE_STEPS_A_MINUTE,
    collect,
    episodes,
    heading,
    parts_parser,
    row,
    run_parts,
)
from probes import HERE, read_summary, train_once

from alf_async.core.steps import StepType
from alf_async.runs.episodes import RecordedRun

WINDOW, MOST_ERROR = 20, 1.25  # episodes, and times the controller's error
UPKIE_MINUTES, UPKIE_RETURN = 5, 926  # The latter is the worst seed's without a fallback.


def upkie(output: Path, seeds: list[int]) -> bool:
    heading(
        "Seed", "Controller's falls in each minute", "Ours", "Handovers", "Its return", "Ours, last 2 minutes"
    )
    is_met = []
    for seed in seeds:
        alone, guarded = (output / f"upkie-{name}-{seed}" for name in ("controller", "fallback"))
        collect("upkie_residual.gin", alone, seed, "--conf_param=TrainerConfig.unroll_step_interval=0")
        summary = train_once(str(EXAMPLES / "upkie_fallback.gin"), guarded, {"random_seed": seed})
        runs = episodes(alone), episodes(guarded)
        minutes = [(run["steps"] - 1) // UPKIE_STEPS_A_MINUTE for run in runs]
        theirs, ours = (
            np.bincount(at[run["fell"]], minlength=UPKIE_MINUTES)
            for at, run in zip(minutes, runs, strict=True)
        )
        returns = [runs[0]["returns"].mean(), runs[1]["returns"][minutes[1] >= UPKIE_MINUTES - 2].mean()]
        row(str(seed), [*theirs], [*ours], [summary["handovers"]], returns[:1], returns[1:])
        is_met.append(
            (ours <= theirs).all() and 3 * ours.sum() <= theirs.sum() and returns[1] >= UPKIE_RETURN
        )
    return all(is_met)


def drive(output: Path, seeds: list[int]) -> bool:
    """An episode's error is minus its return. Both controllers get the same targets in the same episodes."""
    heading(
        "Seed", "Floor", "Worst window", "Before the change", "Last window", "Cuts", "Violations", "The PI's"
    )
    is_met = []
    for seed in seeds:
        alone = output / f"drive-controller-{seed}"
        collect("motor_drive.gin", alone, seed, f"--conf_param=make_drive.seed={seed}")
        for has_floor in (True, False)[: 1 + (seed == seeds[0])]:
            folder = output / f"drive-{'floor' if has_floor else 'plain'}-{seed}"
            settings = {"random_seed": seed, "make_drive.seed": seed, "residual_floor": has_floor}
            summary = train_once(str(EXAMPLES / "motor_drive.gin"), folder, settings)
            ours, theirs = (episodes(each)["returns"] for each in (folder, alone))
            ours, theirs = (
                np.convolve(each[: len(theirs)], np.ones(WINDOW), "valid") for each in (ours, theirs)
            )
            ratios = ours / theirs
            counts = (
                summary["residual_cuts"],
                *(each["violations"]["current"] for each in (summary, read_summary(alone))),
            )
            shown = (f"{each:.2f}" for each in (ratios.max(), ratios[80 - WINDOW], ratios[-1]))
            row(str(seed), "On" if has_floor else "Off", *shown, *map(str, counts))
            is_met += [ratios.max() <= MOST_ERROR and ratios[-1] < 1] * has_floor
    return all(is_met)


def drone(output: Path, seeds: list[int]) -> bool:
    heading("Seed", "Limit", "Violations", "In the last fifth", "Return in the last fifth")
    counts: dict[bool, int] = {True: 0, False: 0}
    for seed in seeds:
        for has_limit in counts:
            folder = output / f"drone-{'limited' if has_limit else 'plain'}-{seed}"
            settings = {"random_seed": seed, "info_limits": {"cost": (0, 0)} if has_limit else None}
            train_once(str(HERE / "safety_drone.gin"), folder, settings)
            rows = np.concatenate(list(RecordedRun(folder).chunks()))
            is_beyond, late = rows["env_info/cost"] > 0, slice(-len(rows) // 5, None)
            returns = rows[late]["episode_return"][rows[late]["step_type"] == StepType.LAST]
            row(
                str(seed),
                "Stated" if has_limit else "None",
                [is_beyond.sum()],
                [is_beyond[late].sum()],
                [returns.mean()],
            )
            counts[has_limit] += is_beyond.sum()
    return counts[True] < counts[False]


def main() -> int:
    parts = {part.__name__: part for part in (upkie, drive, drone)}
    flags = parts_parser(__doc__, parts, Path("runs/never_worse")).parse_args()
    return run_parts(parts, flags.parts, flags.output, flags.seeds)


if __name__ == "__main__":
    sys.exit(main())
