"""How steady the clock is while SAC trains flat out, beside an empty loop. Needs an idle machine.

Exits 1 unless, in the medians of the runs, the p99 error of the period is at most 50 us (or twice the empty
loop's) and the share of periods over 1.5 intervals is at most twice the empty loop's plus 0.1%.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from probes import HERE, describe_machine, step_times, train


def empty_loop(interval: float, steps: int) -> np.ndarray:
    """The floor: a loop that does nothing but spin on the clock, with the machine to itself."""
    times, deadline = np.ones(steps), time.monotonic()
    for index in range(steps):
        while (now := time.monotonic()) < deadline:
            pass
        times[index] = now
        deadline += interval * (1 + int((now - deadline) / interval + 0.5))
    return times


def empty_loop_beside_load(interval: float, steps: int) -> np.ndarray:
    """The same while other processes take the other cores, as a learner does. It is shown, not judged by."""
    command = [sys.executable, "-c", "while True: pass"]
    loads = [subprocess.Popen(command) for _ in range((os.cpu_count() or 1) - 1)]
    try:
        return empty_loop(interval, steps)
    finally:
        for load in loads:
            load.kill()
            load.wait()


def while_training(interval: float, steps: int, device: str) -> tuple[np.ndarray, float]:
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "times.npy")
        settings = {"unroll_step_interval": interval, "num_env_steps": steps, "device": device}
        settings["create_environment.env_kwargs"] = {"log": str(log), "steps": steps}
        summary = train(str(HERE / "timed_sac.gin"), Path(folder, "run"), settings)
        return step_times(log), summary["updates"] / summary["seconds"]


def measure(times: np.ndarray, interval: float) -> list[float]:
    """The rate in Hz, the median and p99 error in us, and the percentage of late periods."""
    periods = np.diff(times)
    errors = np.percentile(abs(periods - interval), [50, 99]) * 1e6
    return [1 / periods.mean(), *errors, 100 * np.mean(periods > 1.5 * interval)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rate", type=float, default=1000, help="in Hz")
    parser.add_argument("--seconds", type=float, default=10, help="of each run")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--device", default="auto", help="the learner's")
    flags = parser.parse_args()
    interval, steps = 1 / flags.rate, int(flags.rate * flags.seconds)

    floors, loaded_floors, runs = [], [], []
    for _ in range(flags.repeats):
        floors.append([*measure(empty_loop(interval, steps), interval), 0])
        loaded_floors.append([*measure(empty_loop_beside_load(interval, steps), interval), 0])
        times, updates_per_second = while_training(interval, steps, flags.device)
        runs.append([*measure(times, interval), updates_per_second])

    print(f"{flags.rate:g} Hz; median (least to most) of {flags.repeats} runs; {describe_machine()}\n")
    print(
        "| | Rate, Hz | Median error, us | p99 error, us | Late periods, % | Updates/s |\n" + "|---" * 6 + "|"
    )
    tables = {
        "Empty loop, alone": floors,
        "Empty loop, other cores busy": loaded_floors,
        "While SAC trains": runs,
    }
    for name, table in tables.items():
        cells = [
            f"{np.median(column):.{digits}f} ({min(column):.{digits}f} to {max(column):.{digits}f})"
            for column, digits in zip(np.transpose(table), [1, 1, 1, 3, 0], strict=True)
        ]
        print(f"| {name} | {' | '.join(cells)} |")
    floor, ours = np.median(floors, axis=0), np.median(runs, axis=0)
    holds = ours[2] <= max(50, 2 * floor[2]) and ours[3] <= 2 * floor[3] + 0.1
    print("\nThe target holds." if holds else "\nThe target is missed.")
    return 0 if holds else 1


if __name__ == "__main__":
    sys.exit(main())
