"""The trainer's settings. Times are in seconds. `make docs` writes the docs' tables from the docstrings."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, Literal

from alf_async.config.decorator import configurable, option_values, with_unroll_settings
from alf_async.core import validation
from alf_async.core.validation import (
    Count,
    Few,
    Limit,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    Range,
    Size,
    UnitFloat,
)
from alf_async.unroll.options import TrainerOptions


@dataclass(frozen=True)
class TheRun:
    algorithm_ctor: Callable[..., Any] | None = None
    """`XqcAlgorithm`, `SacAlgorithm`, `Td3Algorithm`, `DqnAlgorithm`, `PpoAlgorithm` or your own."""
    data_transformer_ctor: Callable[..., Any] | Sequence[Callable[..., Any]] | None = None
    """One data transformer, or a list."""
    num_env_steps: Count = 0
    """The run stops at this many steps, resumes included, rounded up to a batch of envs. 0 is no limit."""
    num_iterations: Count = 0
    """The run stops at this many iterations of gathering and learning. 0 is no limit."""
    random_seed: NonNegativeInt | None = None
    """Each env gets its own seed from this one, anew at each resume. Without it, one is drawn and written to
    summary.json."""
    device: str = "auto"
    """Where the learner runs. `'auto'` is [a GPU](../guides/gpu.md) if there is one, or else the CPU."""
    learner_threads: Few | None = None
    """The number of torch's threads in the trainer. The default is one for each of its cores, up to 8."""
    observers: Sequence[Callable[[], Any]] = ()
    """Classes or functions that make your own [observers](../guides/unattended.md#observers-of-your-own)."""


@dataclass(frozen=True)
class Gathering:
    async_unroll: bool = False
    """Runs the unrollers in processes of their own. Nothing else differs between a sync and an async conf."""
    unroll_length: Annotated[int, Range(at_least=0), Limit(10_000_000)] | None = None
    """The steps of each env that an iteration gathers, where a reset counts as one. The default is 16 for
    PPO, and otherwise 0, which takes what is there, or one step in sync mode."""
    max_unroll_length: Count = 0
    """The most steps of each env that an `unroll_length` of 0 takes in a free-running run. 0 is no limit."""
    unroll_parameter_update_period: PositiveInt = 1
    """The weights are sent to the unrollers once in this many iterations."""


@dataclass(frozen=True)
class Learning:
    initial_collect_steps: Count | None = None
    """The steps of all envs that come before the first update, usually 1000. For an on-policy algorithm, it
    is the fewest steps in a rollout."""
    mini_batch_size: Size | None = None
    """The number of samples in each gradient step, usually 256."""
    mini_batch_length: Size | None = None
    """For an off-policy algorithm it is n + 1 for n-step returns, usually 2. For recurrent PPO it is the
    length of the window."""
    num_updates_per_train_iter: Size | None = None
    """The number of gradient steps in each iteration, usually 1. For an on-policy algorithm, it is the
    number of passes over the rollout."""
    max_updates_per_env_step: PositiveFloat | None = None
    """The learner rests above this ratio, and never slows the env. Usually there is no limit."""
    max_policy_lag: Count | None = None
    """An on-policy algorithm does not learn from a step whose weights are more than this many versions old.
    It is 4 for PPO."""
    replay_buffer_length: PositiveInt | None = None
    """The rows that replay holds for each env. The default is 1,000,000 for all envs together, and shrinks
    to fit memory."""
    priority_replay: bool | None = None
    """Samples transitions by their TD error. It is usually False."""
    priority_replay_alpha: validation.NonNegativeFloat = 0.6
    """The exponent of the priorities."""
    priority_replay_beta: UnitFloat = 0.4
    """The exponent of the importance weights. It rises to 1 over the run."""
    priority_replay_initial: Literal["highest", "td_error"] = "highest"
    """A new transition gets the `'highest'` priority so far, or that of its own `'td_error'`, as in Ape-X."""
    focus_share: UnitFloat | None = None
    """The share of the steps from replay that are [drawn where rewards are high or episodes
    begin](algorithms.md#xqc), unless they are drawn by priority. It is 0.5 for XQC, and otherwise 0."""
    keep_progress: bool | None = None
    """Whether a policy that has collapsed [gives way to the best one so far](algorithms.md#progress-is-kept).
    It is True for XQC, and otherwise False."""
    hindsight_share: UnitFloat = 0.8
    """For an env with goals, the share of each batch that is [learned in hindsight](goals.md)."""
    compile_updates: bool | Literal["auto"] = "auto"
    """True, False or `'auto'`: whether to [compile the updates](algorithms.md#compiled-updates)."""
    prior_data: str | Sequence[str] = ()
    """Runs, your own arrays, LeRobot or Minari datasets, or ROS 2 bags, to
    [learn from too](prior_data.md)."""
    prior_data_share: UnitFloat = 0.5
    """The share of each batch that is drawn from the prior data."""
    prior_data_features: Mapping[str, str | Sequence[str] | Callable[..., Any]] | None = None
    """Says [which feature](lerobot.md#say-which-feature-is-which) of a LeRobot dataset holds what."""
    prior_data_final_reward: float | None = None
    """In a LeRobot dataset of successes, each episode terminates with this reward and earns no other."""


