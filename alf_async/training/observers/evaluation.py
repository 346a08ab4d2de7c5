"""Evaluates the greedy policy, every so many iterations."""

import abc
import logging
import math
import statistics
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from alf_async.core.layout import Rows, join_rows
from alf_async.core.steps import StepType
from alf_async.training.credit import Episode, EpisodeFollower, episode_at
from alf_async.training.ending import Ending
from alf_async.training.monitor import Figures
from alf_async.training.motor_work import MotorWork
from alf_async.training.observer import Observer
from alf_async.training.own_figures import OwnFigures
from alf_async.unroll.options import Actions, Driving, Faults, Inference, Safeguards
from alf_async.unroll.spec import UnrollSpec

_ITERATIONS = 1000  # between evaluations
_TRAINING_STEPS = 4  # for each step that the same env has spent on an evaluation
_NICE = 10
_LONGEST_EPISODE = 100_000  # steps
_QUEUE_ROWS = 2048
_POLL_SECONDS = 0.1
_OF_THE_PLANT = ("safe_action", "hold_action", "emergency_stop")

_logger = logging.getLogger("alf_async")


class Evaluation(NamedTuple):
    env_steps: int  # Training had come this far when the weights were taken.
    returns: list[float]
    lengths: list[int]
    own_figures: OwnFigures


class Evaluator(Observer, abc.ABC):
    def __init__(self, write: Callable[[Evaluation], None]) -> None:
        self._write = write
        self._evaluation: Evaluation | None = None  # It is set while one is under way.
        self._rested = 0  # This many iterations have passed since the last one ended.
        self._due_at = 0  # in env steps; it holds unless the conf gives an interval

    def on_iteration(self) -> None:
        self._rested = 0 if self._evaluation else self._rested + 1
        interval = self.run.config.eval_interval
        if self._rested >= (interval or _ITERATIONS) and (
            interval or self.run.counters.env_steps >= self._due_at
        ):
            self._begin()

    def _begin(self) -> None:
        own_figures = OwnFigures(self.run.config.num_eval_episodes, self.run.unroller.policies)
        self._evaluation, self._rested = Evaluation(self.run.counters.env_steps, [], [], own_figures), 0
        self._follower, self._episodes = EpisodeFollower(), list[Episode]()
        self._motors = MotorWork(self.run.unroller.layout, self.run.unroller.options)
        self._has_learned = self.run.agent.acts_by_learning
        self._start_playing()

    @abc.abstractmethod
    def _start_playing(self) -> None: ...

    def _conclude(self, evaluation: Evaluation) -> None:
        self._evaluation = None
        if evaluation.returns:
            self.run.counters.eval_return = mean = statistics.fmean(evaluation.returns)
            self.run.counters.own_eval_episodes = self._episodes if self._has_learned else []
            self.run.monitor.eval_info = evaluation.own_figures.at_episode_ends()
            self.run.monitor.motors["greedy"] = self._motors.in_all()
            self._write(evaluation)
            steps, episodes = f"{evaluation.env_steps:,}", len(evaluation.returns)
            _logger.info("Greedy return at step %s: %.1f over %d episodes", steps, mean, episodes)


class SameEnvEvaluator(Evaluator):
    """Plays greedy episodes between those of training, so that one robot is enough."""

    def _start_playing(self) -> None:
        self.run.unroller.statuses[0].greedy_episodes_wanted += self.run.config.num_eval_episodes
        self._has_begun = False

    def on_rows(self, rows: Rows) -> None:
        if not (evaluation := self._evaluation) or not len(rows := rows[rows["source"] == 0]):
            return
        ended = rows[rows["greedy"] & (rows["step_type"] == StepType.LAST)]
        evaluation.returns.extend(ended["episode_return"].tolist())
        evaluation.lengths.extend(ended["episode_length"].tolist())
        evaluation.own_figures.add_steps(rows[rows["greedy"]])
        evaluation.own_figures.add_ends(ended)
        self._motors.add(rows[rows["greedy"]])
        self._episodes += self._follower.ended(rows, rows["greedy"]).values()
        self._has_begun = self._has_begun or bool(rows["greedy"].any())
        # If the end of a greedy episode was dropped, only the steps of training after it show the end.
        went_on = self._has_begun and not rows["greedy"][-1]
        if went_on or len(evaluation.returns) == self.run.config.num_eval_episodes:
            self._due_at = self.run.counters.env_steps + _TRAINING_STEPS * sum(evaluation.lengths)
            self._conclude(evaluation)


