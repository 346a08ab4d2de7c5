"""All that is needed to build an unroller, in a form that can be sent to its process."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from alf_async.policy.runner import RunnerFactory
from alf_async.unroll.hosting import HostFactory, InlineHost
from alf_async.unroll.options import UnrollOptions


@dataclasses.dataclass(frozen=True)
class UnrollSpec:
    env_factory: Callable[[], Any]
    policy_factory: Callable[..., Any]
    act: Callable[..., Any] | None = None
    options: UnrollOptions = dataclasses.field(default_factory=UnrollOptions)
    runner_factories: Sequence[RunnerFactory] = ()  # tried in turn; without one, the policy runs in torch
    index: int = 0  # among the unrollers of its group
    restarts: int = 0
    host: HostFactory = InlineHost

    def with_options(self, **changes: Any) -> "UnrollSpec":
        return dataclasses.replace(self, options=dataclasses.replace(self.options, **changes))

    def with_env_opener(self, opener: Callable[..., Any], *arguments: Any) -> "UnrollSpec":
        """The env is then made by `opener(*arguments, env_factory)`."""
        return dataclasses.replace(self, env_factory=functools.partial(opener, *arguments, self.env_factory))

    def for_each_unroller(self) -> list["UnrollSpec"]:
        return [dataclasses.replace(self, index=index) for index in range(self.options.num_unrollers)]

    def step_budget(self, batch_size: int) -> float:
        """This unroller's share of `max_env_steps`, in whole batches."""
        if self.options.max_env_steps is None:
            return math.inf
        share, extra = divmod(-(-self.options.max_env_steps // batch_size), self.options.num_unrollers)
        return (share + (self.index < extra)) * batch_size

    def seeds(self, count: int) -> list[int]:
        """Repeatable, and unrelated to those of other unrollers, restarts and neighbouring seeds."""
        sequence = np.random.SeedSequence(self.options.seed, spawn_key=(self.index, self.restarts))
        return (sequence.generate_state(count) >> 1).tolist()  # some simulators take only 31 bits
