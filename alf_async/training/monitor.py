"""Counts a run's rows, and turns its state into figures for the display, summary.json and TensorBoard."""

import copy
import functools
import math
import operator
import time
from collections import deque
from typing import Any

import numpy as np

from alf_async.config.trainer_config import TrainerConfig
from alf_async.core.layout import Rows
from alf_async.core.steps import StepType
from alf_async.core.transitions import NO_ROW, PredecessorFinder
from alf_async.runs.counters import RECENT_EPISODES, Counters
from alf_async.training.agent.agent import Agent
from alf_async.training.credit import EpisodeFollower, credited_info, credited_return
from alf_async.training.learners.learner import Learner
from alf_async.training.own_figures import OwnFigures
from alf_async.unroll.group import UnrollerGroup

Figures = dict[str, Any]  # by the names that summary.json has

_RATE_SAMPLES = 10
_SAMPLE_SECONDS = 0.9
_LATENESS_EDGES = np.geomspace(1e-7, 1e3, 1001)  # seconds; neighbours are 2.3% apart


def fraction_done(config: TrainerConfig, counters: Counters) -> float:
    goals = [(counters.env_steps, config.num_env_steps), (counters.iterations, config.num_iterations)]
    return min(max((done / goal for done, goal in goals if goal), default=0.0), 1.0)


