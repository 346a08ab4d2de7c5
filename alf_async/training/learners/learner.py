"""The learner of a run. It chooses a learner for each policy, hands it its rows, and lets them take turns."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Set
from typing import Any

import torch

from alf_async.algorithms.algorithm import Batch, Metrics, OffPolicyAlgorithm, OnPolicyAlgorithm
from alf_async.config.trainer_config import TrainerConfig
from alf_async.core.agents import AgentRows
from alf_async.core.errors import ConfError
from alf_async.core.layout import Layout, Rows
from alf_async.training.agent.agent import UNNAMED, Agent, Member, with_policy_name
from alf_async.training.learners.off_policy import OffPolicyLearner
from alf_async.training.learners.on_policy import OnPolicyLearner
from alf_async.training.learners.policy_learner import PolicyLearner
from alf_async.training.learners.replay import ReplayBuffer, made_up_episode
from alf_async.training.learners.with_prior import LearnerWithPrior
from alf_async.unroll.policy.devices import place

_SETTING = "TrainerConfig.device"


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
        self._last_updated: Set[str] = set()  # the policies that the last update changed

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

    def amend(self, row: Rows) -> None:
        """Takes the reward and the discount of a row that was added, after its mark has changed."""
        for learner in self._learners.values():
            learner.amend(row)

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
            for name in self._last_updated & self._agent.own_updates.keys():
                self._agent.own_updates[name] += 1
            yield metrics

    def _in_turns(self, updates: Mapping[str, Iterator[Metrics]]) -> Iterator[Metrics]:
        newest: dict[str, Metrics] = {}
        while made := {name: own for name, each in updates.items() if (own := next(each, None)) is not None}:
            self._last_updated = made.keys()
            newest |= made
            yield {with_policy_name(name, key): own[key] for name, own in newest.items() for key in own}

    def example_batch(self, policy: str) -> Batch:
        """Returns a made-up batch, with the shapes of those that this off-policy learner will draw."""
        learner = self._learners[policy]
        assert isinstance(learner, OffPolicyLearner)
        return learner.example_batch()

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


def make_learner(
    agent: Agent,
    config: TrainerConfig,
    layout: Layout,
    num_sources: int,
    device: torch.device | str,
    seed: int,
    base: Any = None,
) -> Learner:
    """`agent` must be on `device` already. `num_sources` counts the envs of all unrollers.

    `base` is the unrollers' base_policy.
    """
    config, device = agent.with_defaults(config), torch.device(device)
    layouts, splitters = _own_rows(agent, layout)
    # Memory is shared by what an env step adds to each replay, so that all reach equally far back.
    sizes = {
        name: member.rows_per_step * ReplayBuffer.bytes_per_row(layouts[name])
        for name, member in agent.members.items()
    }
    learners = {}
    for name, member in agent.members.items():
        sources, share = num_sources * member.rows_per_step, sizes[name] / sum(sizes.values())
        kind = _class_for(member, config)
        learners[name] = kind(member, config, layouts[name], sources, device, seed, base, share)
    return Learner(agent, learners, splitters)


def _own_rows(agent: Agent, layout: Layout) -> tuple[dict[str, Layout], Mapping[str, Callable[[Rows], Rows]]]:
    """Returns for each policy the layout of its rows, and the function that takes them from the env's."""
    if not agent.agents:
        return {UNNAMED: layout}, {UNNAMED: lambda rows: rows}
    splitters = {name: AgentRows(layout, name, own) for name, own in agent.agents.items()}
    return {name: splitter.layout for name, splitter in splitters.items()}, splitters


def _class_for(member: Member, config: TrainerConfig) -> type[OnPolicyLearner | OffPolicyLearner]:
    if isinstance(member.algorithm, OnPolicyAlgorithm):
        return OnPolicyLearner
    return LearnerWithPrior if config.prior_data and config.prior_data_share else OffPolicyLearner


def require_a_fit_device(agent: Agent, config: TrainerConfig, layout: Layout, device: torch.device) -> None:
    """A device may lack a dtype, an operation or the memory. What fails on the CPU too is not its fault."""
    if device.type == "cpu":
        return
    for name, own in _own_rows(agent, layout)[0].items():
        member = agent.members[name]
        error = _failure(member, config, own, device)
        if error and not _failure(member, config, own, torch.device("cpu")):
            raise ConfError(
                f"{_SETTING} is {str(device)!r}, which cannot run this conf: {error:.300} Try 'cpu'.",
                setting=_SETTING,
            )


def _failure(member: Member, config: TrainerConfig, layout: Layout, device: torch.device) -> str | None:
    """Updates a copy once, on a made-up episode, and returns what went wrong."""
    rows = made_up_episode(layout, member.transformers.history + (config.mini_batch_length or 0))
    is_off_policy = isinstance(member.algorithm, OffPolicyAlgorithm)
    config = dataclasses.replace(config, initial_collect_steps=1, prior_data=(), unroll_length=len(rows))
    replay_rows = 2 * len(rows) if is_off_policy else None
    config = dataclasses.replace(config, reward_function=None, replay_buffer_length=replay_rows)
    config = dataclasses.replace(config, hindsight_share=0)
    try:
        with torch.random.fork_rng(devices=[]):
            member = place(copy.deepcopy(member), device)
            learner = _class_for(member, config)(member, config, layout, 1, device, 0, None)
            learner.add(rows)
            for value in next(learner.train(policy_version=0), {}).values():
                float(value)  # This waits for the device.
    except Exception as error:
        return f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
    return None
