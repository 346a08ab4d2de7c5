"""Lets a step be learned from as if it had aimed at a goal that its episode reached later.

This is hindsight experience replay (Andrychowicz et al. 2017). It is one stage of sampling, so replay and the
files keep what really happened.
"""

import contextlib
import copy
import logging
import math
import pickle
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from alf_async.algorithms.algorithm import OffPolicyAlgorithm
from alf_async.config.trainer_config import TrainerConfig
from alf_async.core.layout import Layout
from alf_async.core.spaces import Array
from alf_async.training.learners.prior_data import Draws
from alf_async.training.learners.replay import Indices, Paths, ReplayBuffer
from alf_async.unroll.plant.goals import ACHIEVED, DESIRED, GoalRules, has_goals

_ACHIEVED, _DESIRED = f"observation/{ACHIEVED}", f"observation/{DESIRED}"
_SETTING = "TrainerConfig.hindsight_share"
_MOST_STEPS_AHEAD = 200
# Rounding and noise may put a step on the other side of a threshold, so a few rewards may differ.
_FEW_MISFITS, _MISFIT_SHARE = 5, 0.1
_PATIENCE_STEPS = 500  # By then some reward must have depended on the goal.
_STEPS_AT_ONCE = 32  # New steps wait for each other, since one alone takes as long as many.
_ROUNDING = 1e-5
_LEAST_BATCH, _TRIALS = 16, 8

_logger = logging.getLogger("alf_async")


def hindsight_for(
    config: TrainerConfig, layout: Layout, algorithm: OffPolicyAlgorithm, random: np.random.Generator
) -> "Hindsight | None":
    """Returns None for an env without goals, and also, after saying why, where they cannot be used."""
    if not (layout.goal_rules and config.hindsight_share and algorithm.learns):
        return None
    rules: GoalRules = pickle.loads(layout.goal_rules)
    if obstacle := rules.obstacle or _obstacle_in(layout):
        _logger.warning("%s", why_not(obstacle))
        return None
    return Hindsight(rules, list(layout.env_info), config.hindsight_share, algorithm.gamma, random)


def _obstacle_in(layout: Layout) -> str | None:
    if not has_goals(layout.observation_space):
        return (
            f"a wrapper takes {ACHIEVED} and {DESIRED} out of the observation. Leave it out: every built-in "
            "algorithm takes a Dict."
        )
    shapes = [getattr(layout.specs["observation"][name], "shape", None) for name in (ACHIEVED, DESIRED)]
    if None in shapes or shapes[0] != shapes[1]:
        return f"{ACHIEVED} and {DESIRED} are not two arrays of one shape. Make them so with a wrapper."
    return "the stored actions of the base_policy aim at the real goals." if layout.has_base else None


def why_not(reason: str) -> str:
    return f"The run does not learn in hindsight, since {reason} To do without, set {_SETTING} = 0."


