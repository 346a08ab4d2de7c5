"""How long the report of a long run takes, and how much memory. Exits 1 above 15 s or 500 MB.

The run is made up, but the trainer's own writers store it: rows of one env at 100 Hz, with late ticks
and drops, and a TensorBoard summary for each second. It is reported from the disk, and then from the cache.
"""

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
from gymnasium.spaces import Box
from probes import describe_machine

from alf_async.config.conf import Conf
from alf_async.config.texts import ConfTexts
from alf_async.core.layout import Layout, Rows
from alf_async.core.steps import StepType
from alf_async.runs.events import EventFile
from alf_async.runs.experience import ExperienceWriter, StoredExperience
from alf_async.runs.folder import RunFolder
from alf_async.tools.report import history

RATE, EPISODE = 100, 1000  # Hz, steps
OTHER_TAGS = {f"train/another_figure_{index}": 1.0 for index in range(24)}  # as many as SAC's run has


def episode_rows(layout: Layout, number: int, mean_return: float, random: np.random.Generator) -> Rows:
    rows = layout.empty(EPISODE + 1)
    rows["episode_length"] = np.arange(len(rows))
    rows["sequence"] = number * len(rows) + rows["episode_length"]
    rows["time"] = rows["sequence"] / RATE
    rows["step_type"] = [StepType.FIRST, *[StepType.MID] * (EPISODE - 1), StepType.LAST]
    rows["episode_return"] = mean_return + random.normal(0, 300)
    rows["lateness"][1:] = random.lognormal(-12, 1.6, EPISODE)
    rows["missed_ticks"] = rows["lateness"] * RATE + 0.5
    rows["step_time"][2:] = 1 / RATE + np.diff(rows["lateness"][1:]).clip(min=-0.5 / RATE)
    for name, seconds in {"env_step_time": 2e-3, "policy_time": 3e-4, "observation_age": 8e-3}.items():
        rows[name] = seconds * random.lognormal(0, 0.1, len(rows))
    return rows


def make_run(root_dir: Path, steps: int, observation_size: int) -> None:
    random, layout = np.random.default_rng(0), Layout(Box(-1, 1, (observation_size,)), Box(-1, 1, (6,)))
    folder = RunFolder(root_dir)
    Conf("made_up.gin", (), ConfTexts({"made_up.gin": f"TrainerConfig.num_env_steps = {steps}\n"})).save(
        root_dir
    )
    experience = ExperienceWriter(StoredExperience(root_dir), layout, budget=10**15)
    step = missed = dropped = 0
    with mock.patch("time.time", lambda: step / RATE), contextlib.closing(EventFile(root_dir, 0)) as events:
        for number in range(steps // EPISODE):
            mean_return = 5000 * np.tanh(3 * step / steps)
            rows = episode_rows(layout, number, mean_return, random)
            lost = 50 * (random.random() < 0.001)
            # A gap of n rows loses n + 1 steps.
            kept = rows.take(np.r_[:500, 499 + lost : len(rows)]) if lost else rows
            experience.add(kept, step - dropped)
            experience.flush()
            missed, dropped = missed + int(rows["missed_ticks"].sum()), dropped + lost
            for lateness in 1e6 * rows["lateness"][1:].reshape(-1, RATE):
                step += RATE
                scalars = {
                    history.RETURN: mean_return,
                    history.MISSED: missed,
                    history.DROPPED: dropped,
                    history.RATE_ASKED: RATE,
                    history.LATENESS_P99: np.sort(lateness)[-2],
                    history.POLICY_LAG: random.uniform(0.8, 1.2),
                    history.QUEUE_FILL: 1.0 if lost else random.uniform(0, 0.01),
                }
                events.write(step, scalars | OTHER_TAGS, {"timing/lateness_us": lateness})
    experience.close()
    totals = {"env_steps": step, "missed_ticks": missed, "dropped_steps": dropped, "seconds": step / RATE}
    folder.write_summary({"status": "done", "rate_asked": RATE, "mean_return": mean_return, **totals})
    folder.close()


def forget_cached(files: list[Path]) -> None:
    for path in files:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def time_report(root_dir: Path, page: Path, source: str) -> bool:
    load, began = os.getloadavg()[0], time.monotonic()
    command = [sys.executable, "-m", "alf_async.report", root_dir, "--out", page]
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    seconds, megabytes = time.monotonic() - began, usage.ru_maxrss * 1024 / 1e6
    if status:
        sys.exit("The report failed.")
    print(
        f"From the {source}: {seconds:.1f} s, {usage.ru_utime + usage.ru_stime:.1f} s of CPU, "
        f"{megabytes:.0f} MB at most; a page of {page.stat().st_size / 1e3:,.0f} kB. Load before: {load:.1f}"
    )
    return seconds <= 15 and megabytes <= 500


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10_000_000)
    parser.add_argument("--observation_size", type=int, default=17, help="In float32s.")
    parser.add_argument("--out", type=Path, help="Keep the page here.")
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        root_dir, page = Path(folder, "run"), flags.out or Path(folder, "report.html")
        make_run(root_dir, flags.steps, flags.observation_size)
        files = [path for path in root_dir.rglob("*") if path.is_file()]
        gigabytes = sum(path.stat().st_size for path in files) / 1e9
        print(
            f"{describe_machine()}\n{flags.steps:,} steps in {len(files)} files of {gigabytes:.1f} GB in all"
        )
        forget_cached(files)
        results = [time_report(root_dir, page, source) for source in ("disk", "cache")]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
