"""Opens the plant and builds a tick around it, without moving the plant."""

import math
import time
from collections.abc import Callable
from functools import partial

import numpy as np

from alf_async.core.agents import assign_policies
from alf_async.core.errors import ConfError
from alf_async.core.layout import Layout, Rows
from alf_async.core.safeguards import read_info_limits, violations
from alf_async.core.seeds import seed_global_generators
from alf_async.core.spaces import ArraySpec, Space
from alf_async.unroll.acting import ActingPolicy
from alf_async.unroll.hosting import InlineHost
from alf_async.unroll.options import UnrollOptions
from alf_async.unroll.plant.calm import CalmLeaf, constant_bits
from alf_async.unroll.plant.change_limit import ChangeLimiter
from alf_async.unroll.plant.fallback import Fallback, FallbackRules, TimeLimits, default_handback_steps
from alf_async.unroll.plant.gate import ActionGate
from alf_async.unroll.plant.holding import hold_line, refuse_joint_limits, require_fitting_places
from alf_async.unroll.plant.plant import LocalPlant, Plant, PlantSettings
from alf_async.unroll.plant.workers import WorkerPlant
from alf_async.unroll.queue import RowSender
from alf_async.unroll.realtime.memory import SharedBlock
from alf_async.unroll.realtime.pacer import Clock, Pacer, PeriodCounter
from alf_async.unroll.realtime.watchdog import Watchdog
from alf_async.unroll.reset_seeds import open_for_levels, reset_seeds
from alf_async.unroll.spec import Deadline, UnrollSpec
from alf_async.unroll.staging import Staging
from alf_async.unroll.status import Handshake, Status
from alf_async.unroll.tick import Tick
from alf_async.unroll.time_limits import STOP_PATIENCE_SECONDS, activity, env_activities, interruptible

# Sleeps overshoot by 0.1 ms as a rule, and by more on a virtual machine. A longer spin gains nothing.
_SPIN_SECONDS = 0.0004


def build_tick(
    spec: UnrollSpec,
    status: Status,
    stop_records: SharedBlock,
    watchdog: Watchdog,
    wants_stop: Callable[[], bool],
    clock: Clock,
) -> tuple[Tick, Handshake]:
    """Builds one unroller.

    If that fails, `watchdog.shut_down()` stops and closes the envs that were opened.
    """
    options = spec.options
    if options.level_seeds is not None:
        spec = spec.with_env_opener(open_for_levels)
    kind = WorkerPlant if options.env_processes else LocalPlant
    commands = options.safe_action, options.hold_action, options.max_action_change is not None
    settings = PlantSettings(env_activities(options), *commands, spec.restarts > 0, options.stored_plant)
    plant: Plant = kind(watchdog, settings, stop_records)
    watchdog.shutdown_steps = plant.shutdown_steps
    watchdog.set_last_resort(plant.activities.last_resort)
    watchdog.begin(plant.activities.open)
    host = (spec.host or InlineHost)(spec, status, clock)
    watchdog.shutdown_steps = lambda: [*plant.shutdown_steps(), *host.shutdown_steps()]
    if options.seed is not None:
        seed_global_generators(*spec.seeds(1))
    plant.open(spec.env_factory, options.num_envs)
    policies = assign_policies(plant.observation_space, plant.action_space, options.agent_policies)
    options.require_fit(plant.size, has_agents=bool(policies))
    _require_a_calm_command(options, plant)

    # The rows hold what the policy records, so their layout is known only once it has been tried.
    watchdog.begin(activity(options, b"building the policy", "start_timeout", STOP_PATIENCE_SECONDS))
    bare = bare_layout(options, plant.observation_space, plant.action_space, plant.has_hold, plant.goal_rules)
    layout = host.build(bare, plant.size)
    staging = Staging(
        layout, plant.size, spec.index * plant.size, time.time() - clock.now(), options.safe_action
    )
    fallbacks = _fallbacks(options, layout, staging, watchdog, clock)
    gate = _gate(options, layout, staging, fallbacks)
    if layout.info_limits:
        staging.checks.append(partial(_count_violations, layout, staging.rows, status))
    if layout.has_hold and options.takes_steps:
        staging.checks.append(partial(_note_constants, staging.calm.leaves(), staging.rows, status))
    staging.checks.append(partial(_end_if_asked, staging, status, plant.resets_on_step))
    plant.attach(layout, staging.block, staging.calm)
    pacer_kind = PeriodCounter if options.has_own_clock and options.step_interval else Pacer
    pacer = pacer_kind(options.step_interval, _spin_seconds(options), clock, adapts=options.spin_time is None)
    policy_seed, *env_seeds = spec.seeds(1 + plant.size)
    hosted = host.connect(layout, staging, _deadline(pacer, options, plant), policy_seed)
    sender = RowSender(options, layout.dtype.itemsize, plant.size, status)
    tick = Tick(
        plant,
        ActingPolicy(
            options, hosted, gate, staging, status, watchdog, clock, [each.look for each in fallbacks]
        ),
        staging,
        sender,
        pacer,
        options,
        status,
        watchdog,
        clock,
        (lambda: wants_stop() or options.has_too_many(status.violations))
        if options.max_violations
        else wants_stop,
        seeds=reset_seeds(spec, status, env_seeds),
        step_budget=spec.step_budget(plant.size),
        episodes_left=options.max_episodes or math.inf,
    )
    watchdog.stop_steps = plant.stop_steps
    watchdog.shutdown_steps = lambda: [*tick.shutdown_steps(), *host.shutdown_steps()]
    watchdog.wants_pause = tick.wants_pause
    pids = plant.pids if isinstance(plant, WorkerPlant) else []
    return tick, Handshake(
        layout,
        hosted.weights,
        plant.size,
        sender.ring,
        hosted.mailbox,
        hosted.runner.name,
        hosted.fallback_reason,
        pids,
        plant.has_safe_stop,
        plant.notes,
        hosted.process,
    )


