"""The state machine that steps the plant, in sync and async mode alike.

docs/reference/architecture.md draws it.
"""

import enum
import logging
import math
from collections.abc import Callable
from dataclasses import dataclass

from alf_async.core.errors import UnrollerError
from alf_async.unroll.acting import ActingPolicy
from alf_async.unroll.options import UnrollOptions, option_name
from alf_async.unroll.plant.plant import Plant
from alf_async.unroll.plant.writer import BadValue
from alf_async.unroll.queue import RowSender
from alf_async.unroll.realtime.descriptors import Waitable, wait_readable
from alf_async.unroll.realtime.pacer import POLL_SECONDS, Clock, Pacer
from alf_async.unroll.realtime.watchdog import GivingWay, ShutdownStep, Watchdog
from alf_async.unroll.reset_seeds import ResetSeeds
from alf_async.unroll.staging import Staging
from alf_async.unroll.status import Status
from alf_async.unroll.time_limits import activity


class State(enum.IntEnum):
    IDLE = enum.auto()  # the plant is at rest, until there are weights and the queue has room
    RESETTING = enum.auto()  # the envs whose episodes have ended are reset
    ASKING = enum.auto()  # the policy is asked for an action
    AWAITING = enum.auto()  # the policy's answer has yet to come
    COMMANDING = enum.auto()  # the action is sent at once, to an env that has `act_now`
    QUEUEING = enum.auto()  # the rows are queued, with the answer in them
    STEPPING = enum.auto()  # the envs are stepped at the next deadline
    ENDING = enum.auto()  # the LAST rows are queued, so that a slow or failing reset cannot hold them up
    PAUSED = enum.auto()
    FINISHED = enum.auto()


