"""Opens the plant and builds a tick around it. Nothing moves."""

import dataclasses
import math
import time
from collections.abc import Callable

import numpy as np
import torch

from alf_async.core.layout import Layout
from alf_async.core.nest import map_nest
from alf_async.core.seeds import seed_global_generators
from alf_async.core.spaces import ArraySpec
from alf_async.plant.base_actions import BaseActions
from alf_async.plant.gate import ActionGate
from alf_async.plant.plant import LocalPlant, Plant, PlantSettings
from alf_async.plant.workers import WorkerPlant
from alf_async.policy.call import PolicyCall
from alf_async.policy.choosing import choose_runner
from alf_async.policy.devices import find_device
from alf_async.policy.plain import build_policy
from alf_async.policy.probing import probe_until_accepted
from alf_async.policy.residual import on_top_of_base
from alf_async.policy.runner import PolicyRunner, RunnerParts
from alf_async.policy.torch_runner import TorchRunner
from alf_async.policy.weights import WeightsLayout, WeightsLoader
from alf_async.realtime.mailbox import Mailbox
from alf_async.realtime.memory import SharedBlock
from alf_async.realtime.pacer import Clock, Pacer, PeriodCounter
from alf_async.realtime.watchdog import Watchdog
from alf_async.unroll.acting import ActingPolicy
from alf_async.unroll.options import UnrollOptions, option_name
from alf_async.unroll.sender import RowSender
from alf_async.unroll.spec import UnrollSpec
from alf_async.unroll.staging import Staging
from alf_async.unroll.status import Handshake, Status
from alf_async.unroll.tick import Tick
from alf_async.unroll.time_limits import STOP_PATIENCE_SECONDS, activity, env_activities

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
    """Whatever fails, `watchdog.shut_down()` stops and closes the envs that were opened."""
    options = spec.options
    kind = WorkerPlant if options.env_processes else LocalPlant
    plant: Plant = kind(
        watchdog, PlantSettings(env_activities(options), options.safe_action, spec.restarts > 0), stop_records
    )
    watchdog.shutdown_steps = plant.shutdown_steps
    watchdog.set_last_resort(plant.activities.last_resort)
    watchdog.begin(plant.activities.open)
    device = find_device(options.device, option_name("device"))
    if options.seed is not None:
        seed_global_generators(*spec.seeds(1))
    plant.open(spec.env_factory, options.num_envs)
    options.require_one_env_if_needed(plant.size)

    # The rows hold what the policy records, so their layout is known only once it has been tried.
    watchdog.begin(activity(options, b"building the policy", "start_timeout", STOP_PATIENCE_SECONDS))
    has_base = options.base_policy is not None
    bare = Layout(plant.observation_space, plant.action_space, _info_specs(options), has_base=has_base)
    spaces = bare.seen.observation_space, bare.action_space
    with torch.random.fork_rng(devices=[]):  # in sync mode the generator is the learner's
        policy, module = build_policy(spec.policy_factory, spec.act, spaces, plant.size)
        policy = on_top_of_base(policy, bare.action_space, options.residual_scale) if has_base else policy
        state, info, observation = probe_until_accepted(policy, bare.seen, plant.size, options.greedy)
    layout = dataclasses.replace(bare, policy_state=state, policy_info=info)
    staging = Staging(layout, plant.size, spec.index * plant.size, time.time() - clock.now())
    gate = ActionGate(
        layout, staging.rows, options.max_action_change, options.safe_action, options.action_filter
    )
    base = BaseActions(options.base_policy, layout, staging.rows)
    plant.attach(layout, staging.block)

    weights = WeightsLayout.of(module)
    mailbox, time_step = Mailbox(weights.nbytes), layout.seen.time_step(layout.as_seen(staging.rows))
    policy.to(device).eval().requires_grad_(False)
    loader = WeightsLoader(module, weights, mailbox.slots, device)
    policy_seed, *env_seeds = spec.seeds(1 + plant.size)

    def start_runner(greedy: bool) -> tuple[PolicyRunner, str | None]:
        runner: PolicyRunner
        fallback_reason: str | None
        parts = RunnerParts(PolicyCall(policy, time_step, greedy, device), time_step, loader)
        if observation is None:
            runner, fallback_reason = TorchRunner(parts), "it runs only on real observations"
        else:
            map_nest(np.copyto, time_step.observation, observation)
            runner, fallback_reason = choose_runner(parts, spec.runner_factories, layout.seen)
        runner.start(policy_seed)
        return runner, fallback_reason

    runner, fallback_reason = start_runner(options.greedy)
    greedy_runner = start_runner(greedy=True)[0] if options.greedy_episodes else None
    sender = RowSender(options, layout.dtype.itemsize, plant.size, status)
    pacer = PeriodCounter if options.has_own_clock and options.step_interval else Pacer
    tick = Tick(
        plant,
        ActingPolicy(options, runner, greedy_runner, base, mailbox, gate, staging, status, watchdog, clock),
        staging,
        sender,
        pacer(options.step_interval, _spin_seconds(options), clock),
        options,
        status,
        watchdog,
        clock,
        wants_stop,
        unused_seeds=dict(enumerate(env_seeds)),
        step_budget=spec.step_budget(plant.size),
        episodes_left=options.max_episodes or math.inf,
    )
    watchdog.stop_steps, watchdog.shutdown_steps = plant.stop_steps, tick.shutdown_steps
    watchdog.wants_pause = tick.wants_pause
    pids = plant.pids if isinstance(plant, WorkerPlant) else []
    return tick, Handshake(
        layout,
        weights,
        plant.size,
        sender.ring,
        mailbox,
        runner.name,
        fallback_reason,
        pids,
        plant.has_safe_stop,
        plant.notes,
    )


def _info_specs(options: UnrollOptions) -> dict[str, ArraySpec]:
    return {key: ArraySpec(tuple(shape), np.dtype(np.float64)) for key, shape in options.info_shapes.items()}


def _spin_seconds(options: UnrollOptions) -> float:
    if options.spin_time is not None:
        return options.spin_time
    # Linux stalls a SCHED_FIFO thread that never sleeps.
    return min(_SPIN_SECONDS, options.step_interval / 2) if options.priority else _SPIN_SECONDS
