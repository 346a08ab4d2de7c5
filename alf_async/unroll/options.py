"""The unroller's options, each declared once. Times are in seconds.

The conf's settings follow from CONF_NAMES, and `make docs` writes the docs' tables from the docstrings.
"""

import dataclasses
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from alf_async.core.errors import ConfError, Rule, enforce
from alf_async.core.safeguards import read_info_limits
from alf_async.core.seeds import level_pool
from alf_async.core.spaces import Space
from alf_async.core.validation import (
    Count,
    Few,
    Limit,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    Range,
    Size,
    check_fields,
    nearest,
)
from alf_async.unroll.plant.base_actions import CalmBase
from alf_async.unroll.plant.change_limit import Limits, change_limits, default_share

# A free-running unroller keeps its queue full, so each row of capacity is a row of policy lag.
FREE_RUNNING_ROWS = 256
_LEAST_INTERVAL = 1e-9
_MOST_PROCESSES = 1024
_NEEDS = {"fallback_policy": "is_unsafe", "handback_steps": "is_unsafe", "max_violations": "info_limits"}

ResidualScale = Annotated[float, Range(at_least=0, at_most=2)]  # 2 reaches from one bound to the other


class DefaultDevice(str):
    """Marks the default 'cpu', so that it differs from a chosen one. A server then takes a GPU if it can."""


@dataclass(frozen=True)
class Unrolling:
    step_interval: Annotated[float, Range(at_least=0), Limit(1_000_000)] = 0.0
    """Time between env steps; 0 runs free. After an overrun, ticks are skipped and counted. For an env
    with its own clock, it is the period to expect."""
    num_unrollers: Few = 1
    """Unroller processes, each with its own envs and clock."""
    queue_size: PositiveInt | None = None
    """Rows in each unroller's queue. The default is 30 s of a paced run, and usually 256 rows of a free one.
    It is kept within 512 MB."""
    on_full_queue: Literal["drop", "wait", "fail"] | None = None
    """`'drop'`, `'wait'` or `'fail'`. By default a paced unroller drops and a free one waits."""
    swap_between_episodes: bool = False
    """One set of weights plays a whole episode. It needs one env for each unroller."""


@dataclass(frozen=True)
class Actions:
    device: str = DefaultDevice("cpu")
    """Where the policy acts. Unless it is set, a policy server takes a GPU if there is one."""
    max_action_change: Any = None
    """The most that a Box action may change in one step: a number, or values shaped like the action. An
    episode starts from [the calm command](limits.md#the-calm-command). With a `hold_action`
    there is a default, which at 50 Hz is 2% of the range."""
    action_filter: Callable[[Any, Any], Any] | None = None
    """`(observation, action) -> action`, in NumPy for one env. It comes after the other limits, and what it
    returns is sent and stored."""
    base_policy: Callable[..., Any] | str | None = None
    """A controller that the policy [only corrects](../guides/head_start.md#improve-a-controller): a function
    from one observation to an action, a class of such callables with an optional `reset()`, or a trained
    run."""
    trusted_runs: str | Sequence[str] = ()
    """Folders of runs [whose saved conf may be run](../guides/head_start.md#runs-of-other-people), where a
    `base_policy` or `init_from` cannot do without it."""
    residual_scale: ResidualScale | Sequence[ResidualScale] = 0.2
    """The largest correction, as a share of half the action's range: a number, or one for each element.
    With 0 the base acts alone."""
    agent_policies: Mapping[str, str] | None = None
    """For a PettingZoo parallel env: [from each agent's name to its policy's](../guides/several_agents.md).
    By default agents with equal spaces share a policy."""