class SeparateEvaluator(Evaluator):
    """Has an env of its own, in a process that gives way to the learner and is paused between evaluations."""

    def __init__(
        self, write: Callable[[Evaluation], None], spec: UnrollSpec, seed: int, cores: list[int]
    ) -> None:
        super().__init__(write)
        given = spec.options
        if given.is_real_time:
            _logger.warning(
                "Evaluation opens a second env and steps it unpaced, also during a pause. If there is "
                "only one plant, stop now and set TrainerConfig.eval_on_same_env = True."
            )
        groups = (Actions, Driving, Faults, Safeguards, *[Inference] * given.is_in_background)
        spec = replace(spec, options=given.only(*groups))
        spec = spec.with_options(
            info_keys=given.info_keys, seed=seed, builds_joint_policy=True, max_violations=None
        )
        spec = spec.with_options(**{name: getattr(given, name) for name in _OF_THE_PLANT})
        self._spec = spec.with_options(
            name="evaluator", greedy=True, cores=cores, nice=_NICE, queue_size=_QUEUE_ROWS
        )

    def on_start(self) -> None:
        spec = self._spec.with_options(level_seeds=self.run.config.eval_level_seeds, levels_repeat=True)
        if not self.run.control.is_stopping:
            self._unroller = self.run.session.open_helper("evaluator", spec)

    def on_status(self, figures: Figures) -> None:
        self._poll(timeout=0)

    def on_end(self, ending: Ending) -> None:
        run = self.run
        if ending.failures or ending.interruption:
            return
        run.state.save()  # Evaluation may be long, and whoever kills it must lose nothing.
        _logger.info("Evaluating the final policy.")
        self._begin()
        while self._evaluation and not ending.interruption:
            self._poll(_POLL_SECONDS)
        run.monitor.update_counters(drained=True)

    def _start_playing(self) -> None:
        """Gives up any evaluation that is under way."""
        self._unroller.pause()
        self._unroller.gather_unroll_results()  # This discards the steps of the weights before.
        self._unroller.update_parameter(self.run.agent, wait=True)
        self._unroller.resume()
        self._ended: defaultdict[int, list[tuple[Rows, Episode | None]]] = defaultdict(list)

    def _poll(self, timeout: float) -> None:
        if not (evaluation := self._evaluation):
            return
        rows = self._unroller.gather_unroll_results(timeout=timeout).rows
        wanted = self.run.config.num_eval_episodes
        evaluation.own_figures.add_steps(rows)
        self._motors.add(rows)
        episodes = self._follower.ended(rows)
        for index in np.flatnonzero(rows["step_type"] == StepType.LAST).tolist():
            self._ended[int(rows["source"][index])].append((rows.take([index]), episodes.get(index)))
        # Each env of a VectorEnv gives an equal share: the first episodes to end would be the short ones.
        share = math.ceil(wanted / self._unroller.num_envs)
        shares = [self._ended[source][:share] for source in range(self._unroller.num_envs)]
        if len(endless := rows[rows["episode_length"] >= _LONGEST_EPISODE]):
            _logger.warning(
                "An evaluation was cut short at an episode of %s steps. Give the env a TimeLimit.",
                f"{_LONGEST_EPISODE:,}",
            )
            ends, self._episodes = endless[:1], [episode_at(endless[:1])]
        elif all(len(each) == share for each in shares):
            chosen = [end for turn in zip(*shares, strict=True) for end in turn][:wanted]
            ends = join_rows([row for row, _ in chosen])
            self._episodes = [episode for _, episode in chosen if episode]
        else:
            return
        self._unroller.pause()
        evaluation.own_figures.add_ends(ends)
        returns, lengths = ends["episode_return"].tolist(), ends["episode_length"].tolist()
        self._conclude(evaluation._replace(returns=returns, lengths=lengths))
