"""Trains XQC with one set of defaults on tasks at their true rates, and reports every seed.

With --updates_per_step or --updates_per_second the runs are off the clock, two at a time, and are evaluated
as they go. Without, they are on the clock, one after another, and need an idle machine. Complete runs in the
output folder are not repeated, so the same command goes on after an interruption. Exits 1 if a run fails or
falls, or if a task is short of its targets.
"""

import argparse
import json
import statistics
import sys
import zlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import checkups
import numpy as np
from probes import HERE, describe_machine, source_checksum, train_once

from alf_async.algorithms import Task as Spaces
from alf_async.algorithms import XqcAlgorithm
from alf_async.core.steps import StepType
from alf_async.runs.episodes import RecordedRun

FIRST_REPORTED_SEED = 201  # Only the seeds below it may take part in tuning.
_WINDOW = 1000  # steps of early learning
_EXCHANGE_SECONDS = 0.1  # On the clock, the learner takes rows and sends weights this often.
_DM_CONTROL = "shimmy:dm_control/{}-v0"

Run = dict[str, Any]  # summary.json and more, or only the seed of a run that failed
Results = dict[str, dict[str, list[Run]]]  # by task and learner


class Task(NamedTuple):
    interval: float
    steps: int
    median: float | None = None  # This and the next are the targets.
    worst: float | None = None
    seeds: Sequence[int] = (201, 202, 203)  # A seed that has led to a change gives way to a new one.
    env_name: str = "{}"  # The task's name is filled in.
    has_goal: bool = False  # Its score is then the share of successes, and not the return.
    settings: dict[str, Any] = {}  # noqa: RUF012


class Line(str):
    """A value that goes into a conf as it is written."""

    __repr__ = str.__str__


TABLE = {
    "HalfCheetah-v5": Task(0.05, 12_000, 6000, 4000, seeds=range(207, 212)),
    "Hopper-v5": Task(0.008, 50_000, 3200, 2500, seeds=(202, 203, 204)),
    "Walker2d-v5": Task(0.008, 50_000, 3200, 2500, seeds=(201, 202, 204)),
    "Ant-v5": Task(0.05, 12_000, 1500, 1000),
    "Pendulum-v1": Task(0.05, 1600, -170, -250),
    "walker-walk": Task(0.025, 24_000, 930, 700, seeds=range(201, 206), env_name=_DM_CONTROL),
    "quadruped-walk": Task(0.02, 30_000, 920, 800, seeds=(204, 205, 206), env_name=_DM_CONTROL),
    "ball_in_cup-catch": Task(0.02, 15_000, 950, 800, seeds=(205, 207, 208), env_name=_DM_CONTROL),
}
_HOLD = {"create_environment.hold_action": "observation/observation[0:6]"}
_HOLD_PLAIN = {"create_environment.hold_action": "observation[0:6]"}
TASKS = TABLE | {
    "pendulum-swingup": Task(0.02, 30_000, 600, env_name=_DM_CONTROL),
    "FetchReach-v4": Task(0.04, 4500, 0.95, env_name="gymnasium_robotics:{}", has_goal=True),
    "SparseTouch-v0": Task(0.02, 30_000, 0.8, env_name="so101_tasks:{}", has_goal=True, settings=_HOLD),
    "LastingTouch-v0": Task(0.02, 30_000, env_name="so101_tasks:{}", settings=_HOLD_PLAIN),
    "Reacher-v5": Task(0.02, 3000),
    "InvertedPendulum-v5": Task(0.04, 1500),
}


