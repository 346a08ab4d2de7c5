"""Has each pair of contestants play, with sides swapped after every game, and counts the results."""

import dataclasses
import io
import itertools
import logging
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from rich.console import Console
from rich.table import Table
from rich.text import Text

from alf_async.config.conf import has_saved_conf
from alf_async.core.agents import Sides, agent_column, side_of_each, stem_of
from alf_async.core.description import PlantDescription
from alf_async.core.errors import ConfError
from alf_async.core.layout import Rows
from alf_async.core.shell import conf_param
from alf_async.core.spaces import Array
from alf_async.core.steps import StepType
from alf_async.runs.trained_limits import keep_limits
from alf_async.runs.trust import Trust
from alf_async.tools.play.contestants import (
    MatchPolicy,
    Scripted,
    Trained,
    first_run_with_a_conf,
    read_contestant,
)
from alf_async.tools.play.player import AgentTotals
from alf_async.tools.trained_run import TrainedRun
from alf_async.training.observer import Every
from alf_async.training.terminal.console import say
from alf_async.unroll.group import UnrollerGroup
from alf_async.unroll.plant.joint_env import open_seated
from alf_async.unroll.policy.policy import Policy
from alf_async.unroll.spec import UnrollSpec

_Z = 1.96  # This gives a 95% interval.
_DRAW_MARGIN = 1e-6  # It is relative, since rewards are summed from float32.
_PROGRESS_SECONDS = 10

_logger = logging.getLogger("alf_async")


def wilson_interval(wins: int, games: int) -> tuple[float, float]:
    """Bounds the chance of a win. Unlike the mean's standard error, it holds when all games were won."""
    middle = (wins + _Z**2 / 2) / (games + _Z**2)
    half = _Z * math.sqrt(wins * (games - wins) / games + _Z**2 / 4) / (games + _Z**2)
    return max(middle - half, 0), min(middle + half, 1)


class Standings:
    def __init__(self, names: Sequence[str]) -> None:
        self._names, self.games = names, 0
        # Both have the shape [player, opponent].
        self.wins, self.draws = np.zeros((2, len(names), len(names)), int)

    def add(self, one: int, other: int, ones_score: float, others_score: float) -> None:
        self.games += 1
        if math.isclose(ones_score, others_score, rel_tol=_DRAW_MARGIN):
            self.draws[[one, other], [other, one]] += 1
        else:
            self.wins[(one, other) if ones_score > others_score else (other, one)] += 1

    def text(self) -> str:
        pairs = itertools.combinations(range(len(self._names)), 2)
        return "\n".join([*itertools.starmap(self._line, pairs), *[self._table()] * (len(self._names) > 2)])

    def _line(self, one: int, other: int) -> str:
        wins, draws, losses = self.wins[one, other], self.draws[one, other], self.wins[other, one]
        counts = f"{self._names[one]} against {self._names[other]}: {wins} won, {draws} drawn, {losses} lost"
        if not (decided := wins + losses):
            return f"{counts}. No game was decided."
        low, high = wilson_interval(wins, decided)
        return (
            f"{counts}. It won {wins / decided:.1%} of decided games (95% interval {low:.1%} to {high:.1%})."
        )

    def _table(self) -> str:
        games = (self.wins + self.wins.T + self.draws).sum(1)
        points = (self.wins + self.draws / 2).sum(1) / np.maximum(games, 1)
        order = np.argsort(-points, kind="stable").tolist()
        ranks = [str(rank) for rank in range(1, len(order) + 1)]
        caption = "Won-drawn-lost by the row's player. In its points, a draw is half a win."
        table = Table("", "Player", "Points", *(f"Against {rank}" for rank in ranks), box=None)
        for rank, one in zip(ranks, order, strict=True):
            cells = [
                ""
                if other == one
                else f"{self.wins[one, other]}-{self.draws[one, other]}-{self.wins[other, one]}"
                for other in order
            ]
            table.add_row(rank, Text(self._names[one]), f"{points[one]:.1%}", *cells)
        Console(file=(text := io.StringIO()), width=10_000).print(table)
        return "\n".join(["", *(line.rstrip() for line in text.getvalue().splitlines()), caption])


