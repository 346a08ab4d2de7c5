"""The policy's process. It holds the weights and answers unrollers: one in the background, or all of them."""

import math
import os
import selectors
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import threadpoolctl
import torch

from alf_async.core.errors import ConfError, UnrollerError
from alf_async.core.layout import Layout
from alf_async.core.nest import Nest, leaves, leaves_with_paths, map_nest, path_name
from alf_async.core.seeds import seed_global_generators
from alf_async.core.spaces import Array, ArraySpec, require_same_spaces
from alf_async.unroll.hosting import build_acting_policy
from alf_async.unroll.inference.remote import NO_SEED, Seat, SeatGrant, SeatRequest
from alf_async.unroll.inference.slow_base import BaseAsPolicy
from alf_async.unroll.options import DefaultDevice, option_name
from alf_async.unroll.plant.plant import GRACE_SECONDS
from alf_async.unroll.plant.writer import as_numbers
from alf_async.unroll.policy.call import PolicyCall, to_numpy
from alf_async.unroll.policy.devices import find_device, place, upload
from alf_async.unroll.policy.policy import Policy
from alf_async.unroll.policy.runner import reset_rows
from alf_async.unroll.policy.trials import probe_until_accepted
from alf_async.unroll.policy.weights import WeightsLayout, WeightsLoader
from alf_async.unroll.process.channel import Channel
from alf_async.unroll.process.child import Child
from alf_async.unroll.process.child_main import Parent
from alf_async.unroll.realtime.descriptors import wait_readable
from alf_async.unroll.realtime.machine import ask_for_prompt_wakeups, confine_to
from alf_async.unroll.realtime.mailbox import Mailbox
from alf_async.unroll.realtime.pacer import POLL_SECONDS
from alf_async.unroll.realtime.watchdog import IDLE
from alf_async.unroll.spec import UnrollSpec
from alf_async.unroll.time_limits import STOP_PATIENCE_SECONDS, activity

_LOOK_SECONDS = 0.05
_NAP_SECONDS = 0.00005  # while a batch fills; a selector cannot wait for less than 1 ms


@dataclass(eq=False)
class Asker:
    """One runner as the policy's process knows it: its seat, and the policy's state for its envs."""

    seat: Seat
    greedy: bool
    state: Nest