class Variant(NamedTuple):
    """Says how XQC is run. Without a number of updates, it runs on the clock."""

    updates_per_step: float | None = None
    updates_per_second: float | None = None
    evaluations: int = 10
    conf_params: tuple[str, ...] = ()

    @property
    def is_off_the_clock(self) -> bool:
        return bool(self.updates_per_step or self.updates_per_second)

    def settings(self, task: Task) -> dict[str, Any]:
        settings: dict[str, Any] = {"unroll_step_interval": task.interval}
        if self.is_off_the_clock:
            ratio = self.updates_per_step or self.updates_per_second * task.interval
            steps = max(round(_EXCHANGE_SECONDS / task.interval), 1)
            updates = max(round(ratio * steps), 1)
            settings |= {"async_unroll": False, "unroll_length": steps, "num_updates_per_train_iter": updates}
            # An env with its own clock is not paced, and yet the defaults follow its rate.
            settings |= {"create_environment.has_own_clock": True, "learner_threads": 1, "evaluate": False}
            settings |= {"observers": Line("[@Checkups]"), "Checkups.count": self.evaluations}
        if self.updates_per_step:  # XQC's own ceiling holds only for a rate, as it does on the clock.
            settings["max_updates_per_env_step"] = 1e9
        pairs = (param.split("=", 1) for param in self.conf_params)
        return settings | {name.strip(): Line(value) for name, value in pairs}


ON_THE_CLOCK = Variant()


def run(name: str, learner: str, seed: int, output: Path, variant: Variant = ON_THE_CLOCK) -> Run:
    task = TASKS[name]
    settings = {"create_environment.env_name": task.env_name.format(name), **task.settings}
    settings |= {"num_env_steps": task.steps, "random_seed": seed, "evaluate": True, "eval_interval": 10**9}
    settings["num_checkpoints"] = 20  # one for each minute, which front_page.py films
    if task.has_goal:
        settings |= {"create_environment.info_keys": ["is_success"], "num_eval_episodes": 50}
    if learner == "sac":
        conf = str(HERE / "sac_off_the_clock.gin")
        settings["num_updates_per_train_iter"] = 3 if task.interval >= 0.02 else 1
    else:
        conf, settings = str(HERE / "plant_minutes.gin"), settings | variant.settings(task)
        learner += "" if variant == ON_THE_CLOCK else f"-{zlib.crc32(repr(variant).encode()):08x}"
    root_dir = output / f"{name}-{learner}-{seed}"
    try:
        summary = train_once(conf, root_dir, settings)
    except SystemExit as error:
        print(f"{root_dir} failed:\n{str(error)[-2000:]}", file=sys.stderr)
        return {"random_seed": seed}
    summary["score"] = summary["eval_info"]["is_success"] if task.has_goal else summary["eval_return"]
    if (path := root_dir / checkups.FILE).exists():
        summary["falls"] = checkups.falls(json.loads(path.read_text()))
    print(f"{root_dir}: {summary['score']:.4g}", file=sys.stderr)
    return summary | _of_the_rows(RecordedRun(root_dir), task.interval, learner == "sac")


def _of_the_rows(recorded: RecordedRun, interval: float, is_sac: bool) -> dict[str, Any]:
    rows, space = np.concatenate(list(recorded.chunks())), recorded.layout.action_space
    steps, ended = np.cumsum(rows["step_type"] != StepType.FIRST), rows["step_type"] == StepType.LAST
    xqc = XqcAlgorithm(Spaces(space, space, step_interval=interval))
    warm_up = 1000 if is_sac else xqc.trainer_defaults["initial_collect_steps"]
    windows = rows[steps <= warm_up], rows[(steps > warm_up) & (steps <= warm_up + _WINDOW)]
    return {
        "curve": (steps[ended] * interval / 60, rows["episode_return"][ended]),
        "changes": [action_change(each, space) for each in windows if len(each) > 2],
    }


def action_change(rows: np.ndarray, space: Any) -> float:
    """The mean change of the action from tick to tick within an episode, in halves of its range."""
    is_step = rows["step_type"] != StepType.FIRST
    change = np.abs(np.diff(rows["prev_action"], axis=0) / ((space.high - space.low) / 2)).mean(1)
    return float(change[is_step[1:] & is_step[:-1]].mean())


