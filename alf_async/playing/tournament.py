"""Has each pair of contestants play, with sides swapped after every game, and counts the results."""

import dataclasses
import itertools
import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from alf_async.core.description import PlantDescription
from alf_async.core.errors import ConfError
from alf_async.core.joint import Sides, agent_column, side_of_each, stem_of
from alf_async.core.layout import Rows
from alf_async.core.shell import conf_param
from alf_async.core.spaces import Array
from alf_async.core.steps import StepType
from alf_async.plant.joint_env import open_seated
from alf_async.playing.contestants import (
    MatchPolicy,
    Scripted,
    Trained,
    first_run_with_a_conf,
    has_a_conf,
    read_contestant,
)
from alf_async.playing.returns import AgentTotals
from alf_async.playing.standings import Standings
from alf_async.playing.trained_run import TrainedRun
from alf_async.policy.policy import Policy
from alf_async.training.console import say
from alf_async.training.observer import Every
from alf_async.training.trust import Trust
from alf_async.unroll.group import UnrollerGroup
from alf_async.unroll.spec import UnrollSpec

_PROGRESS_SECONDS = 10

_logger = logging.getLogger("alf_async")


class Tournament:
    """The env, its pace and its safety settings are those of the first run among the players."""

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
        self.run, self.root_dirs = TrainedRun(host, None, overrides), list(filter(has_a_conf, folders))
        for each in self._contestants:
            if isinstance(each, Scripted):
                each.function()  # before the env opens, and after the conf, which may import its module too
        self._orders = [
            order
            for pair in itertools.combinations(range(1, len(names) + 1), 2)
            for order in (pair, pair[::-1])
        ]
        self.num_episodes = len(self._orders) * -(-games_of_a_pair // 2)
        self.standings, self._agents = Standings(names), AgentTotals()
        self._endings: defaultdict[bytes, list[int]] = defaultdict(list)  # by seating: a hash of each game's
        self._progress = Every(_PROGRESS_SECONDS)

    def adapt_spec(self, spec: UnrollSpec) -> UnrollSpec:
        seating = partial(_in_turns, self.run.run_conf.trainer.agent_sides, self._orders)
        spec = dataclasses.replace(spec, policy_factory=partial(MatchPolicy, self._contestants))
        for each in self._contestants:
            if isinstance(each, Trained):
                spec = dataclasses.replace(spec, options=each.kept_in(spec.options))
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
