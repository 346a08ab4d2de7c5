"""The process that is Ray's driver on the trainer's behalf.

Ray takes over signals, starts busy threads, and ends its driver when the cluster goes away. A trainer that
is kept out of that can always stop its plants and save. The trainer imports this module too, and Ray reads
its settings when it is imported, so Ray is imported only once `cluster.connect` has made them.
"""

import contextlib
import ctypes
import itertools
import logging
import queue
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from alf_async.core.errors import AlfError, ConfError, NodeLost, Stopped
from alf_async.unroll.options import UnrollOptions, option_name
from alf_async.unroll.plant.outcome import Outcome
from alf_async.unroll.process.child_main import Parent, explain
from alf_async.unroll.ray import cluster
from alf_async.unroll.ray.actor import LIBRARIES, installed_versions
from alf_async.unroll.ray.messages import GatewayNews, RayStatus, RelayHandshake, RelayReport
from alf_async.unroll.realtime.descriptors import wait_readable
from alf_async.unroll.realtime.mailbox import SLOTS, Mailbox
from alf_async.unroll.realtime.memory import SharedBlock, require_memory
from alf_async.unroll.realtime.ring import Ring
from alf_async.unroll.realtime.watchdog import FOR_EVER, HURRY
from alf_async.unroll.status import COUNTERS, Status
from alf_async.unroll.time_limits import activity

_EXCHANGE_SECONDS = 0.02  # between exchanges, unless rows are waiting; each costs both sides about 1 ms
_LOOK_SECONDS = 0.05
_MOST_BYTES = 1_000_000  # per exchange, so that a backlog on a slow link does not look like silence
_MENTION_SECONDS = 2  # a longer wait is worth a message
_HURRIED_SECONDS = 1


