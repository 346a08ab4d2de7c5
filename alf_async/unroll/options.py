"""What an unroller is asked to do."""

import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import numpy as np

from alf_async.core.errors import ConfError, option_name
from alf_async.core.spaces import ArraySpec
from alf_async.core.validation import (
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    Range,
    check_fields,
    nearest,
)
from alf_async.envs.activities import EnvActivities

# Sleeps overshoot by 0.1 ms as a rule, and by more on a virtual machine. A longer spin gains nothing.
_SPIN_SECONDS = 0.0004
# A free-running unroller keeps its queue full, so each row of capacity is a row of policy lag.
FREE_RUNNING_ROWS = 256

RealTimePriority = Annotated[int, Range(at_least=1, at_most=98)]  # 99 is left for the watchdog
LinkTimeout = Annotated[float, Range(at_least=0.5)]  # less, and a busy machine would look like a lost one


@dataclass(frozen=True)
class UnrollOptions:
    """The keyword arguments of AsyncUnroller. docs/api.md explains each one. Times are in seconds."""

    step_interval: NonNegativeFloat = 0.0
    has_own_clock: bool = False
    max_env_steps: NonNegativeInt | None = None
    seed: NonNegativeInt | None = None
    greedy: bool = False
    device: str = "cpu"

    num_unrollers: PositiveInt = 1
    num_envs: PositiveInt = 1
    env_processes: bool = False
    info_keys: Sequence[str] | Mapping[str, Sequence[NonNegativeInt]] = ()

    max_action_change: Any = None
    swap_between_episodes: bool = False

    cores: Sequence[NonNegativeInt] | None = None
    priority: RealTimePriority | None = None
    lock_memory: bool = False
    spin_time: NonNegativeFloat | None = None
    nice: NonNegativeInt = 0

    queue_size: PositiveInt | None = None
    on_full_queue: Literal["drop", "wait", "fail"] | None = None

    safe_action: Any = None
    step_timeout: PositiveFloat = 10.0
    reset_timeout: PositiveFloat = 120.0
    start_timeout: PositiveFloat = 120.0
    stop_timeout: PositiveFloat = 10.0
    max_restarts: NonNegativeInt = 0

    nodes: str | Sequence[str] = ()  # Ray's custom resources: one for all unrollers, or one for each
    ray_address: str | None = None
    link_timeout: LinkTimeout = 10.0
    on_lost_node: Literal["fail", "continue"] = "fail"

    # Internal: only this package's own commands set these.
    name: str = "unroller"
    greedy_episodes: bool = False  # lets the trainer ask for some between the others
    free_running_rows: PositiveInt = FREE_RUNNING_ROWS  # the default of queue_size, where there is no clock

    def __post_init__(self) -> None:
        check_fields(self)
        if isinstance(self.max_action_change, int | float) and not self.max_action_change > 0:
            raise ConfError(f"{option_name('max_action_change')} must be above 0, or None for no limit.")
        self.require_one_env_if_needed(self.num_envs)
        if self.has_own_clock and self.step_interval:
            raise ConfError(
                "An env with its own clock runs unpaced, as two clocks would drift against each other. "
                f"Leave {option_name('step_interval')} at 0."
            )
        self._check_nodes()

    def _check_nodes(self) -> None:
        nodes, address = self.node_names, self.ray_address
        if nodes and len(nodes) != self.num_unrollers:
            raise ConfError(
                f"{option_name('nodes')} has {len(nodes)} names, and num_unrollers is {self.num_unrollers}. "
                "Name one for each unroller, or give one name, without a list, for all."
            )
        if address and not nodes:
            raise ConfError(f"{option_name('ray_address')} needs {option_name('nodes')}, such as 'robot_a'.")
        if address and not re.fullmatch(r"auto|[^/]+:\d{1,5}", address):
            raise ConfError(
                f"{option_name('ray_address')} is {address!r}. Write the HOST:PORT that `ray start --head` "
                "printed, or 'auto' for a cluster that this machine is part of."
            )

    @property
    def node_names(self) -> Sequence[str]:
        return [self.nodes] * self.num_unrollers if self.nodes and isinstance(self.nodes, str) else self.nodes

    def unroller_name(self, index: int) -> str:
        name = f"{self.name} {index}" if self.num_unrollers > 1 else self.name
        return f"{name} on {self.node_names[index]!r}" if self.nodes else name

    def require_one_env_if_needed(self, num_envs: int) -> None:
        if num_envs > 1 and (self.swap_between_episodes or self.greedy_episodes):
            setting = "swap_between_episodes" if self.swap_between_episodes else "eval_on_same_env"
            raise ConfError(
                f"{setting} needs one env per unroller, not {num_envs}, since their episodes end at "
                "different times. Use several unrollers instead."
            )

    @property
    def is_real_time(self) -> bool:
        """Whether the plant goes on regardless, so that the unroller must never wait for the trainer."""
        return self.has_own_clock or self.step_interval > 0

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> "UnrollOptions":
        known = [field.name for field in dataclasses.fields(cls)]
        for name in keywords.keys() - known:
            raise ConfError(f"An unroller has no option {name!r}.{nearest(name, known)}")
        return cls(**keywords)

    @property
    def spin_seconds(self) -> float:
        if self.spin_time is not None:
            return self.spin_time
        # Linux stalls a SCHED_FIFO thread that never sleeps.
        return min(_SPIN_SECONDS, self.step_interval / 2) if self.priority else _SPIN_SECONDS

    def activities(self, grace: float = 0.0) -> EnvActivities:
        limits = (self.start_timeout, self.reset_timeout, self.step_timeout, self.stop_timeout)
        return EnvActivities.with_limits(*(limit + grace for limit in limits))

    @property
    def info_specs(self) -> dict[str, ArraySpec]:
        shapes = self.info_keys if isinstance(self.info_keys, Mapping) else dict.fromkeys(self.info_keys, ())
        return {key: ArraySpec(tuple(shape), np.dtype(np.float64)) for key, shape in shapes.items()}


@dataclass(frozen=True)
class UnrollJob:
    """The work of one unroller of a group."""

    env_factory: Callable[[], Any]
    policy_factory: Callable[..., Any]
    act: Callable[..., Any] | None
    options: UnrollOptions
    index: int = 0
    restarts: int = 0

    def step_budget(self, batch_size: int) -> float:
        """This unroller's share of `max_env_steps`, in whole batches."""
        if self.options.max_env_steps is None:
            return float("inf")
        share, extra = divmod(-(-self.options.max_env_steps // batch_size), self.options.num_unrollers)
        return (share + (self.index < extra)) * batch_size

    def seeds(self, count: int) -> list[int]:
        """Repeatable, and unrelated to those of other unrollers, restarts and neighbouring seeds."""
        sequence = np.random.SeedSequence(self.options.seed, spawn_key=(self.index, self.restarts))
        return (sequence.generate_state(count) >> 1).tolist()  # some simulators take only 31 bits