def bare_layout(
    options: UnrollOptions,
    observation_space: Space,
    action_space: Space,
    has_hold: bool,
    goal_rules: bytes = b"",
) -> Layout:
    """Returns the layout without the columns of what the policy records."""
    return Layout(
        observation_space,
        action_space,
        {key: ArraySpec(tuple(shape), np.dtype(np.float64)) for key, shape in options.info_shapes.items()},
        has_base=options.base_policy is not None,
        has_hold=has_hold,
        goal_rules=goal_rules,
        has_fallback=options.is_unsafe is not None,
        info_limits=read_info_limits(options.info_limits),
    )


def _require_a_calm_command(options: UnrollOptions, plant: Plant) -> None:
    falls_back_on_it = options.is_unsafe and options.fallback_policy is None and options.base_policy is None
    spaces = plant.observation_space, plant.action_space
    if plant.has_hold:
        require_fitting_places(options.hold_action, *spaces)
    elif options.needs_hold:
        raise ConfError(
            f"{options.needs_hold} was trained with a hold_action, so its policy starts from where the plant "
            f"stands. Give this env one too. If this is the right place, add:\n  {hold_line(*spaces)}"
        )
    elif options.safe_action is None and (
        options.explores
        or options.max_action_change is not None
        or options.is_in_background
        or falls_back_on_it
    ):
        refuse_joint_limits(*spaces)


def _fallbacks(
    options: UnrollOptions, layout: Layout, staging: Staging, watchdog: Watchdog, clock: Clock
) -> list[Fallback]:
    if options.is_unsafe is None:
        return []
    steps = options.handback_steps or default_handback_steps(options.step_interval)
    rules = FallbackRules(options.is_unsafe, options.fallback_policy, steps)
    is_tighter = options.is_real_time and options.action_timeout < options.step_timeout
    each_call = interruptible(options, b"", "action_timeout" if is_tighter else "step_timeout")
    limits = TimeLimits(watchdog, clock, each_call, options.step_interval)
    return [
        Fallback(
            rules, layout, staging.rows, index, staging.calm, limits, partial(staging.answered_from, index)
        )
        for index in range(len(staging.rows))
    ]


def _count_violations(layout: Layout, rows: Rows, status: Status) -> None:
    broken = np.array([*violations(rows, layout.info_limits).values()])
    rows["violated"] = broken.any(axis=0)
    status.violations += np.count_nonzero(broken)


def _note_constants(leaves: list[CalmLeaf], rows: Rows, status: Status) -> None:
    """An export cannot find out for itself which elements need no leash.

    A position stays one, so after the first step there is nothing to note unless a constant is left.
    """
    if status.constant_bits or rows["sequence"].item(0) <= 1:
        status.constant_bits = constant_bits(leaves)


def _end_if_asked(staging: Staging, status: Status, resets_on_step: bool) -> None:
    """A VectorEnv that resets its envs by itself may be able to reset only all of them on request."""
    if wanted := status.end_wanted:
        sequence, index = divmod(wanted - 1, len(staging.rows))
        staging.end_episode(index, sequence, cuts_others=resets_on_step)


def _gate(options: UnrollOptions, layout: Layout, staging: Staging, fallbacks: list[Fallback]) -> ActionGate:
    rows, calm, has_hold = staging.rows, staging.calm, layout.has_hold
    limits = options.change_limits(layout.action_space, has_hold)
    limiter = ChangeLimiter(rows, limits, calm, has_hold and options.takes_steps) if limits else None
    stops_idle_agents = options.safe_action is not None and not has_hold
    return ActionGate(
        layout,
        rows,
        calm,
        limiter,
        options.action_filter,
        stops_idle_agents,
        [each.drive for each in fallbacks],
    )


def _deadline(pacer: Pacer, options: UnrollOptions, plant: Plant) -> Deadline:
    if options.is_paced and not plant.acts_early:
        return lambda: pacer.deadline
    return lambda: 0.0 if options.is_real_time else math.inf  # the action leaves as soon as it is known


def _spin_seconds(options: UnrollOptions) -> float:
    if options.spin_time is not None:
        return options.spin_time
    # Linux stalls a SCHED_FIFO thread that never sleeps.
    return min(_SPIN_SECONDS, options.step_interval / 2) if options.priority else _SPIN_SECONDS