class Monitor:
    def __init__(
        self, config: TrainerConfig, counters: Counters, unroller: UnrollerGroup, learner: Learner
    ) -> None:
        self._config, self._counters, self._unroller, self._learner = config, counters, unroller, learner
        self._finder, self._at_launch = PredecessorFinder(), copy.copy(counters)
        self._origin = time.monotonic() - counters.seconds
        self._samples: deque[tuple[float, int, int, float]] = deque(maxlen=_RATE_SAMPLES)
        self._sample()
        self.motors: dict[str, Any] = {}  # MotorWatch and the evaluators fill it in.
        # Since this launch:
        self.own_figures = OwnFigures(RECENT_EPISODES, unroller.policies)
        self.eval_info: dict[str, float] = {}
        self._lateness_counts = np.zeros(len(_LATENESS_EDGES) + 1, np.int64)
        self._periods, self._period_seconds = 0, 0.0
        self._follower = EpisodeFollower()
        self._first_learned_version = math.inf

    def note_weights(self, version: int, agent: Agent) -> None:
        """Weights have just been sent. Rows come later, and say by their version which weights acted."""
        if self._first_learned_version < math.inf:
            return
        if agent.acts_by_learning:
            self._first_learned_version = version if version > 1 else -math.inf
        else:
            self._counters.own_episodes = []

    def count(self, rows: Rows) -> None:
        counters = self._counters
        counters.transitions += int(np.count_nonzero(self._finder.find(rows) != NO_ROW))
        counters.episodes += (episodes := counters.note_episodes(rows))
        is_own = (rows["policy_version"] >= self._first_learned_version) & ~rows["greedy"]
        if own := self._follower.ended(rows, is_own):
            counters.own_episodes = [*counters.own_episodes, *own.values()][-RECENT_EPISODES:]
        trained = rows[~rows["greedy"]] if self._config.eval_on_same_env else rows
        self.own_figures.add_steps(trained)
        if episodes:
            self.own_figures.add_ends(trained)
        if self._unroller.options.is_real_time:
            lateness = rows["lateness"][rows["step_type"] != StepType.FIRST]
            np.add.at(self._lateness_counts, _LATENESS_EDGES.searchsorted(lateness), 1)
            self._periods += int(np.count_nonzero(rows["step_time"]))
            self._period_seconds += float(rows["step_time"].sum(dtype=np.float64))

    def update_counters(self, drained: bool = False) -> None:
        """Once the queue is `drained` for good, a step that failed is known to be lost too."""
        counters, before, timing = self._counters, self._at_launch, self._unroller.stats()
        arrived = counters.transitions - before.transitions
        lost = timing.env_steps - arrived if drained else timing.dropped_steps
        counters.dropped_steps = before.dropped_steps + lost
        counters.missed_ticks = before.missed_ticks + timing.missed_ticks
        counters.seconds = time.monotonic() - self._origin
        if bits := [status.constant_bits for status in self._unroller.statuses if status.env_steps]:
            counters.constant_bits = functools.reduce(operator.and_, bits)

    def _sample(self) -> None:
        counters = self._counters
        fraction = fraction_done(self._config, counters)
        sample = (time.monotonic(), counters.env_steps, counters.updates, fraction)
        if len(self._samples) > 1 and self._samples[-1][0] - self._samples[-2][0] < _SAMPLE_SECONDS:
            self._samples.pop()  # frequent summaries must not shorten the window
        self._samples.append(sample)

    def forget_rates(self) -> None:
        """Call it during a pause, which would otherwise count as slow progress."""
        newest = self._samples[-1]
        self._samples.clear()
        self._samples.append(newest)

    def _seconds_left(self) -> float | None:
        """The time before the first step went on starting up, and says nothing of the pace."""
        now, *_, fraction = newest = self._samples[-1]
        under_way = (sample for sample in self._samples if sample[1] > self._at_launch.env_steps)
        then, *_, before = next(under_way, newest)
        if fraction > before:
            return (1 - fraction) * (now - then) / (fraction - before)
        return 0.0 if fraction == 1 else None

    def figures(self, whole_launch: bool = False) -> Figures:
        """Rate and lateness are those of recent steps, unless `whole_launch`. What is unknown is None."""
        self._sample()
        counters, timing = self._counters, self._unroller.stats()
        seconds, steps, updates, _ = np.subtract(self._samples[-1], self._samples[0]).tolist()
        fraction, options = self._samples[-1][3], self._unroller.options
        can_count_misses = options.step_interval or not options.has_own_clock
        figures = {
            "env_steps": counters.env_steps,
            "num_env_steps": self._config.num_env_steps,
            "fraction": fraction,
            "updates": counters.updates,
            "iterations": counters.iterations,
            "episodes": counters.episodes,
            "collapses": counters.collapses,
            "rollbacks": counters.rollbacks,
            "residual_cuts": counters.floor.get("floor", {}).get("cuts", 0),
            "handovers": counters.handovers,
            "has_fallback": options.is_unsafe is not None,
            "violations": counters.violations,
            "mean_return": counters.mean_return,
            "success_rate": counters.success_rate,
            "reward_from": self._config.reward_from,
            "eval_return": counters.eval_return,
            "info": self.own_figures.at_episode_ends(),
            "eval_info": self.eval_info,
            "credited": {
                "mean_return": credited_return(counters.own_episodes),
                "eval_return": credited_return(counters.own_eval_episodes),
                "info": credited_info(counters.own_episodes),
                "eval_info": credited_info(counters.own_eval_episodes),
            },
            "missed_ticks": counters.missed_ticks if can_count_misses else None,
            "dropped_steps": counters.dropped_steps,
            "steps_without_action": timing.steps_without_action if options.is_in_background else None,
            "rate": timing.rate,
            "rate_asked": timing.rate_asked,
            "lateness_p99": timing.lateness_p99 if options.is_paced else None,
            "has_own_clock": options.has_own_clock,
            "queue_size": timing.queue_size,
            "queue_capacity": timing.queue_capacity,
            "queue_fill": timing.queue_size / timing.queue_capacity,
            "policy_lag": timing.policy_lag,
            "steps_per_second": steps / seconds,
            "updates_per_second": updates / seconds,
            "seconds": counters.seconds,
            "seconds_left": self._seconds_left(),
            "random_seed": counters.seed,
            "envs_per_unroller": self._unroller.num_envs // self._config.unroll.num_unrollers,
            "replay_steps": self._learner.replay_steps,
            **self._learner.figures(),
            "motors": self.motors,
        }
        if self._unroller.policies:
            figures["policy_returns"] = self.own_figures.policy_returns()
        if whole_launch and self._periods:
            figures["rate"] = self._periods / self._period_seconds
        if whole_launch and self._periods and options.is_paced:
            shares = self._lateness_counts.cumsum() / self._lateness_counts.sum()
            figures["lateness_p99"] = float(_LATENESS_EDGES.take(shares.searchsorted(0.99), mode="clip"))
        return {
            name: None if isinstance(value, float) and not math.isfinite(value) else value
            for name, value in figures.items()
        }
