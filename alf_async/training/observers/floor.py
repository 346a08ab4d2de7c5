"""Keeps comparing a correction with its base alone, and holds it to the size that it has earned."""

import dataclasses
import logging
import math
import statistics
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np

from alf_async.config.trainer_config import TrainerConfig
from alf_async.core.layout import Rows
from alf_async.core.safeguards import is_not_earned, recorded_shares
from alf_async.core.steps import StepType
from alf_async.training.agent.agent import UNNAMED, Agent
from alf_async.training.agent.floor import Floor
from alf_async.training.ending import Ending
from alf_async.training.learners.relabeling import LIVE, Relabeler
from alf_async.training.observer import Observer
from alf_async.unroll.group import UnrollerGroup

_BASE_SHARE = 1 / 20  # of the plant's steps
_SCORE_STEPS = 100  # A score is of this many steps at least.
_LONGEST_EPISODE = 2000  # in steps; longer ones would be too few to judge by
_LONGEST_PIECE = 500
_MOST_FORESEEN = 4  # times its loss so far is the score of a span that is broken off
_PIECES_IN_A_TURN = 3  # The first still shows what the correction left behind, and one may be cut.

_logger = logging.getLogger("alf_async")

_Scored: TypeAlias = tuple[bool, float, int]  # whether the base drove a span, what it earned, and its steps


@dataclasses.dataclass
class _Span:
    """An episode or a piece of one, for as long as the same one drives."""

    is_base: bool
    began_at: int  # the episode's length
    counts: bool = True
    is_lost: bool = False  # It has been scored before its end.
    earned: float = 0.0
    lowest: float = 0.0  # that it has stood at
    steps: int = 0


class FloorKeeper:
    """Scores a stream of rows for the Floor, and puts its verdict into the residual.

    It goes by episodes. Until one has ended, and for good once one has been too long, it goes by pieces that
    are as long as the algorithm's horizon.
    """

    def __init__(
        self,
        agent: Agent,
        config: TrainerConfig,
        unroller: UnrollerGroup,
        state: dict[str, Any],
        gives_turns: bool,
    ) -> None:
        """`state` is what `state()` gave in an earlier launch, or empty."""
        assert agent.residual
        self._agent, self._unroller, self._residual = agent, unroller, agent.residual
        self._gives_turns, self._has_own_rewards = gives_turns, config.reward_function is not None
        self._relabel = Relabeler(unroller.layout, None, config.reward_function, is_quiet=True)
        gamma = agent.members[UNNAMED].algorithm.gamma
        self._piece = max(round(1 / max(1 - gamma, 1 / _LONGEST_PIECE)), _SCORE_STEPS)
        if not (state or self._has_own_rewards) and (known := agent.residual.base_return) is not None:
            state = {
                "floor": {"scores": [(True, known)]},
                "by_episodes": True,
            }  # The run had no floor so far.
        self.floor = Floor(**state.get("floor", {}))
        self._by_episodes, self._is_endless = state.get("by_episodes", False), state.get("is_endless", False)
        self._owed_steps = 0.0  # to the base
        self._most_regained = state.get("most_regained", 0.0)  # by any span, from its lowest
        self._usual_steps, self._hopeless = 0, -math.inf
        self._forget_spans()
        if not math.isclose(self.floor.ceiling, float(agent.residual.ceiling), rel_tol=1e-6):
            self.forget_correction()

    def state(self) -> dict[str, Any]:
        kind = {"by_episodes": self._by_episodes, "is_endless": self._is_endless}
        return {"floor": vars(self.floor), **kind, "most_regained": self._most_regained}

    def forget_correction(self) -> None:
        """The residual has been given other weights."""
        self.floor.start_anew(float(self._residual.ceiling))
        self._forget_spans()

    def _forget_spans(self) -> None:
        self._episodes: dict[int, _Span] = {}  # by source, as the pieces are
        self._pieces: dict[int, _Span] = {}
        self._ended: dict[bool, list[tuple[float, int]]] = {True: [], False: []}  # by is_base

    def add(self, rows: Rows, may_send: bool = True) -> None:
        """A cut is sent to the plant from here, since the trainer may be a long way from its next sending."""
        residual, floor, before = self._residual, self.floor, self.floor.ceiling
        for is_base, earned, steps in self._ended_spans(self._relabel(rows, LIVE, is_of_this_run=True)):
            (ended := self._ended[is_base]).append((earned, steps))
            if sum(steps for _, steps in ended) >= _SCORE_STEPS:
                floor.add(statistics.fmean(earned for earned, _ in ended), is_base, float(residual.share))
                ended.clear()
                self._most_regained = max([self._most_regained, *floor.base_scores])
                self._hopeless = floor.alarming_score() - self._most_regained
                is_a_return = self._by_episodes and not self._has_own_rewards
                if is_base and is_a_return and residual.share > 0 and floor.base_scores:
                    residual.base_return = statistics.fmean(floor.base_scores)
            if not floor.ceiling:
                self._ended[False].clear()
        residual.is_bases_turn.fill_(self._is_a_turn_due())
        residual.turns_are_episodes.fill_(self._by_episodes)
        residual.ceiling.fill_(floor.ceiling)
        residual.is_checked = bool(floor.suspects)
        if may_send and floor.ceiling != before:
            self._unroller.update_parameter(self._agent.policy)

    def _is_a_turn_due(self) -> bool:
        floor, is_under_way = self.floor, bool(self._residual.is_bases_turn)
        steps = _SCORE_STEPS if self._by_episodes else _PIECES_IN_A_TURN * self._piece * len(self._pieces)
        if not (floor.ceiling and self._residual.share > 0 and self._gives_turns):
            self._owed_steps = 0
        elif floor.scores and not (floor.base_scores or is_under_way or self._owed_steps < 0):
            self._owed_steps = steps
        # A little may stay owed, or the steps that a turn has waited for would cost another episode.
        return self._owed_steps >= max(steps, 1) * (0.25 if is_under_way else 1)

    def _ended_spans(self, rows: Rows) -> Iterator[_Scored]:
        rows = rows[~rows["greedy"]]
        rewards = np.where(is_not_earned(rows), rows["reward"].clip(max=0), rows["reward"]).tolist()
        columns = rows[["source", "step_type", "episode_length", "discount"]].tolist()
        for row, reward, share in zip(columns, rewards, recorded_shares(rows).tolist(), strict=True):
            (source, step_type, length, discount), is_base = row, share == 0
            if step_type == StepType.FIRST:
                self._episodes[source], self._pieces[source] = _Span(is_base, 0), _Span(is_base, 0)
                continue
            episode = self._episodes.setdefault(source, _Span(is_base, length, counts=False))
            piece = self._pieces.setdefault(source, _Span(is_base, length, counts=False))
            self._owed_steps += _BASE_SHARE - piece.is_base
            for span in (episode, piece):
                span.earned, span.steps = span.earned + reward, span.steps + 1
                span.lowest = min(span.lowest, span.earned)
                span.counts &= span.began_at + span.steps == length  # No row was dropped.
            if (is_last := step_type == StepType.LAST) or length > _LONGEST_EPISODE:
                self._is_endless |= length > _LONGEST_EPISODE
                self._go_by(episodes=not self._is_endless)
            is_corrected = not (is_base or is_last)
            if self._by_episodes:
                yield from self._scored(episode, is_corrected, is_last, length)
            else:
                has_ended = piece.steps == self._piece or not discount  # A termination ends its earnings.
                yield from self._scored(piece, is_corrected, has_ended, self._piece)
            if not is_last:  # Nobody has answered a LAST row.
                episode.counts &= is_base == episode.is_base
                if is_base != piece.is_base or piece.steps >= self._piece:
                    self._pieces[source] = _Span(is_base, length, counts=is_base == piece.is_base)

    def _scored(self, span: _Span, is_corrected: bool, has_ended: bool, steps: int) -> Iterator[_Scored]:
        """A correction that has lost more than any span has won back does not get to finish its own."""
        if span.counts and has_ended:
            self._most_regained = max(self._most_regained, span.earned - span.lowest)
            self._usual_steps = steps
            yield span.is_base, span.earned, steps
        elif is_corrected and not span.is_lost and span.earned < self._hopeless:
            span.is_lost, whole = True, max(span.steps, self._usual_steps)
            if whole >= _SCORE_STEPS:  # In a mean with others, a part of the loss would hide the rest.
                self._ended[False].clear()
                loss = min(span.earned, 0) * (min(whole / span.steps, _MOST_FORESEEN) - 1)  # still to come
                yield False, span.earned + loss + self._most_regained, whole

    def _go_by(self, episodes: bool) -> None:
        if episodes != self._by_episodes:  # The one kind of score says nothing of the other.
            self._by_episodes, self._ended = episodes, {True: [], False: []}
            self.floor.start_anew(self.floor.checked[0] if self.floor.suspects else self.floor.ceiling)
            self.floor.scores, self.floor.checked, self._hopeless = [], Floor.checked, -math.inf