class RelayFeed:
    """Carries requests and weights to one relay, and its rows back.

    `run` needs a thread of its own, and passes GatewayNews to `tell`.
    """

    def __init__(
        self,
        index: int,
        pickled_spec: bytes,
        options: UnrollOptions,
        status: RayStatus,
        tell: Callable[[GatewayNews], None],
        is_orphaned: Callable[[], bool],
    ) -> None:
        self._index, self._pickled_spec, self._options = index, pickled_spec, options
        self._status, self._tell, self._is_orphaned = status, tell, is_orphaned
        self._node, self._name = options.node_names[index], options.unroller_name(index)
        self._actor: Any = None
        self._opened: RelayHandshake | None = None
        self._numbers = itertools.count()
        self._weights: tuple[int, bytes] | None = None  # the version and bytes of those on their way
        self._sending: Any = None  # the call that carries them

    def run(self) -> None:
        import ray

        error: AlfError | None = None
        try:
            self._actor = cluster.place_actor(self._node)
            self._start()
            error = self._carry()
        except ray.exceptions.RayTaskError as failure:
            error = self._explain(failure.cause)
        except ray.exceptions.RayError as failure:
            error = self._lost(f"Ray says: {failure}")
        except Exception as failure:
            error = failure if isinstance(failure, AlfError) else explain(failure, "relaying")
        try:
            if self._actor is not None:
                ray.kill(self._actor)  # an unroller that still runs sees its parent go, and stops safely
        finally:  # the gateway waits for this
            self._tell(GatewayNews(self._index, [], error=error, ended=True))

    # Starting

    def _start(self) -> None:
        theirs = self._while_starting(self._actor.versions.remote())
        ours = installed_versions()
        for name in ("alf_async", *LIBRARIES):
            mismatch = (
                f"The node {self._node!r} has {name} {theirs[name] or 'not installed'}, "
                f"and this machine has {ours[name]}."
            )
            if theirs[name] is None or (name == "alf_async" and theirs[name] != ours[name]):
                raise ConfError(f"{mismatch} Install the same where Ray was started there.")
            if str(theirs[name]).split(".")[:2] != str(ours[name]).split(".")[:2]:
                self._log(logging.WARNING, mismatch)
        self._while_starting(self._actor.start.remote(self._pickled_spec))

    def _while_starting(self, call: Any) -> Any:
        import ray

        began, limit, mentioned = time.monotonic(), self._options.start_timeout, False
        while not ray.wait([call], timeout=_LOOK_SECONDS)[0]:
            waited = time.monotonic() - began
            if self._status.stop:
                raise Stopped(f"The {self._name} was stopped before it had started.")
            if waited > limit:
                busy = f"Do other unrollers hold all of the resource {self._node!r}? Each takes one unit."
                raise ConfError(
                    f"The {self._name} did not start within {limit:g} s, its {option_name('start_timeout')}. "
                    + (cluster.explain_if_missing(self._node) or busy)
                )
            if waited > _MENTION_SECONDS and not mentioned:
                mentioned = True
                if missing := cluster.explain_if_missing(self._node):
                    self._log(logging.WARNING, f"Waiting for up to {limit:g} s. {missing}")
        return ray.get(call)

    def _explain(self, error: BaseException) -> AlfError:
        if isinstance(error, ModuleNotFoundError):
            return ConfError(
                f"The node {self._node!r} lacks the module {error.name!r}. Install it there, or put its "
                "folder on PYTHONPATH before `ray start`."
            )
        return self._located(explain(error, f"the relay of the {self._name}"))

    def _located(self, error: AlfError) -> AlfError:
        """Adds the node's name to a ConfError. Other errors name their unroller already."""
        return (
            error.reworded(f"On the node {self._node!r}: {error}") if isinstance(error, ConfError) else error
        )

    # Running

    def _carry(self) -> AlfError | None:
        """Returns the unroller's error, if any, when it has ended and all its rows have come."""
        told_error = None
        while True:
            began = time.monotonic()
            report = self._exchange(next(self._numbers), self._room())
            self._publish(report)
            error = report.error and self._located(report.error)
            if report.ended and (not report.has_more_rows or self._is_orphaned()):
                return error
            if error and not told_error and not isinstance(error, NodeLost):
                told_error = error  # at once, since it stops the other unrollers
                self._tell(GatewayNews(self._index, [], error=error))
            if self._opened:
                self._send_weights()
            rest = began + _EXCHANGE_SECONDS - time.monotonic()
            if not report.has_more_rows:
                time.sleep(max(rest, 0))
            elif not self._room():
                wait_readable([self._ring.freed], rest)

    def _room(self) -> int:
        return min(self._ring.room(), _MOST_BYTES // self._opened.row_bytes + 1) if self._opened else 0

    def _exchange(self, number: int, room: int) -> RelayReport:
        """Makes one exchange with the relay, or raises NodeLost.

        It waits for longer than the relay does, so as to fetch the last rows if the link comes back in time.
        """
        import ray

        began, mentioned = time.monotonic(), False
        patience = self._options.link_timeout + self._options.stop_timeout
        call = None
        while (silence := time.monotonic() - began) < (
            _HURRIED_SECONDS if self._status.stop >= HURRY else patience
        ):
            if silence > _MENTION_SECONDS and not mentioned:
                mentioned = True
                self._log(logging.WARNING, f"The {self._name} does not answer. It keeps its steps meanwhile.")
            try:
                call = call or self._actor.exchange.remote(number, self._requests(), room)
                # A `get` that times out gives up the transfer of a large answer, and the next starts anew.
                if not ray.wait([call], timeout=_LOOK_SECONDS)[0]:
                    continue
                report: RelayReport = ray.get(call, timeout=min(patience, FOR_EVER))
            except ray.exceptions.ActorUnavailableError:  # whether it ran is unknown, and does not matter
                call = None
                time.sleep(_LOOK_SECONDS)
                continue
            if mentioned:
                self._log(logging.INFO, f"The {self._name} answers again, after {silence:.1f} s.")
            return report
        raise self._lost(f"It has not answered for {silence:.0f} s.")

    def _requests(self) -> bytes:
        requests = RayStatus.from_buffer_copy(self._status)
        if not requests.pause_wanted:  # from here on the plant may move, though no answer may ever say so
            if self._status.paused or (requests.posted_version and not self._status.outcome):
                self._status.outcome = Outcome.NOT_STOPPED
            self._status.paused = False
        return bytes(requests)

    def _publish(self, report: RelayReport) -> None:
        if report.log:
            self._tell(GatewayNews(self._index, report.log))
        if opened := report.opened:
            needed = opened.capacity * opened.row_bytes + SLOTS * opened.weights_bytes
            require_memory(
                needed, f"The trainer's end of the {self._name}", f"Lower {option_name('queue_size')}."
            )
            self._ring, self._mailbox = Ring(opened.row_bytes, opened.capacity), Mailbox(opened.weights_bytes)
            self._opened = opened
            self._tell(
                GatewayNews(self._index, [], opened=(opened.pickled_handshake, self._ring, self._mailbox))
            )
        if report.rows:
            self._ring.push(memoryview(report.rows))
        status = Status.from_buffer_copy(report.status)
        # Whoever sees a pause may count on having the rows before it, and on no resume being under way.
        status.paused = status.paused and status.pause_wanted and not report.has_more_rows
        for name in COUNTERS:
            setattr(self._status, name, getattr(status, name))

    def _send_weights(self) -> None:
        """Sends the newest weights once the last have arrived, so that a slow link builds no backlog."""
        import ray

        if self._sending:
            try:
                ray.get(self._sending, timeout=0)
                self._weights = None
            except ray.exceptions.GetTimeoutError:
                return
            except ray.exceptions.ActorUnavailableError:
                pass
        if post := self._mailbox.collect():
            self._weights = post[0], self._mailbox.slots[post[1]].tobytes()
        self._sending = self._weights and self._actor.set_weights.remote(*self._weights)

    def _lost(self, how: str) -> NodeLost:
        limit = self._options.link_timeout
        return NodeLost(
            f"The node {self._node!r} is lost. {how}\nIf its machine still runs, the {self._name} tries to "
            f"stop its env by itself, after at most {limit:g} s of silence."
        )

    def _log(self, level: int, text: str) -> None:
        self._tell(GatewayNews(self._index, [(level, text)]))


def statuses_in(block: SharedBlock) -> list[RayStatus]:
    size = ctypes.sizeof(RayStatus)
    return [RayStatus.from_buffer(block.memory, start) for start in range(0, len(block.memory), size)]


def run_gateway(options: UnrollOptions, pickled_specs: Sequence[bytes], parent: Parent) -> None:
    watchdog, statuses = parent.watchdog, statuses_in(parent.shared)
    watchdog.begin(activity(options, b"connecting to Ray", "start_timeout", stopping=0))
    folder = cluster.connect(options.ray_address, options.node_names)

    leaving = activity(options, b"leaving Ray", "start_timeout", stopping=options.stop_timeout)
    watchdog.shutdown_steps = lambda: [(leaving, lambda: cluster.leave(folder))]
    news: queue.SimpleQueue[GatewayNews] = queue.SimpleQueue()
    for index, (spec, status) in enumerate(zip(pickled_specs, statuses, strict=True)):
        feed = RelayFeed(index, spec, options, status, news.put, parent.is_gone)
        threading.Thread(target=feed.run, daemon=True).start()

    relaying, running = activity(options, b"relaying", "start_timeout"), len(statuses)
    while running:
        watchdog.begin(relaying)
        if parent.wants_stop():
            for status in statuses:
                status.ask_to_stop(hurry=False)
        with contextlib.suppress(queue.Empty):
            parent.channel.send(item := news.get(timeout=_LOOK_SECONDS))
            running -= item.ended
        parent.channel.flush()
    parent.channel.wait_until_sent(parent.is_gone, lambda: watchdog.begin(relaying))