class BatchedPolicy:
    """Answers the questions of several seats in one step of the policy."""

    def __init__(
        self,
        policy: Policy,
        layout: Layout,
        size: int,
        device: torch.device,
        greedy: bool,
        chunk_length: int | None,
    ) -> None:
        """Each seat has `size` envs. The policy's state and info are recorded only for the mode `greedy`."""
        self.probed = probe_until_accepted(policy, layout, size, greedy)
        place(policy, device).eval().requires_grad_(False)
        self._layout, self._size, self._device, self._greedy = layout, size, device, greedy
        self._chunk = (chunk_length,) if chunk_length else ()
        time_step = layout.time_step(layout.example(size))
        self._calls = {each: PolicyCall(policy, time_step, each, device) for each in (False, True)}
        self._action_names = [
            path_name("action", path) for path, _ in leaves_with_paths(layout.specs["action"])
        ]

    @torch.no_grad()
    def new_asker(self, greedy: bool) -> Asker:
        # Float64 carries whatever the policy gives to the gate, which alone judges it.
        actions = [
            ArraySpec((*self._chunk, *spec.shape), np.dtype(np.float64))
            for spec in leaves(self._layout.specs["action"])
        ]
        recorded = leaves((self.probed.state_specs, self.probed.info_specs)) * (greedy == self._greedy)
        seat = Seat(self._layout, self._size, actions, recorded)
        return Asker(seat, greedy, self._calls[greedy].initial_state())

    def try_out(self, greedy: bool, count: int) -> None:
        """Answers made-up questions from `count` seats, unless the policy takes only real observations."""
        if self.probed.observation is not None:
            askers = [self.new_asker(greedy) for _ in range(count)]
            for asker in askers:
                asker.seat.record["rows"] = self._layout.example(self._size)
                map_nest(np.copyto, asker.seat.time_step.observation, self.probed.observation)
            self.answer(askers)

    @torch.no_grad()
    def answer(self, askers: Sequence[Asker]) -> None:
        for asker in askers:
            record = asker.seat.record
            if record["seed"] != NO_SEED:
                torch.manual_seed(int(record["seed"]))
            if len(envs := np.flatnonzero(record["resets"])):
                reset_rows(self._calls[asker.greedy], asker.state, envs)
        for greedy, call in self._calls.items():
            if alike := [asker for asker in askers if asker.greedy == greedy]:
                self._step(call, alike)

    def _step(self, call: PolicyCall, askers: list[Asker]) -> None:
        time_step = map_nest(
            lambda *arrays: upload(np.concatenate(arrays), self._device),
            *(asker.seat.time_step for asker in askers),
        )
        state = map_nest(lambda *tensors: torch.cat(tensors), *(asker.state for asker in askers))
        # Copied first, as the step may change its state in place.
        recorded = [to_numpy(leaf).copy() for leaf in call.recorded_state(state)]
        step = call.run(time_step, state)
        recorded += map(to_numpy, call.info(step))
        state, answers = call.copy_state(step.state), [asker.seat.answer for asker in askers]
        actions = [
            self._fitted(name, to_numpy(action), (len(askers) * self._size, *target.shape[1:]))
            for name, action, target in zip(
                self._action_names, call.actions(step), answers[0].actions, strict=True
            )
        ]
        for position, (asker, answer) in enumerate(zip(askers, answers, strict=True)):
            own = slice(position * self._size, (position + 1) * self._size)
            asker.state = map_nest(lambda leaf, own=own: leaf[own], state)
            for target, array in zip(
                [*answer.actions, *answer.recorded], [*actions, *recorded], strict=False
            ):
                target[...] = array[own]

    def _fitted(self, name: str, action: Array, shape: tuple[int, ...]) -> Array:
        """Checks an action's shape. Axes of length 1 may be missing, as the gate also allows."""
        if action.size != math.prod(shape) or action.squeeze().shape != tuple(n for n in shape if n != 1):
            axes = "envs, the steps of a chunk, and" if self._chunk else "envs, and"
            fix = "Return that many steps, or change" if self._chunk else "If it is a chunk of actions, set"
            raise UnrollerError(
                f"The policy's {name} has shape {action.shape} instead of {shape}. Its axes are the {axes} "
                f"those of one action. {fix} {option_name('chunk_length')}."
            )
        return as_numbers(f"the policy's {name}", action.reshape(shape), shape)


def spawn_service(name: str, spec: UnrollSpec, capture_output: bool) -> Child:
    """Starts the policy's process, whose only message to its parent is the Mailbox for weights.

    Send it one end of a socket pair for each unroller.
    """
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
    PolicyService(spec, parent).run()


def batch_closes_at(now: float, deadlines: Sequence[float], batch_seconds: float) -> float:
    """Returns the time until which to wait for more questions.

    It waits no longer than one batch takes, since a second batch would then answer sooner. It also spends at
    most half of the time that the most urgent question can spare.
    """
    return now + max(min(batch_seconds, (min(deadlines) - now - batch_seconds) / 2), 0)


