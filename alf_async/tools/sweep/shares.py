"""Shares the machine among the runs that go on at one time."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from alf_async.unroll.realtime.machine import cpu_quota, usable_cores


class Share(NamedTuple):
    cores: list[int]
    gpu: str | None  # as CUDA_VISIBLE_DEVICES names it

    def __str__(self) -> str:
        cores = f"core{'s' * (len(self.cores) > 1)} {','.join(map(str, self.cores))}"
        return cores if self.gpu is None else f"{cores} and GPU {self.gpu}"


def machine_shares(count: int) -> list[Share]:
    """Under a CPU quota, parallel runs share as many cores as it pays for."""
    cores = sorted(usable_cores(), key=_physical_core)
    paid_for = max(int(min(len(cores), cpu_quota())), 1)
    return divide(count, cores[:paid_for] if count > 1 else cores, _visible_gpus())


def divide(count: int, cores: Sequence[int], gpus: Sequence[str]) -> list[Share]:
    """Shares are equal even if cores are left over, since a run with more would win the ranking."""
    size = max(len(cores) // count, 1)
    return [
        Share(
            sorted(cores[place % len(cores)] for place in range(index * size, (index + 1) * size)),
            gpus[index % len(gpus)] if gpus else None,
        )
        for index in range(count)
    ]


def _physical_core(core: int) -> int:
    """Returns its first hyperthread. Those slow each other down, so they should go to the same run."""
    try:
        siblings = Path(f"/sys/devices/system/cpu/cpu{core}/topology/thread_siblings_list").read_text()
        return int(siblings.replace("-", ",").split(",")[0])
    except (OSError, ValueError):
        return core


def _visible_gpus() -> list[str]:
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return [str(index) for index in range(torch.cuda.device_count())]
    return [gpu for gpu in visible.replace(",", " ").split() if gpu != "-1"]
