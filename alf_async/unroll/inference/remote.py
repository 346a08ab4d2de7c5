"""The unroller's end of a policy in another process, and the shared memory through which the two talk."""

import select
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from alf_async.core.errors import UnrollerError
from alf_async.core.layout import Layout, Rows
from alf_async.core.nest import map_nest
from alf_async.core.spaces import Array, ArraySpec
from alf_async.core.steps import TimeStep
from alf_async.unroll.policy.runner import Answer
from alf_async.unroll.policy.weights import WeightsLayout
from alf_async.unroll.process.channel import Channel
from alf_async.unroll.realtime.descriptors import TokenPipe
from alf_async.unroll.realtime.memory import SharedBlock
from alf_async.unroll.status import Status

NO_SEED = -1
HAS_ENDED = "The policy's process has ended."


class Seat:
    """Shared memory for one runner's question and its answer.

    The runner owns it until it puts a token into `asked`. The policy then owns it until it puts a token into
    `answered`.
    """

    def __init__(
        self, layout: Layout, size: int, actions: Sequence[ArraySpec], recorded: Sequence[ArraySpec]
    ) -> None:
        """`actions` and `recorded` are the specs of one env's answer."""
        self._layout, self._counts = layout, (len(actions), len(recorded))
        answer = [
            (f"answer {at}", spec.dtype, (size, *spec.shape)) for at, spec in enumerate([*actions, *recorded])
        ]
        fields = [
            ("version", np.int64),  # the oldest weights that will do, and then those that answered
            ("deadline", np.float64),  # the monotonic time at which the action is to be sent
            ("answered_at", np.float64),
            ("seed", np.int64),
            ("resets", np.bool_, (size,)),  # the envs that begin from the initial state
            ("rows", layout.dtype, (size,)),
        ]
        self._dtype = np.dtype([*fields, *answer], align=True)
        self._block = SharedBlock(self._dtype.itemsize)
        self.asked, self.answered = TokenPipe(), TokenPipe()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not hasattr(Seat, name)}

    @cached_property
    def record(self) -> Rows:
        return np.frombuffer(self._block.memory, self._dtype).reshape(())

    @cached_property
    def time_step(self) -> TimeStep:
        return self._layout.time_step(self.record["rows"])

    @cached_property
    def answer(self) -> Answer:
        arrays = [self.record[f"answer {at}"] for at in range(sum(self._counts))]
        return Answer(arrays[: self._counts[0]], arrays[self._counts[0] :])


class SeatRequest(NamedTuple):
    """An unroller's first message to the policy's process, which it sends once its plant is open."""

    layout: Layout
    size: int


class SeatGrant(NamedTuple):
    """The reply to a SeatRequest, which comes once the policy is built and tried."""

    state_specs: Any
    info_specs: Any
    weights: WeightsLayout
    seats: list[Seat]  # the second is for greedy episodes, if there are to be any
    process: tuple[int, int]  # the id of the policy's process, and the bytes of GPU memory that it holds

    def with_recorded(self, bare: Layout) -> Layout:
        return replace(bare, policy_state=self.state_specs, policy_info=self.info_specs)


def request_seats(
    channel: Channel, request: SeatRequest, meanwhile: Callable[[], object] = tuple
) -> SeatGrant:
    """Sends the request and waits for the reply. The caller's watchdog limits that wait."""
    channel.send(request)
    if (grant := channel.wait_for_message(lambda: channel.peer_closed, meanwhile)) is None:
        raise UnrollerError(HAS_ENDED)
    return grant


class VersionReader:
    """Stands in for the mailbox, which the policy's process reads. It gives versions in place of slots."""

    def __init__(self, status: Status) -> None:
        self._status, self.posted = status, TokenPipe()

    def collect(self) -> tuple[int, int] | None:
        version = self._status.posted_version
        return (version, version) if version > self._status.acting_version else None


class RemoteRunner:
    """A PolicyRunner that asks a policy in another process, through a Seat.

    New weights, seeds and resets take effect with the next question.
    """

    name = "server"

    def __init__(
        self,
        seat: Seat,
        channel: Channel,
        deadline: Callable[[], float],
        time_step: TimeStep,
        versions: Array,
    ) -> None:
        """Each answer fills `versions` with its weights' version, which may be newer than was asked for."""
        self.seat, self._channel, self._deadline, self._versions = seat, channel, deadline, versions
        self._copies: list[tuple[Array, Array]] = []
        map_nest(lambda *pair: self._copies.append(pair), seat.time_step, time_step)
        self._poller = select.poll()
        for source in (seat.answered, channel):
            self._poller.register(source.fileno(), select.POLLIN)
        self._version, self._seed, self._resets = 0, NO_SEED, seat.record["resets"].copy()
        self.is_busy = False  # the policy owns the seat
        self._has_next = False  # a question waits for the seat

    @property
    def answered_at(self) -> float:
        """When the last answer was ready, which may be long before it was taken."""
        return float(self.seat.record["answered_at"])

    def start(self, seed: int | None) -> None:
        self._seed, self._resets[:] = NO_SEED if seed is None else seed, True

    def use_weights(self, slot: int) -> None:
        self._version = slot

    def reset_state(self, envs: Array) -> None:
        self._resets[envs] = True

    def submit(self) -> None:
        self._has_next = self.is_busy
        if self.is_busy:
            return
        record = self.seat.record
        for target, source in self._copies:
            target[...] = source
        record["version"], record["deadline"] = self._version, self._deadline()
        record["seed"], record["resets"] = self._seed, self._resets
        self._seed, self._resets[:], self.is_busy = NO_SEED, False, True
        self.seat.asked.put(0)

    def poll(self, seconds: float) -> Answer | None:
        if not self._poller.poll(int(seconds * 1000)):  # rounded down, since a tick may be due
            return None
        if self.seat.answered.take() is None:  # so it is the channel, on which nothing comes but its end
            raise UnrollerError(HAS_ENDED)
        self.is_busy = False
        if self._has_next:
            self.submit()
            return None
        self._versions[...] = self.seat.record["version"]
        return self.seat.answer
