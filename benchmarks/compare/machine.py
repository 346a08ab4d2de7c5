"""What a result was measured on."""

import contextlib
import platform
import re
import subprocess
import sys
from importlib.metadata import distributions
from pathlib import Path

import psutil
from probes import HERE

from alf_async.unroll.realtime.machine import usable_cores

_PACKAGES = ("torch", "numpy", "gymnasium")


def hardware(device: str) -> str:
    processor = platform.processor() or platform.machine()
    with contextlib.suppress(OSError, TypeError):
        processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[1]
    memory = psutil.virtual_memory().total / 2**30
    system = f"{platform.system()} {platform.release().partition('-')[0]}"
    if device.startswith("cuda"):
        device = _output(sys.executable, "-c", f"import torch; print(torch.cuda.get_device_name({device!r}))")
    return f"{len(usable_cores())} cores of {processor}, {memory:.0f} GiB, {system}; learner on {device}"


def device_problem(device: str) -> str | None:
    trial = f"import torch; print(torch.ones(1, device={device!r}).item())"
    if device == "cpu" or _output(sys.executable, "-c", trial):
        return None
    return f"torch cannot compute on {device!r} here. Give another --device, such as cpu."


def versions(package: str | None, venv: Path | None = None) -> str:
    """Of a contender's package and those under it, here or in another venv."""
    places = [str(path) for path in venv.glob("lib/python*/site-packages")] if venv else sys.path
    found = [
        f"{name} {distribution.version}"
        for name in filter(None, [package, *_PACKAGES])
        for distribution in list(distributions(name=name, path=places))[:1]
    ]
    if package == "alf_async" and (commit := _output("git", "describe", "--always")):
        found[0] += f" at {commit}"
    return ", ".join([*found, f"Python {platform.python_version()}"])


def _output(*command: str) -> str:
    with contextlib.suppress(OSError):
        return subprocess.run(command, cwd=HERE, capture_output=True, text=True).stdout.strip()
    return ""