@dataclass(frozen=True)
class Safeguards:
    is_unsafe: Callable[[Any], Any] | None = None
    """`observation -> bool`, in NumPy for one env. While it holds,
    [the fallback drives](safeguards.md#the-fallback)."""
    fallback_policy: Callable[..., Any] | str | None = None
    """It takes the forms of a `base_policy`. The default is the base, or else the calm command."""
    handback_steps: PositiveInt | None = None
    """The fallback drives for this many more steps once the plant is safe. The default is 0.2 s and at least
    5 steps, or 10 steps without a clock."""
    info_limits: Mapping[str, Any] | None = None
    """`{key: (low, high)}`: [the ranges](safeguards.md#stated-limits) of entries of `info`."""
    max_violations: PositiveInt | None = None
    """The plant is stopped, and the run fails, at this many violations of the `info_limits` in all."""


@dataclass(frozen=True)
class Inference:
    inference: Literal["inline", "background", "server"] = "inline"
    """`'inline'` runs the policy in the tick, `'background'` in a process that no tick waits for, and
    `'server'` in one process for all unrollers. With a `base_policy`, `'background'` is for the base."""
    chunk_length: Size | None = None
    """The policy gives this many actions at once, as `[envs, steps, ...]`, and runs in the background.
    Entry `i` is for the `i`-th step after its observation, counted from 0."""
    chunk_stride: Size = 1
    """A policy in the background is asked at most once in this many steps, unless its chunk would run out."""
    chunk_blend: Count = 0
    """Steps over which float actions fade from one chunk to the next."""
    on_no_action: Literal["hold", "safe_action"] | None = None
    """What is sent when the actions have run out: `'hold'` repeats the last one. By default a plant with a
    `hold_action` is kept where it is, and another gets the `safe_action` if there is one."""
    action_timeout: PositiveFloat = 2.0
    """A real-time plant is stopped, and the run fails, after this long without an action in hand. For a
    policy that gives single actions, it is the longest that one is held. It also limits each call of
    `is_unsafe` and of the `fallback_policy`."""


@dataclass(frozen=True)
class Tuning:
    cores: Sequence[NonNegativeInt] | None = None
    """Pins the unrollers to these cores. The built-in trainer then keeps off them."""
    priority: Annotated[int, Range(at_least=1, at_most=98)] | None = None  # 99 is left for the watchdog
    """A SCHED_FIFO priority from 1 to 98. Linux stalls such a thread if it never sleeps, so a tick's work
    must take under half the interval."""
    spin_time: NonNegativeFloat | None = None
    """How much of each wait is spun instead of slept, up to 0.01. Less saves power and costs precision. The
    default is 0.0004, and with SCHED_FIFO at most half the interval. Unless it is set, the wait also
    [adapts to late wake-ups](architecture.md#the-wait)."""
    lock_memory: bool = False
    """Keeps the memory that the unroller has at its start from being paged out, on Linux."""


@dataclass(frozen=True)
class Faults:
    step_timeout: PositiveFloat = 10.0
    """The limit for `env.step`, and for the policy's step."""
    reset_timeout: PositiveFloat = 120.0
    """The limit for `env.reset`."""
    start_timeout: PositiveFloat = 120.0
    """The limit for starting the process, for opening each env, and for building the policy."""
    stop_timeout: PositiveFloat = 10.0
    """The limit for each `safe_stop()`, for the safe action, for `emergency_stop` and for `close()`."""
    max_restarts: NonNegativeInt = 0
    """How often an async unroller that fails is started again, with the newest weights."""


@dataclass(frozen=True)
class Ray:
    nodes: str | Sequence[str] = ()
    """The custom resource of the [Ray node](../guides/ray.md) that runs the unrollers, or a list with one for
    each."""
    ray_address: str | None = None
    """The cluster's `HOST:PORT`, or `'auto'`. Without it, one is started on this machine."""
    link_timeout: Annotated[float, Range(at_least=0.5)] = 10.0  # less, and a busy machine would look lost
    """After this much silence from the trainer, a node stops its env safely."""
    on_lost_node: Literal["fail", "continue"] = "fail"
    """`'continue'` goes on with the other unrollers."""


