"""Unrollers on Ray: learning, cuts of the link, and cost. Prints Markdown. Needs root and an idle machine.

All of it runs in network namespaces with no way out. Exits 1 if a promise is not kept.
"""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from probes import HERE, describe_machine, read_summary, start_training, step_times, train

from alf_async.core.steps import StepType
from alf_async.runs.experience import StoredExperience

sys.path.append(str(HERE.parent / "tests"))
from ray_lab import Lab, only_loopback

INTERVAL, STEPS, CUT_SECONDS, LINK_TIMEOUT = 0.01, 3000, 3, 10.0
ON_THE_ROBOT = {"unroll_nodes": "robot_a", "unroll_ray_address": Lab.address}
TIMED_SAC = str(HERE / "timed_sac.gin")
WINDOW_SECONDS = 8


def learning(folder: Path) -> bool:
    with only_loopback():
        summary = train("sac_pendulum_ray", folder / "learning", {"random_seed": 1})
    print(
        f"With only loopback, sac_pendulum_ray ends at a return of {summary['mean_return']:.0f} after "
        f"{summary['wall_seconds']:.0f} s, at {summary['rate']:.2f} Hz with "
        f"{summary['missed_ticks']} missed ticks."
    )
    return summary["mean_return"] >= -250


@contextlib.contextmanager
def training(conf: str, root_dir: Path, settings: dict[str, Any]) -> Iterator[subprocess.Popen]:
    with start_training(conf, root_dir, settings) as process:
        try:
            yield process
        finally:
            process.send_signal(signal.SIGINT)


def wait_for(condition: Callable[[], Any], process: subprocess.Popen) -> None:
    while not condition():
        if process.poll() is not None:
            sys.exit(f"This ended early: {' '.join(process.args)}")
        time.sleep(0.1)


def timed_run(
    root_dir: Path, settings: dict[str, Any], midway: Callable[[subprocess.Popen], None]
) -> tuple[int, Path]:
    """Trains at 100 Hz, and calls `midway` once the learner works. Gives the exit code and the env's log."""
    log = root_dir.with_suffix(".npy")
    settings = {
        "unroll_step_interval": INTERVAL,
        "num_env_steps": STEPS,
        "initial_collect_steps": 100,
        **settings,
    }
    settings["create_environment.env_kwargs"] = {"log": str(log), "steps": STEPS}
    with training(TIMED_SAC, root_dir, settings) as process:
        wait_for(lambda: len(step_times(log)) > STEPS / 4, process)
        midway(process)
        return process.wait(), log


def clock_figures(times: np.ndarray) -> tuple[float, float, float]:
    """The p99 error of the period in us, the percentage of late periods, and the longest one in ms."""
    periods = np.diff(times)
    return (
        np.percentile(abs(periods - INTERVAL), 99) * 1e6,
        100 * np.mean(periods > 1.5 * INTERVAL),
        periods.max() * 1e3,
    )


def short_cut(folder: Path, lab: Lab, repeats: int) -> bool:
    def cut(_: subprocess.Popen) -> None:
        with lab.cut():
            time.sleep(CUT_SECONDS)

    print(
        "\n| At 100 Hz | p99 error, us | Late periods, % | Longest period, ms | Steps lost or repeated |\n"
        + "|---" * 5
        + "|"
    )
    figures: dict[str, list[tuple[float, ...]]] = {"Local": [], f"On a node, with a {CUT_SECONDS} s cut": []}
    for repeat in range(repeats):
        for index, (settings, midway) in enumerate([({}, lambda _: None), (ON_THE_ROBOT, cut)]):
            root_dir = folder / f"cut-{index}-{repeat}"
            _, log = timed_run(root_dir, settings, midway)
            rows = np.concatenate(list(StoredExperience(root_dir).segments()))
            wrong = np.count_nonzero(np.diff(rows["sequence"]) != 1)
            wrong += abs(np.count_nonzero(rows["step_type"] != StepType.FIRST) - STEPS)
            list(figures.values())[index].append((*clock_figures(step_times(log)), wrong))
    for name, runs in figures.items():
        cells = [f"{np.median(each):.3g} ({min(each):.3g} to {max(each):.3g})" for each in np.transpose(runs)]
        print(f"| {name} | {' | '.join(cells)} |")
    local, remote = (np.array(runs) for runs in figures.values())
    (error, late, *_), (local_error, local_late, *_) = np.median(remote, 0), np.median(local, 0)
    return not remote[:, 3].any() and error <= max(50, 2 * local_error) and late <= 2 * local_late + 0.1


