"""Runs whose true history is known, stored by the trainer's own writers."""

import contextlib
import json
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import numpy as np
from internal.config import Conf, ConfTexts
from internal.core import join_rows
from internal.saved import EventFile, ExperienceWriter, StoredExperience
from training.learners.streams import LAYOUT

from alf_async import StepType
from alf_async.tools.report import history
from alf_async.tools.report.run import ReportedRun

INTERVAL = 0.01
FIRST, MID, LAST = StepType.FIRST, StepType.MID, StepType.LAST


@dataclass
class Plant:
    """One unroller. Its rows wait in `sent`, and the other fields are the truth about them."""

    envs: int = 1
    first_source: int = 0
    episode: int = 10
    time: float = 1e9  # of its host's clock
    pay: float = 1.0  # for each step
    ticks: int = 0
    missed: int = 0
    sent: list = field(default_factory=list)

    def __post_init__(self):
        self.restart()

    def restart(self):
        self.rows = LAYOUT.empty(self.envs)
        self.rows["source"], self.rows["sequence"] = self.first_source + np.arange(self.envs), -1
        return self.reset()

    def reset(self):
        rows = self.rows
        rows["step_type"], rows["time"], rows["env_step_time"] = FIRST, self.time, 0.5
        for name in ("episode_length", "episode_return", "lateness", "missed_ticks", "step_time"):
            rows[name] = 0
        rows["sequence"] += 1
        self.sent.append(rows.take(range(self.envs)))
        return self

    def tick(self, count=1, missed=0, arrives=True):
        rows = self.rows
        for _ in range(count):
            self.time += (1 + missed) * INTERVAL
            self.ticks, self.missed = self.ticks + 1, self.missed + missed
            rows["sequence"] += 1
            rows["episode_length"] += 1
            rows["episode_return"] += self.pay
            is_last = rows["episode_length"][0] == self.episode
            rows["step_type"], rows["policy_time"] = (LAST, 0) if is_last else (MID, 0.001)
            rows["time"], rows["step_time"], rows["env_step_time"] = self.time, (1 + missed) * INTERVAL, 0.002
            rows["lateness"], rows["missed_ticks"] = missed * INTERVAL + 2e-5, missed
            if arrives:
                self.sent.append(rows.take(range(self.envs)))
            if is_last:
                self.reset()
                if not arrives:
                    self.sent.pop()
        return self

    def take(self):
        sent, self.sent = self.sent, []
        return join_rows([LAYOUT.empty(), *sent])


class Folder:
    """A run's root_dir, filled a file at a time."""

    def __init__(self, path):
        self.path = Path(path)
        self.path.mkdir(parents=True, exist_ok=True)

    def segment(self, rows, transitions_before=0):
        writer = ExperienceWriter(StoredExperience(self.path), LAYOUT, 10**9)
        writer.add(rows, transitions_before)
        writer.close()
        return self

    def launch(self, first_step, began, points):
        """`points` are (step, Unix time, scalars), with or without lateness in microseconds."""
        with mock.patch("time.time", lambda: began):
            events = EventFile(self.path, first_step)
        with contextlib.closing(events):
            for step, time, scalars, *lateness in points:
                histograms = {"timing/lateness_us": np.array(lateness[0])} if lateness else {}
                with mock.patch("time.time", return_value=time):
                    events.write(step, scalars, histograms)
        return self

    def summary(self, **figures):
        defaults = {"version": 1, "status": "done", "rate_asked": 1 / INTERVAL, "missed_ticks": 0}
        (self.path / "summary.json").write_text(json.dumps(defaults | figures))
        return self

    def conf(self, text="TrainerConfig.async_unroll = True", *overrides, name="robot.gin"):
        Conf(f"/confs/{name}", overrides, ConfTexts({f"/confs/{name}": text})).save(self.path)
        return self

    def load(self):
        return ReportedRun(self.path, self.path.name)


def trial(path, *overrides, pay=1.0, steps=100, seconds=1.0, name="robot.gin", **summary):
    """A whole run, each of whose episodes has a return of 10 times `pay`."""
    scalars = {history.RETURN: 10 * pay, history.QUEUE_FILL: 0.1, history.POLICY_LAG: 1.0}
    return (
        Folder(path)
        .conf("TrainerConfig.async_unroll = True", *overrides, name=name)
        .segment(Plant(pay=pay).tick(steps).take())
        .launch(0, 5000.0, [(steps, 5000.0 + seconds, scalars)])
        .summary(env_steps=steps, seconds=seconds, mean_return=10 * pay, **summary)
    )