@dataclass(frozen=True)
class Envs:
    num_envs: Size = 1
    """Envs in each unroller, which step together. A `VectorEnv` sets its own number."""
    env_processes: bool = False
    """Each env runs in a process of its own, and they step in parallel."""
    info_keys: (
        Sequence[str] | Mapping[str, Sequence[Annotated[int, Range(at_least=0), Limit(1_000_000)]]]
    ) = ()
    """Numeric entries of `info` to keep: keys, or a dict from key to shape. Float64, and NaN where absent."""
    safe_action: Any = None
    """The action that is [sent whenever control stops](faults.md#how-a-plant-is-stopped), without smoothing
    or delay. It is for an env without a `safe_stop()`, and is neither counted nor stored. One number fills a
    whole Box."""
    hold_action: Any = None
    """For a plant that takes positions: `observation -> action`, the command that
    [keeps it where it stands](limits.md#plants-that-take-positions), or that command's place in
    the observation, such as `'observation[0:6]'`. An env may have a method of this name instead."""

    emergency_stop: Callable[[], Any] | None = None
    """`() -> None`. It runs [in another process](faults.md#when-the-unroller-dies) if the unroller dies
    without having stopped the plant."""
    has_own_clock: bool = False
    """`step` blocks on the env's own clock, as with a camera. Nothing paces it, and missed ticks are counted
    against the step interval, if one is set."""
    level_seeds: Any = None
    """A count, a range or a list of seeds. Each episode is reset with
    [one that the run has not used](levels.md), and the run ends when none is left."""


@dataclass(frozen=True)
class ApiOnly:
    max_env_steps: Count | None = None
    """Finish after this many steps of all envs, rounded up to a whole batch."""
    seed: NonNegativeInt | None = None
    """For the envs and the policy's randomness."""
    greedy: bool = False
    """Call a `Policy`'s `predict_step` instead of `rollout_step`."""
    nice: NonNegativeInt = 0
    """Lowers the unrollers' priority by this much."""


@dataclass(frozen=True)
class Driving:
    """What this package's own commands know of the policy, and so of the limits that it needs."""

    explores: bool = False  # the policy's first actions are chosen without knowing the plant
    takes_steps: bool = False  # with a hold_action, the policy gives changes of the last command
    needs_hold: str | None = None  # the name of the policy's run, if that had a hold_action
    default_change_share: float | None = None  # a share of the range; None follows step_interval
    stored_plant: Any = None  # a PlantDescription, whose order of entries and agents the rows take


@dataclass(frozen=True)
class Internal(Driving):
    """The options that only this package's own commands set."""

    name: str = "unroller"
    greedy_episodes: bool = False  # the trainer may ask for greedy episodes between the others
    free_running_rows: PositiveInt = FREE_RUNNING_ROWS  # the default of queue_size, where there is no clock
    max_episodes: PositiveInt | None = None  # it counts the first env's episodes; no reset follows the last
    policy_cores: Sequence[int] = ()  # where a policy's own process runs, if the unrollers are pinned
    used_levels: Any = frozenset()  # the level_seeds that earlier launches have used
    levels_are_granted: bool = False  # a seed waits until the trainer has noted it
    levels_repeat: bool = False  # each pause starts the pool anew
    violations_before: int = 0  # those of earlier launches, which count towards max_violations
    builds_joint_policy: bool = False  # the policy factory takes the joint spaces of several agents


@dataclass(frozen=True)
class TrainerOptions(Inference, Unrolling, Actions, Tuning, Faults, Ray, Safeguards):
    """The options that a conf sets on TrainerConfig."""

    @property
    def is_in_background(self) -> bool:
        return self.inference == "background" or self.chunk_length is not None