def draw_curves(axis: Any, learners: dict[str, list[Run]]) -> None:
    for color, (learner, runs) in enumerate(learners.items()):
        for index, summary in enumerate(run for run in runs if len(run.get("curve", [()])[0])):
            minutes, returns = summary["curve"]
            bins = (minutes / minutes[-1] * 25).astype(int)
            means = [[each[bins == at].mean() for at in np.unique(bins)] for each in (minutes, returns)]
            axis.plot(*means, f"C{color}", linewidth=1.2, label=None if index else learner.upper())
    axis.set(xlabel="minutes on the plant", ylabel="training return")


def plot(results: Results, path: Path) -> None:
    import matplotlib.pyplot as plt

    rows = -(-len(results) // 3)
    figure, axes = plt.subplots(rows, 3, figsize=(10, 2.5 * rows), layout="constrained")
    for axis, (env_name, learners) in zip(axes.flat, results.items(), strict=False):
        draw_curves(axis, learners)
        axis.set_title(env_name)
    for axis in axes.flat[len(results) :]:
        axis.set_visible(False)
    figure.legend(*axes.flat[0].get_legend_handles_labels(), loc="outside upper center", ncols=2)
    figure.savefig(path, dpi=80)


def shortcomings(task: Task, runs: list[Run]) -> Iterator[str]:
    scores = _scores(runs)
    if -np.inf in scores:
        yield "a failed run"
    if task.median is not None and statistics.median(scores) < task.median:
        yield "the median"
    if task.worst is not None and min(scores) < task.worst:
        yield "the worst seed"
    if any(run.get("falls") for run in runs):
        yield "a fall"


def tables(results: Results) -> str:
    tasks = [["Task", "Minutes", "Median", "Target", "Worst seed", "Target", "Short in", "SAC"]]
    seeds = [["Task", "Seed", "At the end", "Falls", "Updates a step", "Reversals a second", "Missed ticks"]]
    changes = [["Task", "XQC, warm-up", "SAC, warm-up", "XQC, early learning", "SAC, early learning"]]
    for name, learners in results.items():
        task, xqc, sac = TASKS[name], learners["xqc"], learners.get("sac", [])
        steps = max(run.get("env_steps", 0) for run in xqc) or task.steps
        figures = statistics.median(_scores(xqc)), task.median, min(_scores(xqc)), task.worst
        short, minutes = ", ".join(shortcomings(task, xqc)) or "-", f"{steps * task.interval / 60:.1f}"
        tasks.append([name, minutes, *map(_shown, figures), short, _shown(max(_scores(sac), default=None))])
        seeds += [[name, str(run["random_seed"]), *_cells(run)] for run in xqc]
        medians = [_median_change(runs, window) for window in range(2) for runs in (xqc, sac)]
        changes.append([name, *medians])
    return "\n\n".join(map(_markdown, (tasks, seeds, changes)))


def _cells(run: Run) -> list[str]:
    if "score" not in run:
        return ["failed", *"----"]
    falls = [
        f"{_shown(best)} to {_shown(fell)} at step {step:,}" for step, fell, best in run.get("falls", [])
    ]
    motors = run["motors"]["greedy"]["entries"].values()
    return [
        _shown(run["score"]),
        "; ".join(falls) or ("none" if "falls" in run else "not measured"),
        f"{run['updates'] / run['env_steps']:.1f}",
        f"{max(motor['reversals_per_second'] for motor in motors):.1f}",
        "-" if run["has_own_clock"] else _shown(run["missed_ticks"]),
    ]


def _scores(runs: list[Run]) -> list[float]:
    """A run that failed counts as the worst, so that it cannot flatter the others."""
    return [run.get("score", -np.inf) for run in runs]


def _median_change(runs: list[Run], window: int) -> str:
    changes = [change for run in runs for change in run.get("changes", [])[window : window + 1]]
    return f"{np.median(changes):.2f}" if changes else "-"


def _shown(value: float | None) -> str:
    if value is None or not np.isfinite(value):
        return "-"
    return f"{value:,.0f}" if abs(value) >= 10 else f"{value:.2g}"


def _markdown(table: list[list[str]]) -> str:
    heading, *lines = (f"| {' | '.join(cells)} |" for cells in table)
    return "\n".join([heading, "|---" * len(table[0]) + "|", *lines])


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "tasks", nargs="*", metavar="TASK", help=f"of {', '.join(TASKS)}; default: the first 8"
    )
    ratio = parser.add_mutually_exclusive_group()
    ratio.add_argument("--updates_per_step", type=float)
    ratio.add_argument("--updates_per_second", type=float, help="of the plant's time, up to XQC's ceiling")
    parser.add_argument("--tuning_seeds", type=int, nargs="+", help="in place of the reported seeds")
    parser.add_argument("--conf_param", action="append", default=[], help="as for train, on tuning seeds")
    parser.add_argument("--evaluations", type=int, default=10, help="of each run that is off the clock")
    parser.add_argument("--jobs", type=int, default=2, help="runs at a time, off the clock")
    parser.add_argument("--sac", action="store_true", help="adds one run of SAC, off the clock")
    parser.add_argument("--output", type=Path, default=Path("runs/plant_minutes"))
    parser.add_argument("--plot", type=Path, help="an image of the curves; needs matplotlib")
    flags = parser.parse_args()
    numbers = flags.updates_per_step, flags.updates_per_second, flags.evaluations, flags.jobs
    if unknown := [name for name in flags.tasks if name not in TASKS]:
        parser.error(f"There is no task {unknown[0]}. Choose from {', '.join(TASKS)}.")
    if any(number is not None and not number > 0 for number in numbers):
        parser.error("The numbers of updates, evaluations and jobs must be above 0.")
    if max(flags.tuning_seeds or [0]) >= FIRST_REPORTED_SEED:
        parser.error(f"The seeds from {FIRST_REPORTED_SEED} up are kept for reporting. Tune on lower ones.")
    if flags.conf_param and not flags.tuning_seeds:
        parser.error("The reported seeds are for the defaults alone. With --conf_param, give --tuning_seeds.")
    if not all("=" in param for param in flags.conf_param):
        parser.error("Write each --conf_param as Name.setting=value.")
    return flags