@dataclass(frozen=True)
class CameraSettings:
    image_shift: Annotated[float, Range(at_least=0, at_most=0.5)] | None = None
    """The learner sees each image [moved at random](cameras.md#random-shifts) by up to this share of its
    shorter side. It is 0.05 for XQC, and otherwise 0."""
    frozen_encoder: str | Callable[..., Any] | None = None
    """A [pretrained network](cameras.md#a-frozen-encoder) that turns each frame into features: a timm model
    on the Hugging Face hub, its folder, or a function that makes a module."""


@dataclass(frozen=True)
class HeadStart:
    init_from: str | None = None
    """A run's folder or a checkpoint, from which a new run
    [takes networks and statistics](../guides/head_start.md#move-a-policy-from-a-simulator)."""
    pretrain_updates: Count = 0
    """Updates on `prior_data` before the plant moves, which
    [fit the actor to its actions](../guides/head_start.md#learn-from-demonstrations)."""
    imitation_steps: PositiveInt | None = None
    """After pretraining, imitation gives way to the algorithm's own updates over this many env steps. By
    default it is five times the prior data's steps, from 5,000 to 100,000, and at most half of a run
    that is longer than 4,000 steps."""
    base_episodes: Count = 5
    """Episodes that a `base_policy` plays alone at the start, within a fifth of the run and 20,000 steps."""
    residual_phase_in_steps: PositiveInt | None = None
    """After the `base_episodes`, the correction grows from nothing to `residual_scale` over this many env
    steps and as many updates. By default it is a third of the run, and at most 4,000."""
    residual_floor: bool = True
    """Whether a correction that does worse than its base [is shrunk](safeguards.md#the-floor). For that, the
    base drives a twentieth of the steps alone."""
    reward_function: Callable[..., Any] | None = None
    """`(observation, action, next_observation, info) -> reward`. All steps are learned from [with its
    rewards](../guides/head_start.md#change-the-reward-and-keep-the-data), stored and prior ones too."""


@dataclass(frozen=True)
class Marks:
    reward_from: str | None = None
    """With `'marks'`, [a mark of success is the only reward](../guides/watch.md#make-the-marks-the-reward).
    With the file of a classifier, that gives such marks too."""


@dataclass(frozen=True)
class SelfPlaying:
    self_play_pool: Annotated[int, Range(at_least=0), Limit(1000)] = 0
    """Turns [self-play](../guides/several_agents.md#self-play) on, and keeps this many earlier versions of
    the policy as opponents."""
    self_play_interval: PositiveInt = 10_000
    """Env steps between the versions that enter the pool. Each pushes the oldest out."""
    self_play_current_share: UnitFloat = 0.5
    """How often an opponent is the current policy instead of one from the pool."""
    agent_sides: Sequence[Sequence[str]] | None = None
    """The sides in self-play and matches, as lists of agents' names. By default each agent is a side."""


@dataclass(frozen=True)
class Keeping:
    checkpoint_interval: PositiveFloat = 60.0
    """Time between checkpoints. There is also one at the start, after each stage and at every exit."""
    num_checkpoints: PositiveInt = 3
    """How many checkpoints are kept, besides the best."""
    save_experience: bool = True
    """Writes every step to the disk. Turn it off for a simulator. A resume then starts with empty replay."""
    experience_budget_gb: Annotated[float, Range(above=0), Limit(1e18)] | None = None
    """Beyond this many GB, `train` deletes the oldest experience, and `collect` stops. By default only a
    free-running simulator [has a budget](storage.md#what-is-kept)."""
    summary_interval: PositiveInt | None = None
    """Iterations between TensorBoard summaries. By default there is one each second."""
    record_interval: NonNegativeInt = 0
    """With N above 0, one env's episodes 1, N, 2N and so on are [recorded](play.md#record-episodes)."""
    record_frame_rate: Annotated[float, Range(at_least=0.01, at_most=1000)] = 25.0
    """The most frames for each second of video, in training and in play."""


@dataclass(frozen=True)
class Evaluating:
    evaluate: bool = False
    """Plays the greedy policy now and then, and at the end, unpaced on a second env. It is for simulators."""
    eval_interval: PositiveInt | None = None
    """Iterations from the end of one evaluation to the start of the next. The default is 1,000, and with
    `eval_on_same_env` as many more as leave four fifths of the steps to training."""
    num_eval_episodes: Size = 10
    """Episodes in each evaluation. An episode that reaches 100,000 steps ends it, with a warning."""
    eval_level_seeds: Any = None
    """A pool like `level_seeds`. Each evaluation [starts it anew](levels.md#evaluate-on-other-levels)."""
    eval_on_same_env: bool = False
    """The training env plays the evaluations, paced, between its episodes, and not at the end. It is for one
    robot. Their steps count and are stored, but stay out of `mean_return`."""


@configurable
@dataclass(frozen=True)
@with_unroll_settings("TrainerConfig")
class TrainerConfig(
    TheRun, Gathering, Learning, CameraSettings, HeadStart, Marks, SelfPlaying, Keeping, Evaluating
):
    def __post_init__(self) -> None:
        validation.check_fields(self)

    @cached_property
    def unroll(self) -> TrainerOptions:
        """The settings that are options of the unroller: `unroll.cores` is `unroll_cores`."""
        return TrainerOptions(**option_values(self, TrainerOptions))
