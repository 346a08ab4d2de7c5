"""Plays a slow policy's answers, one action for each tick, while it works on the next."""

import logging
import math
from collections import deque
from collections.abc import Callable

import numpy as np

from alf_async.backends.inference.plan import Plan
from alf_async.backends.inference.remote import RemoteRunner
from alf_async.core.errors import UnrollerError
from alf_async.core.layout import Layout
from alf_async.core.nest import leaves
from alf_async.core.spaces import Array
from alf_async.core.steps import StepType, TimeStep
from alf_async.policy.runner import Answer
from alf_async.realtime.pacer import Clock
from alf_async.unroll.options import UnrollOptions, option_name
from alf_async.unroll.staging import Staging
from alf_async.unroll.status import Status

_RECENT_ANSWERS = 16


class ChunkRunner:
    """A PolicyRunner that answers at once. Times decide only when it asks, and never which action is sent."""

    name = "background"

    def __init__(
        self,
        connect: Callable[[TimeStep, Array], RemoteRunner],
        layout: Layout,
        staging: Staging,
        options: UnrollOptions,
        status: Status,
        clock: Clock,
        deadline: Callable[[], float],
    ) -> None:
        """`connect` takes the arguments `time_step` and `versions` of a RemoteRunner."""
        self._staging, self._options, self._status = staging, options, status
        self._clock, self._deadline = clock, deadline
        rows, size = staging.rows, len(staging.rows)
        self._sequence, self._step_type, self._is_taken_over = (
            rows[name] for name in ("sequence", "step_type", "intervened")
        )
        self.plan = Plan(layout, size, options, staging.calm)
        self._question = question = layout.time_step(rows)._replace(step_type=self._step_type.copy())
        if options.chunk_length:
            question.env_info["committed"] = self.plan.committed
        self._executed = leaves(question.prev_action)
        self._answered_by = np.zeros(size, np.int64)
        self._remote = connect(question, self._answered_by)
        # A correction's version is the one that the rows keep.
        self._versions = self._answered_by.copy() if options.has_slow_base else rows["policy_version"]
        self._recorded: list[Array] = [np.zeros_like(leaf) for leaf in self._remote.seat.answer.recorded]

        # Of the newest question:
        self._asked_sequence, self._asked_observed_at = np.zeros(size, np.int64), np.zeros(size)
        self._is_void = np.ones(size, bool)  # its answer is not for this env's episode as it now is
        self._asked_at, self._steps_since = 0.0, 0
        self._durations: deque[float] = deque([0.0], _RECENT_ANSWERS)  # seconds
        # For each env:
        self._is_unannounced = np.ones(size, bool)  # the policy has yet to be told that its episode is new
        self._is_new = np.ones(size, bool)  # its episode has had no answer
        self._observed_at = np.zeros(size)  # of the observation behind its plan
        self._lacking_since = np.full(size, math.inf)
        self._has_warned = False

    def start(self, seed: int | None) -> None:
        self._remote.start(seed)

    def use_weights(self, slot: int) -> None:
        self._remote.use_weights(slot)

    def reset_state(self, envs: Array) -> None:
        self._remote.reset_state(envs)
        self.plan.drop(envs)
        self._is_void[envs] = self._is_unannounced[envs] = self._is_new[envs] = True
        self._observed_at[envs] = self._staging.observed_at()[envs]
        self._lacking_since[envs] = math.inf

    def submit(self) -> None:
        self._steps_since += 1
        if len(envs := np.flatnonzero(self._is_taken_over)):
            self.plan.drop(envs, held=self._executed)
            self._is_void[envs] = True
        self._exchange(0)

    def poll(self, seconds: float) -> Answer | None:
        while self._remote.is_busy and (patience := self._patience()) > 0:
            if not self._exchange(min(patience, seconds)):
                if patience > seconds:
                    return None
                break
        actions = self.plan.actions_at(self._sequence)
        self._keep_count()
        self._versions[...], self._staging.planned_from = self._answered_by, self._observed_at
        return Answer(actions, self._recorded)

    def _exchange(self, seconds: float) -> bool:
        """Takes an answer if one comes in that time, which it returns, and asks again if that is due."""
        if answer := self._remote.poll(seconds):
            self._take(answer)
        if not self._remote.is_busy and self._is_question_due():
            self._ask()
        return answer is not None

    def _take(self, answer: Answer) -> None:
        envs = np.flatnonzero(~self._is_void)
        self._durations.append(self._remote.answered_at - self._asked_at)
        self.plan.adopt(envs, answer.actions, self._asked_sequence, self._sequence)
        for kept, given in zip(self._recorded, answer.recorded, strict=True):
            kept[envs] = given[envs]
        self._is_new[envs], self._observed_at[envs] = False, self._asked_observed_at[envs]

    def _is_question_due(self) -> bool:
        options, stride = self._options, float(self._options.chunk_stride)
        if options.chunk_length and options.is_real_time:  # early enough for twice the longest recent wait
            period = options.step_interval or max(self._staging.rows["step_time"].max(), 1e-9)
            stride = min(stride, options.chunk_length - 2 * max(self._durations) / period - 1)
        is_due = self._is_void.any() or self._steps_since >= max(stride, 1)
        return bool(is_due and (self._step_type != StepType.LAST).any())

    def _ask(self) -> None:
        self._question.step_type[:] = np.where(self._is_unannounced, StepType.FIRST, self._step_type)
        self.plan.show_committed(self._sequence)
        self._remote.submit()
        self._asked_sequence[:], self._asked_observed_at = self._sequence, self._staging.observed_at()
        self._is_void[:] = self._is_unannounced[:] = False
        self._asked_at, self._steps_since = self._clock.now(), 0

    def _patience(self) -> float:
        """The seconds for which this tick may wait for the answer that is under way."""
        options = self._options
        if not options.is_real_time or (self._staging.follows_reset and self._is_new.all()):
            return math.inf  # no clock runs meanwhile
        if self.plan.covers(self._sequence).all():
            return 0
        slack = self._deadline() - options.step_interval / 2 - self._clock.now()
        return slack if self._durations[-1] < slack else 0

    def _keep_count(self) -> None:
        options, now = self._options, self._clock.now()
        is_excused = self._is_taken_over | (self._step_type == StepType.LAST)
        lacks = self.plan.lacks & ~is_excused
        self._status.steps_without_action += int(lacks.sum())
        self._lacking_since = np.where(lacks, np.minimum(self._lacking_since, now), math.inf)
        waited = now - self._lacking_since.min()
        if not options.chunk_length and self._remote.is_busy and not is_excused.all():
            waited = max(waited, now - self._asked_at)  # for which the last action has been held
        if options.is_real_time and waited > options.action_timeout:
            raise UnrollerError(
                f"The policy has given no action that can be used for over {options.action_timeout:g} s. "
                f"{self._advice()} If the plant may wait for longer, raise {option_name('action_timeout')}."
            )
        if not self._has_warned and (lacks & self.plan.is_made).any():  # as opposed to after a takeover
            self._has_warned = True
            instead = "the safe action is sent" if self.plan.sends_safe_action else "the last one is held"
            logging.getLogger("alf_async").warning(
                "The policy's actions have run out. Whenever they do, %s. %s", instead, self._advice()
            )

    def _advice(self) -> str:
        options, waited = self._options, (self._clock.now() - self._asked_at) * self._remote.is_busy
        longest = max(*self._durations, waited)
        if not (options.chunk_length and options.step_interval):
            return f"An answer has taken {longest:.3g} s or more."
        return (
            f"An answer has taken {math.ceil(longest / options.step_interval):,} steps or more, and a chunk "
            f"must last for two answers. {option_name('chunk_length')} is {options.chunk_length}."
        )
