"""Plays one run's policy, and tells each episode's return."""

import logging
import statistics
from collections.abc import Mapping
from typing import Any

import numpy as np

from alf_async.core.agents import PolicyAgents, agent_column
from alf_async.core.layout import Rows
from alf_async.core.steps import StepType
from alf_async.tools.trained_run import TrainedRun
from alf_async.training.terminal.console import say
from alf_async.unroll.group import UnrollerGroup
from alf_async.unroll.spec import UnrollSpec


class AgentTotals:
    """Sums what each agent earns in the env's episode, over all the episodes of its own within that."""

    def __init__(self) -> None:
        self.totals = np.zeros(0)

    def add(self, row: Rows) -> None:
        step_type, own_return = (agent_column(row, field)[0] for field in ("step_type", "episode_return"))
        if row["step_type"][0] == StepType.FIRST or not len(self.totals):
            self.totals = np.zeros(len(step_type))
        self.totals += np.where(step_type == StepType.LAST, own_return, 0)


class Returns:
    """The `Playlist` of the play command."""

    def __init__(self, run: TrainedRun, num_episodes: int) -> None:
        self.run, self.root_dirs, self.num_episodes = run, [run.root_dir], num_episodes
        self._returns: list[float] = []
        self._unfinished: tuple[float, int] | None = None  # It holds the return and the length so far.
        self._policies: Mapping[str, PolicyAgents] = {}
        self._agents = AgentTotals()
        self._policy_returns: list[list[float]] = []  # [episodes, policies]
        self._is_helped, self._helped_episodes = False, 0

    def adapt_spec(self, spec: UnrollSpec) -> UnrollSpec:
        return spec

    def begin(self, unroller: UnrollerGroup, manner: str) -> Any:
        interval = unroller.options.step_interval
        agent = self.run.agent(unroller.layout.observation_space, unroller.action_space, interval)
        self._policies = unroller.policies if len(unroller.policies) > 1 else {}
        step = f"{self.run.env_steps:,}"
        logging.getLogger("alf_async").info("Playing %s as of step %s: %s.", self.run.root_dir, step, manner)
        return agent

    def note(self, rows: Rows) -> None:
        steps = rows[["step_type", "episode_return", "episode_length", "intervened"]].tolist()
        for index, (step_type, total, length, is_takeover) in enumerate(steps):
            self._is_helped = step_type != StepType.FIRST and (self._is_helped or is_takeover)
            if step_type == StepType.FIRST:
                self._tell_of_cut()
            if self._policies:
                self._agents.add(rows[index : index + 1])
            self._unfinished = (total, length) if step_type == StepType.MID else None
            if step_type == StepType.LAST:
                own = [
                    float(self._agents.totals[list(each.indices)].mean()) for each in self._policies.values()
                ]
                self._returns.append(total)
                self._policy_returns.append(own)
                self._helped_episodes += self._is_helped
                more = self._named(own) + "; a person took over" * self._is_helped
                say(f"Episode {len(self._returns)}: return {total:.6g} in {length:,} steps{more}")

    def conclude(self) -> None:
        self._tell_of_cut()
        if count := len(self._returns):
            spread = f" (standard deviation {statistics.stdev(self._returns):.4g})" if count > 1 else ""
            episodes = f"{count:,} episode{'s' * (count > 1)}"
            own = self._named(np.mean(self._policy_returns, axis=0).tolist())
            helped = f"; a person took over in {self._helped_episodes:,}" if self._helped_episodes else ""
            say(f"Mean return {statistics.fmean(self._returns):.6g} over {episodes}{spread}{own}{helped}")

    def _named(self, returns: list[float]) -> str:
        return "".join(f"; {name} {each:.6g}" for name, each in zip(self._policies, returns, strict=True))

    def _tell_of_cut(self) -> None:
        if self._unfinished:
            total, length = self._unfinished
            say(f"Cut short, and not counted: return {total:.6g} in {length:,} steps")
