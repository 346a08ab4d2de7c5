"""What the benchmarks share: an env that times itself, and a way to run the train command."""

import json
import os
import platform
import shutil
import subprocess
import sys
import time
import zlib
from importlib.metadata import version
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

HERE = Path(__file__).resolve().parent


class Idle(gym.Env):
    """It has HalfCheetah's sizes and next to no work of its own."""

    observation_space = gym.spaces.Box(-1, 1, (17,), np.float32)
    action_space = gym.spaces.Box(-1, 1, (6,), np.float32)

    def __init__(self, episode: int = 1000) -> None:
        self._observations: Any = np.random.default_rng(0).uniform(-1, 1, (997, 17)).astype(np.float32)
        self._count, self._episode = 0, episode

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        return self._observations[0], {}

    def step(self, action: np.ndarray) -> tuple[Any, float, bool, bool, dict]:
        self._count += 1
        observation = self._observations[self._count % len(self._observations)]
        return observation, -abs(float(action[0])), False, self._count % self._episode == 0, {}


class Timed(Idle):
    """Notes when each `step` is entered, in a file that outlasts a kill, so as not to trust the trainer."""

    def __init__(self, log: str, steps: int, episode: int = 1000) -> None:
        super().__init__(episode)
        self._times = np.asarray(np.lib.format.open_memmap(log, "w+", np.float64, (steps,)))
        self._times[:] = 0  # touches every page now
        self._stopped = Path(f"{log}.stopped")

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        self._times[self._count] = time.monotonic()
        return super().step(action)

    def safe_stop(self) -> None:
        self._stopped.touch()


gym.register("Timed-v0", Timed)


def note_emergency_stop(log: str) -> None:
    Path(f"{log}.emergency").write_text(str(time.monotonic()))


def step_times(log: Path) -> np.ndarray:
    try:
        times = np.load(log)
    except (OSError, ValueError, EOFError):  # the env has not opened yet
        return np.zeros(0)
    return times[times > 0]


def output_of(command: str, *flags: str) -> str:
    """What a command of alf_async prints. If it fails, the benchmark exits with its error."""
    words = [sys.executable, "-m", f"alf_async.{command}", *flags]
    done = subprocess.run(words, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"alf_async.{command} exited with {done.returncode}:\n{done.stdout}{done.stderr}")
    return done.stdout


def train_command(conf: str, root_dir: Path, settings: dict[str, Any]) -> list[str]:
    """A setting without a dot is one of TrainerConfig's."""
    command = [sys.executable, "-m", "alf_async.train", f"--conf={conf}", f"--root_dir={root_dir}"]
    for name, value in settings.items():
        command.append(f"--conf_param={name if '.' in name else f'TrainerConfig.{name}'}={value!r}")
    return command


def start(command: list[str], log: Path, variables: dict[str, str], **popen: Any) -> subprocess.Popen:
    """The process can import from this folder. Its output is added to `log`."""
    search = os.pathsep.join(filter(None, [str(HERE), os.environ.get("PYTHONPATH")]))
    with open(log, "ab") as output:
        streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        return subprocess.Popen(
            command, env=os.environ | {"PYTHONPATH": search} | variables, **streams, **popen
        )


def start_training(conf: str, root_dir: Path, settings: dict[str, Any], **popen: Any) -> subprocess.Popen:
    """Output is added to ROOT_DIR.out."""
    return start(train_command(conf, root_dir, settings), Path(f"{root_dir}.out"), {}, **popen)


def train(conf: str, root_dir: Path, settings: dict[str, Any]) -> dict[str, Any]:
    """Returns summary.json, with the command's time as `wall_seconds`."""
    began = time.monotonic()
    if start_training(conf, root_dir, settings).wait():
        sys.exit(Path(f"{root_dir}.out").read_text())
    return {**read_summary(root_dir), "wall_seconds": time.monotonic() - began}


def train_once(conf: str, root_dir: Path, settings: dict[str, Any]) -> dict[str, Any]:
    """As `train`, but a complete run in `root_dir` is not repeated, so tables and plots can be redone."""
    record = root_dir / "benchmark.json"  # written last, so it marks a complete run
    if not record.exists():
        shutil.rmtree(root_dir, ignore_errors=True)  # resuming would put a hole in the wall time
        root_dir.parent.mkdir(parents=True, exist_ok=True)
        made_by = {"settings": repr(settings), "source": source_checksum()}
        record.write_text(json.dumps(train(conf, root_dir, settings) | made_by))
    summary = json.loads(record.read_text())
    if summary["settings"] != repr(settings):
        sys.exit(f"{root_dir} holds a run with other settings. Choose another --output.")
    return summary


def source_checksum() -> int:
    return zlib.crc32(b"".join(path.read_bytes() for path in sorted(HERE.parent.glob("alf_async/**/*.py"))))


def read_summary(root_dir: Path) -> dict[str, Any]:
    return json.loads((root_dir / "summary.json").read_text())


def describe_machine() -> str:
    versions = f"Python {platform.python_version()}, torch {version('torch')}"
    return f"{os.cpu_count()} cores, {platform.machine()}, {versions}"
