"""Tells the algorithm when a robot has tipped over in an env that lets the episode go on."""

import numpy as np

from alf_async.core.layout import Rows
from alf_async.core.steps import StepType
from alf_async.training.agent.agent import UNNAMED
from alf_async.training.observer import Observer

_BLOCK = 100  # steps
_MOST_STEPS = 10_000  # A longer episode may be endless, and is not followed.
_NEVER_UP, _DOWN, _UP = 0.05, 0.15, 0.3  # shares of the reward that was earned steadily


class UpsetWatch(Observer):
    """An upset is an episode that earns steadily for two blocks, and next to nothing in its last two.

    Once a plant has shown one, it also counts if an episode is down before it has earned anything. But if
    such an episode came first, the robot starts on its back at times and needs its range, so nothing counts.
    """

    def on_start(self) -> None:
        self._is_on = bool(self.run.config.keep_progress) and UNNAMED in self.run.agent.members
        self._rewards: dict[int, list[float]] = {}  # of each source's episode
        self._best, self._has_seen_one = 0.0, False
        self._poorest = np.inf  # the size of the rewards in the stillest episode before the first upset

    def on_rows(self, rows: Rows) -> None:
        if not self._is_on:
            return
        for source, step_type, reward, is_greedy in rows[
            ["source", "step_type", "reward", "greedy"]
        ].tolist():
            if step_type == StepType.FIRST and not is_greedy:
                self._rewards[source] = []
            elif source in self._rewards:
                self._rewards[source].append(reward)
                if step_type == StepType.LAST:
                    self._judge(self._rewards.pop(source))
                elif len(self._rewards[source]) > _MOST_STEPS:
                    del self._rewards[source]

    def _judge(self, rewards: list[float]) -> None:
        if len(rewards) < 4 * _BLOCK:
            return
        blocks = np.reshape(rewards[len(rewards) % _BLOCK :], (-1, _BLOCK))
        means = blocks.mean(1)
        at = (pairs := np.minimum(means[1:], means[:-1])).argmax()
        own = pairs[at] if pairs[at] > blocks[at : at + 2].std() else 0
        self._best = max(self._best, own)
        if not self._has_seen_one:
            # In the first block it may still be falling. One that only wanders earns rewards of both signs.
            self._poorest = min(self._poorest, np.abs(blocks[1:]).mean(1).max())
            if self._poorest < _NEVER_UP * self._best:
                return
        steady = self._best if self._has_seen_one else own
        # A sparse reward is constant when it does not come.
        if steady > 0 and means[-2:].mean() < _DOWN * steady and np.ptp(blocks[-2:]):
            blocks_down = len(means) - 1 - max(np.flatnonzero(means >= _UP * steady), default=-1)
            self._has_seen_one, self._rewards = True, {}  # The other envs' episodes tell of the same policy.
            member, steps_ago = (
                self.run.agent.members[UNNAMED],
                blocks_down * _BLOCK * self.run.unroller.num_envs,
            )
            member.algorithm.after_upset(member.stages.progress, int(steps_ago))
