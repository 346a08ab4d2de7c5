"""The learner of a run, which hands each policy's learner its own rows and lets them take turns."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from alf_async.algorithms.algorithm import Metrics
from alf_async.core.layout import Rows
from alf_async.training.agent.agent import UNNAMED, Agent, with_policy_name
from alf_async.training.learners.policy_learner import PolicyLearner


class Learner:
    """This is what the trainer and its observers know of learning.

    One update is a gradient step of each policy that has one to make.
    """

    def __init__(
        self,
        agent: Agent,
        learners: Mapping[str, PolicyLearner],
        splitters: Mapping[str, Callable[[Rows], Rows]],
    ) -> None:
        self._agent, self._learners, self._splitters = agent, learners, splitters
        # A resume can use this many stored rows.
        self.capacity = max(learner.capacity for learner in learners.values())
        self.is_on_policy = all(learner.is_on_policy for learner in learners.values())
        # For each policy that the last update changed, this says whether it was the algorithm's whole update.
        self.last_update: dict[str, bool] = {}

    @property
    def replay_steps(self) -> int:
        return sum(learner.replay_steps for learner in self._learners.values())

    @property
    def ready(self) -> bool:
        """It is true if there is enough data for an iteration."""
        return any(learner.ready for learner in self._learners.values())

    def add(self, rows: Rows) -> None:
        """Takes a copy of new rows, and shows them to the transformers."""
        for learner, own in self._split(rows):
            learner.add(own)

    def restore(self, rows: Rows, file: str = "a file") -> None:
        """Takes rows from before a resume, which the transformers have seen already."""
        for learner, own in self._split(rows):
            learner.restore(own, file)

    def _split(self, rows: Rows) -> Iterator[tuple[PolicyLearner, Rows]]:
        for name, learner in self._learners.items():
            if len(own := self._splitters[name](rows)):
                yield learner, own

    def pretrain(self) -> Iterator[Metrics]:
        """Yields after each of the updates that are due before the plant moves."""
        return self._in_turns({name: learner.pretrain() for name, learner in self._learners.items()})

    def train(self, policy_version: int) -> Iterator[Metrics]:
        """Runs one iteration and yields after each update, when rows may be added.

        `policy_version` is that of the newest weights sent to the unrollers.
        """
        due = {name: each.train(policy_version) for name, each in self._learners.items() if each.ready}
        for metrics in self._in_turns(due):
            for name in self.last_update.keys() & self._agent.own_updates:
                self._agent.own_updates[name] += 1
            yield metrics

    def _in_turns(self, updates: Mapping[str, Iterator[Metrics]]) -> Iterator[Metrics]:
        newest: dict[str, Metrics] = {}
        while made := {name: own for name, each in updates.items() if (own := next(each, None)) is not None}:
            self.last_update = {name: self._learners[name].made_whole_update for name in made}
            newest |= made
            yield {with_policy_name(name, key): own[key] for name, own in newest.items() for key in own}

    def figures(self) -> dict[str, Any]:
        """Returns what summary.json and the display show, which is the same for all policies."""
        if not self._agent.learns:
            return {"is_collection": True}
        return next(iter(self._agent.members.values())).stages.figures()

    def state_dict(self) -> dict[str, Any]:
        """The state of an unnamed policy lies at the top, as its weights do."""
        states = {name: learner.state_dict() for name, learner in self._learners.items()}
        named = {name: states[name] | {"updates": count} for name, count in self._agent.own_updates.items()}
        return named or states[UNNAMED]

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, learner in self._learners.items():
            learner.load_state_dict(state if name == UNNAMED else state[name])
        self._agent.own_updates = {name: state[name]["updates"] for name in self._agent.own_updates}
