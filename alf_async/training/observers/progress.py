"""Keeps the policy that has earned most, and puts it back when a later one collapses."""

import copy
import logging
import math
import statistics
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from alf_async.core.layout import Rows
from alf_async.core.safeguards import is_not_earned, recorded_shares
from alf_async.core.steps import StepType
from alf_async.training.agent.agent import UNNAMED
from alf_async.training.agent.stages import Stage, Weights
from alf_async.training.credit import Episode, EpisodeFollower, credited_return
from alf_async.training.ending import Ending
from alf_async.training.learners.outliers import is_wild
from alf_async.training.observer import Observer

_STRETCH_STEPS = 500  # A stretch is whole episodes, with this many steps and one for each env at least.
_ENDLESS_STEPS = 5000  # Without a time limit, an episode of this length may never end.
_STANDARD_ERRORS = 2.5  # Chance seldom makes two means differ by so many.
_REGAINED = 0.25  # An older policy must make up this share of the loss, or the newer one is the better start.
_REMEMBERED_SCORES = 20
_EARLY_STEPS = 6000

_logger = logging.getLogger("alf_async")


class _Policy(NamedTuple):
    weights: Weights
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
    steps: int


class _Returns:
    """Follows the episodes of training. Where they may be endless, it cuts them into pieces."""

    def __init__(self) -> None:
        self.are_pieces = self._has_time_limit = False
        self.forget()

    def forget(self) -> None:
        """What is under way now does not count."""
        self._follower = EpisodeFollower()
        self._cut_at: dict[int, tuple[float, int]] = {}  # by source, the episode's return and length

    def ended(self, rows: Rows) -> list[tuple[Episode, int]]:
        """Returns what ends in these rows, each with its length."""
        is_last, lengths = rows["step_type"] == StepType.LAST, rows["episode_length"]
        self._has_time_limit |= bool(rows["discount"][is_last].any())
        self.are_pieces = not self._has_time_limit and (self.are_pieces or lengths.max() > _ENDLESS_STEPS)
        is_bases = recorded_shares(rows) == 0  # What a base earns alone says nothing of the policy.
        ended = self._follower.ended(rows, ~(rows["greedy"] | is_bases))
        if not self.are_pieces:
            return [(episode, lengths.item(index)) for index, episode in ended.items()]
        pieces: list[tuple[Episode, int]] = []
        is_helped = is_not_earned(rows) | (is_bases & ~is_last)
        is_cut = is_last | is_helped | (lengths % _STRETCH_STEPS == 0)
        for row, has_help in zip(rows[is_cut], is_helped[is_cut], strict=True):
            total, length = float(row["episode_return"]), int(row["episode_length"])
            before = self._cut_at.pop(int(row["source"]), None)
            if has_help:
                continue
            self._cut_at[int(row["source"])] = total, length
            if before and 0 < (steps := length - before[1]) <= _STRETCH_STEPS:
                pieces.append(({"return": total - before[0], "helped": False}, steps))
        return pieces