class Hindsight:
    """Gives sampled paths other goals, for as long as the env's rules explain the rewards of its steps."""

    def __init__(
        self, rules: GoalRules, info_keys: list[str], share: float, gamma: float, random: np.random.Generator
    ) -> None:
        assert rules.compute_reward
        self._rules, self._info_keys, self._share = rules, info_keys, share
        self._gamma, self._random = gamma, random
        # The discount leaves little value in a goal that lies further ahead.
        self._steps_ahead = round(1 / max(1 - gamma, 1 / _MOST_STEPS_AHEAD))
        self._reward = _Batched(rules.compute_reward, *rules.reward_changes)
        self._terminated = rules.compute_terminated and _Batched(rules.compute_terminated)
        self._is_off = self._prior_is_off = False
        self._prior: ReplayBuffer | None = None
        self._waiting: Indices = np.zeros(0, np.intp)
        self._steps, self._misfits, self._telling_steps = 0, Counter[bool](), Counter[bool]()  # by is_prior
        # A step's shortfall is how much more it would have earned at its goal, whatever else it cost. These
        # are the largest so far, and the least of the steps that went on and of those that terminated.
        self._largest, self._least_going_on, self._least_ending = 0.0, math.inf, math.inf
        self._going_on_pays = False
        self._asks_for_endings = False  # Many a compute_terminated is never true, and takes no batch.

    @property
    def _depends_on_goal(self) -> bool:
        return self._largest > 0

    def _serves(self, buffer: ReplayBuffer) -> bool:
        return not (self._is_off or (self._prior_is_off and buffer is self._prior))

    # New steps

    def observe(self, buffer: ReplayBuffer, indices: Indices, is_prior: bool) -> Draws:
        """Takes new transitions, and returns them as the steps of another env that all reach their goals.

        The running statistics must see those too. Otherwise rewards that have never come and goals that have
        never varied would have no scale.
        """
        if is_prior:
            self._prior = buffer
        else:
            self._waiting = np.append(self._waiting, indices)
            if len(self._waiting) < _STEPS_AT_ONCE:
                return []
            indices, self._waiting = self._waiting[buffer.holds(self._waiting)], self._waiting[:0]
        if len(indices) and self._serves(buffer):
            with self._giving_up_on_error():
                self._check(buffer, indices, is_prior)
                if self._depends_on_goal and self._serves(buffer):
                    return [self._as_successes(buffer, indices)]
        return []

    def _check(self, buffer: ReplayBuffer, indices: Indices, is_prior: bool) -> None:
        """Holds the rules against the stored rewards, and learns from those which of them end an episode."""
        later = buffer.successor(indices)
        # An env that changes its goal in a step may reward that step by the old goal or by the new one.
        goals = [(_DESIRED, later), (_DESIRED, indices), (_ACHIEVED, later)]
        pairs = np.tile(later, 3), np.concatenate([self._goals(buffer, *each) for each in goals])
        computed, by_old_goal, if_reached = self._ask(self._reward, buffer, *pairs).reshape(3, -1)
        if self._terminated and not self._asks_for_endings:
            self._asks_for_endings = bool(self._ask(self._terminated, buffer, *pairs).any())
        stored, ended = buffer.column("reward", later), buffer.column("discount", later) == 0
        fits_new, fits_old = np.abs([computed, by_old_goal] - stored) <= _ROUNDING + 1e-3 * np.abs(stored)
        fits, shortfall = fits_new | fits_old, if_reached - np.where(fits_new, computed, by_old_goal)
        self._largest = shortfall.max(initial=self._largest, where=fits)
        self._least_going_on = shortfall.min(initial=self._least_going_on, where=fits & ~ended)
        self._least_ending = shortfall.min(initial=self._least_ending, where=fits & ended)
        self._going_on_pays |= bool((fits & ~ended & (stored > 0)).any())
        # A step that was stored without the `info` that its reward needs says nothing.
        is_misfit = ~fits & (np.isfinite(computed) | (not self._info_keys))
        # Under a sparse reward, any rule explains the steps that miss the goal.
        is_telling = is_misfit | (fits & (shortfall < self._largest - _ROUNDING))
        self._telling_steps[is_prior] += int(is_telling.sum())
        self._misfits[is_prior] += int(is_misfit.sum())
        allowed = max(_FEW_MISFITS, _MISFIT_SHARE * self._telling_steps[is_prior])
        if self._misfits[is_prior] > allowed:
            self._refuse_rewards(computed[is_misfit][0], stored[is_misfit][0], is_prior)
            return
        self._steps += int(fits.sum())
        if self._steps >= _PATIENCE_STEPS and not self._depends_on_goal:
            self._give_up(
                "the env's compute_reward gives the same for a goal that was reached as for the real "
                "one. It must judge by its first two arguments."
            )

    def _refuse_rewards(self, computed: float, stored: float, is_prior: bool) -> None:
        finding = f"compute_reward gives {computed:.6g} for a step whose reward is {stored:.6g}"
        if is_prior:
            self._prior_is_off = True
            _logger.warning("The prior data is not learned from in hindsight, since %s.", finding)
        else:
            self._give_up(
                f"{finding}. Whatever changes the goals, or changes the reward and is no RewardWrapper, "
                "needs a compute_reward to match. Of `info`, that gets the create_environment.info_keys."
            )

    def _as_successes(self, buffer: ReplayBuffer, indices: Indices) -> tuple[ReplayBuffer, Indices]:
        later = buffer.successor(indices)
        goals, sources = self._goals(buffer, _ACHIEVED, later), ~buffer.column("source", later)
        rewards, discounts = self._judge(buffer, later, goals)
        columns = {_DESIRED: goals, "reward": rewards, "discount": discounts, "source": sources}
        is_known = np.isfinite(rewards)
        return self._view(buffer, {name: each[is_known] for name, each in columns.items()}), indices[is_known]

    # Sampling

    def relabel(self, buffer: ReplayBuffer, starts: Indices, paths: Paths) -> tuple[ReplayBuffer, Paths]:
        """Returns the buffer from which to read the observations of this batch, and its new paths."""
        chosen = np.flatnonzero(self._random.random(len(starts)) < self._share)
        if len(chosen) and self._depends_on_goal and self._serves(buffer):
            with self._giving_up_on_error():
                return self._relabel(buffer, starts, chosen, Paths(*map(np.array, paths)))
        return buffer, paths

    def _relabel(
        self, buffer: ReplayBuffer, starts: Indices, chosen: Indices, paths: Paths
    ) -> tuple[ReplayBuffer, Paths]:
        steps, each = len(paths.rewards), np.arange(len(chosen))
        walk = _walk(buffer, starts[chosen], steps, self._steps_ahead)
        lengths = np.count_nonzero(walk[1:] != walk[:-1], axis=0)
        goals = self._goals(buffer, _ACHIEVED, walk[1 + self._random.integers(lengths), each])

        judged = self._judge(buffer, walk[1 : steps + 1].ravel(), np.concatenate([goals] * steps))
        rewards, discounts = (column.reshape(steps, -1) for column in judged)
        # A path now ends where its new goal ends the episode.
        lengths = np.minimum(lengths, 1 + np.count_nonzero(discounts[:-1].cumprod(axis=0), axis=0))
        is_known = np.isfinite(rewards).all(0)
        chosen, each, lengths = chosen[is_known], each[is_known], lengths[is_known]
        paths.last[chosen] = walk[lengths, each]
        paths.rewards[:, chosen] = rewards[:, each]
        paths.reward_weights[:, chosen] *= np.arange(steps)[:, None] < lengths
        paths.discount[chosen] = self._gamma**lengths * discounts[lengths - 1, each]
        return self._view(buffer, {_DESIRED: goals[each]}, chosen), paths

    def _judge(self, buffer: ReplayBuffer, rows: Indices, goals: Array) -> tuple[Array, Array]:
        """Returns the reward and the discount that the step into each row would have had, with that goal."""
        rewards, nearest = self._ask(self._reward, buffer, rows, goals), self._least_going_on - _ROUNDING
        ends = np.zeros(len(rows), bool)
        if self._terminated and self._asks_for_endings:
            ends |= self._ask(self._terminated, buffer, rows, goals) > 0
        # Many envs end at the goal and have no compute_terminated to say so. There, a step ends its episode
        # if it comes nearer than any that went on. Until one has, that is presumed, unless going on pays.
        is_presumed = not (self._terminated or self._going_on_pays)
        if nearest > 0 and (self._least_ending < nearest or is_presumed):
            ends |= self._if_reached(buffer, rows) - rewards < nearest
        # A real ending, such as a fall, holds for any goal, unless the real goal has brought it about.
        if len(at := np.flatnonzero(buffer.column("discount", rows) == 0)):
            ended, stored = rows[at], buffer.column("reward", rows[at])
            is_by_goal = self._if_reached(buffer, ended) - stored <= self._least_going_on + _ROUNDING
            is_by_goal &= stored > rewards[at] + _ROUNDING
            if self._terminated and self._asks_for_endings:
                is_by_goal |= (
                    self._ask(self._terminated, buffer, ended, self._goals(buffer, _DESIRED, ended)) > 0
                )
            ends[at] |= ~is_by_goal
        return rewards, np.logical_not(ends).astype(np.float32)

    def _if_reached(self, buffer: ReplayBuffer, rows: Indices) -> Array:
        return self._ask(self._reward, buffer, rows, self._goals(buffer, _ACHIEVED, rows))

    def _ask(self, rule: "_Batched", buffer: ReplayBuffer, rows: Indices, goals: Array) -> Array:
        info = {key: buffer.column(f"env_info/{key}", rows) for key in self._info_keys}
        return rule(self._goals(buffer, _ACHIEVED, rows), goals, info)

    def _goals(self, buffer: ReplayBuffer, name: str, rows: Indices) -> Array:
        goals = buffer.column(name, rows)
        return goals[:, -1] if self._rules.is_stacked else goals

    def _view(self, buffer: ReplayBuffer, columns: dict[str, Array], at: Any = slice(None)) -> ReplayBuffer:
        """Returns the buffer as one batch sees it, whose samples `at` have other values in these columns."""

        def column(name: str, indices: Indices) -> Array:
            values = buffer.column(name, indices)
            if (new := columns.get(name)) is not None:  # All the frames of a stack get the same goal.
                values[at] = np.expand_dims(new, tuple(range(1, 1 + values.ndim - new.ndim)))
            return values

        view = copy.copy(buffer)
        view.on_device = buffer.on_device and buffer.on_device.without(columns)
        view.column = column  # type: ignore[method-assign]
        return view

    @contextlib.contextmanager
    def _giving_up_on_error(self) -> Iterator[None]:
        try:
            yield
        except _RuleFailed as failure:
            self._give_up(
                f"the learner's copy of the env's goal methods fails with {failure}. That copy has the env's "
                "plain attributes, as they were before the first reset, and of `info` only the "
                "create_environment.info_keys. It cannot reach the plant."
            )

    def _give_up(self, reason: str) -> None:
        self._is_off = True
        _logger.warning("%s", why_not(reason))


