"""Keeps the policy that has earned most, and puts it back when a later one collapses."""

import copy
import logging
import math
import statistics
from collections import Counter, deque
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from alf_async.core.layout import Rows
from alf_async.core.steps import StepType
from alf_async.training.agent.agent import UNNAMED
from alf_async.training.credit import Episode, EpisodeFollower, credited_return
from alf_async.training.ending import Ending
from alf_async.training.learners.outliers import is_wild
from alf_async.training.observer import Observer

_STRETCH_STEPS = 500  # A stretch is whole episodes, with this many steps and one for each env at least.
_ENDLESS_STEPS = 5000  # If no episode has ended after these, each stretch of an env counts as one.
_STANDARD_ERRORS = 2.5  # Chance seldom makes two means differ by so many.
_REMEMBERED_SCORES = 20
_COUNTERS = ("iteration", "env_steps")  # These entries of a policy are the run's, and never go back.

_logger = logging.getLogger("alf_async")


class _Policy(NamedTuple):
    weights: dict[str, Any]
    env_steps: int
    has_learned: bool


@dataclass
class _Stretch:
    first: _Policy  # as it was when the stretch began
    episodes: list[Episode] = field(default_factory=list)
    steps: int = 0


class _Score(NamedTuple):
    policy: _Policy
    mean: float
    variance: float  # of the returns; 0 for a single one
    episodes: int


class ProgressKeeper(Observer):
    """It judges by the episodes of training, so it costs the plant nothing until a policy collapses.

    The weights change all the time, so the return of two stretches goes to those from between the two. A
    policy that is put back is held for two stretches, which show whether it is still the better one.
    """

    def on_start(self) -> None:
        run = self.run
        # An agent's return depends on the others, so its fall need not be a collapse.
        self._is_on = bool(run.config.keep_progress) and UNNAMED in run.agent.members
        self._is_endless = False
        self._steps, self._sums = Counter[int](), dict[int, float]()  # by source, until an episode ends
        if self._is_on:
            self._member = run.agent.members[UNNAMED]
            self._forget()

    def _forget(self) -> None:
        self._best: _Score | None = None
        self._displaced: _Score | None = None  # It is set while the best is held in its place.
        self._floor: float | None = None  # the first score; negative returns are halved from there
        self._variances = deque[float](maxlen=_REMEMBERED_SCORES)
        self._follower = EpisodeFollower()
        self._stretches = [_Stretch(self._policy_now())]

    def on_rows(self, rows: Rows) -> None:
        if not self._is_on:
            return
        for episode, steps in self._ended(rows):
            stretch = self._stretches[-1]
            stretch.episodes.append(episode)
            stretch.steps += steps
        stretch = self._stretches[-1]
        if stretch.steps >= _STRETCH_STEPS and len(stretch.episodes) >= self.run.unroller.num_envs:
            self._stretches = [*self._stretches[-2:], _Stretch(self._policy_now())]
            ended = self._stretches[:-1]
            # The first stretch counts by itself, since a learner may spoil a good start at once.
            if (len(ended) == 2 or self._floor is None) and (score := _score(ended)):
                is_of_the_warm_up = not score.policy.has_learned
                self._judge(score._replace(policy=self._stretches[-1].first) if is_of_the_warm_up else score)

    def _ended(self, rows: Rows) -> list[tuple[Episode, int]]:
        """Returns the episodes that end in these rows, each with its length."""
        if self.run.counters.episodes and self._is_endless:
            self._is_endless = False
            self._release()
            self._forget()  # The sums of stretches cannot be compared with the returns of episodes.
        ended = self._follower.ended(rows, ~rows["greedy"])
        if self.run.counters.episodes:
            return [(episode, rows["episode_length"].item(index)) for index, episode in ended.items()]
        pieces = []
        steps = rows[(rows["step_type"] == StepType.MID) & ~rows["intervened"]]
        for source, reward in zip(steps["source"].tolist(), steps["reward"].tolist(), strict=True):
            self._steps[source] += 1
            self._sums[source] = self._sums.get(source, 0.0) + reward
            if self._steps[source] % _STRETCH_STEPS == 0:
                piece = {"return": self._sums.pop(source), "helped": False}
                pieces += [(piece, _STRETCH_STEPS)] * (self._steps[source] > _ENDLESS_STEPS)
        self._is_endless |= bool(pieces)
        return pieces

    def _judge(self, score: _Score) -> None:
        best, displaced = self._best, self._displaced
        self._floor = score.mean if self._floor is None else self._floor
        self._variances += [score.variance] * (score.episodes > 1)
        if displaced and displaced.mean > score.mean:
            _logger.warning(
                "The policy of step %s now earns only %.4g, so the plant or its task has changed. Learning "
                "goes on from the policy that it replaced.",
                *(f"{score.policy.env_steps:,}", score.mean),
            )
            self._put_back(displaced.policy)
            self._best = displaced
            self._release()
        elif displaced:
            _logger.info("The policy that was put back earns %.4g, and learns on.", score.mean)
            self._best = score
            self._release()
        elif best and not is_wild(best.mean, usual=score.mean) and self._has_collapsed(score, best):
            self._displaced = score._replace(policy=self._policy_now())
            self._give_way(score, best, "drives in its place")
        elif score.policy.has_learned and (
            not best or score.mean >= best.mean or is_wild(best.mean, usual=score.mean)
        ):
            self._best = score

    def on_end(self, ending: Ending) -> None:
        """No later episode will tell, so the last stretch is enough, unless it is one unlucky episode."""
        if self._is_on and self._best and not self._displaced and ending.learner_can_be_saved:
            last = _score(self._stretches[-2:])
            if last and last.episodes > 1 and self._has_collapsed(last, self._best):
                self._give_way(last, self._best, "is the one that the run ends on")

    def _has_collapsed(self, score: _Score, best: _Score) -> bool:
        assert self._floor is not None
        usual = statistics.median(self._variances or [0])  # Two episodes may be alike by chance.
        error = math.sqrt(sum(max(each.variance, usual) / each.episodes for each in (best, score)))
        half = max(best.mean - self._floor, abs(best.mean)) / 2
        return best.mean - score.mean > max(half, _STANDARD_ERRORS * error)

    def _give_way(self, score: _Score, best: _Score, outcome: str) -> None:
        _logger.warning(
            "The policy has collapsed: its return fell from %.4g to %.4g. That of step %s %s.",
            *(best.mean, score.mean, f"{best.policy.env_steps:,}", outcome),
        )
        self.run.counters.collapses += 1
        self._put_back(best.policy)
        self._member.stages.hold(True)

    def _put_back(self, policy: _Policy) -> None:
        """The episodes under way, and those so far, are no longer this policy's."""
        own = self._member.algorithm.policy
        own.load_state_dict(policy.weights | {name: getattr(own, name) for name in _COUNTERS})
        self._follower, self._stretches = EpisodeFollower(), [_Stretch(self._policy_now())]

    def _release(self) -> None:
        self._displaced = None
        self._member.stages.hold(False)

    def _policy_now(self) -> _Policy:
        weights = copy.deepcopy(self._member.algorithm.policy.state_dict())
        return _Policy(weights, self.run.counters.env_steps, self._member.stages.acts_by_learning)


def _score(stretches: list[_Stretch]) -> _Score | None:
    """It is None if a person helped in every episode."""
    episodes = [episode for stretch in stretches for episode in stretch.episodes]
    if (mean := credited_return(episodes)) is None:
        return None
    variance = statistics.variance(each["return"] for each in episodes) if len(episodes) > 1 else 0.0
    return _Score(stretches[-1].first, mean, variance, len(episodes))
