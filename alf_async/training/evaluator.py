"""Evaluation with the greedy policy. The trainer starts one, and polls for its result."""

import logging
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from alf_async.core.layout import Rows
from alf_async.core.steps import StepType
from alf_async.training.agent import Agent
from alf_async.unroll.async_unroller import AsyncUnroller
from alf_async.unroll.unroller import Unroller

_NICE = 10
_LONGEST_EPISODE = 100_000  # steps
_QUEUE_ROWS = 2048

_logger = logging.getLogger("alf_async")


class Evaluation(NamedTuple):
    env_steps: int  # of training, when the weights were taken
    returns: list[float]
    lengths: list[int]


class SameEnvEvaluator:
    """For when there is one robot: it plays greedy episodes between those of training."""

    def __init__(self, unroller: Unroller, episodes: int) -> None:
        self._unroller, self._episodes = unroller, episodes
        self.is_busy = False

    def start(self, agent: Agent, env_steps: int) -> None:
        self._unroller.ask_for_greedy_episodes(self._episodes)
        self._evaluation, self.is_busy = Evaluation(env_steps, [], []), True
        self._has_begun = self._is_over = False

    def watch(self, rows: Rows) -> None:
        """Takes every row of training."""
        if not self.is_busy or not len(rows := rows[rows["source"] == 0]):
            return
        ended = rows[rows["greedy"] & (rows["step_type"] == StepType.LAST)]
        self._evaluation.returns.extend(ended["episode_return"].tolist())
        self._evaluation.lengths.extend(ended["episode_length"].tolist())
        self._has_begun = self._has_begun or bool(rows["greedy"].any())
        went_on = self._has_begun and not rows["greedy"][-1]  # though the end of an episode was dropped
        self._is_over = went_on or len(self._evaluation.returns) == self._episodes

    def poll(self, timeout: float = 0) -> Evaluation | None:
        if not (self.is_busy and self._is_over):
            return None
        self.is_busy = False
        return self._evaluation if self._evaluation.returns else None


class SeparateEvaluator:
    """Has an env of its own, in a process that gives way to the learner and is paused between evaluations."""

    def __init__(self, unroller_arguments: dict[str, Any], episodes: int, cores: Sequence[int]) -> None:
        arguments = unroller_arguments.copy()
        arguments.update(name="evaluator", greedy=True, cores=cores, nice=_NICE)
        arguments.update(step_interval=0, max_env_steps=None, queue_size=_QUEUE_ROWS, on_full_queue="wait")
        arguments.update(num_unrollers=1, num_envs=1, env_processes=False, nodes=(), ray_address=None)
        arguments.update(has_own_clock=False, swap_between_episodes=False, priority=None, lock_memory=False)
        self.unroller = AsyncUnroller(**arguments)
        self._episodes = episodes
        self.is_busy = False

    def start(self, agent: Agent, env_steps: int) -> None:
        """Gives up any evaluation that is under way."""
        self.unroller.pause()
        self.unroller.gather_unroll_results()  # steps of the weights before
        self.unroller.update_parameter(agent, wait=True)
        self.unroller.resume()
        self._env_steps, self.is_busy = env_steps, True
        self._ended: defaultdict[int, list[tuple[float, int]]] = defaultdict(list)

    def poll(self, timeout: float = 0) -> Evaluation | None:
        if not self.is_busy:
            return None
        rows = self.unroller.gather_unroll_results(timeout=timeout).rows
        for row in rows[rows["step_type"] == StepType.LAST]:
            self._ended[int(row["source"])].append((float(row["episode_return"]), int(row["episode_length"])))
        if len(endless := rows[rows["episode_length"] >= _LONGEST_EPISODE]):
            _logger.warning(
                "An evaluation was cut short at an episode of %s steps. Give the env a TimeLimit.",
                f"{_LONGEST_EPISODE:,}",
            )
            return self._finish([(float(endless["episode_return"][0]), _LONGEST_EPISODE)])
        # Each env of a VectorEnv gives an equal share: the first episodes to end would be the short ones.
        share = math.ceil(self._episodes / self.unroller.num_envs)
        shares = [self._ended[source][:share] for source in range(self.unroller.num_envs)]
        if any(len(each) < share for each in shares):
            return None
        return self._finish(
            [episode for turn in zip(*shares, strict=True) for episode in turn][: self._episodes]
        )

    def _finish(self, episodes: list[tuple[float, int]]) -> Evaluation:
        self.unroller.pause()
        self.is_busy = False
        return Evaluation(self._env_steps, [each[0] for each in episodes], [each[1] for each in episodes])


Evaluator = SameEnvEvaluator | SeparateEvaluator
