"""What runs in the Ray actor: it supervises an ordinary unroller process, as a local trainer would."""

import logging
import multiprocessing.util
import pickle
import sys
import threading
import time

import cloudpickle
import numpy as np

from alf_async.core.errors import AlfError, NodeLost
from alf_async.unroll.options import option_name
from alf_async.unroll.ray.messages import LogLine, RayStatus, RelayHandshake, RelayReport
from alf_async.unroll.realtime.machine import share_parents_oom_score
from alf_async.unroll.realtime.watchdog import HURRY
from alf_async.unroll.spawned import ProcessLink
from alf_async.unroll.spec import UnrollSpec
from alf_async.unroll.status import REQUESTS

_WATCH_SECONDS = 0.05
# The watch, the unroller's wait and `safe_stop()` all take a moment, which comes out of the time limit.
_REACTION_SECONDS = 0.1


class Relay:
    """Answers the gateway for one unroller, and stops that unroller if the trainer falls silent.

    Ray calls `exchange` and `set_weights` from two threads, and a third listens for silence.
    """

    def __init__(self, pickled_spec: bytes) -> None:
        self._log = _KeptLog()
        logger = logging.getLogger("alf_async")
        logger.handlers, logger.propagate = [self._log], False
        logger.setLevel(logging.INFO)
        # A spawned process runs its parent's main script again, and this one's would import Ray.
        vars(sys.modules["__main__"]).pop("__file__", None)
        del sys.argv[1:]  # they are Ray's, and an env may parse them

        if warning := share_parents_oom_score():
            logger.warning("%s", warning)

        spec: UnrollSpec = pickle.loads(pickled_spec)
        self._name, self._patience = spec.options.unroller_name(spec.index), spec.options.link_timeout
        self._link = ProcessLink(spec)
        self._lock = threading.Lock()
        self._answered: tuple[int, RelayReport] | None = None
        self._announced = self._stopping = False
        self._beats, self._heard_at = -1, time.monotonic()
        self._silence: AlfError | None = None
        # At an orderly exit multiprocessing waits for the unroller, which would see no reason to stop.
        multiprocessing.util.Finalize(None, self._link.ask_to_stop, [False], exitpriority=10)
        threading.Thread(target=self._watch, name="alf_async silence watch", daemon=True).start()

    def exchange(self, number: int, trainers_status: bytes, room: int) -> RelayReport:
        """Takes the trainer's requests, and answers with up to `room` rows.

        A new `number` says that the last answer has arrived. One that is asked again gets the same answer,
        so each row crosses once however often the link fails.
        """
        with self._lock:
            if self._answered is None or number > self._answered[0]:
                self._obey(RayStatus.from_buffer_copy(trainers_status))
                self._answered = number, self._report(room)
            return self._answered[1]

    def set_weights(self, version: int, weights: bytes) -> None:
        with self._lock:
            if version > self._link.status.posted_version:
                self._link.send_packed(np.frombuffer(weights, np.uint8), version)

    def _obey(self, requests: RayStatus) -> None:
        self._look_for_silence()  # first, in case it was this process that was frozen
        for name in REQUESTS:
            setattr(self._link.status, name, getattr(requests, name))
        if requests.stop:
            self._stopping = True
            self._link.ask_to_stop(hurry=requests.stop >= HURRY)
        if requests.beats != self._beats:
            self._beats = requests.beats
            self._hear()

    def _report(self, room: int) -> RelayReport:
        link, opened = self._link, None
        link.poll()
        status, rows = bytes(link.status), b""
        if self._announced:
            rows = link.take(room).tobytes()
        elif link.connected:
            self._announced, handshake = True, link.handshake
            opened = RelayHandshake(
                cloudpickle.dumps(handshake._replace(ring=None, mailbox=None, worker_pids=[])),  # type: ignore[arg-type]
                handshake.layout.dtype.itemsize,
                handshake.ring.capacity,
                handshake.weights.nbytes,
            )
        has_more = link.connected and link.queued() > 0
        error = link.error or (self._silence if link.ended else None)
        return RelayReport(status, rows, has_more, self._log.take(), opened, error, link.ended)

    def _watch(self) -> None:
        link = self._link
        while not link.ended:
            time.sleep(_WATCH_SECONDS)
            with self._lock:
                link.poll()
                self._look_for_silence()

    def _hear(self) -> None:
        self._heard_at = time.monotonic()
        if self._link.status.posted_version:
            self._link.lease(self._heard_at + self._patience)

    def _look_for_silence(self) -> None:
        status = self._link.status
        if self._stopping or not status.posted_version:
            self._hear()
        elif time.monotonic() > self._heard_at + self._patience - _REACTION_SECONDS:
            self._stop_for_silence()
        elif status.paused:  # silence is harmless while nothing moves, as when the trainer has had Ctrl-Z
            self._hear()

    def _stop_for_silence(self) -> None:
        self._stopping = self._link.status.run_has_failed = True
        self._link.ask_to_stop(hurry=False)
        self._silence = NodeLost(
            f"The {self._name} heard nothing from the trainer for {self._patience:g} s, and ended. "
            f"Check the network, or raise {option_name('link_timeout')}."
        )


class _KeptLog(logging.Handler):
    """Keeps log lines until the next report takes them to the trainer."""

    def __init__(self) -> None:
        super().__init__()
        self._lines: list[LogLine] = []

    def emit(self, record: logging.LogRecord) -> None:
        self._lines.append((record.levelno, record.getMessage()))

    def take(self) -> list[LogLine]:
        lines, self._lines = self._lines, []
        return lines
