"""Writes TensorBoard's curves."""

import contextlib
import os
import statistics
from typing import Any

import numpy as np
import psutil
import torch

from alf_async.algorithms.algorithm import Metrics
from alf_async.core.layout import Rows
from alf_async.core.spaces import Array
from alf_async.core.steps import StepType
from alf_async.runs.events import EventFile
from alf_async.training.ending import Ending
from alf_async.training.monitor import Figures
from alf_async.training.observer import Every, Observer
from alf_async.training.observers.evaluation import Evaluation

_TIMING_TAGS = {
    "timing/rate_hz": ("rate", 1),
    "timing/rate_asked_hz": ("rate_asked", 1),
    "timing/lateness_p99_us": ("lateness_p99", 1e6),
    "timing/missed_ticks": ("missed_ticks", 1),
    "timing/dropped_steps": ("dropped_steps", 1),
    "timing/steps_without_action": ("steps_without_action", 1),
    "timing/queue_size": ("queue_size", 1),
    "timing/queue_fill": ("queue_fill", 1),
    "timing/policy_lag": ("policy_lag", 1),
    "timing/steps_per_second": ("steps_per_second", 1),
    "timing/updates_per_second": ("updates_per_second", 1),
}


class EventWriter(Observer):
    def on_start(self) -> None:
        self._file, self._time = EventFile(self.run.folder.path, self.run.counters.env_steps), Every(1.0)
        self._metrics: Metrics = {}  # These are of the newest update.
        self._lateness: list[Array] = []  # It holds the ticks since the last summary.

    def on_rows(self, rows: Rows) -> None:
        if self.run.unroller.options.is_paced:
            self._lateness.append(rows["lateness"][rows["step_type"] != StepType.FIRST])

    def on_update(self, metrics: Metrics) -> None:
        self._metrics = metrics

    def on_iteration(self) -> None:
        if (interval := self.run.config.summary_interval) and self.run.counters.iterations % interval == 0:
            self._write(self.run.monitor.figures())

    def on_status(self, figures: Figures) -> None:
        if not self.run.config.summary_interval and self._time.is_due():
            self._write(figures)

    def on_end(self, ending: Ending) -> None:
        self._metrics = self._metrics if ending.learner_can_be_saved else {}
        with contextlib.closing(self._file):
            self._write(self.run.monitor.figures(whole_launch=True))

    def write_evaluation(self, evaluation: Evaluation) -> None:
        scalars = _spread("eval_return", evaluation.returns) | _spread("eval_length", evaluation.lengths)
        scalars |= {f"eval_{tag}": mean for tag, mean in evaluation.own_figures.take_scalars().items()}
        self._file.write(evaluation.env_steps, scalars, {})

    def _write(self, figures: Figures) -> None:
        run, counters = self.run, self.run.counters
        scalars = {
            tag: figures[name] * scale
            for tag, (name, scale) in _TIMING_TAGS.items()
            if figures[name] is not None
        }
        scalars |= {f"train/{name}": float(value) for name, value in self._metrics.items()}
        if figures.get("base_return") is not None:
            scalars["return/base"] = figures["base_return"]
        if "residual_share" in figures:
            scalars["safety/residual_share"] = figures["residual_share"]
        scalars |= {"safety/handovers": counters.handovers} if figures["has_fallback"] else {}
        scalars |= {f"safety/violations/{key}": count for key, count in counters.violations.items()}
        scalars |= run.monitor.own_figures.take_scalars()
        if counters.recent_returns:
            scalars |= _spread("return", counters.recent_returns) | {"return/best": counters.best_return}
            scalars |= _spread("length", counters.recent_lengths) | {"length/best": counters.best_length}
        gpu_bytes = torch.cuda.memory_reserved(run.device) if run.device.type == "cuda" else 0
        processes = {"trainer": (os.getpid(), gpu_bytes)}
        for name, unroller in {"unroller": run.unroller, **run.session.helpers}.items():
            processes |= {f"{name}_{index}": each for index, each in enumerate(unroller.processes())}
        for name, (pid, gpu_bytes) in processes.items():
            with contextlib.suppress(psutil.Error):
                scalars[f"memory_mb/{name}"] = psutil.Process(pid).memory_info().rss / 1e6
                scalars[f"gpu_memory_mb/{name}"] = gpu_bytes / 1e6
        lateness, self._lateness = np.concatenate([[], *self._lateness]) * 1e6, []
        self._file.write(
            counters.env_steps, scalars, {"timing/lateness_us": lateness} if len(lateness) else {}
        )


def _spread(name: str, values: list[Any]) -> dict[str, Any]:
    return {f"{name}/mean": statistics.fmean(values), f"{name}/min": min(values), f"{name}/max": max(values)}
