"""Plays a slow policy's answers, one action for each tick, while it works on the next."""

import dataclasses
import logging
import math
from collections import deque
from collections.abc import Callable

import numpy as np
from gymnasium import spaces

from alf_async.core.errors import ConfError, UnrollerError
from alf_async.core.layout import Layout
from alf_async.core.nest import leaves, map_nest
from alf_async.core.spaces import Array, ArraySpec, space_nest
from alf_async.core.steps import Committed, StepType, TimeStep
from alf_async.unroll.inference.remote import RemoteRunner
from alf_async.unroll.options import UnrollOptions, option_name
from alf_async.unroll.plant.calm import Calm
from alf_async.unroll.policy.runner import Answer
from alf_async.unroll.realtime.pacer import Clock
from alf_async.unroll.staging import Staging
from alf_async.unroll.status import Status

_RECENT_ANSWERS = 16


def with_committed(layout: Layout, chunk_length: int | None) -> Layout:
    """Returns the layout of a question. For a policy that gives chunks, it adds the actions in hand."""
    if not chunk_length:
        return layout
    actions = map_nest(
        lambda spec: ArraySpec((chunk_length, *spec.shape), spec.dtype), layout.specs["action"]
    )
    count = ArraySpec((), np.dtype(np.int64))
    return dataclasses.replace(
        layout, env_info={**layout.env_info, "committed": Committed(actions, count, count)}
    )


class ActionPlan:
    """The actions to come. A step is known by its row's `sequence`, and arrays have the envs as first axis.

    While the plant is held for want of an action it gets no further, so the answer that is under way is put
    off by those steps. Otherwise it would be spliced in ahead of the pose.
    """

    def __init__(self, layout: Layout, size: int, options: UnrollOptions, calm: Calm | None = None) -> None:
        self._length, self._blend = options.chunk_length or 1, options.chunk_blend
        self._is_chunked = options.chunk_length is not None
        has_one = options.safe_action is not None and not layout.has_hold
        self.sends_safe_action = options.on_no_action == "safe_action" or (
            has_one and not options.on_no_action
        )
        self.falls_back_on_rest = self.sends_safe_action or (layout.has_hold and not options.on_no_action)
        if calm is None or self.sends_safe_action:
            calm = Calm(layout, size, options.safe_action)  # nobody updates this one
        self._rest = [leaf.command for leaf in calm.leaves()]
        self._chunks = [np.zeros((size, self._length, *leaf.shape[1:])) for leaf in self._rest]
        self._sent = [leaf.astype(np.float64) for leaf in self._rest]
        self._steps_held = np.zeros(size, np.int64)  # since the last question
        self._is_smooth = [
            isinstance(space, spaces.Box) and space.dtype.kind == "f"
            for space in leaves(space_nest(layout.action_space))
        ]
        if self._blend and not any(self._is_smooth):
            raise ConfError(
                f"{option_name('chunk_blend')} needs a Box of floats, and the actions are "
                f"{layout.action_space}. Set it to 0.",
                setting="chunk_blend",
            )
        self._envs = np.arange(size)
        self._first = np.zeros(size, np.int64)  # the step of each chunk's entry 0
        self.is_made = np.zeros(size, bool)
        self.lacks = np.zeros(size, bool)  # the envs that had no action at the last `actions_at`
        question = with_committed(layout, self._length)
        self.committed: Committed = question.view(question.empty(size), "env_info")["committed"]

    def covers(self, steps: Array) -> Array:
        return self.is_made & (steps - self._first < self._length)

    def drop(self, envs: Array, held: list[Array] | None = None) -> None:
        """Drops these envs' chunks.

        They then hold their action in `held`, or without that the rest action.
        """
        self.is_made[envs] = False
        for index, sent in enumerate(self._sent):
            sent[envs] = held[index][envs] if held else self._rest[index][envs]

    def adopt(self, envs: Array, chunks: list[Array], first: Array, steps: Array) -> None:
        """Takes new chunks for `envs`. Each was asked for at its step in `first`, and `steps` are due now."""
        self.committed.delay[envs] = (steps - first)[envs]
        first = np.minimum(first + self._steps_held, steps)
        for env in envs.tolist():
            new_at, old_at = steps[env] - first[env], steps[env] - self._first[env]
            overlap = min(self._blend, self._length - max(new_at, old_at)) * self.is_made[env]
            for kept, chunk, is_smooth in zip(self._chunks, chunks, self._is_smooth, strict=True):
                old, kept[env] = kept[env].copy(), chunk[env]
                for step in range(overlap * is_smooth):
                    old_share = 1 - (step + 1) / (overlap + 1)
                    kept[env, new_at + step] += old_share * (old[old_at + step] - kept[env, new_at + step])
        self._first[envs], self.is_made[envs] = first[envs], True

    def actions_at(self, steps: Array) -> list[Array]:
        self.lacks = ~self._is_in_hand(steps)
        if not self.sends_safe_action:
            self._steps_held += self.lacks
        for sent, upcoming in zip(self._sent, self._upcoming(steps, 1), strict=True):
            sent[...] = upcoming[:, 0]
        return self._sent

    def show_committed(self, steps: Array) -> None:
        """Fills `committed` with the actions in hand, for a question that is asked now."""
        self._steps_held[:] = 0
        self.committed.count[:] = self.covers(steps) * (self._first + self._length - steps)
        for target, upcoming in zip(
            leaves(self.committed.actions), self._upcoming(steps, self._length), strict=True
        ):
            np.copyto(target, upcoming, "unsafe")

    def _is_in_hand(self, steps: Array) -> Array:
        """Returns whether each env has an action for its step.

        Only a chunk runs out; a single action stays.
        """
        return self.covers(steps) if self._is_chunked else self.is_made

    def _upcoming(self, steps: Array, count: int) -> list[Array]:
        """Returns what is sent from these steps on unless an answer comes, as [envs, count, ...] by leaf."""
        entries = (steps - self._first)[:, None] + np.arange(count)
        has_run_out = ~self.is_made[:, None] | ((entries >= self._length) & self._is_chunked)
        is_in_hand = self._is_in_hand(steps)
        results = []
        for chunk, sent, rest in zip(self._chunks, self._sent, self._rest, strict=True):
            upcoming = chunk[self._envs[:, None], entries.clip(0, self._length - 1)]
            # A chunk that came too late is not held either: its last action was never sent.
            upcoming[~is_in_hand] = sent[~is_in_hand, None]
            if self.falls_back_on_rest:
                upcoming[has_run_out] = rest[has_run_out.nonzero()[0]]
            results.append(upcoming)
        return results


