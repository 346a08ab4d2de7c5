"""The trainer's end of unrollers on Ray nodes."""

import ctypes
import dataclasses
import logging
import pickle
import threading
import time
from collections.abc import Sequence
from functools import partial

from alf_async.core.errors import AlfError, NodeLost
from alf_async.core.imports import require_extra
from alf_async.unroll.link import Link
from alf_async.unroll.options import Safeguards
from alf_async.unroll.process.child import Child, pickled_for_a_child
from alf_async.unroll.ray.gateway import run_gateway, statuses_in
from alf_async.unroll.ray.messages import GatewayNews, RayStatus
from alf_async.unroll.realtime.descriptors import Waitable
from alf_async.unroll.realtime.memory import SharedBlock
from alf_async.unroll.spec import UnrollSpec
from alf_async.unroll.time_limits import activity

_BEAT_SECONDS = 0.05

_logger = logging.getLogger("alf_async")


class RayLink(Link):
    """The link to an unroller on a Ray node. The gateway fills its queue and empties its mailbox."""

    status: RayStatus

    def __init__(self, group: "RayGroup", spec: UnrollSpec, status: RayStatus) -> None:
        super().__init__()
        self._group, self.spec, self.status = group, spec, status
        self.is_done = False  # the gateway has sent its last news of this unroller

    @property
    def waitables(self) -> Sequence[Waitable]:
        return [] if self.ended else self._group.gateway.waitables

    def ask_to_stop(self, hurry: bool) -> None:
        if not self.ended:
            self.status.ask_to_stop(hurry)
            self._group.gateway.ask_to_stop(hurry)  # since a group stops only as a whole

    def poll(self) -> None:
        if self.ended:
            return
        self._group.poll()
        # A pause or stop is complete when the node's rows are all here, and nobody gathers while it waits.
        if self.connected and (self.status.pause_wanted or self.status.stop):
            self._set_queue_aside()
        self.ended = self._group.gateway.ended or (self.is_done and bool(self._group.running))

    def hear(self, news: GatewayNews) -> None:
        for level, text in news.log:
            _logger.log(level, "%s", text)
        if news.opened:
            pickled, ring, mailbox = news.opened
            self._connect(pickle.loads(pickled)._replace(ring=ring, mailbox=mailbox))
        self.is_done = news.ended
        if news.error and not self._group.goes_on_without(self, news.error):
            self.error = news.error

    def release(self) -> None:
        super().release()
        del self._group


class RayGroup:
    """The links of one AsyncUnroller, and the gateway that they share."""

    def __init__(self, specs: Sequence[UnrollSpec]) -> None:
        require_extra("ray", "ray")
        self._options = options = specs[0].options
        block = SharedBlock(len(specs) * ctypes.sizeof(RayStatus))
        # The gateway calls no function of the user's, and unpickling one may import torch.
        plain = dataclasses.replace(
            options, action_filter=None, base_policy=None, emergency_stop=None, **vars(Safeguards())
        )
        main = partial(run_gateway, plain, list(map(pickled_for_a_child, specs)))
        self.gateway = Child("gateway to Ray", main, activity(options, b"starting", "start_timeout"), block)
        self.links = [RayLink(self, *pair) for pair in zip(specs, statuses_in(block), strict=True)]
        threading.Thread(
            target=self._beat, args=[statuses_in(block)], name="alf_async beat", daemon=True
        ).start()

    @property
    def running(self) -> list[RayLink]:
        return [link for link in self.links if not link.is_done]

    def _beat(self, statuses: list[RayStatus]) -> None:
        """Shows that the trainer is alive. As a thread it beats during a long update, but not when frozen."""
        while not self.gateway.ended:
            for status in statuses:
                status.beats += 1
            time.sleep(_BEAT_SECONDS)

    def poll(self) -> None:
        for news in self.gateway.poll():
            self.links[news.unroller].hear(news)
        if self.gateway.error:
            for link in self.running:
                link.error = self.gateway.error

    def goes_on_without(self, lost: RayLink, error: AlfError) -> bool:
        """Whether the run goes on without a lost unroller. If so, the others take over its steps."""
        others = self.running
        may_go_on = self._options.on_lost_node == "continue" and all(link.connected for link in self.links)
        if not (may_go_on and isinstance(error, NodeLost) and others):
            return False
        _logger.warning("%s\nThe run goes on with %d of %d unrollers.", error, len(others), len(self.links))
        if self._options.max_env_steps is not None:
            batch = lost.handshake.num_envs
            left = int(lost.spec.step_budget(batch)) + lost.status.extra_steps - lost.status.env_steps
            share, extra = divmod(max(left, 0) // batch, len(others))
            for position, link in enumerate(others):
                link.status.extra_steps += (share + (position < extra)) * batch
        return True
