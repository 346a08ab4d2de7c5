"""The rows that a tick fills in, one for each env, before they are copied into the queue."""

from collections.abc import Sequence

import numpy as np

from alf_async.core.layout import Layout, Rows
from alf_async.core.nest import leaves
from alf_async.core.spaces import Array
from alf_async.core.steps import StepType
from alf_async.realtime.memory import SharedBlock


class Staging:
    """Envs write their results here and read their actions; this class keeps the books around them."""

    def __init__(self, layout: Layout, initial: Rows, first_source: int) -> None:
        self.block = SharedBlock(initial.nbytes)
        self.rows = rows = np.frombuffer(self.block.memory, layout.dtype)
        rows[...] = initial
        rows["source"], rows["sequence"] = first_source + np.arange(len(rows)), -1
        self._already_sent: set[int] = set()  # LAST rows whose env has not been reset yet
        self._fresh: list[int] = []  # the envs whose episode has had no step yet
        self._stepped_at = self._step_returned_at = self._reset_returned_at = 0.0
        self.action_left_at: float | None = None  # if that was before the step

        # Looking a column up costs as much as writing to it.
        self._columns = {name: rows[name] for name in layout.dtype.names or ()}
        self._counted = [(rows[name], np.ones_like(rows[name])) for name in ("sequence", "episode_length")]
        self._counted.append((rows["episode_return"], rows["reward"]))
        actions, prev_actions = (leaves(layout.view(rows, group)) for group in ("action", "prev_action"))
        self._action_pairs = list(zip(prev_actions, actions, strict=True))
        self._recorded = leaves((layout.view(rows, "policy_state"), layout.view(rows, "policy_info")))
        answer = ("action", "policy_state", "policy_info", "policy_time")
        self._answer_columns = [name for name in self._columns if name.split("/")[0] in answer]

    def ended(self) -> list[int]:
        return self._where(StepType.LAST)

    def started(self) -> list[int]:
        return self._where(StepType.FIRST)

    def _where(self, step_type: int) -> list[int]:
        step_types = self._columns["step_type"].tolist()
        if step_type not in step_types:
            return []
        return [index for index, each in enumerate(step_types) if each == step_type]

    def record_step(self, time: float, duration: float, lateness: float, missed_ticks: int) -> None:
        columns = self._columns
        columns["step_time"].fill(time - self._stepped_at)
        left_at = self.action_left_at or time
        columns["observation_age"].fill(left_at - self._step_returned_at)
        for index in self._fresh:
            columns["step_time"][index] = 0
            columns["observation_age"][index] = left_at - self._reset_returned_at
        self._fresh, self._stepped_at = [], time
        self._step_returned_at = self._reset_returned_at = time + duration
        columns["time"].fill(time)
        columns["env_step_time"].fill(duration)
        columns["lateness"].fill(lateness)
        columns["missed_ticks"].fill(missed_ticks)
        for column, increment in self._counted:
            column[...] = column + increment  # `+=` takes four times as long, to look for overlap
        for prev_action, action in self._action_pairs:
            prev_action[...] = action

    def record_reset(self, indices: list[int], time: float, duration: float) -> None:
        columns = self._columns
        for index in indices:
            columns["time"][index], columns["env_step_time"][index] = time, duration
            columns["lateness"][index] = columns["missed_ticks"][index] = 0
            columns["sequence"][index] += 1
        self._already_sent.clear()
        self._reset_returned_at = time + duration
        self.begin_episodes(indices)

    def begin_episodes(self, indices: list[int]) -> None:
        columns = self._columns
        for index in indices:
            columns["episode_length"][index] = columns["episode_return"][index] = 0
            columns["step_time"][index] = columns["observation_age"][index] = columns["intervened"][index] = 0
            for prev_action, _ in self._action_pairs:
                prev_action[index] = 0
        self._fresh = indices

    def record_answer(self, recorded: Sequence[Array] | None, version: int) -> None:
        for index, column in enumerate(self._recorded):
            column[...] = 0 if recorded is None else recorded[index]
        self._columns["policy_version"].fill(version)

    def record_policy_time(self, duration: float) -> None:
        self._columns["policy_time"].fill(duration)

    def copy_unanswered(self, indices: list[int]) -> tuple[Rows, memoryview]:
        """Rows that the policy has not seen, with zeros in place of its answer, and their bytes."""
        rows = self.rows.take(indices)
        for name in self._answer_columns:
            rows[name] = 0
        return rows, rows.view(np.uint8).data

    def mark_sent(self, indices: list[int]) -> None:
        self._already_sent.update(indices)

    def unsent(self) -> list[int]:
        return [index for index in range(len(self.rows)) if index not in self._already_sent]