def main() -> int:
    flags = _parse()
    variant = Variant(
        flags.updates_per_step, flags.updates_per_second, flags.evaluations, (*flags.conf_param,)
    )
    pool, jobs = ThreadPoolExecutor(flags.jobs if variant.is_off_the_clock else 1), {}
    for name in dict.fromkeys(flags.tasks or TABLE):
        seeds = [*dict.fromkeys(flags.tuning_seeds or TASKS[name].seeds)]
        jobs[name] = {
            learner: [pool.submit(run, name, learner, seed, flags.output, variant) for seed in own]
            for learner, own in {"xqc": seeds, "sac": seeds[: flags.sac]}.items()
        }
    try:
        results = {
            name: {learner: [job.result() for job in own] for learner, own in learners.items()}
            for name, learners in jobs.items()
        }
    finally:
        pool.shutdown(cancel_futures=True)  # Ctrl-C has reached the runs under way, and no other may start.

    print(f"{describe_machine()}, on {'tuning' if flags.tuning_seeds else 'the reported'} seeds")
    print(f"{variant}\n\n{tables(results)}")
    runs = [run for learners in results.values() for run in learners["xqc"] if "score" in run]
    source = source_checksum()
    if stale := sum(run.get("source") != source for run in runs):
        print(f"\n{stale} of these runs were made by other code. To repeat them, choose another --output.")
    if flags.plot:
        plot(results, flags.plot)
    return int(any(any(shortcomings(TASKS[name], results[name]["xqc"])) for name in results))


if __name__ == "__main__":
    sys.exit(main())
