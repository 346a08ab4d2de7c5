"""What an unroller and the policy's process exchange."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from alf_async.core.layout import Layout, Rows
from alf_async.core.spaces import ArraySpec
from alf_async.core.steps import TimeStep
from alf_async.policy.runner import Answer
from alf_async.policy.weights import WeightsLayout
from alf_async.realtime.descriptors import TokenPipe
from alf_async.realtime.memory import SharedBlock

NO_SEED = -1


class Seat:
    """Shared memory for one runner's question and its answer.

    It is the runner's until that puts a token into `asked`, and then the policy's until one is in `answered`.
    """

    def __init__(
        self, layout: Layout, size: int, actions: Sequence[ArraySpec], recorded: Sequence[ArraySpec]
    ) -> None:
        """The specs are those of one env's answer."""
        self._layout, self._counts = layout, (len(actions), len(recorded))
        answer = [
            (f"answer {at}", spec.dtype, (size, *spec.shape)) for at, spec in enumerate([*actions, *recorded])
        ]
        fields = [
            ("version", np.int64),  # of the weights: the oldest that will do, and then the one that answered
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


class Hello(NamedTuple):
    """An unroller's first message, once its plant is open."""

    layout: Layout
    size: int


class Welcome(NamedTuple):
    """The reply, once the policy is built and tried."""

    state_specs: Any
    info_specs: Any
    weights: WeightsLayout
    seats: list[Seat]  # the second is for greedy episodes, if there are to be any
    process: tuple[int, int]  # its id, and the bytes of GPU memory that it holds

    def with_recorded(self, bare: Layout) -> Layout:
        return replace(bare, policy_state=self.state_specs, policy_info=self.info_specs)
