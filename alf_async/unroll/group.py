"""What a trainer sees of its unrollers, wherever they run."""

import contextlib
import logging
import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import TracebackType
from typing import Any, Self

from alf_async.core.agents import assign_policies, pairer_for
from alf_async.core.errors import AlfError, ConfError, Stopped, UnrollerError
from alf_async.core.layout import Layout, Rows, join_rows
from alf_async.core.spaces import require_same_spaces
from alf_async.core.transitions import Transitions
from alf_async.core.validation import NonNegativeFloat, NonNegativeInt, checked
from alf_async.unroll.lifetime import Lifetime
from alf_async.unroll.link import Link
from alf_async.unroll.options import UnrollOptions, option_name
from alf_async.unroll.plant.outcome import Outcome, describe, is_worth_telling, stop_plan
from alf_async.unroll.policy.joint import joined_weights
from alf_async.unroll.queue import RowReceiver
from alf_async.unroll.realtime.descriptors import Waitable, wait_readable
from alf_async.unroll.realtime.watchdog import FOR_EVER
from alf_async.unroll.results import RecentTiming, TimingStats, UnrollResults
from alf_async.unroll.status import Status

_CHECK_SECONDS = 0.05  # how often a wait looks for a child's death or silence
_FRESH_SECONDS = 0.005  # a call that does not wait trusts a look that is no older than this

_logger = logging.getLogger("alf_async")


