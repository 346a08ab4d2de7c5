"""The unroller that steps envs in the caller's process, during a gather. It is the one to debug with."""

import logging
import os
import time
from collections.abc import Callable, Sequence
from typing import Any

from alf_async.realtime.child_main import explain
from alf_async.realtime.descriptors import Waitable
from alf_async.realtime.pacer import Clock
from alf_async.realtime.watchdog import IDLE, Interrupted, Pulse, Watchdog
from alf_async.unroll.actor import Actor
from alf_async.unroll.link import Link
from alf_async.unroll.options import UnrollJob, UnrollOptions
from alf_async.unroll.status import Status
from alf_async.unroll.unroller import Unroller

_logger = logging.getLogger("alf_async")


class LocalLink(Link):
    def __init__(self, job: UnrollJob, clock: Clock) -> None:
        super().__init__()
        self.status, self._pulse = Status(), Pulse()
        self._watchdog = Watchdog(self._pulse, self._report, self._abandon)
        self._actor = Actor(job, self.status, self._watchdog, lambda: self._pulse.stop != 0, clock)

    def advance(self, patience: float) -> None:
        try:
            if self._pulse.stop:
                pass
            elif not self.connected:
                self._connect(self._actor.open())
            elif not self._actor.finished:
                self._actor.advance(patience)
            self._watchdog.begin(IDLE)
        except Interrupted:
            self._pulse.ask_to_stop()
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            self._report(error)
        if self._pulse.stop or self.error or self._actor.finished:
            self._watchdog.shut_down()
            self.ended = True

    def serve_jobs(self) -> None:
        """Takes weights and pauses, but takes no step."""
        if self._pulse.stop or self.status.pause_wanted or not self.connected:
            self.advance(0)
        else:
            self._actor.serve_jobs()
            self._watchdog.begin(IDLE)
            self.status.paused = False

    def _report(self, error: BaseException) -> None:
        explained = explain(error, self._pulse.activity.decode())
        self.error = type(self.error)(f"{self.error}\nThen: {explained}") if self.error else explained

    def _abandon(self) -> None:
        _logger.error("%s", self.error or "The env did not stop when it was interrupted.")
        os._exit(1)

    def poll(self) -> None:
        """There is nothing to find out: the actor moves only in `advance`."""

    def ask_to_stop(self, hurry: bool) -> None:
        self._pulse.ask_to_stop(hurry)

    def release(self) -> None:
        super().release()
        del self._actor, self._watchdog


class SyncUnroller(Unroller):
    """Takes the arguments of AsyncUnroller. With one seed and fixed weights, the two give the same steps."""

    def __init__(
        self,
        env_factory: Callable[[], Any],
        policy_factory: Callable[..., Any],
        act: Callable[[Any, Any], Any] | None = None,
        *,
        clock: Clock | None = None,
        **options: Any,
    ) -> None:
        # A gather empties the queue before each tick, so the queue's settings do not apply.
        super().__init__(
            UnrollOptions.from_keywords({**options, "queue_size": None, "on_full_queue": "fail"})
        )
        self._local_links: list[LocalLink] = []
        with self._closed_on_error():
            for index in range(self.options.num_unrollers):
                job = UnrollJob(env_factory, policy_factory, act, self.options, index)
                self._local_links.append(LocalLink(job, clock or Clock()))
                self._links.append(self._local_links[-1])
            self._finish_start()

    def _wait(self, seconds: float, waitables: Sequence[Waitable] = ()) -> None:
        """Only a wait for rows takes steps."""
        deadline = time.monotonic() + seconds
        for link in self._local_links:
            if link.ended:
                continue
            if waitables:
                link.advance(max(deadline - time.monotonic(), 0))
            else:
                link.serve_jobs()
