"""Target 7: cost grows no faster than the job.

SAC runs free at two sizes of replay, queue and run, and is timed over the second half of each. Ten times the
job may cost 1.2 times as much for each step and update, which allows for noise and for colder caches. Memory
is the slope of the trainer's and the unroller's resident bytes while replay fills.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import psutil

from compare.contenders import NAMES, OURS, ours
from compare.envs import bare_env
from compare.figures import Figures, rate, spanning
from compare.results import Results
from compare.stage import Stage
from compare.target import Check, Target, Trial, figures_table, markdown_table


class Job(NamedTuple):
    env: str
    steps: int
    replay: int
    queue: int

    @property
    def label(self) -> str:
        what = "Cameras, no learner: " if self.env == "Cameras" else ""
        return f"{what}{self.steps:,} steps, replay {self.replay:,}, queue {self.queue:,}"


JOBS = {
    "1x": Job("Idle", 80_000, 60_000, 4000),
    "10x": Job("Idle", 800_000, 600_000, 40_000),
    "camera_memory": Job("Cameras", 2000, 2000, 32),
}
_TIMED, _WEIGHED = ("1x", "10x"), ("10x", "camera_memory")
_LIMIT = 1.2
_STARTS = [
    ("scaling", "1x", OURS),
    ("clock", "1000hz", "torchrl"),
    ("updates", "sac", "sb3"),
    ("ppo", "ppo", "sample_factory"),
]


def raw_bytes(name: str) -> int:
    """Of one step: the observation, the action, a float32 reward and a flag for the episode's end."""
    env = bare_env(name)
    observation = env.observation_space.sample()
    leaves = observation.values() if isinstance(observation, dict) else [observation]
    return sum(leaf.nbytes for leaf in [*leaves, env.action_space.sample()]) + 4 + 1


def measure(stage: Stage, _: str, cases: Sequence[str]) -> Iterator[Figures]:
    [case], scale = cases, stage.settings.scale
    job, learns = JOBS[case], case in _TIMED
    steps, replay = round(job.steps * scale), round(job.replay * scale)
    settings = {"num_env_steps": steps, "replay_buffer_length": replay, "unroll_queue_size": job.queue}
    memory: list[tuple[int, int]] = []

    def weigh() -> bool:
        with contextlib.suppress(psutil.Error):
            if replay / 5 < (count := stage.count("steps")) < replay:
                memory.append((count, stage.resident_bytes()))
        return stage.is_done

    with ours.training(stage, ours.SAC, job.env, settings | ({} if learns else ours.NO_LEARNER)):
        stage.warm_up(learns=False)
        stage.wait_for(weigh, "the end", poll=0.1, work_seconds=steps / 5000)
    figures = stage.start_up()
    if learns:
        times = stage.times("steps")[steps // 2 :]
        updates = spanning(stage.times("updates"), times[0], times[-1])
        figures |= {"step_us": 1e6 / rate(times), "update_ms": 1e3 / rate(updates)}
    if case in _WEIGHED and len(memory) > 2:
        slope, constant = np.polyfit(*np.transpose(memory), 1).tolist()
        raw = raw_bytes(job.env)
        figures |= {"raw_bytes": raw, "bytes": slope, "times_raw": slope / raw, "constant_mb": constant / 1e6}
    yield figures


TRIALS = [Trial(OURS, [case], measure) for case in JOBS]


def checks(results: Results) -> list[Check]:
    def growth(figure: str) -> float:
        return results.median("10x", OURS, figure) / results.median("1x", OURS, figure)

    measured = {
        "Time of a step, ten times the job over once": growth("step_us"),
        "Time of an update, ten times the job over once": growth("update_ms"),
        "Memory over raw data, 17 floats": results.median("10x", OURS, "times_raw"),
        "Memory over raw data, two cameras": results.median("camera_memory", OURS, "times_raw"),
    }
    return [Check(what, value, "at most", _LIMIT) for what, value in measured.items()]


def tables(results: Results) -> list[str]:
    times = {"step_us": "A step, µs", "update_ms": "An update, ms"}
    memory = {
        "raw_bytes": "Raw bytes a step",
        "bytes": "Bytes of memory a step",
        "times_raw": "Ratio",
        "constant_mb": "Constant, MB",
    }
    starts = [
        [NAMES[contender], str(Results(results.output, target).spread(case, contender, "first_step_seconds"))]
        for target, case, contender in _STARTS
    ]
    return [
        figures_table(results, TRIALS, {case: JOBS[case].label for case in _TIMED}, times),
        figures_table(results, TRIALS, {case: JOBS[case].label for case in _WEIGHED}, memory),
        markdown_table(["", "From the command to the first step, s"], [row for row in starts if row[1]]),
    ]


TARGET = Target("scaling", "Cost against the size of the job", TRIALS, checks, tables)