CONF_NAMES = {
    **{field.name: f"TrainerConfig.unroll_{field.name}" for field in dataclasses.fields(TrainerOptions)},
    **{field.name: f"create_environment.{field.name}" for field in dataclasses.fields(Envs)},
    "num_unrollers": "TrainerConfig.num_unrollers",
    **{name: f"TrainerConfig.{name}" for name in ("action_filter", "base_policy", "residual_scale")},
    **{name: f"TrainerConfig.{name}" for name in ("agent_policies", "trusted_runs")},
    **{field.name: f"TrainerConfig.{field.name}" for field in dataclasses.fields(Safeguards)},
    "num_envs": "create_environment.num_parallel_environments",
}


def option_name(name: str) -> str:
    """Names an option both ways, for a message that reaches users of the plain API and of confs."""
    return f"{name} ({CONF_NAMES[name]} in a conf)"


@dataclass(frozen=True)
class UnrollOptions(TrainerOptions, Envs, ApiOnly, Internal):
    """All options of an unroller. All but the Internal ones are keyword arguments of AsyncUnroller."""

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> "UnrollOptions":
        """Takes a user's keywords, and so refuses the Internal options as it does a misspelt one."""
        known = [field.name for field in dataclasses.fields(cls) if not hasattr(Internal, field.name)]
        for name in keywords.keys() - known:
            raise ConfError(f"An unroller has no option {name!r}.{nearest(name, known)}")
        return cls(**keywords)

    def __post_init__(self) -> None:
        check_fields(self)
        if self.level_seeds is not None:
            level_pool(self.level_seeds, "level_seeds")
        self.require_fit(self.num_envs, has_agents=False)

    def require_fit(self, num_envs: int, has_agents: bool) -> None:
        """Refuses options that do not fit each other or the plant. It is called again once that is open."""
        enforce(_rules(self, num_envs, has_agents))

    def only(self, *groups: Any) -> "UnrollOptions":
        """Returns a copy in which every option outside these groups has its default."""
        names = [field.name for group in groups for field in dataclasses.fields(group)]
        return UnrollOptions(**{name: getattr(self, name) for name in names})

    @property
    def is_real_time(self) -> bool:
        """Whether the plant goes on regardless, so that the unroller must never wait for the trainer."""
        return self.has_own_clock or self.step_interval > 0

    @property
    def is_paced(self) -> bool:
        """Whether the unroller paces the steps, so that its ticks have deadlines."""
        return self.step_interval > 0 and not self.has_own_clock

    def change_limits(self, action_space: Space, has_hold: bool) -> Limits:
        """Returns the limits that are in force. A plant with a hold_action has some by default."""
        share = self.default_change_share or default_share(self.step_interval)
        return change_limits(action_space, self.max_action_change, share if has_hold else None)

    @property
    def has_slow_base(self) -> bool:
        return self.is_in_background and self.base_policy is not None

    @property
    def info_shapes(self) -> Mapping[str, Sequence[int]]:
        """An entry that has a limit is kept too."""
        keys, limits = self.info_keys, read_info_limits(self.info_limits)
        shapes = dict(keys) if isinstance(keys, Mapping) else dict.fromkeys(keys, ())
        return shapes | {key: shapes.get(key) or limit.low.shape for key, limit in limits.items()}

    def has_too_many(self, violations: int) -> bool:
        """Takes the count of this launch."""
        return self.violations_before + violations >= (self.max_violations or math.inf)

    @property
    def node_names(self) -> Sequence[str]:
        return [self.nodes] * self.num_unrollers if self.nodes and isinstance(self.nodes, str) else self.nodes

    def unroller_name(self, index: int) -> str:
        name = f"{self.name} {index}" if self.num_unrollers > 1 else self.name
        return f"{name} on {self.node_names[index]!r}" if self.nodes else name