class PolicyService:
    """The loop of the policy's process, which gives unrollers their seats and answers them in batches."""

    def __init__(self, spec: UnrollSpec, parent: Parent) -> None:
        self._spec, self._parent, options = spec, parent, spec.options
        self._building = activity(options, b"building the policy", "start_timeout", STOP_PATIENCE_SECONDS)
        self._thinking = activity(options, b"the policy's step", "step_timeout", STOP_PATIENCE_SECONDS)
        self._selector = selectors.DefaultSelector()
        self._selector.register(parent.channel, selectors.EVENT_READ, self._hear_parent)
        self._clients: dict[Channel, list[Asker]] = {}
        self._first: SeatRequest | None = None
        self._waiting: list[Asker] = []
        self._version, self._batch_seconds, self._leaves_at = 0, 0.0, math.inf

    def run(self) -> None:
        try:
            self._hear_parent()  # a message may have come along with the ChildSetup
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
        """Goes on for a moment after a stop, while unrollers are connected.

        A signal for the whole run reaches this process too, and must not make an unroller fail.
        """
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
        if request := channel.receive():
            self._grant_seats(channel, request)
        if channel.peer_closed:
            for asker in self._clients.pop(channel):
                self._selector.unregister(asker.seat.asked)
            self._selector.unregister(channel)
            channel.close()

    def _hear_question(self, asker: Asker) -> None:
        if asker.seat.asked.take() is not None:
            self._waiting.append(asker)

    def _grant_seats(self, channel: Channel, request: SeatRequest) -> None:
        options = self._spec.options
        self._parent.watchdog.begin(self._building)
        modes = [options.greedy, *[True] * (options.greedy_episodes and not options.has_slow_base)]
        if self._first is None:
            self._first = request
            self._build(request, modes)
        require_same_spaces(self._first.layout, request.layout)
        if request.size != self._first.size:
            raise ConfError("The factories must give every unroller the same envs and policy.")
        self._clients[channel] = askers = [self._policy.new_asker(greedy) for greedy in modes]
        for asker in askers:
            self._selector.register(
                asker.seat.asked, selectors.EVENT_READ, partial(self._hear_question, asker)
            )
        (state, info, _), seats = self._policy.probed, [asker.seat for asker in askers]
        gpu_bytes = torch.cuda.memory_reserved(self._device) if self._device.type == "cuda" else 0
        channel.send(SeatGrant(state, info, self._weights, seats, (os.getpid(), gpu_bytes)))
        channel.wait_until_sent(lambda: False)  # the watchdog limits this

    def _build(self, request: SeatRequest, modes: list[bool]) -> None:
        spec, options, (layout, size) = self._spec, self._spec.options, request
        is_server = options.inference == "server"
        device_name = "auto" if is_server and isinstance(options.device, DefaultDevice) else options.device
        self._device = find_device("cpu" if options.has_slow_base else device_name, option_name("device"))
        if options.seed is not None:
            seed_global_generators(*spec.seeds(1))
        if options.has_slow_base:
            policy = module = BaseAsPolicy(options.base_policy, layout, size)
        else:
            policy, module = build_acting_policy(spec, layout, size)  # type: ignore[assignment]
        self._weights = WeightsLayout.of(module)  # in the dtypes that it has on the CPU
        self._policy = BatchedPolicy(
            policy, layout.seen, size, self._device, options.greedy, options.chunk_length
        )
        self._mailbox = Mailbox(self._weights.nbytes)
        self._loader = WeightsLoader(module, self._weights, self._mailbox.slots, self._device)
        for greedy in modes:
            for count in {1, options.num_unrollers if is_server else 1}:
                self._policy.try_out(greedy, count)
        self._parent.send(self._mailbox)

    def _fill_batch(self) -> None:
        began = time.monotonic()
        while len(self._waiting) < len(self._clients):
            deadlines = [float(asker.seat.record["deadline"]) for asker in self._waiting]
            if time.monotonic() + _NAP_SECONDS >= batch_closes_at(began, deadlines, self._batch_seconds):
                return
            time.sleep(_NAP_SECONDS)
            self._listen(0)

    def _answer(self) -> None:
        askers, self._waiting = self._waiting, []
        self._parent.watchdog.begin(self._thinking)
        wanted = max(int(asker.seat.record["version"]) for asker in askers)
        while self._version < wanted:  # the mailbox is empty for a moment while the trainer replaces a post
            if post := self._mailbox.collect():
                self._version = post[0]
                self._loader.load(post[1])
            else:
                wait_readable([self._mailbox.posted], POLL_SECONDS)
        began = time.monotonic()
        self._policy.answer(askers)
        self._batch_seconds = time.monotonic() - began
        for asker in askers:
            asker.seat.record["version"] = self._version
            asker.seat.record["answered_at"] = began + self._batch_seconds
            asker.seat.answered.put(0)
