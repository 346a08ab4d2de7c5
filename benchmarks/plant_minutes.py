"""Trains XQC with its defaults on tasks at their true rates, and plots return against the plant's minutes.

XQC's runs are on the clock, one after another, and need an idle machine for about 85 minutes. SAC's are off
the clock, at a fixed number of updates for each step. Complete runs in the output folder are not repeated.
Exits 1 if a median falls short of its target.
"""

import argparse
import statistics
import sys
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from probes import HERE, describe_machine, train_once

from alf_async.algorithms import Task as Spaces
from alf_async.algorithms import XqcAlgorithm
from alf_async.core.steps import StepType
from alf_async.runs.episodes import RecordedRun

_EPISODES = 10
_WINDOW = 1000  # steps of early learning


class Task(NamedTuple):
    interval: float
    steps: int
    target: float | None = None  # the others had no part in choosing the defaults

    @property
    def sac_updates_per_step(self) -> int:
        return 3 if self.interval >= 0.02 else 1


TASKS = {
    "HalfCheetah-v5": Task(0.05, 12_000, 5000),
    "Hopper-v5": Task(0.008, 50_000, 1500),
    "Walker2d-v5": Task(0.008, 50_000, 1200),
    "Pendulum-v1": Task(0.05, 1600, -250),
    "Reacher-v5": Task(0.02, 3000),
    "InvertedPendulum-v5": Task(0.04, 1500),
}
LEARNERS = ("xqc", "sac")


def run(env_name: str, learner: str, seed: int, output: Path) -> dict[str, Any]:
    task, root_dir = TASKS[env_name], output / f"{env_name}-{learner}-{seed}"
    settings = {"create_environment.env_name": env_name, "num_env_steps": task.steps, "random_seed": seed}
    if learner == "xqc":
        conf, settings["unroll_step_interval"] = "xqc_pendulum", task.interval
    else:
        conf, settings["num_updates_per_train_iter"] = (
            str(HERE / "sac_off_the_clock.gin"),
            task.sac_updates_per_step,
        )
    settings |= {"evaluate": True, "num_eval_episodes": _EPISODES, "eval_interval": 10**9}
    settings["num_checkpoints"] = 20  # one for each minute, which front_page.py films
    summary = train_once(conf, root_dir, settings)
    rows = np.concatenate(list(RecordedRun(root_dir).chunks()))
    steps = np.cumsum(rows["step_type"] != StepType.FIRST)
    ended = rows["step_type"] == StepType.LAST
    curve = steps[ended] * task.interval / 60, rows["episode_return"][ended]
    space = gym.make(env_name).action_space
    xqc = XqcAlgorithm(Spaces(space, space, step_interval=task.interval))
    warm_up = xqc.trainer_defaults["initial_collect_steps"] if learner == "xqc" else 1000
    windows = rows[steps <= warm_up], rows[(steps > warm_up) & (steps <= warm_up + _WINDOW)]
    return {**summary, "curve": curve, "changes": [action_change(each, space) for each in windows]}


def action_change(rows: np.ndarray, space: Any) -> float:
    """The mean change of the action from tick to tick within an episode, in halves of its range."""
    is_step = rows["step_type"] != StepType.FIRST
    change = np.abs(np.diff(rows["prev_action"], axis=0) / ((space.high - space.low) / 2)).mean(1)
    return float(change[is_step[1:] & is_step[:-1]].mean())


def draw_curves(axis: Any, learners: dict[str, list[dict[str, Any]]]) -> None:
    for color, (learner, runs) in enumerate(learners.items()):
        for index, summary in enumerate(runs):
            minutes, returns = summary["curve"]
            bins = (minutes / minutes[-1] * 25).astype(int)
            means = [[each[bins == at].mean() for at in np.unique(bins)] for each in (minutes, returns)]
            axis.plot(*means, f"C{color}", linewidth=1.2, label=None if index else learner.upper())
    axis.set(xlabel="minutes on the plant", ylabel="training return")


def plot(results: dict[str, dict[str, list[dict[str, Any]]]], path: Path) -> None:
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(2, 3, figsize=(10, 5), layout="constrained")
    for axis, (env_name, learners) in zip(axes.flat, results.items(), strict=False):
        draw_curves(axis, learners)
        axis.set_title(env_name)
    for axis in axes.flat[len(results) :]:
        axis.set_visible(False)
    figure.legend(*axes.flat[0].get_legend_handles_labels(), loc="outside upper center", ncols=2)
    figure.savefig(path, dpi=80)


def tables(results: dict[str, dict[str, list[dict[str, Any]]]]) -> str:
    returns = [
        "| Task | Rate, Hz | Minutes | XQC, median | Each seed | Updates a step | Missed ticks | SAC |"
    ]
    changes = ["| Task | XQC, warm-up | SAC, warm-up | XQC, early learning | SAC, early learning |"]
    for lines in (returns, changes):
        lines.append("|---" * (lines[0].count("|") - 1) + "|")
    for env_name, learners in results.items():
        task, xqc, sac = TASKS[env_name], learners["xqc"], learners["sac"]
        sac_return = f"{median(sac, 'eval_return'):,.0f}" if sac else "not run"
        each = ["; ".join(f"{run[name]:,.0f}" for run in xqc) for name in ("eval_return", "missed_ticks")]
        returns.append(
            f"| {env_name} | {1 / task.interval:g} | {task.steps * task.interval / 60:.1f} "
            f"| {median(xqc, 'eval_return'):,.0f} | {each[0]} | {median(xqc, 'updates') / task.steps:.1f} "
            f"| {each[1]} | {sac_return} |"
        )
        cells = [
            f"{np.median([run['changes'][window] for run in runs]):.2f}" if runs else "not run"
            for window in range(2)
            for runs in (xqc, sac)
        ]
        changes.append(f"| {env_name} | {' | '.join(cells)} |")
    return "\n".join([*returns, "", *changes])


def median(runs: list[dict[str, Any]], name: str) -> float:
    return statistics.median(run[name] for run in runs)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", metavar="TASK", help=f"of {', '.join(TASKS)}; default: all")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3], help="of XQC; SAC gets seed 1")
    parser.add_argument("--only", choices=LEARNERS, help="make only this learner's missing runs")
    parser.add_argument("--output", type=Path, default=Path("runs/plant_minutes"))
    parser.add_argument("--plot", type=Path, help="an image of the curves; needs matplotlib")
    flags = parser.parse_args()

    def runs(env_name: str, learner: str) -> list[dict[str, Any]]:
        """With those that are complete already, whatever the flags ask for."""
        wanted = (flags.seeds if learner == "xqc" else [1]) if flags.only in (None, learner) else []
        records = flags.output.glob(f"{env_name}-{learner}-*/benchmark.json")
        complete = [int(record.parent.name.rpartition("-")[2]) for record in records]
        return [run(env_name, learner, seed, flags.output) for seed in sorted({*wanted, *complete})]

    results = {name: {learner: runs(name, learner) for learner in LEARNERS} for name in flags.tasks or TASKS}
    results = {name: learners for name, learners in results.items() if learners["xqc"]}
    print(f"{describe_machine()}\n\n{tables(results)}")
    if flags.plot:
        plot(results, flags.plot)
    targets = {name: target for name in results if (target := TASKS[name].target) is not None}
    if short := [name for name in targets if median(results[name]["xqc"], "eval_return") < targets[name]]:
        print(f"\nShort of the target: {', '.join(short)}")
    return 1 if short else 0


if __name__ == "__main__":
    sys.exit(main())
