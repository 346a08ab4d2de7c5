"""A trainer that does nothing but change its weights and send them, once in each tick of an AsyncUnroller.

In every other block of time it makes one plain copy of the weights instead: a single `copy_` of one flat
tensor into memory that is ready for it. So costs and late ticks are compared under the same load.
"""

import json
import sys
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import nn

from alf_async import AsyncUnroller
from compare.envs import stamped_env
from compare.figures import Figures, late_percent, spanning
from compare.stamps import read_times, trial_folder

_BLOCKS = 4  # of each kind


def make_policy(width: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(17, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 6)
    )


def time_each_tick(
    call: Callable[[], object], weights: torch.Tensor, interval: float, end: float
) -> list[float]:
    costs: list[float] = []
    while (tick := time.monotonic()) < end or not costs:
        weights.add_(1e-9)[0].item()  # as an optimiser would; reading one waits for the device
        began = time.monotonic()
        call()
        costs.append(time.monotonic() - began)
        time.sleep(max(tick + interval - time.monotonic(), 0))
    return costs


def measure(width: int, interval: float, seconds: float, device: str) -> Figures:
    policy = make_policy(width).to(device).requires_grad_(False)
    weights = nn.utils.parameters_to_vector(policy.parameters())
    nn.utils.vector_to_parameters(weights, policy.parameters())  # they are now views of it
    copy = torch.ones(len(weights))
    costs: dict[str, list[float]] = {"copy": [], "swap": []}
    blocks: dict[str, list[tuple[float, float]]] = {"copy": [], "swap": []}
    factories = partial(stamped_env, "Idle"), partial(make_policy, width)
    with AsyncUnroller(*factories, step_interval=interval) as unroller:
        calls = {"copy": partial(copy.copy_, weights), "swap": partial(unroller.update_parameter, policy)}
        for _ in range(4):  # until each of the mailbox's slots has been used
            unroller.update_parameter(policy, wait=True)
        unroller.gather_transitions(3)
        for kind in _BLOCKS * list(calls):
            start = time.monotonic()
            costs[kind] += time_each_tick(calls[kind], weights, interval, start + seconds / (2 * _BLOCKS))
            blocks[kind].append((start, time.monotonic()))
            unroller.gather_transitions()

    times, figures = read_times(trial_folder(), "steps"), {"parameters": len(weights)}
    for kind in calls:
        periods = np.concatenate([np.diff(spanning(times, *block)) for block in blocks[kind]])
        figures[f"{kind}_us"] = 1e6 * float(np.median(costs[kind]))
        figures[f"{kind}_late_percent"] = late_percent(periods, interval)
    return figures | {"copies": figures["swap_us"] / figures["copy_us"]}


if __name__ == "__main__":
    torch.set_num_threads(1)
    for case, arguments in json.loads(sys.argv[1]).items():
        draft = trial_folder() / f"{case}.new"
        draft.write_text(json.dumps(measure(*arguments)))
        draft.rename(draft.with_suffix(".json"))
