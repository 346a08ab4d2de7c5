"""Turns the state of a run into figures, for the display, summary.json and TensorBoard."""

import math
import statistics
import time
from collections import deque
from typing import Any

import numpy as np
import psutil
import torch

from alf_async.algorithms.algorithm import Metrics
from alf_async.config.trainer_config import TrainerConfig
from alf_async.core.layout import Rows
from alf_async.core.spaces import Array
from alf_async.core.steps import StepType
from alf_async.storage.events import EventFile
from alf_async.training.counters import Counters
from alf_async.training.evaluator import Evaluation
from alf_async.unroll.unroller import Unroller

_RATE_SAMPLES = 10
_SAMPLE_SECONDS = 0.9
_LATENESS_EDGES = np.geomspace(1e-7, 1e3, 1001)  # seconds; neighbours are 2.3% apart
_TIMING_TAGS = {
    "timing/rate_hz": ("rate", 1),
    "timing/rate_asked_hz": ("rate_asked", 1),
    "timing/lateness_p99_us": ("lateness_p99", 1e6),
    "timing/missed_ticks": ("missed_ticks", 1),
    "timing/dropped_steps": ("dropped_steps", 1),
    "timing/queue_size": ("queue_size", 1),
    "timing/queue_fill": ("queue_fill", 1),
    "timing/policy_lag": ("policy_lag", 1),
    "timing/steps_per_second": ("steps_per_second", 1),
    "timing/updates_per_second": ("updates_per_second", 1),
}


def fraction_done(config: TrainerConfig, counters: Counters) -> float:
    goals = [(counters.env_steps, config.num_env_steps), (counters.iterations, config.num_iterations)]
    return min(max((done / goal for done, goal in goals if goal), default=0.0), 1.0)


class Monitor:
    def __init__(
        self,
        config: TrainerConfig,
        counters: Counters,
        unroller: Unroller,
        events: EventFile,
        device: torch.device,
    ) -> None:
        self._config, self._counters, self._unroller = config, counters, unroller
        self._events, self._device = events, device
        self.metrics: Metrics = {}  # of the newest update
        self._samples: deque[tuple[float, int, int, float]] = deque(maxlen=_RATE_SAMPLES)
        self._sample()
        self._new_lateness: list[Array] = []  # since the last summary
        # Since this launch:
        self._lateness_counts = np.zeros(len(_LATENESS_EDGES) + 1, np.int64)
        self._periods, self._period_seconds = 0, 0.0

    def add(self, rows: Rows) -> None:
        if self._config.unroll_step_interval:
            lateness = rows["lateness"][rows["step_type"] != StepType.FIRST]
            np.add.at(self._lateness_counts, _LATENESS_EDGES.searchsorted(lateness), 1)
            self._new_lateness.append(lateness)
            self._periods += int(np.count_nonzero(rows["step_time"]))
            self._period_seconds += float(rows["step_time"].sum(dtype=np.float64))

    def _sample(self) -> None:
        counters = self._counters
        fraction = fraction_done(self._config, counters)
        sample = (time.monotonic(), counters.env_steps, counters.updates, fraction)
        if len(self._samples) > 1 and self._samples[-1][0] - self._samples[-2][0] < _SAMPLE_SECONDS:
            self._samples.pop()  # frequent summaries must not shorten the window
        self._samples.append(sample)

    def forget_rates(self) -> None:
        """During a pause, which would otherwise count as slow progress."""
        newest = self._samples[-1]
        self._samples.clear()
        self._samples.append(newest)

    def figures(self, whole_launch: bool = False) -> dict[str, Any]:
        """Rate and lateness are those of recent steps, unless `whole_launch`. What is unknown is None."""
        self._sample()
        counters, timing = self._counters, self._unroller.stats()
        seconds, steps, updates, gained = np.subtract(self._samples[-1], self._samples[0]).tolist()
        fraction = self._samples[-1][3]
        figures = {
            "env_steps": counters.env_steps,
            "num_env_steps": self._config.num_env_steps,
            "fraction": fraction,
            "updates": counters.updates,
            "iterations": counters.iterations,
            "episodes": counters.episodes,
            "mean_return": counters.mean_return,
            "eval_return": counters.eval_return,
            "missed_ticks": counters.missed_ticks,
            "dropped_steps": counters.dropped_steps,
            "rate": timing.rate,
            "rate_asked": timing.rate_asked,
            "lateness_p99": timing.lateness_p99 if self._config.unroll_step_interval else None,
            "queue_size": timing.queue_size,
            "queue_capacity": timing.queue_capacity,
            "queue_fill": timing.queue_size / timing.queue_capacity,
            "policy_lag": timing.policy_lag,
            "steps_per_second": steps / seconds,
            "updates_per_second": updates / seconds,
            "seconds": counters.seconds,
            "seconds_left": (1 - fraction) * seconds / gained if gained else None,
            "random_seed": counters.seed,
            "envs_per_unroller": self._unroller.num_envs // self._config.num_unrollers,
        }
        if whole_launch and self._periods:
            shares = self._lateness_counts.cumsum() / self._lateness_counts.sum()
            figures["lateness_p99"] = float(_LATENESS_EDGES.take(shares.searchsorted(0.99), mode="clip"))
            figures["rate"] = self._periods / self._period_seconds
        return {
            name: None if isinstance(value, float) and not math.isfinite(value) else value
            for name, value in figures.items()
        }

    def write_events(self, figures: dict[str, Any], helpers: dict[str, Unroller]) -> None:
        """`helpers` are the unrollers whose processes' memory is to be shown, by name."""
        counters = self._counters
        scalars = {
            tag: figures[name] * scale
            for tag, (name, scale) in _TIMING_TAGS.items()
            if figures[name] is not None
        }
        scalars |= {f"train/{name}": float(value) for name, value in self.metrics.items()}
        if counters.recent_returns:
            scalars |= _spread("return", counters.recent_returns) | {"return/best": counters.best_return}
            scalars |= _spread("length", counters.recent_lengths) | {"length/best": counters.best_length}
        gpu_bytes = torch.cuda.memory_reserved(self._device) if self._device.type == "cuda" else 0
        memory = {"trainer": (psutil.Process().memory_info().rss, gpu_bytes)}
        for name, unroller in helpers.items():
            memory |= {f"{name}_{index}": use for index, use in enumerate(unroller.memory_use())}
        for name, (ram_bytes, gpu_bytes) in memory.items():
            scalars |= {f"memory_mb/{name}": ram_bytes / 1e6, f"gpu_memory_mb/{name}": gpu_bytes / 1e6}
        lateness = np.concatenate([[], *self._new_lateness]) * 1e6
        self._new_lateness.clear()
        self._events.write(
            counters.env_steps, scalars, {"timing/lateness_us": lateness} if len(lateness) else {}
        )

    def write_evaluation(self, evaluation: Evaluation) -> None:
        scalars = _spread("eval_return", evaluation.returns) | _spread("eval_length", evaluation.lengths)
        self._events.write(evaluation.env_steps, scalars, {})

    def close(self) -> None:
        self._events.close()


def _spread(name: str, values: list[Any]) -> dict[str, Any]:
    return {f"{name}/mean": statistics.fmean(values), f"{name}/min": min(values), f"{name}/max": max(values)}
