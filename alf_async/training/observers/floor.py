"""Keeps comparing a correction with its base alone, and holds it to the size that it has earned."""

import dataclasses
import math
import statistics
from collections.abc import Iterator
from typing import Any

import numpy as np

from alf_async.core.layout import Rows
from alf_async.core.safeguards import is_not_earned
from alf_async.core.steps import StepType
from alf_async.training.agent.floor import Floor
from alf_async.training.agent.residual import Residual, recorded_shares
from alf_async.training.observer import Observer

_BASE_SHARE = 1 / 20  # of the plant's steps
_SCORE_STEPS = 100  # A score is of this many steps at least.
_LONGEST_EPISODE = 2000  # in steps; longer ones would be too few to judge by
_LONGEST_PIECE = 500
_PIECES_IN_A_TURN = 3  # The first still shows what the correction left behind, and one may be cut.


@dataclasses.dataclass
class _Span:
    """An episode or a piece of one, for as long as the same one drives."""

    is_base: bool
    total: float  # This and the next are the episode's, when the span began.
    length: int
    counts: bool = True
    total_before_help: float = math.inf

    def earned(self, total: float) -> float:
        return min(total, self.total_before_help) - self.total


class FloorKeeper:
    """Scores a stream of rows for the Floor, and puts its verdict into the residual.

    It goes by episodes. Until one has ended, and for good once one has been too long, it goes by pieces that
    are as long as the algorithm's horizon. `state` is what `state()` gave in an earlier launch, or empty.
    """

    def __init__(self, residual: Residual, gamma: float, state: dict[str, Any], gives_turns: bool) -> None:
        self._residual, self._gives_turns = residual, gives_turns
        self._piece = max(round(1 / max(1 - gamma, 1 / _LONGEST_PIECE)), _SCORE_STEPS)
        self.floor = Floor(**state.get("floor", {}) | {"ceiling": float(residual.ceiling)})
        self._by_episodes, self._is_endless = state.get("by_episodes", False), state.get("is_endless", False)
        self._owed_steps = 0.0  # to the base
        self._forget_spans()

    def state(self) -> dict[str, Any]:
        return {"floor": vars(self.floor), "by_episodes": self._by_episodes, "is_endless": self._is_endless}

    def forget_correction(self) -> None:
        """The residual has been given other weights."""
        self.floor.start_anew(float(self._residual.ceiling))
        self._forget_spans()

    def _forget_spans(self) -> None:
        self._episodes: dict[int, _Span] = {}  # by source, as the pieces are
        self._pieces: dict[int, _Span] = {}
        self._ended: dict[bool, list[tuple[float, int]]] = {True: [], False: []}  # by is_base

    def add(self, rows: Rows) -> None:
        residual, floor = self._residual, self.floor
        for is_base, earned, steps in self._ended_spans(rows[~rows["greedy"]]):
            (ended := self._ended[is_base]).append((earned, steps))
            if sum(steps for _, steps in ended) >= _SCORE_STEPS:
                floor.add(statistics.fmean(earned for earned, _ in ended), is_base, float(residual.share))
                ended.clear()
                if is_base and self._by_episodes and residual.share > 0 and floor.base_scores:
                    residual.base_return = statistics.fmean(floor.base_scores)
            if not floor.ceiling:
                self._ended[False].clear()
        turn_steps = (
            _SCORE_STEPS if self._by_episodes else _PIECES_IN_A_TURN * self._piece * len(self._pieces)
        )
        if not (floor.ceiling and residual.share > 0 and self._gives_turns):
            self._owed_steps = 0
        elif floor.scores and not (floor.base_scores or residual.is_bases_turn or self._owed_steps < 0):
            self._owed_steps = turn_steps
        # A little may stay owed, or the steps that a turn has waited for would cost another episode.
        is_due = self._owed_steps >= max(turn_steps, 1) * (0.25 if residual.is_bases_turn else 1)
        residual.is_bases_turn.fill_(is_due)
        residual.turns_are_episodes.fill_(self._by_episodes)
        residual.ceiling.fill_(floor.ceiling)

    def _ended_spans(self, rows: Rows) -> Iterator[tuple[bool, float, int]]:
        """Yields for each whether the base drove it, what it earned, and its steps."""
        columns = rows[
            ["source", "step_type", "episode_return", "episode_length", "reward", "discount"]
        ].tolist()
        flags = (recorded_shares(rows) == 0).tolist(), is_not_earned(rows).tolist()
        for row, is_base, is_helped in zip(columns, *flags, strict=True):
            source, step_type, total, length, reward, discount = row
            if step_type == StepType.FIRST:
                self._episodes[source], self._pieces[source] = _Span(is_base, 0, 0), _Span(is_base, 0, 0)
                continue
            episode = self._episodes.setdefault(source, _Span(is_base, total, length, counts=False))
            piece = self._pieces.setdefault(source, _Span(is_base, total, length, counts=False))
            self._owed_steps += _BASE_SHARE - piece.is_base
            for span in (episode, piece) if is_helped else ():
                span.total_before_help = min(span.total_before_help, total - reward)
            is_last, steps = step_type == StepType.LAST, length - piece.length
            if length > _LONGEST_EPISODE or is_last:
                self._is_endless |= length > _LONGEST_EPISODE
                self._go_by(episodes=not self._is_endless)
            if self._by_episodes:
                if is_last and episode.counts:
                    yield episode.is_base, episode.earned(total), length
            # A piece that terminates earns nothing more. One that has lost its last row is too long.
            elif piece.counts and (steps == self._piece or (steps < self._piece and not discount)):
                yield piece.is_base, piece.earned(total), self._piece
            if not is_last:  # Nobody has answered a LAST row.
                episode.counts &= is_base == episode.is_base
                if is_base != piece.is_base or not 0 < steps < self._piece:
                    self._pieces[source] = _Span(is_base, total, length, counts=is_base == piece.is_base)

    def _go_by(self, episodes: bool) -> None:
        if episodes != self._by_episodes:  # The one kind of score says nothing of the other.
            self._by_episodes, self._ended = episodes, {True: [], False: []}
            self.floor.start_anew(self.floor.checked[0] if self.floor.suspects else self.floor.ceiling)
            self.floor.scores = []


class FloorWatch(Observer):
    _keeper: FloorKeeper | None = None

    def on_start(self) -> None:
        run = self.run
        if not (residual := run.agent.residual):
            return
        residual.is_bases_turn.fill_(False)
        # The preflight sends no correction, and would compare the base with itself.
        if run.config.residual_floor and np.any(run.unroller.options.residual_scale):
            [member] = run.agent.members.values()
            self._keeper = FloorKeeper(residual, member.algorithm.gamma, run.counters.floor, gives_turns=True)
        elif residual.ceiling < 1:
            residual.phase_in_again(from_ceiling=True)
            run.counters.floor = {}

    def on_rows(self, rows: Rows) -> None:
        if self._keeper:
            self._keeper.add(rows)
            self.run.counters.floor = self._keeper.state()

    def on_rollback(self) -> None:
        if self._keeper:
            self._keeper.forget_correction()