class ProgressKeeper(Observer):
    """It judges by the episodes of training, so it costs the plant nothing until a policy collapses.

    The weights change all the time, so the return of two stretches goes to those from between the two. A
    policy that is put back is held for two stretches, which show whether it is still the better one.
    """

    _displaced: _Score | None  # It is set while the best is held in its place.
    _held_until: int  # in env steps, for a policy that ends no episode

    def on_start(self) -> None:
        # An agent's return depends on the others, so its fall need not be a collapse.
        self._is_on = bool(self.run.config.keep_progress) and UNNAMED in self.run.agent.members
        if self._is_on:
            self._member, self._returns = self.run.agent.members[UNNAMED], _Returns()
            self._begin()

    def on_rollback(self) -> None:
        """Its best must not displace the policy that somebody has chosen."""
        if self._is_on:
            self._returns.forget()
            self._begin()

    def _begin(self) -> None:
        self._best: _Score | None = None
        self._floor: float | None = None  # the first score; negative returns are halved from there
        self._variances = deque[float](maxlen=_REMEMBERED_SCORES)
        self._release()
        self._stretches = [_Stretch(self._policy_now())]
        self._began_trained = self._stretches[0].first.has_learned

    def on_rows(self, rows: Rows) -> None:
        if not self._is_on:
            return
        were_pieces, ended = self._returns.are_pieces, self._returns.ended(rows)
        if self._returns.are_pieces != were_pieces:  # The one kind of return says nothing of the other.
            self._begin()
        stretch = self._stretches[-1]
        stretch.episodes += [episode for episode, _ in ended]
        stretch.steps += sum(steps for _, steps in ended)
        if stretch.steps >= _STRETCH_STEPS and len(stretch.episodes) >= self.run.unroller.num_envs:
            self._end_stretch()
        elif self._displaced and self.run.counters.env_steps > self._held_until:
            self._release()

    def _end_stretch(self) -> None:
        ended, now = self._stretches[-2:], self._policy_now()
        self._stretches = [*ended, _Stretch(now)]
        # The very first stretch counts by itself, since a learner may spoil a good start at once.
        if len(ended) == 1 and self._floor is not None:
            return
        if score := _score(ended):
            self._judge(score if score.policy.has_learned else score._replace(policy=now))
        elif self._displaced:
            self._release()

    def _judge(self, score: _Score) -> None:
        best, displaced = self._best, self._displaced
        self._floor = score.mean if self._floor is None else self._floor
        self._variances += [score.variance] * (score.episodes > 1)
        if displaced and best and score.mean - displaced.mean < _REGAINED * (best.mean - displaced.mean):
            _logger.warning(
                "The policy that was put back earns only %.4g, so it was lucky before, or the plant or its "
                "task may have changed. Learning goes on from the policy that it replaced.",
                score.mean,
            )
            self._put_back(displaced.policy)
            self._best = displaced
            self._release()
        elif displaced:
            _logger.info("The policy that was put back earns %.4g, and learns on.", score.mean)
            self._best = score
            self._release()
        elif best and not self._is_finding_its_way() and self._has_collapsed(score, best):
            self._displaced = score._replace(policy=self._policy_now())
            self._held_until = self.run.counters.env_steps + 3 * max(best.steps, score.steps)
            self._give_way(score, best, "drives in its place")
        elif score.policy.has_learned and (
            not best or score.mean >= best.mean or is_wild(best.mean, usual=score.mean)
        ):
            self._best = score

    def on_end(self, ending: Ending) -> None:
        """No later episode will tell, so a fall does not count as spread. One episode may be bad luck."""
        if self._is_on and self._best and not self._displaced and ending.learner_can_be_saved:
            for last in map(_score, (self._stretches[-2:], self._stretches[-3:])):
                if last and last.episodes > 1 and self._has_collapsed(last._replace(variance=0), self._best):
                    self._give_way(last, self._best, "is the one that the run ends on")
                    return

    def _is_finding_its_way(self) -> bool:
        """A new policy's first falls teach it, and going back would keep it at its first timid gains."""
        progress = self._member.stages.progress
        return not self._began_trained and progress.env_steps < min(_EARLY_STEPS, progress.run_steps / 2)

    def _has_collapsed(self, score: _Score, best: _Score) -> bool:
        assert self._floor is not None
        has_much_to_lose = self._began_trained or best.mean > min(self._floor / 2, 0)
        if not has_much_to_lose or is_wild(best.mean, usual=score.mean):
            return False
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

    def _put_back(self, policy: _Policy) -> None:
        self._member.stages.hold(policy.weights)
        self._returns.forget()
        self._stretches = [_Stretch(policy)]

    def _release(self) -> None:
        self._displaced = None
        self._member.stages.release()

    def _policy_now(self) -> _Policy:
        """A correction that has only been tried at a part of its size has not shown what it earns."""
        stages, weights = self._member.stages, copy.deepcopy(self._member.algorithm.policy.state_dict())
        has_learned = stages.acts_by_learning and not {Stage.PHASING_IN, Stage.HELD_DOWN} & stages.current
        return _Policy(weights, self.run.counters.env_steps, has_learned)


def _score(stretches: list[_Stretch]) -> _Score | None:
    """It is None if every episode had help."""
    episodes = [episode for stretch in stretches for episode in stretch.episodes]
    if (mean := credited_return(episodes)) is None:
        return None
    variance = statistics.variance(each["return"] for each in episodes) if len(episodes) > 1 else 0.0
    return _Score(stretches[-1].first, mean, variance, len(episodes), sum(each.steps for each in stretches))