class Tournament:
    """The `Playlist` of a match. The first run among the players gives the env, its pace and its limits."""

    def __init__(
        self,
        names: Sequence[str],
        games_of_a_pair: int,
        overrides: Sequence[str],
        trusted: Sequence[str] = (),
    ) -> None:
        host = first_run_with_a_conf(names)
        trust = Trust(trusted, is_by_flag=True, own=host)
        self._contestants = [read_contestant(name, trust) for name in names]
        folders = [each.folder for each in self._contestants if isinstance(each, Trained)]
        self.run, self.root_dirs = TrainedRun(host, None, overrides), list(filter(has_saved_conf, folders))
        for each in self._contestants:
            if isinstance(each, Scripted):
                each.function()  # It is found before the env opens, and after the conf, which may import it.
        self._orders = [
            order
            for pair in itertools.combinations(range(1, len(names) + 1), 2)
            for order in (pair, pair[::-1])
        ]
        self.num_episodes = len(self._orders) * -(-games_of_a_pair // 2)
        self.standings, self._agents = Standings(names), AgentTotals()
        # Each seating has a hash of the last observation of each of its games.
        self._endings: defaultdict[bytes, list[int]] = defaultdict(list)
        self._progress = Every(_PROGRESS_SECONDS)

    def adapt_spec(self, spec: UnrollSpec) -> UnrollSpec:
        seating = partial(_in_turns, self.run.run_conf.trainer.agent_sides, self._orders)
        # All players drive one plant, so the tightest of their limits holds for each.
        kept = [each.kept_limits for each in self._contestants if isinstance(each, Trained)]
        make_policy, options = partial(MatchPolicy, self._contestants), keep_limits(spec.options, kept)
        spec = dataclasses.replace(spec, policy_factory=make_policy, options=options)
        return spec.with_env_opener(open_seated, seating).with_options(device="cpu", inference="inline")

    def begin(self, unroller: UnrollerGroup, manner: str) -> Any:
        for each in self._contestants:
            if isinstance(each, Trained):
                each.require_fit(PlantDescription.of(unroller.layout, unroller.options.step_interval))
        _logger.info("Playing %s games in the env of %s: %s.", self.num_episodes, self.run.root_dir, manner)
        return Policy()

    def note(self, rows: Rows) -> None:
        for index, step_type in enumerate(rows["step_type"].tolist()):
            self._agents.add(row := rows[index : index + 1])
            if step_type == StepType.LAST:
                [seating] = agent_column(row, "player")
                players = np.unique(seating)
                scores = [float(self._agents.totals[seating == player].mean()) for player in players]
                self.standings.add(*(players - 1).tolist(), *scores)
                last = [row[name] for name in row.dtype.names or () if name.startswith("observation/")]
                self._endings[seating.tobytes()].append(hash(b"".join(each.tobytes() for each in last)))
        if self._progress.is_due():
            _logger.info("Games played: %s of %s.", self.standings.games, self.num_episodes)

    def conclude(self) -> None:
        if not self.standings.games:
            return
        say(self.standings.text())
        for seating, endings in self._endings.items():
            if len(endings) > 2 and len(set(endings)) == 1:
                players = dict.fromkeys(np.frombuffer(seating, np.int32).tolist())
                _logger.warning(
                    "Every game with %s on the first side and %s on the second ended in the very same state. "
                    "If nothing in them is random, they are one game, and the interval is too narrow. Add "
                    "--sample.",
                    *(self._contestants[player - 1].name for player in players),
                )


def _in_turns(
    sides: Sides | None, orders: Sequence[tuple[int, ...]], agents: Sequence[str]
) -> Callable[[np.random.Generator], Array]:
    side = side_of_each(agents, sides)
    if side.max() != 1:
        stems = dict.fromkeys(map(stem_of, agents))
        teams = [[agent for agent in agents if stem_of(agent) == stem] for stem in stems]
        example = teams if len(teams) == 2 and len(repr(teams)) <= 300 else [["a", "b"], ["c"]]
        raise ConfError(
            f"A match needs two sides, and this env has {side.max() + 1}. Say who of {agents!r:.300} plays "
            f"together, as in: {conf_param('TrainerConfig.agent_sides', example)}"
        )
    turns = itertools.cycle(orders)
    return lambda _: np.array(next(turns))[side]