class UnrollerGroup:
    """Gathers rows from unrollers and sends them weights. Every wait also watches for failures."""

    def __init__(self, options: UnrollOptions, links: Iterable[Link]) -> None:
        """Starts the links. Call `wait_until_open` next; until then, the caller can do its own starting."""
        self.options = options
        self._links: list[Link] = []
        self._receiver, self._timing = RowReceiver(self._links), RecentTiming()
        self._lock = threading.RLock()  # never held during a wait
        self._closed = self._error_raised = self._paused = self._stopping = False
        self._version, self._polled_at = 0, -math.inf
        self._lifetime = Lifetime(self.ask_to_stop, self._close_quietly)
        with self._closed_on_error():
            for link in links:
                self._links.append(link)  # one by one, so that a failure closes those before it

    def wait_until_open(self) -> Self:
        with self._closed_on_error():
            self._wait_until(lambda: all(link.connected for link in self._links))
            self._read_handshakes()
        return self

    def _read_handshakes(self) -> None:
        if not all(link.connected for link in self._links):
            self._raise_error()
            raise Stopped("The unroller was stopped before it had started.")
        first = self._links[0].handshake
        for link in self._links[1:]:
            require_same_spaces(first.layout, link.handshake.layout)
            if link.handshake.num_envs != first.num_envs or link.handshake.weights != first.weights:
                raise ConfError("The factories must give every unroller the same envs and policy.")
        self.layout: Layout = first.layout
        seen = self.layout.seen
        self.observation_space, self.action_space = seen.observation_space, seen.action_space
        self.num_envs = first.num_envs * len(self._links)
        self._capacity = first.ring.capacity * len(self._links)
        self.backend, self.fallback_reason = first.backend, first.fallback_reason
        own_spaces = self.layout.observation_space, self.layout.action_space
        self.policies = assign_policies(*own_spaces, self.options.agent_policies)
        self._pairer = pairer_for(self.layout, self.policies)
        self._tell_of_the_plant()

    def _tell_of_the_plant(self) -> None:
        handshakes = [link.handshake for link in self._links]
        for note in dict.fromkeys(note for each in handshakes for note in each.notes):
            _logger.warning("%s", note)
        has_safe_stop, options = all(each.has_safe_stop for each in handshakes), self.options
        means = has_safe_stop, options.safe_action is not None, self.layout.has_hold
        self.has_a_stop, self.stop_plan = any(means), stop_plan(*means, bool(options.emergency_stop))
        if options.is_real_time:
            _logger.log(logging.INFO if self.has_a_stop else logging.WARNING, "%s", self.stop_plan)

    # Rows

    def gather_unroll_results(
        self, unroll_length: int = 0, max_unroll_length: int = 0, *, timeout: float | None = None
    ) -> UnrollResults:
        """Waits for `unroll_length` rows. With 0, takes what is there, up to `max_unroll_length` if set.

        Returns fewer if `timeout` seconds pass or the unroller has finished. With `unroll_length` 0, a
        timeout makes it wait that long for a first row. A failure is raised once its rows are gathered.
        """
        _check_gather(unroll_length, max_unroll_length, timeout)
        least = unroll_length or (0 if timeout is None else 1)
        return UnrollResults(self.layout, self._gather(least, unroll_length or max_unroll_length, timeout))

    def gather_transitions(self, count: int = 0, *, timeout: float | None = None) -> Transitions:
        """Waits for `count` env steps, as ready transitions. 0 and `timeout` work as for a gather of rows.

        An env of several agents gives a dict, with the transitions of each policy's agents.
        """
        _check_gather(count, 0, timeout)
        least = count or (0 if timeout is None else 1)
        return self._pairer.transitions(self._gather(least, count, timeout, self._pairer.counter()))

    def _gather(
        self, least: int, most: int, timeout: float | None, count: Callable[[Rows], int] = len
    ) -> Rows:
        """Takes rows until `count` finds `least` in them, and never so many that it finds over `most`."""
        self._require_open()
        deadline = math.inf if timeout is None else time.monotonic() + min(timeout, FOR_EVER)
        parts: list[Rows] = []
        found = 0
        try:
            while True:
                with self._lock:
                    ended = self._poll(0 if least else _FRESH_SECONDS)  # first, so no last row slips through
                    while (not most or found < most) and len(
                        rows := self._receiver.take(most - found if most else None)
                    ):
                        parts.append(rows)
                        found += count(rows)
                        if not most:
                            break
                if found >= least or ended or (left := deadline - time.monotonic()) <= 0:
                    break
                if timeout is None and (self._paused or not self._version):
                    call = "resume()" if self._paused else "update_parameter()"
                    raise UnrollerError(
                        f"This gather would wait for ever, since no step comes before {call}."
                    )
                self._wait(left, [link.handshake.ring.filled for link in self._links])
        except BaseException:
            self._receiver.put_back(parts)  # nothing is lost to a Ctrl-C
            raise
        if not parts:
            self._raise_error()
            return self.layout.empty()
        rows = join_rows(parts)
        self._timing.add(rows, self._version)
        self._receiver.warn_of_drops()
        return rows

    def get_queue_size(self) -> int:
        """How many rows a gather could take now."""
        self._require_open()
        with self._lock:
            self._poll()
            return self._receiver.queued()

    @property
    def finished(self) -> bool:
        """True once the envs are closed, every row is gathered and any failure has been raised."""
        if self._closed:
            return True
        with self._lock:
            ended = self._poll(_FRESH_SECONDS)
            return ended and not self._receiver.queued() and (self._error_raised or not self._error)

    # Weights

    def update_parameter(self, source: Any, *, wait: bool = False) -> int:
        """Sends the weights of an algorithm, a module or a `state_dict`, and returns their version.

        The first call starts the envs. With `wait`, every action computed after it returns uses them.
        """
        self._require_open()
        if wait and self.options.swap_between_episodes and self._version and not self._paused:
            raise ConfError(
                "With swap_between_episodes the weights wait for an episode's end. Leave `wait` out."
            )
        with self._lock:
            self._poll(_FRESH_SECONDS)
            self._raise_error()
            version = self._version + 1
            weights = self._links[0].send_weights(joined_weights(source, self.policies), version)
            for link in self._links[1:]:
                link.send_packed(weights, version)
            self._version = version
        if wait:
            self._wait_for_all(lambda link: link.status.acting_version >= version)
        return version

    # Control

    @property
    def statuses(self) -> list[Status]:
        """Each unroller's requests and counters, through which an observer asks for what only it needs."""
        return [link.status for link in self._links]

    def pause(self) -> None:
        """Returns once the envs have had `safe_stop()` and the safe action. The episodes are cut."""
        self._require_open()
        self.ask_to_pause(True)
        self._wait_for_all(lambda link: link.status.paused)

    def resume(self) -> None:
        """Resets the envs, since they have moved on unobserved, and steps them again."""
        self._require_open()
        self.ask_to_pause(False)
        self._wait_for_all(lambda link: not link.status.paused)

    @property
    def is_paused(self) -> bool:
        return all(link.status.paused or link.ended for link in self._links)

    @property
    def is_starting(self) -> bool:
        """Whether an unroller has yet to take weights, as after a restart."""
        return not all(link.status.acting_version or link.ended for link in self._links)

    @property
    def may_have_moved(self) -> bool:
        """Whether any weights have been sent. The envs are neither reset nor stepped before that."""
        return self._version > 0

    def ask_to_pause(self, paused: bool) -> None:
        """Asks for a pause, or with False for a resume. It returns at once, and any thread may call it."""
        self._paused = paused
        for status in self.statuses:
            status.pause_wanted = paused

    def ask_to_stop(self, hurry: bool = False) -> None:
        """Asks all unrollers to stop. It returns at once, so a signal handler may call it.

        With `hurry`, every activity but `safe_stop()` is cut short.
        """
        self._stopping = True
        for link in self._links:
            link.ask_to_stop(hurry)

    def call_before_closing(self, call: Callable[[], None]) -> None:
        """Has `call` run between stopping the envs and closing them, if closing holds up this process.

        Only a sync group closes envs in this process, so here it does nothing.
        """

    def abort(self) -> None:
        """Asks to stop after a failure. `emergency_stop` then runs unless the plant is stopped safely."""
        for status in self.statuses:
            status.run_has_failed = True
        self.ask_to_stop()

    def stop(self) -> None:
        """Stops the envs safely and closes them. The rows in the queue can still be gathered."""
        self._require_open()
        self.ask_to_stop()
        try:
            self._wait_until(lambda: False)
        except KeyboardInterrupt:
            self.ask_to_stop(hurry=True)
            raise

    def close(self) -> None:
        """Stops, and frees the queue. Raises a failure that no other call has. Later calls do nothing."""
        if self._closed or not self._lifetime.is_ours:
            return
        self.stop()
        with self._lock:
            self._closed = True
            self._lifetime.end()
            for link in self._links:
                link.release()
        if not self._error_raised:
            self._raise_error()

    def __enter__(self) -> Self:
        self._require_open()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if error is None:
            self.close()
        else:
            self._close_quietly()

    def _close_quietly(self) -> None:
        try:
            if not self._closed and self._lifetime.is_ours:
                self.abort()
            self.close()
        except (UnrollerError, ConfError) as failure:
            _logger.error("%s", failure)

    @contextlib.contextmanager
    def _closed_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self._close_quietly()
            raise

    # Watching

    def stats(self) -> TimingStats:
        """The live timing figures. After `close()`, the final ones."""
        statuses, interval = self.statuses, self.options.step_interval
        return TimingStats(
            sum(status.env_steps for status in statuses),
            sum(status.missed_ticks for status in statuses),
            sum(status.dropped_steps for status in statuses),
            0 if self._closed else self.get_queue_size(),
            self._capacity,
            1 / interval if interval else math.inf,
            *self._timing.figures(),
            sum(status.steps_without_action for status in statuses),
        )

    def outcomes(self) -> list[Outcome]:
        """Returns what has become of each unroller's plant."""
        self._poll()
        return [Outcome(status.outcome) for status in self.statuses]

    def processes(self) -> list[tuple[int, int]]:
        """Returns the id and the bytes of GPU memory of each local unroller and each policy's process."""
        local = [(link.pid, link) for link in self._links if link.pid is not None]
        policies = dict.fromkeys(link.handshake.policy_process for _, link in local if link.connected)
        return [*((pid, link.status.gpu_bytes) for pid, link in local), *filter(None, policies)]

    def _poll(self, max_age: float = 0) -> bool:
        """Polls the links, and returns whether all have ended. If one has failed, it stops the others."""
        with self._lock:
            if (now := time.monotonic()) >= self._polled_at + max_age:
                self._polled_at = now
                for link in self._links:
                    link.poll()
                if self._stopping or self._error:
                    (self.abort if self._error else self.ask_to_stop)()
            return all(link.ended for link in self._links)

    @property
    def _error(self) -> AlfError | None:
        errors = [link.error for link in self._links if link.error]
        if (most := self.options.max_violations) and self.options.has_too_many(
            sum(status.violations for status in self.statuses)
        ):
            errors.append(
                UnrollerError(
                    f"The info_limits have had {most:,} violations, which is {option_name('max_violations')}."
                )
            )
        return min(errors, key=lambda error: isinstance(error, Stopped), default=None)

    def _raise_error(self) -> None:
        """Raises any failure once the plants have been stopped, so that it can say what became of them."""
        if not self._error:
            return
        self._wait_until(lambda: False)
        self._error_raised, error, outcomes = True, self._error, self.outcomes()
        # With several unrollers, another's failure to stop must not hide behind the first failure.
        others = [
            link.error for link in self._links if link.error and Outcome(link.status.outcome).may_be_moving
        ]
        lines = list(dict.fromkeys(map(str, [error, *others])))
        if is_worth_telling(outcomes, self.options.is_real_time):
            lines.append(describe(outcomes))
        raise error.reworded("\n".join(lines))

    def _wait(self, seconds: float, waitables: Sequence[Waitable] = ()) -> None:
        """Lets the ticks get on. Returns early when there is news, such as a readable one of `waitables`."""
        news = [waitable for link in self._links for waitable in link.waitables]
        wait_readable([*waitables, *news], min(seconds, _CHECK_SECONDS))

    def _wait_until(self, condition: Callable[[], bool]) -> None:
        """Waits until `condition` holds or all unrollers have ended.

        It needs no time limit, since each activity of an unroller has one.
        """
        pause = 0.0002
        while not (self._poll() or condition()):
            self._wait(pause)
            pause = min(2 * pause, 0.02)

    def _wait_for_all(self, condition: Callable[[Link], bool]) -> None:
        self._wait_until(lambda: all(link.ended or condition(link) for link in self._links))
        self._raise_error()

    def _require_open(self) -> None:
        self._lifetime.last_user = threading.current_thread()
        if self._closed:
            raise UnrollerError("This unroller is closed. Make a new one.")


def _check_gather(count: int, most: int, timeout: float | None) -> None:
    if not (type(count) is type(most) is int and count >= 0 <= most and (timeout is None or timeout >= 0)):
        checked("The number of steps to gather", count, NonNegativeInt)
        checked("max_unroll_length", most, NonNegativeInt)
        checked("timeout", timeout, NonNegativeFloat | None)