class FloorWatch(Observer):
    _keeper: FloorKeeper | None = None

    def __init__(self, on_new_policy: Callable[[], None]) -> None:
        self._on_new_policy = on_new_policy

    def on_start(self) -> None:
        run = self.run
        # The preflight sends no correction, and would compare the base with itself.
        if run.agent.residual and run.config.residual_floor and np.any(run.unroller.options.residual_scale):
            self._keeper = FloorKeeper(
                run.agent, run.config, run.unroller, run.counters.floor, gives_turns=True
            )
        self._lift_unless_kept()

    def on_rollback(self) -> None:
        if self._keeper:
            self._keeper.forget_correction()
        self._lift_unless_kept()

    def _lift_unless_kept(self) -> None:
        if not self._keeper and (residual := self.run.agent.residual) and residual.ceiling < 1:
            residual.phase_in_again(from_ceiling=True)
            self.run.counters.floor = {}

    def on_rows(self, rows: Rows) -> None:
        if self._keeper:
            floor, cuts = self._keeper.floor, self._keeper.floor.cuts
            self._keeper.add(rows, may_send=not self.run.control.is_stopping)
            self.run.counters.floor = self._keeper.state()
            if floor.cuts > cuts and floor.harm_is_new and not self.run.control.is_stopping:
                floor.harm_is_new = False
                self._learn_anew()

    def _learn_anew(self) -> None:
        run = self.run
        _logger.warning(
            "The correction had never done so badly, so the plant may have changed. A new one is learned "
            "from the steps that come now. To undo that, roll back to %s.",
            run.state.checkpoints.keep(run.state.save()),
        )
        run.agent.members[UNNAMED].stages.learn_anew()
        run.unroller.update_parameter(run.agent.policy)
        self._on_new_policy()

    def on_end(self, ending: Ending) -> None:
        if self._keeper and self._keeper.floor.suspects:
            _logger.warning(
                "The run ends while its correction is under suspicion, so the last checkpoint has %s of it. "
                "A resume or a play settles that within a few episodes.",
                f"{self._keeper.floor.ceiling:.0%}",
            )