def _rules(options: UnrollOptions, num_envs: int, has_agents: bool) -> list[Rule]:
    """This is the table of what each option requires or excludes."""
    change, address, chunk_length = options.max_action_change, options.ray_address, options.chunk_length
    nodes, processes = options.node_names, options.num_envs * options.num_unrollers
    # Both of these keep one set of weights for a whole episode.
    holds_weights = options.swap_between_episodes or options.greedy_episodes
    holder = "swap_between_episodes" if options.swap_between_episodes else "TrainerConfig.eval_on_same_env"
    not_with_server = {
        "chunks, which need 'background'": chunk_length,
        "unrollers on Ray nodes, since it answers through shared memory": nodes,
        "swap_between_episodes or eval_on_same_env for several unrollers, since they share one set "
        "of weights": options.num_unrollers > 1 and holds_weights,
    }
    not_with_agents = {
        "base_policy": options.base_policy is not None,
        "is_unsafe": options.is_unsafe,
        "info_limits": options.info_limits,
        "chunk_length": chunk_length,
        "inference": options.is_in_background,
    }
    return [
        Rule(
            holder,
            holds_weights and num_envs > 1,
            f"{holder} needs one env per unroller, not {num_envs}, since their episodes end at "
            "different times. Use several unrollers instead.",
        ),
        _rule(
            "max_action_change",
            isinstance(change, int | float) and not change > 0,
            "must be above 0, or None for no limit.",
        ),
        _rule(
            "step_interval",
            0 < options.step_interval < _LEAST_INTERVAL,
            f"is under the limit of {_LEAST_INTERVAL:g} s. To run free, use 0.",
        ),
        _rule(
            "env_processes",
            options.env_processes and processes > _MOST_PROCESSES,
            f"would start {processes:,} processes. The limit is {_MOST_PROCESSES:,}.",
        ),
        *(
            _rule(
                "inference", options.inference == "server", f"is 'server', which does not work with {other}."
            )
            for other in filter(not_with_server.get, not_with_server)
        ),
        Rule(
            "base_policy",
            has_agents and isinstance(options.base_policy, CalmBase),  # Only a collection has that base.
            "alf_async.collect does not work with a PettingZoo env. A run's experience does.",
        ),
        *(
            _rule(name, has_agents and is_set, "does not work with a PettingZoo env. Unset it.")
            for name, is_set in not_with_agents.items()
        ),
        *(
            _rule(
                name,
                getattr(options, name) is not None and not getattr(options, need),
                f"needs {option_name(need)}.",
            )
            for name, need in _NEEDS.items()
        ),
        *(
            _rule(
                "info_limits",
                limit.low.shape not in ((), tuple(options.info_shapes[key])),
                f"has the shape {limit.low.shape} for {key!r}, and info_keys another. Make them agree.",
            )
            for key, limit in read_info_limits(options.info_limits).items()
        ),
        _rule(
            "chunk_blend", options.chunk_blend and not chunk_length, f"needs {option_name('chunk_length')}."
        ),
        *(
            _rule(
                name,
                chunk_length and getattr(options, name) > chunk_length,
                f"must not be more than the chunk's length, {chunk_length}.",
            )
            for name in ("chunk_stride", "chunk_blend")
        ),
        _rule(
            "on_no_action",
            options.on_no_action == "safe_action" and options.safe_action is None,
            f"is 'safe_action', so set {option_name('safe_action')}.",
        ),
        _rule(
            "nodes",
            nodes and len(nodes) != options.num_unrollers,
            f"has {len(nodes)} names, and num_unrollers is {options.num_unrollers}. "
            "Name one for each unroller, or give one name, without a list, for all.",
        ),
        _rule("ray_address", address and not nodes, f"needs {option_name('nodes')}, such as 'robot_a'."),
        _rule(
            "ray_address",
            address and not re.fullmatch(r"auto|[^/]+:\d{1,5}", address),
            f"is {address!r}. Write the HOST:PORT that `ray start --head` printed, or 'auto' for a "
            "cluster that this machine is part of.",
        ),
    ]


def _rule(name: str, is_broken: object, complaint: str) -> Rule:
    """Makes a rule whose message begins with the option's name."""
    return Rule(name, is_broken, f"{option_name(name)} {complaint}")
