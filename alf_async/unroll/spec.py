"""All that is needed to build an unroller, in a form that can be sent to its process.

The protocol of a policy's host is here too, since a spec names its host and a host is made from a spec.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from alf_async.core.layout import Layout
from alf_async.unroll.options import UnrollOptions
from alf_async.unroll.policy.runner import PolicyRunner, RunnerFactory
from alf_async.unroll.policy.weights import WeightsLayout
from alf_async.unroll.realtime.descriptors import Waitable
from alf_async.unroll.realtime.mailbox import Mailbox
from alf_async.unroll.realtime.pacer import Clock
from alf_async.unroll.realtime.watchdog import ShutdownStep
from alf_async.unroll.staging import Staging
from alf_async.unroll.status import Status

Deadline = Callable[[], float]  # the monotonic time at which the action that is asked for is to be sent


class MailboxReader(Protocol):
    """The reading end of a Mailbox, or a stand-in if another process reads that."""

    @property
    def posted(self) -> Waitable: ...

    def collect(self) -> tuple[int, int] | None: ...


class HostedPolicy(NamedTuple):
    """What a host hands to the tick once the policy is ready to act."""

    runner: PolicyRunner
    greedy_runner: PolicyRunner | None  # for the greedy episodes that the trainer may ask for
    update_base: Callable[[], None]  # fills the rows' `base_action`, if there is a base policy
    mailbox_reader: MailboxReader
    # The remaining fields go into the handshake, for the trainer.
    mailbox: Mailbox
    weights: WeightsLayout
    fallback_reason: str | None = None
    process: tuple[int, int] | None = None  # the id and GPU bytes of the policy's own process, if any


class PolicyHost(Protocol):
    """Builds the policy and makes its runners, in the tick's process or in another.

    A host is made before the plant opens, and its methods are then called in the order below.
    """

    def build(self, bare: Layout, size: int) -> Layout:
        """Builds and tries the policy for `size` envs, and adds the columns of what it records."""

    def connect(self, layout: Layout, staging: Staging, deadline: Deadline, seed: int) -> HostedPolicy: ...

    def shutdown_steps(self) -> list[ShutdownStep]:
        """Returns the steps that end the host. They run after the plant's, whatever has failed."""


HostFactory = Callable[["UnrollSpec", Status, Clock], PolicyHost]


@dataclasses.dataclass(frozen=True)
class UnrollSpec:
    """The factories and options of one unroller, and its place in its group."""

    env_factory: Callable[[], Any]
    policy_factory: Callable[..., Any]
    act: Callable[..., Any] | None = None
    options: UnrollOptions = dataclasses.field(default_factory=UnrollOptions)
    runner_factories: Sequence[RunnerFactory] = ()  # tried in turn; without one, the policy runs in torch
    index: int = 0  # among the unrollers of its group
    restarts: int = 0
    host: HostFactory | None = None  # without one, the policy lives in the tick's own process

    def with_options(self, **changes: Any) -> "UnrollSpec":
        return dataclasses.replace(self, options=dataclasses.replace(self.options, **changes))

    def with_env_opener(self, opener: Callable[..., Any], *arguments: Any) -> "UnrollSpec":
        """Returns a spec whose env is made by `opener(*arguments, env_factory)`."""
        return dataclasses.replace(self, env_factory=functools.partial(opener, *arguments, self.env_factory))

    def for_each_unroller(self) -> list["UnrollSpec"]:
        return [dataclasses.replace(self, index=index) for index in range(self.options.num_unrollers)]

    def step_budget(self, batch_size: int) -> float:
        """Returns this unroller's share of `max_env_steps`, in whole batches."""
        if self.options.max_env_steps is None:
            return math.inf
        share, extra = divmod(-(-self.options.max_env_steps // batch_size), self.options.num_unrollers)
        return (share + (self.index < extra)) * batch_size

    def seeds(self, count: int) -> list[int]:
        """Returns repeatable seeds, unrelated to those of other unrollers, restarts or nearby seeds."""
        sequence = np.random.SeedSequence(self.options.seed, spawn_key=(self.index, self.restarts))
        return (sequence.generate_state(count) >> 1).tolist()  # some simulators take only 31 bits