@dataclass
class Tick:
    """Call `advance` until the state is FINISHED, and then run the `shutdown_steps`.

    Each state has a method that does one thing and returns the next state. One that has to wait does so for
    at most POLL_SECONDS and returns its own state, so the trainer's requests are always heard in between.
    """

    plant: Plant
    policy: ActingPolicy
    staging: Staging
    sender: RowSender
    pacer: Pacer
    options: UnrollOptions
    status: Status
    watchdog: Watchdog
    clock: Clock
    wants_stop: Callable[[], bool]
    seeds: ResetSeeds
    step_budget: float
    episodes_left: float
    state: State = State.IDLE

    def __post_init__(self) -> None:
        self._methods = {state: getattr(self, f"_{state.name.lower()}") for state in State}
        options = self.options
        self._waiting = activity(options, b"waiting for the next tick", "step_timeout")
        # An action that leaves as soon as it is known needs an interval to take effect before the next step.
        self._lead = options.step_interval if self.plant.acts_early else 0.0
        self._harmless_reset_seconds = max(options.step_interval, 0.05) if options.is_real_time else math.inf
        self._longest_hold = options.step_timeout if options.is_real_time else math.inf
        self._commanded_at, self._has_held_too_long = math.inf, False

    def advance(self) -> None:
        self.obey()
        try:
            self.state = self._methods[self.state]()
        except GivingWay:  # the activity gave way to a stop or pause, which the next `obey` makes
            self.watchdog.begin(self._waiting)
        except BadValue as error:
            raise UnrollerError(f"At step {self.status.env_steps:,}, {error}") from None

    def obey(self) -> None:
        """Does what the trainer has asked for. Only here does a state change out of turn."""
        status = self.status
        is_done = status.env_steps >= self.step_budget + status.extra_steps or not self.episodes_left
        if is_done or self.seeds.is_used_up or self.wants_stop():
            self._leave_for(State.FINISHED)
            return
        if self.state is State.PAUSED:
            if not status.pause_wanted:
                self.state, status.paused, self.watchdog.has_cut_in = State.IDLE, False, False
        elif status.pause_wanted or self.watchdog.has_cut_in:
            self._pause()
        if status.posted_version != status.acting_version and self.state is not State.AWAITING:
            self.policy.take_weights()

    def wants_pause(self) -> bool:
        """Says whether to stop the plant. The watchdog asks this while a reset or the policy takes long."""
        holds_others = self.state is State.RESETTING and len(self.staging.ended) < self.plant.size
        return self.status.pause_wanted or (holds_others and self._holds_too_long("another env's reset"))

    def shutdown_steps(self) -> list[ShutdownStep]:
        return [(self._waiting, lambda: self._leave_for(State.FINISHED)), *self.plant.shutdown_steps()]

    # The states

    def _idle(self) -> State:
        if not (self.status.acting_version and self.seeds.has(self.plant.size)):
            return self._wait_for(self.policy.mailbox_reader.posted)
        if not self.sender.ring.has_room(self.plant.size):
            return self._wait_for(self.sender.ring.freed)
        self.watchdog.set_last_resort(self.plant.activities.last_resort)
        self.pacer.stop_clock(new_grid=True)
        return State.RESETTING

    def _resetting(self) -> State:
        ended, began = self.staging.ended, self.clock.now()
        if not self.seeds.has(len(ended)):
            return self._wait_for_trainer("a wait for level_seeds", self.policy.mailbox_reader.posted)
        self.plant.reset(self.seeds.take(ended))
        self.watchdog.begin(self._waiting)
        seconds = self.clock.now() - began
        self.staging.record_reset(began, seconds)
        if len(ended) == self.plant.size:
            self._commanded_at = began + seconds
        if seconds > self._harmless_reset_seconds and len(ended) < self.plant.size:
            self._harmless_reset_seconds = math.inf
            logging.getLogger("alf_async").warning(
                "While one env resets, the others of its unroller wait on their last action. Give each plant "
                "an unroller of its own, with num_unrollers."
            )
        return State.ASKING

    def _asking(self) -> State:
        self.policy.ask()
        return self._take_answer()

    def _awaiting(self) -> State:
        self.watchdog.begin(self.policy.thinking)
        return self._take_answer()

    def _take_answer(self) -> State:
        has_come = self.policy.take_answer()
        self.watchdog.begin(self._waiting)
        if not has_come:
            return State.AWAITING
        return State.COMMANDING if self.plant.acts_early else State.QUEUEING

    def _commanding(self) -> State:
        self.staging.action_left_at = self.clock.now()
        self.plant.act_now()
        return State.QUEUEING

    def _queueing(self) -> State:
        if not self.sender.try_send(self.staging.rows, self.staging.block.memory):
            return self._wait_for_room()
        self.pacer.start_clock(self._lead)
        return State.STEPPING

    def _stepping(self) -> State:
        plant, pacer, staging, status = self.plant, self.pacer, self.staging, self.status
        self.watchdog.begin(self._waiting)
        if (began := pacer.wait()) is None:
            return State.STEPPING
        # Counted first, since a call that crashes was made all the same. An env that has ended only resets.
        status.env_steps += plant.size - len(staging.ended)
        self._commanded_at = began
        plant.step()
        staging.record_step(began, self.clock.now() - began, pacer.lateness, pacer.missed)
        status.missed_ticks += pacer.missed
        if not staging.ended:
            return State.ASKING
        self.policy.count_episode()
        self.episodes_left -= 0 in staging.ended
        return State.ASKING if plant.resets_on_step and not staging.is_ended_early else State.ENDING

    def _ending(self) -> State:
        self.policy.show_rows()
        self.watchdog.begin(self._waiting)
        if not self.sender.try_send(*self.staging.copy_unanswered(self.staging.ended)):
            return self._wait_for_room()
        self.pacer.stop_clock()
        return State.RESETTING

    def _paused(self) -> State:
        return self._wait_for(self.policy.mailbox_reader.posted)

    def _finished(self) -> State:
        return State.FINISHED

    def _wait_for(self, news: Waitable) -> State:
        self.watchdog.begin(self._waiting)
        wait_readable([news], POLL_SECONDS)
        return self.state

    def _wait_for_room(self) -> State:
        return self._wait_for_trainer("a full queue", self.sender.ring.freed)

    def _wait_for_trainer(self, cause: str, news: Waitable) -> State:
        if self._holds_too_long(cause):
            self._pause()  # nobody asked for this pause, so it lasts only until the trainer is back
            return State.PAUSED
        return self._wait_for(news)

    def _holds_too_long(self, cause: str) -> bool:
        """Whether a real-time plant has been on its last command for as long as it may."""
        is_too_long = self.clock.now() + 2 * POLL_SECONDS > self._commanded_at + self._longest_hold
        if is_too_long and not self._has_held_too_long:
            self._has_held_too_long = True
            logging.getLogger("alf_async").warning(
                "Because of %s, the plant has had no command for %g s, its %s. Each time, it is stopped, and "
                "goes on with a new episode.",
                *(cause, self._longest_hold, option_name("step_timeout")),
            )
        return is_too_long

    # Changes out of turn

    def _pause(self) -> None:
        """Stops the plant and cuts the episodes, since it moves on unobserved. A resume begins new ones."""
        if self.state is not State.IDLE:
            self.watchdog.run(self.plant.stop_steps())
        self._leave_for(State.PAUSED)
        self.staging.cut_episodes()
        self.policy.cut_episodes()
        self.seeds.note_pause()
        self.watchdog.set_last_resort(None)  # a sync trainer may now be frozen, by Ctrl-Z, for any time
        self.status.paused = True

    def _leave_for(self, state: State) -> None:
        """Changes state, and sends the rows that the old state had in hand, so that no step is lost."""
        left, self.state, staging = self.state, state, self.staging
        envs = list(range(self.plant.size))
        if left in (State.COMMANDING, State.QUEUEING):
            self.sender.send(staging.rows, staging.block.memory)
        elif left in (State.ASKING, State.AWAITING, State.ENDING):
            self.sender.send(*staging.copy_unanswered(envs))
        elif left is State.RESETTING and (others := [index for index in envs if index not in staging.ended]):
            self.sender.send(*staging.copy_unanswered(others))
