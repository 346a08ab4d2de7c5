"""The rows that a tick fills in, one for each env, before they are copied into the queue."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from alf_async.core.agents import CURRENT, agent_column, agent_names
from alf_async.core.layout import Layout, Rows
from alf_async.core.nest import Nest, leaves
from alf_async.core.spaces import Array
from alf_async.core.steps import StepType
from alf_async.unroll.plant.calm import Calm
from alf_async.unroll.realtime.memory import SharedBlock

_LENGTH_WRAPS_AT = 2**31  # its column is full, after 60 hours of an endless task at 10 kHz


class Staging:
    """Owns the rows, and fills in their counters and times.

    The plant writes its results into the same rows, and reads its actions from them.
    """

    def __init__(
        self,
        layout: Layout,
        size: int,
        first_source: int,
        unix_offset: float,
        safe_action: Nest | None = None,
    ) -> None:
        """The methods take times of the tick's clock, which `unix_offset` turns into Unix times."""
        self.block = SharedBlock(size * layout.dtype.itemsize)
        self.rows = rows = np.frombuffer(self.block.memory, layout.dtype)
        rows[...] = layout.example(size)
        rows["source"], rows["sequence"] = first_source + np.arange(size), -1
        self.calm = Calm(layout, size, safe_action)  # the plant keeps it up to date
        self.started: list[int] = []  # the envs whose episode has had no step yet
        self.ended = list(range(size))  # the envs that need a reset
        self.action_left_at: float | None = None  # when `act_now` sent the action, ahead of the step
        self.planned_from: Array | None = None  # when the observations behind planned actions came
        self.follows_reset = False  # no step has come since the last call of `reset`
        self.is_ended_early = False  # an episode was ended without the env's knowing, which needs a reset
        self.checks: list[Callable[[], None]] = []  # these are called once a step is in the rows
        self._unix_offset = unix_offset
        self._stepped_at = self._step_returned_at = self._reset_returned_at = 0.0

        # Looking a column up costs as much as writing to it.
        self._columns = {name: rows[name] for name in layout.dtype.names or ()}
        self._counted = [rows[name] for name in ("sequence", "episode_length", "episode_return", "reward")]
        actions, prev_actions = (leaves(layout.view(rows, group)) for group in ("action", "prev_action"))
        of_a_step = "episode_length episode_return step_time observation_age intervened violated"
        self._of_a_step = [rows[name] for name in of_a_step.split() if name in self._columns]
        self._has_hold = layout.has_hold
        if layout.has_hold:  # the executed action, or the pose where none has been
            actions = [leaf.start for leaf in self.calm.leaves()]
        self._action_pairs = list(zip(prev_actions, actions, strict=True))
        self._recorded = leaves((layout.view(rows, "policy_state"), layout.view(rows, "policy_info")))
        answer = ("action", "policy_state", "policy_info", "policy_time", "fallback_steps")
        self._players = agent_column(rows, "player") if agent_names(layout.observation_space) else None
        self._answer_columns = [name for name in self._columns if name.split("/")[0] in answer]

    def record_step(self, time: float, duration: float, lateness: float, missed_ticks: int) -> None:
        columns = self._columns
        columns["step_time"].fill(time - self._stepped_at)
        left_at = self.action_left_at or time
        columns["observation_age"].fill(left_at - self._step_returned_at)
        for index in self.started:
            columns["step_time"][index] = 0
            columns["observation_age"][index] = left_at - self._reset_returned_at
        if self.planned_from is not None:
            columns["observation_age"][:] = left_at - self.planned_from
        self._stepped_at, self.follows_reset = time, False
        self._step_returned_at = self._reset_returned_at = time + duration
        columns["time"].fill(time + self._unix_offset)
        columns["env_step_time"].fill(duration)
        columns["lateness"].fill(lateness)
        columns["missed_ticks"].fill(missed_ticks)
        for prev_action, action in self._action_pairs:
            prev_action[...] = action
        self._seat_the_current_policy()

        self.started, self.ended = [], []
        sequence, length, episode_return, reward = self._counted
        for index, step_type in enumerate(columns["step_type"].tolist()):
            # In Python's numbers, which for a few envs are much faster than NumPy's sums.
            sequence[index] = sequence.item(index) + 1
            length[index] = (length.item(index) + 1) % _LENGTH_WRAPS_AT
            episode_return[index] = episode_return.item(index) + reward.item(index)
            if step_type == StepType.LAST:
                self.ended.append(index)
            elif step_type == StepType.FIRST:  # a VectorEnv has reset it
                self._begin_episode(index)
        for check in self.checks:
            check()

    def record_reset(self, time: float, duration: float) -> None:
        """Records the reset of the envs whose episodes had ended."""
        columns, reset = self._columns, self.ended
        self.started, self.ended, self._reset_returned_at = [], [], time + duration
        self.follows_reset, self.is_ended_early = True, False
        for index in reset:
            columns["time"][index], columns["env_step_time"][index] = time + self._unix_offset, duration
            columns["lateness"][index] = columns["missed_ticks"][index] = 0
            columns["sequence"][index] += 1
            self._begin_episode(index)

    def mark_greedy(self, is_greedy: bool) -> None:
        """Marks whether the episode that has just begun is played greedily."""
        self._columns["greedy"].fill(is_greedy)
        self._seat_the_current_policy()

    def _seat_the_current_policy(self) -> None:
        """Gives all opponents in a greedy episode the current weights, whichever the env drew at its reset.

        An evaluation thus measures one set of weights.
        """
        if self._players is not None and self._columns["greedy"].item(0):
            self._players.clip(max=CURRENT, out=self._players)

    def _begin_episode(self, index: int) -> None:
        self.started.append(index)
        self._columns["greedy"][index] = False
        for column in self._of_a_step:
            column[index] = 0
        for prev_action, start in self._action_pairs:
            prev_action[index] = start[index] if self._has_hold else 0

    def observed_at(self) -> Array:
        """Returns the time at which each row's observation came."""
        times = np.full(len(self.rows), self._step_returned_at)
        times[self.started] = self._reset_returned_at
        return times

    def answered_from(self, index: int) -> float:
        """Returns when the observation behind an env's answer came, or infinity if that is the newest."""
        return math.inf if self.planned_from is None else self.planned_from.item(index)

    def end_episode(self, index: int, sequence: int, cuts_others: bool) -> None:
        """Makes the step that has just come its episode's last, if that episode has the row `sequence`."""
        row = self.rows[index]
        if row["step_type"] == StepType.MID and 0 <= row["sequence"] - sequence <= row["episode_length"]:
            row["step_type"], self.is_ended_early = StepType.LAST, True
            self.ended = list(range(len(self.rows))) if cuts_others else sorted([*self.ended, index])

    def cut_episodes(self) -> None:
        self.ended = list(range(len(self.rows)))

    def record_answer(self, recorded: Sequence[Array] | None, duration: float) -> None:
        for index, column in enumerate(self._recorded):
            column[...] = 0 if recorded is None else recorded[index]
        self._columns["policy_time"].fill(duration)

    def copy_unanswered(self, indices: list[int]) -> tuple[Rows, memoryview]:
        """Returns copies of these rows with zeros in place of the policy's answer, and their bytes."""
        rows = self.rows.take(indices)
        for name in self._answer_columns:
            rows[name] = 0
        return rows, rows.view(np.uint8).data