def _walk(buffer: ReplayBuffer, starts: Indices, least: int, most: int) -> Indices:
    """Returns [steps + 1, starts]: the rows that follow each start. The newest of an episode is repeated."""
    walk = [starts]
    while len(walk) <= max(least, most):
        walk.append(buffer.successor(walk[-1]))
        if len(walk) > least and len(walk) % 16 == 0 and (walk[-1] == walk[-2]).all():
            break
    return np.concatenate(walk).reshape(len(walk), -1)


class _RuleFailed(Exception):
    pass


class _Batched:
    """Calls one of the env's methods for many steps: at once if that gives the same, or else one by one."""

    def __init__(self, method: Callable[..., Any], *changes: Callable[[Any], Any]) -> None:
        self._method, self._changes, self._trials = method, changes, _TRIALS
        # A batch's `info` is a dict of arrays, or an array of dicts as Stable-Baselines3 gives it.
        self._forms: list[Callable[[dict[str, Array], int], Any]] = [lambda info, count: info, _dicts]

    def __call__(self, achieved: Array, desired: Array, info: dict[str, Array]) -> Array:
        while self._forms and (count := len(achieved)) >= _LEAST_BATCH:
            with contextlib.suppress(Exception):
                results = self._call(achieved.copy(), desired.copy(), self._forms[0](info, count))
                results = np.asarray(results, np.float32).reshape(count)
                if not self._trials or self._passes_a_trial(results, achieved, desired, info):
                    return results
            self._forms, self._trials = self._forms[1:], _TRIALS
        return self._one_by_one(achieved, desired, info)

    def _passes_a_trial(
        self, results: Array, achieved: Array, desired: Array, info: dict[str, Array]
    ) -> bool:
        self._trials -= 1
        some = slice(None, None, 1 + len(results) // 200)
        truth = self._one_by_one(achieved[some], desired[some], {key: info[key][some] for key in info})
        return np.allclose(results[some], truth, 1e-4, 1e-6, equal_nan=True)

    def _one_by_one(self, achieved: Array, desired: Array, info: dict[str, Array]) -> Array:
        try:
            results = list(map(self._call, achieved.copy(), desired.copy(), _dicts(info, len(achieved))))
            return np.array(results, np.float32).reshape(len(achieved))
        except Exception as error:
            raise _RuleFailed(f"{type(error).__name__}: {error!s:.200}") from None

    def _call(self, *arguments: Any) -> Any:
        result = self._method(*arguments)
        for change in self._changes:
            result = change(result)
        return result


def _dicts(info: dict[str, Array], count: int) -> Array:
    if not info:
        return np.full(count, {})
    return np.array([dict(zip(info, values, strict=True)) for values in zip(*info.values(), strict=True)])
