"""Follows the guides for a LeRobot arm and a ROS 2 robot against their simulated devices, on the clock.

It needs an idle machine and, for ROS 2, root: DDS runs in a network namespace that has only loopback.
"""

import argparse
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
from probes import HERE, describe_machine

EXAMPLES, TESTS = HERE.parent / "examples", HERE.parent / "tests"
sys.path += [str(EXAMPLES), str(TESTS)]

_SILENCES = 5


def command(name: str, *flags: str, code: int = 0) -> None:
    words = [sys.executable, "-m", f"alf_async.{name}", *flags]
    done = subprocess.run(words, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": str(TESTS)})
    if done.returncode != code:
        sys.exit(done.stdout + done.stderr)


def summary(folder: str) -> dict:
    return json.loads(Path(folder, "summary.json").read_text())


def episodes(folder: str) -> tuple[np.ndarray, np.ndarray]:
    """Returns the last row of each, and whether a person took over in it."""
    rows = np.concatenate([np.load(path) for path in sorted(Path(folder).glob("experience/*.npy"))])
    ends = np.flatnonzero(rows["step_type"] == 2)
    return rows[ends], np.diff(rows["intervened"].cumsum()[ends], prepend=0) > 0


def so101(seed: int) -> None:
    Path("arm.gin").write_text(f"import lerobot_drivers\ninclude '{EXAMPLES / 'so101.gin'}'")
    conf = ["--conf=arm.gin", f"--conf_param=TrainerConfig.random_seed={seed}"]
    for patience, name, folder, flags in [
        (0, "collect", "runs/so101_shown", ["--num_episodes=10", "--only_successful"]),
        (3, "pretrain", "run", []),
        (3, "train", "run", []),
    ]:
        script = [sys.executable, EXAMPLES / "so101_simulated.py", f"--patience={patience}"]
        with subprocess.Popen(script, stdout=subprocess.PIPE) as arms:
            arms.stdout.readline()
            try:
                command(name, *conf, f"--root_dir={folder}", *flags)
            finally:
                arms.terminate()
    command("export", "--root_dir=run", "--policy_file=so101.pt2")
    (shown, _), (own, helped), figures = episodes("runs/so101_shown"), episodes("run"), summary("run")
    print(f"SO-101: a demonstration takes {shown['episode_length'].mean():.0f} steps.")
    print(f"Held-out error {figures['held_out_error']:.4f}, trivial {figures['trivial_error']:.4f}.")
    for name, part in {"First": slice(10), "Last": slice(-10, None)}.items():
        steps, wins = own["episode_length"][part].mean(), own["episode_return"][part].sum()
        print(f"{name} 10 episodes: {steps:.0f} steps, {wins:.0f} successes, {helped[part].sum()} takeovers.")
    print(f"{helped.sum()} takeovers in {len(own)} episodes; {figures['missed_ticks']} ticks missed.")


def _serve(silent_from, calm_at) -> None:
    import ros2_pendulum_robot as robot

    def on_effort(effort: float) -> None:
        calm_at.value = (calm_at.value or time.monotonic()) if effort == 0 else 0

    robot.serve(on_effort, lambda topic: topic == "/imu" and silent_from.value > 0)


def ros2(seed: int) -> None:
    import ros2_pendulum_robot as robot
    from ray_lab import only_loopback

    conf = [f"--conf={EXAMPLES / 'ros2_pendulum.gin'}", f"--conf_param=TrainerConfig.random_seed={seed}"]
    logs = ["--conf_param=TrainerConfig.prior_data='bag'", "--conf_param=TrainerConfig.pretrain_updates=2000"]
    robot.record("bag", 20)
    command("pretrain", *conf, *logs, "--root_dir=from_bag")
    figures = summary("from_bag")
    print(f"Bag: held-out error {figures['held_out_error']:.3f}, trivial {figures['trivial_error']:.3f}.")
    silent_from, calm_at, delays = multiprocessing.Value("d"), multiprocessing.Value("d"), []

    def fall_silent() -> None:
        while calm_at.value:
            time.sleep(0.01)
        time.sleep(0.5)
        silent_from.value = time.monotonic()

    with only_loopback():
        (process := multiprocessing.Process(target=_serve, args=(silent_from, calm_at), daemon=True)).start()
        command("train", *conf, *logs, "--root_dir=from_bag", "--conf_param=TrainerConfig.num_env_steps=2000")
        print(f"Its first 10 episodes: {episodes('from_bag')[0]['episode_return'].mean():.0f}.")
        command("train", *conf, "--root_dir=scratch")
        returns, figures = episodes("scratch")[0]["episode_return"], summary("scratch")
        print(f"From scratch, first 5 and last 10: {returns[:5].mean():.0f}, {returns[-10:].mean():.0f}.")
        print(f"{figures['missed_ticks']} of {figures['env_steps']} ticks missed.")
        for number in range(_SILENCES):
            silent_from.value = 0
            threading.Thread(target=fall_silent, daemon=True).start()
            command("train", *conf, f"--root_dir=silent{number}", code=1)
            delays.append(round((calm_at.value - silent_from.value - 0.2) * 1e3))
        process.terminate()
    print(f"The robot had its calm command {delays} ms after the timeout of 0.2 s.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("robot", choices=["so101", "ros2"])
    parser.add_argument("--seed", type=int, default=1)
    flags = parser.parse_args()
    print(describe_machine())
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        {"so101": so101, "ros2": ros2}[flags.robot](flags.seed)
