"""The learner for an env of several agents: it hands each policy's learner the rows of that one's agents."""

from collections.abc import Iterator, Mapping
from typing import Any

from alf_async.algorithms.algorithm import Metrics
from alf_async.core.agents import AgentRows
from alf_async.core.layout import Rows
from alf_async.training.agent.agent import JointAgent
from alf_async.training.learners.learner import Learner


class JointLearner(Learner):
    """One update is a gradient step of each policy that has one to make."""

    def __init__(
        self, agent: JointAgent, splitters: Mapping[str, AgentRows], learners: Mapping[str, Learner]
    ) -> None:
        self._agent, self._splitters, self._learners = agent, splitters, learners
        self.capacity = max(learner.capacity for learner in learners.values())
        self.is_on_policy = all(learner.is_on_policy for learner in learners.values())
        self._updated: list[str] = []

    @property
    def replay_steps(self) -> int:
        return sum(learner.replay_steps for learner in self._learners.values())

    @property
    def ready(self) -> bool:
        return any(learner.ready for learner in self._learners.values())

    @property
    def last_update(self) -> Mapping[str, bool]:
        return {name: all(self._learners[name].last_update.values()) for name in self._updated}

    @property
    def stages_over(self) -> tuple[bool, ...]:
        return tuple(is_over for learner in self._learners.values() for is_over in learner.stages_over)

    def train(self, policy_version: int) -> Iterator[Metrics]:
        due = {name: each.train(policy_version) for name, each in self._learners.items() if each.ready}
        for metrics in self._in_turns(due):
            for name in self._updated:
                self._agent.updates[name] += 1
            yield metrics

    def pretrain(self) -> Iterator[Metrics]:
        return self._in_turns({name: learner.pretrain() for name, learner in self._learners.items()})

    def _in_turns(self, updates: Mapping[str, Iterator[Metrics]]) -> Iterator[Metrics]:
        metrics: dict[str, Any] = {}  # each policy's newest
        while made := {name: own for name, each in updates.items() if (own := next(each, None)) is not None}:
            self._updated = list(made)
            metrics |= {f"{name}/{key}": value for name, own in made.items() for key, value in own.items()}
            yield dict(metrics)

    def figures(self) -> dict[str, Any]:
        return next(iter(self._learners.values())).figures()  # of pretraining, which is the same for all

    def add(self, rows: Rows) -> None:
        for learner, own in self._split(rows):
            learner.add(own)

    def restore(self, rows: Rows, file: str = "a file") -> None:
        for learner, own in self._split(rows):
            learner.restore(own, file)

    def _split(self, rows: Rows) -> Iterator[tuple[Learner, Rows]]:
        for name, learner in self._learners.items():
            if len(own := self._splitters[name](rows)):
                yield learner, own

    def state_dict(self) -> dict[str, Any]:
        return {
            name: {**learner.state_dict(), "updates": self._agent.updates[name]}
            for name, learner in self._learners.items()
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, learner in self._learners.items():
            learner.load_state_dict(state[name])
            self._agent.updates[name] = state[name]["updates"]
