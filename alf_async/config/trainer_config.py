"""The trainer's settings. docs/conf_names.md explains each one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from alf_async.config import configurable
from alf_async.core.validation import (
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    Range,
    UnitFloat,
    check_fields,
)
from alf_async.unroll.options import LinkTimeout, RealTimePriority


@configurable
@dataclass(frozen=True)
class TrainerConfig:
    """Times are in seconds. Under "Learning", None stands for the algorithm's own default."""

    algorithm_ctor: Callable[..., Any] | None = None
    data_transformer_ctor: Callable[..., Any] | Sequence[Callable[..., Any]] | None = None
    random_seed: NonNegativeInt | None = None
    device: str = "auto"
    learner_threads: PositiveInt | None = None

    # When the run ends; 0 sets no limit
    num_env_steps: NonNegativeInt = 0
    num_iterations: NonNegativeInt = 0

    # Unrolling
    async_unroll: bool = False
    num_unrollers: PositiveInt = 1
    unroll_step_interval: NonNegativeFloat = 0.0
    unroll_queue_size: PositiveInt | None = None
    unroll_on_full_queue: Literal["drop", "wait", "fail"] | None = None
    unroll_parameter_update_period: PositiveInt = 1
    unroll_device: str = "cpu"
    max_unroll_length: NonNegativeInt = 0
    unroll_max_action_change: Any = None
    unroll_swap_between_episodes: bool = False

    # Real-time tuning
    unroll_cores: Sequence[NonNegativeInt] | None = None
    unroll_priority: RealTimePriority | None = None
    unroll_lock_memory: bool = False
    unroll_spin_time: NonNegativeFloat | None = None

    # Faults
    unroll_step_timeout: PositiveFloat = 10.0
    unroll_reset_timeout: PositiveFloat = 120.0
    unroll_start_timeout: PositiveFloat = 120.0
    unroll_stop_timeout: PositiveFloat = 10.0
    unroll_max_restarts: NonNegativeInt = 0

    # Unrollers on Ray nodes
    unroll_nodes: str | Sequence[str] = ()
    unroll_ray_address: str | None = None
    unroll_link_timeout: LinkTimeout = 10.0
    unroll_on_lost_node: Literal["fail", "continue"] = "fail"

    # Learning
    unroll_length: NonNegativeInt | None = None  # steps of each env per iteration
    initial_collect_steps: NonNegativeInt | None = None  # of all envs together
    mini_batch_size: PositiveInt | None = None
    mini_batch_length: PositiveInt | None = None  # off-policy: n + 1 for n-step returns
    num_updates_per_train_iter: PositiveInt | None = None  # on-policy: passes over the rollout
    max_updates_per_env_step: PositiveFloat | None = None
    max_policy_lag: NonNegativeInt | None = None  # on-policy: older steps are not learned from
    replay_buffer_length: PositiveInt | None = None  # rows of each env
    priority_replay: bool | None = None
    priority_replay_alpha: NonNegativeFloat = 0.6
    priority_replay_beta: UnitFloat = 0.4
    compile_updates: bool | Literal["auto"] = "auto"
    prior_data: str | Sequence[str] = ()  # runs' folders and Minari datasets
    prior_data_share: UnitFloat = 0.5  # of each batch

    # What is kept
    checkpoint_interval: PositiveFloat = 60.0
    num_checkpoints: PositiveInt = 3
    save_experience: bool = True
    experience_budget_gb: PositiveFloat | None = None
    summary_interval: PositiveInt | None = None  # iterations; None writes about once a second
    record_interval: NonNegativeInt = 0  # episodes; 0 records none
    record_frame_rate: Annotated[float, Range(at_least=0.01, at_most=1000)] = 25.0  # Hz, at most

    # Evaluation
    evaluate: bool = False
    eval_interval: PositiveInt = 1000  # iterations
    num_eval_episodes: PositiveInt = 10
    eval_on_same_env: bool = False

    def __post_init__(self) -> None:
        check_fields(self)
