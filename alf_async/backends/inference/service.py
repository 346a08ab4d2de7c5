"""The policy's process. It holds the weights and answers unrollers: one in the background, or all of them."""

import math
import os
import selectors
import time
from collections.abc import Sequence
from functools import partial

import threadpoolctl
import torch

from alf_async.backends.inference.batch import BatchedPolicy, Sitter
from alf_async.backends.inference.seat import Hello, Welcome
from alf_async.backends.inference.slow_base import BaseAsPolicy
from alf_async.core.errors import ConfError
from alf_async.core.seeds import seed_global_generators
from alf_async.core.spaces import require_same_spaces
from alf_async.plant.activities import GRACE_SECONDS
from alf_async.policy.devices import find_device
from alf_async.policy.weights import WeightsLayout, WeightsLoader
from alf_async.realtime.channel import Channel
from alf_async.realtime.child import Child
from alf_async.realtime.child_main import Parent
from alf_async.realtime.cores import confine_to
from alf_async.realtime.descriptors import wait_readable
from alf_async.realtime.mailbox import Mailbox
from alf_async.realtime.pacer import POLL_SECONDS
from alf_async.realtime.tuning import ask_for_prompt_wakeups
from alf_async.realtime.watchdog import IDLE
from alf_async.unroll.hosting import build_acting_policy
from alf_async.unroll.options import DefaultDevice, option_name
from alf_async.unroll.spec import UnrollSpec
from alf_async.unroll.time_limits import STOP_PATIENCE_SECONDS, activity

_LOOK_SECONDS = 0.05
_NAP_SECONDS = 0.00005  # while a batch fills; a selector cannot wait for less than 1 ms


def spawn_service(name: str, spec: UnrollSpec, capture_output: bool) -> Child:
    """Send it one end of a socket pair for each unroller. Its one message is the Mailbox for weights."""
    start = activity(spec.options, b"starting", "start_timeout")
    return Child(name, partial(_serve, spec), start, capture_output=capture_output)


def _serve(spec: UnrollSpec, parent: Parent) -> None:
    options = spec.options
    torch.set_num_threads(1)  # the policy's factory may ask for more
    threadpoolctl.threadpool_limits(1, "blas")
    if options.policy_cores:
        confine_to(options.policy_cores)
    if options.is_real_time and options.inference == "server":
        ask_for_prompt_wakeups()
    parent.watchdog.set_last_resort(max(options.start_timeout, options.step_timeout) + GRACE_SECONDS)
    Service(spec, parent).run()


def batch_closes_at(now: float, deadlines: Sequence[float], batch_seconds: float) -> float:
    """Until when to wait for more questions. Past one batch's time, a second batch would be the sooner.

    It spends at most half of the time that the most urgent question can spare.
    """
    return now + max(min(batch_seconds, (min(deadlines) - now - batch_seconds) / 2), 0)


