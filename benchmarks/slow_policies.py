"""A slow policy on a 100 Hz clock, what its chunks and a correction gain, and one server for many unrollers.

It needs an idle machine for about 25 minutes. Complete training runs in the output folder are not repeated.
Prints Markdown tables, and exits 1 if an action is on a wrong tick or the slow policy makes more ticks late.
"""

import argparse
import statistics
import sys
import time
import timeit
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import psutil
import torch
from head_start import EXAMPLES, collect, episodes, heading, row, run_parts
from probes import HERE, step_times, train_once
from torch import nn

from alf_async import AsyncUnroller

INTERVAL, CLOCK_STEPS, WARM_UP_STEPS = 0.01, 2200, 200
EPISODES = 5
SERVER_SECONDS = 4


def clock(output: Path, seeds: list[int]) -> bool:
    """SAC trains flat out on a correction that is too small to hide which step an action was meant for."""
    runs: dict[str, list[dict[str, float]]] = {"Fast, in the tick": [], "50 to 250 ms, in chunks": []}
    for seed in seeds:
        for chunk_length, results in zip((None, 80), runs.values(), strict=True):
            folder = output / f"clock-{chunk_length}-{seed}"
            log = folder.with_suffix(".npy")
            settings = {
                "random_seed": seed,
                "unroll_chunk_length": chunk_length,
                "num_env_steps": CLOCK_STEPS,
            }
            settings["create_environment.env_kwargs"] = {"log": str(log), "steps": CLOCK_STEPS}
            summary = train_once(str(HERE / "numbered_steps.gin"), folder, settings)
            periods = np.diff(step_times(log))[WARM_UP_STEPS:]
            results.append(
                {
                    "Actions on a wrong tick": CLOCK_STEPS - episodes(folder)["returns"].sum(),
                    "Steps without an action": summary["steps_without_action"] or 0,
                    "Late periods": (periods > 1.5 * INTERVAL).sum(),
                    "p99 error, µs": 1e6 * np.percentile(abs(periods - INTERVAL), 99),
                    "Updates/s": summary["updates"] / (CLOCK_STEPS * INTERVAL),
                }
            )
    fast, slow = ({name: [run[name] for run in each] for name in each[0]} for each in runs.values())
    heading("Policy", *fast)
    for name, figures in zip(runs, (fast, slow), strict=True):
        row(name, *figures.values())
    return not any(slow["Actions on a wrong tick"]) and sum(slow["Late periods"]) <= sum(fast["Late periods"])


def returns(output: Path, seeds: list[int]) -> bool:
    """The first episodes of a run with a correction are the planner's alone."""
    conf, table = "slow_planner.gin", {}
    inline = ["--num_episodes=3", "--conf_param=TrainerConfig.unroll_chunk_length=None"]
    for seed in seeds:
        slow, instant, corrected = (
            output / f"planner-{name}-{seed}" for name in ("inline", "instant", "xqc")
        )
        collect(conf, slow, seed, *inline)
        collect(conf, instant, seed, *inline, "--conf_param=slow_planner.seconds=(0, 0)")
        train_once(str(EXAMPLES / conf), corrected, {"random_seed": seed})
        figures = {
            "In the tick": episodes(slow)["returns"],
            "In chunks": episodes(corrected)["returns"][:EPISODES],
            "In chunks, with a correction": episodes(corrected)["returns"][-EPISODES:],
            "If it answered at once": episodes(instant)["returns"],
        }
        for name, values in figures.items():
            table.setdefault(name, []).append(values.mean())
    heading("The planner", "Mean return")
    for name, means in table.items():
        row(name, means)
    return True


class Screen(gym.Env):
    """It has Atari's sizes and next to no work of its own."""

    observation_space = gym.spaces.Box(0, 255, (4, 84, 84), np.uint8)
    action_space = gym.spaces.Discrete(6)

    def reset(self, *, seed: int | None = None, options: object = None) -> tuple:
        self._frames = self.observation_space.sample()
        return self._frames, {}

    def step(self, action: int) -> tuple:
        return self._frames, 0.0, False, False, {}


def convolutional() -> nn.Module:
    """DQN's network, of 1.7 million weights."""
    convolutions = [nn.Conv2d(4, 32, 8, 4), nn.Conv2d(32, 64, 4, 2), nn.Conv2d(64, 64, 3)]
    layers = [part for each in convolutions for part in (each, nn.ReLU())]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(3136, 512), nn.ReLU(), nn.Linear(512, 6))


def best_action(network: nn.Module, frames: torch.Tensor) -> torch.Tensor:
    return network(frames / 255).argmax(1)


def run_free(inference: str, count: int, device: str) -> tuple[float, float]:
    """Steps a second while this process trains, and the other processes' proportional memory in MB."""
    network = convolutional()
    optimizer, batch = torch.optim.Adam(network.parameters()), torch.rand(32, 4, 84, 84)
    options = {"inference": inference, "num_unrollers": count, "device": device, "queue_size": 512}
    with AsyncUnroller(Screen, convolutional, best_action, **options) as unroller:
        for seconds in (1, SERVER_SECONDS):  # the first warms up
            began, steps = time.monotonic(), unroller.stats().env_steps
            while time.monotonic() < began + seconds:
                unroller.update_parameter(network)
                unroller.gather_unroll_results()
                optimizer.zero_grad()
                network(batch).square().mean().backward()
                optimizer.step()
        rate = (unroller.stats().env_steps - steps) / (time.monotonic() - began)
        return rate, sum(psutil.Process(pid).memory_full_info().pss for pid, _ in unroller.processes()) / 1e6


def server(output: Path, seeds: list[int], device: str = "cpu") -> bool:
    torch.set_num_threads(1)
    heading("Unrollers", "Steps/s, inline", "Steps/s, server", "MB, inline", "MB, server")
    for count in (1, 4, 8):
        runs = np.array([[run_free(kind, count, device) for kind in ("inline", "server")] for _ in seeds])
        row(str(count), *(list(column) for column in runs.T.reshape(4, -1)))
    heading("Batch", "µs for one call", "Steps/s at most")
    network = convolutional().to(device).requires_grad_(False)
    for size in (1, 4, 8, 32):
        frames = torch.zeros(size, 4, 84, 84, dtype=torch.uint8)
        call = partial(lambda given: best_action(network, given.to(device)).cpu(), frames)
        seconds = statistics.median(timeit.repeat(call, number=1, repeat=50))
        row(str(size), [1e6 * seconds], [size / seconds])
    return True


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help="of clock, returns, server; default: all")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--device", default="cpu", help="where the convolutional policy acts")
    parser.add_argument("--output", type=Path, default=Path("runs/slow_policies"))
    flags = parser.parse_args()
    parts = {"clock": clock, "returns": returns, "server": partial(server, device=flags.device)}
    return run_parts(parts, flags.parts, flags.output, flags.seeds)


if __name__ == "__main__":
    sys.exit(main())
