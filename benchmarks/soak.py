"""Two long tests of the train command. Each exits 1 with the reason if it finds a fault.

kills:      kills the trainer, the unroller or both at random moments, and resumes each time.
            It also times the emergency_stop.
endurance:  runs at 1 kHz, and watches memory and file descriptors once replay is full.
"""

import argparse
import collections
import contextlib
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import torch
from probes import HERE, read_summary, start_training, step_times

CONF = str(HERE / "timed_sac.gin")
HANG_SECONDS = 60
SPIN = {"unroll_spin_time": 0.0001}  # timing is not judged here, so leave the cores to other work


def require(condition: object, problem: str) -> None:
    if not condition:
        sys.exit(f"FAILED: {problem}")


def unroller_of(trainer: psutil.Process) -> psutil.Process | None:
    """It is spawned before its guard."""
    with contextlib.suppress(psutil.Error):
        spawned = [child for child in trainer.children() if "spawn_main" in " ".join(child.cmdline())]
        return min(spawned, key=lambda child: (child.create_time(), child.pid), default=None)
    return None


def is_running(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def wait_until(condition, what: str) -> None:
    deadline = time.monotonic() + HANG_SECONDS
    while not condition():
        require(time.monotonic() < deadline, f"waited {HANG_SECONDS} s for {what}")
        time.sleep(0.02)


def stored_steps(root_dir: Path) -> int:
    """Opens every file as a user would, without alf_async."""
    for path in root_dir.glob("checkpoints/*.pt"):
        torch.load(path, weights_only=True)
    if (root_dir / "summary.json").exists():
        read_summary(root_dir)
    return sum(int((np.load(path)["step_type"] != 0).sum()) for path in root_dir.glob("experience/*.npy"))


def kills(folder: Path, count: int, seed: int) -> None:
    chance, root_dir, interval = random.Random(seed), folder / "run", 0.002
    shared_memory = set(os.listdir("/dev/shm"))
    victims: collections.Counter[str] = collections.Counter()
    stored, worst_loss, worst_overrun = 0, 0.0, 0.0
    stop_delays = []

    def launch(index: int, **settings) -> tuple[subprocess.Popen, Path]:
        log = folder / f"times{index}.npy"
        settings |= {**SPIN, "unroll_step_interval": interval, "checkpoint_interval": 0.3}
        settings["create_environment.env_kwargs"] = {"log": str(log), "steps": 100_000, "episode": 100}
        os.environ["SOAK_LOG"] = str(log)
        return start_training(str(HERE / "guarded_sac.py"), root_dir, settings), log

    for index in range(count):
        process, log = launch(index)
        trainer = psutil.Process(process.pid)
        wait_until(lambda: unroller_of(trainer) or process.poll(), "the unroller")  # noqa: B023
        in_start_up = chance.random() < 0.25
        if not in_start_up:
            wait_until(lambda: len(step_times(log)) or process.poll(), "the first step")  # noqa: B023
        time.sleep(chance.uniform(0, 2))
        require(
            process.poll() is None, f"launch {index} ended by itself:\n{Path(f'{root_dir}.out').read_text()}"
        )

        victim, family = chance.choice(["trainer", "unroller", "both"]), [trainer, *trainer.children()]
        unroller = unroller_of(trainer)
        killed = time.monotonic()
        for target in {"trainer": [trainer], "unroller": [unroller], "both": [unroller, trainer]}[victim]:
            target.kill()
        wait_until(lambda: not any(map(is_running, family)), f"the end after killing the {victim}")  # noqa: B023
        require(
            process.wait() == (1 if victim == "unroller" else -signal.SIGKILL), f"exit code of launch {index}"
        )

        times = step_times(log)
        victims[victim if len(times) else f"{victim}, in start-up"] += 1
        before, stored = stored, stored_steps(root_dir)
        lost = len(times) - (stored - before)
        require(lost >= 0, f"launch {index} stored more steps than it took")
        require(victim != "unroller" or lost <= 1, f"a live trainer lost {lost} steps")
        if lost:
            worst_loss = max(worst_loss, times[-1] - times[-lost])
        if victim == "trainer" and len(times):
            require(Path(f"{log}.stopped").exists(), "safe_stop was not called")
            worst_overrun = max(worst_overrun, times[-1] - killed)
        emergency = Path(f"{log}.emergency")
        if len(times):
            require(emergency.exists() == (victim != "trainer"), f"emergency_stop after killing the {victim}")
            stop_delays += [float(emergency.read_text()) - killed] if emergency.exists() else []
        left = set(os.listdir("/dev/shm")) - shared_memory
        require(not left, f"shared memory was left behind: {left}")

    process, _ = launch(count, num_env_steps=stored + count + 100)
    require(process.wait(HANG_SECONDS) == 0, "the last resume failed")
    require(read_summary(root_dir)["replay_steps"] == stored_steps(root_dir), "replay lacks stored steps")
    print(f"{count} kills: {dict(sorted(victims.items()))}")
    print(f"No hang, leak or unreadable file. {stored:,} steps were stored, and all came back into replay.")
    print(f"Most experience lost: {worst_loss:.2f} s.")
    print(f"Last step after the trainer was killed: {worst_overrun * 1e3:.1f} ms.")
    median, worst = np.percentile(stop_delays or [0], [50, 100]) * 1e3
    print(f"Death to emergency_stop, {len(stop_delays)} times: median {median:.1f} ms, worst {worst:.1f} ms.")
    require(worst_loss <= 1 and worst_overrun <= 0.25 and worst <= 100, "a bound was exceeded")


def endurance(folder: Path, minutes: float) -> None:
    steps, replay, root_dir = int(minutes * 60_000), 20_000, folder / "run"
    settings = {**SPIN, "unroll_step_interval": 0.001, "num_env_steps": steps, "replay_buffer_length": replay}
    settings["create_environment.env_kwargs"] = {"log": str(folder / "times.npy"), "steps": steps}
    process = start_training(CONF, root_dir, settings)
    trainer, samples = psutil.Process(process.pid), []
    while process.poll() is None:
        time.sleep(2)
        with contextlib.suppress(OSError, psutil.Error):
            unroller = unroller_of(trainer)
            if unroller and replay < read_summary(root_dir)["env_steps"] < steps - 3000:
                samples.append(
                    [(each.memory_info().rss / 1e6, each.num_fds()) for each in (trainer, unroller)]
                )
    require(process.returncode == 0, Path(f"{root_dir}.out").read_text())
    summary = read_summary(root_dir)
    print(
        f"{summary['env_steps']:,} steps, {summary['dropped_steps']} dropped, {summary['updates']:,} updates"
    )
    quarters = np.array([np.median(part, axis=0) for part in np.array_split(samples, 4)])  # [4, process, 2]
    for name, (memory, descriptors) in zip(["trainer", "unroller"], quarters.transpose(1, 2, 0), strict=True):
        print(f"{name}, by quarter: {memory.round(1).tolist()} MB, {descriptors.tolist()} descriptors")
        require(memory[3] < 1.02 * memory[1] and descriptors[3] <= descriptors[0], f"the {name} grows")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("test", choices=["kills", "endurance"])
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--seed", type=int, default=0)
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        try:
            if flags.test == "kills":
                kills(Path(folder), flags.kills, flags.seed)
            else:
                endurance(Path(folder), flags.minutes)
        finally:
            for child in psutil.Process().children():
                child.kill()


if __name__ == "__main__":
    main()