class ChunkRunner:
    """A PolicyRunner that answers at once, from a plan that a policy in the background renews.

    Times decide only when it asks that policy, and never which action is sent.
    """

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
        self.plan = ActionPlan(layout, size, options, staging.calm)
        self._question = question = layout.time_step(rows)._replace(step_type=self._step_type.copy())
        if options.chunk_length:
            question.env_info["committed"] = self.plan.committed
        self._executed = leaves(question.prev_action)
        self._answered_by = np.zeros(size, np.int64)
        self._remote = connect(question, self._answered_by)
        # A correction's version is the one that the rows keep.
        self._versions = self._answered_by.copy() if options.has_slow_base else rows["policy_version"]
        self._recorded: list[Array] = [np.zeros_like(leaf) for leaf in self._remote.seat.answer.recorded]

        # These describe the newest question.
        self._asked_sequence, self._asked_observed_at = np.zeros(size, np.int64), np.zeros(size)
        self._is_void = np.ones(size, bool)  # its answer is not for this env's episode as it now is
        self._asked_at, self._steps_since = 0.0, 0
        self._durations: deque[float] = deque([0.0], _RECENT_ANSWERS)  # seconds
        # These have an entry for each env.
        self._is_unannounced = np.ones(size, bool)  # the policy has yet to be told that its episode is new
        self._is_new = np.ones(size, bool)  # its episode has had no answer
        self._observed_at = np.zeros(size)  # when the observation behind its plan came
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
        """Waits up to `seconds` for an answer, and returns whether one came. Asks again if that is due."""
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
        """Returns the seconds for which this tick may wait for the answer that is under way."""
        options = self._options
        if not options.is_real_time or (self._staging.follows_reset and self._is_new.all()):
            return math.inf  # no clock runs meanwhile
        if self.plan.covers(self._sequence).all():
            return 0
        slack = self._deadline() - options.step_interval / 2 - self._clock.now()
        return slack if self._durations[-1] < slack else 0

    def _keep_count(self) -> None:
        """Counts the steps that had no action, and fails if that has lasted for over `action_timeout`."""
        options, now = self._options, self._clock.now()
        is_excused = self._is_taken_over | (self._step_type == StepType.LAST)
        lacks = self.plan.lacks & ~is_excused
        self._status.steps_without_action += int(lacks.sum())
        self._lacking_since = np.where(lacks, np.minimum(self._lacking_since, now), math.inf)
        waited = now - self._lacking_since.min()
        if not options.chunk_length and self._remote.is_busy and not is_excused.all():
            waited = max(waited, now - self._asked_at)  # the last action has been held for this long
        if options.is_real_time and waited > options.action_timeout:
            raise UnrollerError(
                f"The policy has given no action that can be used for over {options.action_timeout:g} s. "
                f"{self._advice()} If the plant may wait for longer, raise {option_name('action_timeout')}."
            )
        # A plan that a takeover dropped has not run out.
        if not self._has_warned and (lacks & self.plan.is_made).any():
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