class Service:
    def __init__(self, spec: UnrollSpec, parent: Parent) -> None:
        self._spec, self._parent, options = spec, parent, spec.options
        self._building = activity(options, b"building the policy", "start_timeout", STOP_PATIENCE_SECONDS)
        self._thinking = activity(options, b"the policy's step", "step_timeout", STOP_PATIENCE_SECONDS)
        self._selector = selectors.DefaultSelector()
        self._selector.register(parent.channel, selectors.EVENT_READ, self._hear_parent)
        self._clients: dict[Channel, list[Sitter]] = {}
        self._first: Hello | None = None
        self._waiting: list[Sitter] = []
        self._version, self._batch_seconds, self._leaves_at = 0, 0.0, math.inf

    def run(self) -> None:
        try:
            self._hear_parent()  # a message may have come along with the job
            while self._goes_on():
                self._parent.watchdog.begin(IDLE)
                self._listen(_LOOK_SECONDS)
                if self._waiting:
                    self._fill_batch()
                    self._answer()
        finally:
            for channel in self._clients:  # so that the plants stop now, and not once Python has exited
                channel.hang_up()

    def _goes_on(self) -> bool:
        """A signal for the whole run reaches this process too, and is no reason for an unroller to fail."""
        if not self._parent.wants_stop():
            return True
        self._leaves_at = min(self._leaves_at, time.monotonic() + STOP_PATIENCE_SECONDS)
        return bool(self._clients) and time.monotonic() < self._leaves_at

    def _listen(self, seconds: float) -> None:
        for key, _ in self._selector.select(seconds):
            key.data()

    def _hear_parent(self) -> None:
        for descriptor in iter(self._parent.channel.receive, None):
            self._clients[channel := Channel.over(descriptor)] = []
            self._selector.register(channel, selectors.EVENT_READ, partial(self._hear_client, channel))
        if self._parent.channel.peer_closed:
            self._selector.unregister(self._parent.channel)

    def _hear_client(self, channel: Channel) -> None:
        if hello := channel.receive():
            self._welcome(channel, hello)
        if channel.peer_closed:
            for sitter in self._clients.pop(channel):
                self._selector.unregister(sitter.seat.asked)
            self._selector.unregister(channel)
            channel.close()

    def _hear_question(self, sitter: Sitter) -> None:
        if sitter.seat.asked.take() is not None:
            self._waiting.append(sitter)

    def _welcome(self, channel: Channel, hello: Hello) -> None:
        options = self._spec.options
        self._parent.watchdog.begin(self._building)
        modes = [options.greedy, *[True] * (options.greedy_episodes and not options.has_slow_base)]
        if self._first is None:
            self._first = hello
            self._build(hello, modes)
        require_same_spaces(self._first.layout, hello.layout)
        if hello.size != self._first.size:
            raise ConfError("The factories must give every unroller the same envs and policy.")
        self._clients[channel] = sitters = [self._policy.new_sitter(greedy) for greedy in modes]
        for sitter in sitters:
            self._selector.register(
                sitter.seat.asked, selectors.EVENT_READ, partial(self._hear_question, sitter)
            )
        (state, info, _), seats = self._policy.probed, [sitter.seat for sitter in sitters]
        gpu_bytes = torch.cuda.memory_reserved(self._device) if self._device.type == "cuda" else 0
        channel.send(Welcome(state, info, self._weights, seats, (os.getpid(), gpu_bytes)))
        while not channel.flush():
            time.sleep(0.001)

    def _build(self, hello: Hello, modes: list[bool]) -> None:
        spec, options, (layout, size) = self._spec, self._spec.options, hello
        is_server = options.inference == "server"
        device_name = "auto" if is_server and isinstance(options.device, DefaultDevice) else options.device
        self._device = find_device("cpu" if options.has_slow_base else device_name, option_name("device"))
        if options.seed is not None:
            seed_global_generators(*spec.seeds(1))
        if options.has_slow_base:
            policy = module = BaseAsPolicy(options.base_policy, layout, size)
        else:
            policy, module = build_acting_policy(spec, layout, size)  # type: ignore[assignment]
        self._policy = BatchedPolicy(
            policy, layout.seen, size, self._device, options.greedy, options.chunk_length
        )
        self._weights = WeightsLayout.of(module)
        self._mailbox = Mailbox(self._weights.nbytes)
        self._loader = WeightsLoader(module, self._weights, self._mailbox.slots, self._device)
        for greedy in modes:
            for count in {1, options.num_unrollers if is_server else 1}:
                self._policy.try_out(greedy, count)
        self._parent.send(self._mailbox)

    def _fill_batch(self) -> None:
        began = time.monotonic()
        while len(self._waiting) < len(self._clients):
            deadlines = [float(sitter.seat.record["deadline"]) for sitter in self._waiting]
            if time.monotonic() + _NAP_SECONDS >= batch_closes_at(began, deadlines, self._batch_seconds):
                return
            time.sleep(_NAP_SECONDS)
            self._listen(0)

    def _answer(self) -> None:
        sitters, self._waiting = self._waiting, []
        self._parent.watchdog.begin(self._thinking)
        wanted = max(int(sitter.seat.record["version"]) for sitter in sitters)
        while self._version < wanted:  # the mailbox is empty for a moment while the trainer replaces a post
            if post := self._mailbox.collect():
                self._version = post[0]
                self._loader.load(post[1])
            else:
                wait_readable([self._mailbox.posted], POLL_SECONDS)
        began = time.monotonic()
        self._policy.answer(sitters)
        self._batch_seconds = time.monotonic() - began
        for sitter in sitters:
            sitter.seat.record["version"] = self._version
            sitter.seat.record["answered_at"] = began + self._batch_seconds
            sitter.seat.answered.put(0)