def long_cut(folder: Path, lab: Lab) -> bool:
    def cut(process: subprocess.Popen) -> None:
        with lab.cut():
            cut_at.append(time.monotonic())
            process.wait()

    cut_at: list[float] = []
    code, log = timed_run(folder / "long", {**ON_THE_ROBOT, "unroll_link_timeout": LINK_TIMEOUT}, cut)
    driven, stopped = step_times(log)[-1] - cut_at[0], Path(f"{log}.stopped").exists()
    print(
        f"\nA cut for good, with a limit of {LINK_TIMEOUT:g} s: the last step came after {driven:.2f} s. ",
        end="",
    )
    print(f"safe_stop() was {'' if stopped else 'not '}called, and the exit code is {code}.")
    return driven <= LINK_TIMEOUT and stopped and code == 1


def cost(folder: Path, lab: Lab, count: int, interval: float) -> None:
    root_dir = folder / f"cost-{count}-{interval}"
    settings = {**ON_THE_ROBOT, "num_unrollers": count, "unroll_step_interval": interval, "num_env_steps": 0}
    settings |= {"initial_collect_steps": 100, "unroll_queue_size": 3000}
    settings["compile_updates"] = False

    def sample() -> np.ndarray:
        """Just after summary.json was rewritten, so that its counters are of this moment."""
        seconds = read_summary(root_dir)["seconds"]
        wait_for(lambda: read_summary(root_dir)["seconds"] > seconds, process)
        summary = read_summary(root_dir)
        gateway = sum(sum(child.cpu_times()[:2]) for child in psutil.Process(process.pid).children())
        return np.array(
            [*(summary[name] for name in ("seconds", "env_steps", "updates")), *lab.traffic(), gateway]
        )

    with training("sac_pendulum", root_dir, settings) as process:
        wait_for(lambda: (root_dir / "summary.json").exists() and read_summary(root_dir)["updates"], process)
        before = sample()
        time.sleep(WINDOW_SECONDS)
        seconds, steps, updates, received, sent, gateway = sample() - before
        lag = read_summary(root_dir)["policy_lag"]
    cells = [
        count,
        f"{1 / interval:g} Hz" if interval else "Free",
        f"{steps / seconds:,.0f}",
        f"{received / steps:,.0f}",
    ]
    cells += [
        f"{sent / seconds / 1e3:,.0f}",
        f"{updates / seconds:.0f}",
        f"{lag:.1f}",
        f"{100 * gateway / seconds:.0f}",
    ]
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def main() -> int:
    parts = ["learning", "cuts", "cost"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(parts)}; default: all")
    parser.add_argument("--repeats", type=int, default=3, help="of the short cut")
    flags = parser.parse_args()
    if unknown := set(flags.parts) - set(parts):
        parser.error(f"There is no part {unknown.pop()!r}.")
    parts, kept = flags.parts or parts, []
    print(describe_machine(), end="\n\n")
    with tempfile.TemporaryDirectory() as path:
        folder = Path(path)
        if "learning" in parts:
            kept.append(learning(folder))
        if "cost" in parts:
            with Lab(here={}, there={"robot_a": 4}, path=[HERE]) as lab:
                os.environ |= lab.environment
                header = (
                    "Unrollers|Pace|Steps/s|Bytes in a step|kB/s out|Updates/s|Policy lag|Gateway's CPU, %"
                )
                print(f"\n| {header.replace('|', ' | ')} |\n" + "|---" * 8 + "|")
                for interval in (INTERVAL, 0):
                    for count in (1, 2, 4):
                        cost(folder, lab, count, interval)
        if "cuts" in parts:
            with Lab(here={}, there={"robot_a": 1}, path=[HERE]) as lab:
                os.environ |= lab.environment
                kept += [short_cut(folder, lab, flags.repeats), long_cut(folder, lab)]
    return 0 if all(kept) else 1


if __name__ == "__main__":
    sys.exit(main())
