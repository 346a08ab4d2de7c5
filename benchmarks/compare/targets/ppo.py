"""Target 6: PPO on many CartPoles, from the command until the last 100 episodes average 475.

A contender is stopped there, or at the time limit. Its steps a second are taken over the second half of its
steps until then, which leaves out start-up and the random steps with which Sample Factory staggers its envs.
"""

import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from probes import HERE

from compare.contenders import OURS, ours, sample_factory
from compare.figures import Figures, rate, spanning, time_of_mean_return
from compare.results import Results
from compare.stage import Stage
from compare.stamps import read_stamps
from compare.target import Check, Target, Trial, figures_table, ratio_check

_CASE, _PEER = "ppo", "sample_factory"
_GOAL, _EPISODES = 475, 100
_LIMIT_SECONDS = 45  # from the first step


def read_episodes(folder: Path) -> np.ndarray:
    """Rows of an end and a return. An env may be between writing the two."""
    pairs = [floats[: len(floats) // 2 * 2] for floats in read_stamps(folder, "episodes").values()]
    return np.concatenate([[], *pairs]).reshape(-1, 2)


def race(stage: Stage) -> Figures:
    stage.warm_up(learns=False)
    first_step, limit = stage.times("steps")[0], _LIMIT_SECONDS * stage.settings.scale

    def solved_at() -> float | None:
        return time_of_mean_return(read_episodes(stage.folder), _GOAL, _EPISODES)

    def is_over() -> bool:
        return bool(stage.is_done or solved_at() or time.monotonic() > first_step + limit)

    stage.wait_for(is_over, "the end", poll=0.5, work_seconds=limit)
    solved, end = solved_at(), time.monotonic()
    if not (solved or stage.is_done):
        stage.wait_for(lambda: stage.is_done or stage.times("steps")[-1] > end, "the end", poll=0.5)
    steps = spanning(stage.times("steps"), first_step, solved or end)
    episodes = read_episodes(stage.folder)
    return stage.start_up() | {
        "steps_per_second": rate(steps[len(steps) // 2 :]),
        "goal_seconds": solved and solved - stage.began,
        "stopped_seconds": (solved or end) - stage.began,
        "steps": len(steps),
        "last_return": float(episodes[episodes[:, 0].argsort()][-_EPISODES:, 1].mean()),
    }


def measure(stage: Stage, contender: str, _: Sequence[str]) -> Iterator[Figures]:
    settings = stage.settings
    with (
        ours.training(stage, HERE / "ppo_many_envs.gin", "CartPole", {})
        if contender == OURS
        else stage.running(sample_factory.command(settings.sample_factory_venv, settings.device, stage.seed))
    ):
        figures = race(stage)
    yield figures


TRIALS = [Trial(OURS, [_CASE], measure), Trial(_PEER, [_CASE], measure)]


def checks(results: Results) -> list[Check]:
    # A peer that was stopped short of the goal would have needed longer still.
    ours, peer = results.median(_CASE, OURS, "goal_seconds"), results.median(_CASE, _PEER, "stopped_seconds")
    return [
        ratio_check(results, "Steps/s, times Sample Factory's", _CASE, _PEER, "steps_per_second", 2),
        Check(f"Time to a return of {_GOAL}, s (Sample Factory's, or its time limit)", ours, "under", peer),
    ]


def tables(results: Results) -> list[str]:
    columns = {
        "steps_per_second": "Steps/s",
        "goal_seconds": f"From the command to {_GOAL}, s",
        "stopped_seconds": "Stopped after, s",
        "steps": "Steps until then",
        "last_return": f"Last {_EPISODES} returns",
    }
    return [figures_table(results, TRIALS, {_CASE: "CartPole"}, columns)]


TARGET = Target("ppo", "PPO with many envs", TRIALS, checks, tables)
