"""Builds the acting policy, and hosts it in the tick's own process. inference/ has the other hosts."""

import dataclasses

import numpy as np
import torch
from torch import nn

from alf_async.core.agents import assign_policies
from alf_async.core.layout import Layout
from alf_async.core.nest import map_nest
from alf_async.unroll.options import option_name
from alf_async.unroll.plant.base_actions import BaseActions
from alf_async.unroll.policy.call import PolicyCall
from alf_async.unroll.policy.devices import find_device, place
from alf_async.unroll.policy.plain import build_for_each_policy, build_policy
from alf_async.unroll.policy.policy import Policy
from alf_async.unroll.policy.residual import on_top_of_base
from alf_async.unroll.policy.runner import PolicyRunner, RunnerParts, TorchRunner
from alf_async.unroll.policy.trials import choose_runner, probe_until_accepted
from alf_async.unroll.policy.weights import WeightsLayout, WeightsLoader
from alf_async.unroll.realtime.mailbox import Mailbox
from alf_async.unroll.realtime.pacer import Clock
from alf_async.unroll.realtime.watchdog import ShutdownStep
from alf_async.unroll.spec import Deadline, HostedPolicy, UnrollSpec
from alf_async.unroll.staging import Staging
from alf_async.unroll.status import Status


def build_acting_policy(spec: UnrollSpec, bare: Layout, size: int) -> tuple[Policy, nn.Module]:
    """Returns the policy, and the module in it whose weights the trainer sends."""
    spaces = bare.seen.observation_space, bare.action_space
    agents = assign_policies(bare.observation_space, bare.action_space, spec.options.agent_policies)
    if agents and not spec.options.builds_joint_policy:
        return build_for_each_policy(spec.policy_factory, spec.act, agents, size, bare.has_hold)
    policy, module = build_policy(spec.policy_factory, spec.act, spaces, size, has_hold=bare.has_hold)
    if bare.has_base:
        policy = on_top_of_base(policy, bare.action_space, spec.options.residual_scale)
    return policy, module


class InlineHost:
    """The PolicyHost that runs the policy in the tick's own process."""

    def __init__(self, spec: UnrollSpec, status: Status, clock: Clock) -> None:
        self._spec, self._device = spec, find_device(spec.options.device, option_name("device"))

    def build(self, bare: Layout, size: int) -> Layout:
        with torch.random.fork_rng(devices=[]):  # in sync mode the generator is the learner's
            self._policy, self._module = build_acting_policy(self._spec, bare, size)
            state, info, self._observation = probe_until_accepted(
                self._policy, bare.seen, size, self._spec.options.greedy
            )
        return dataclasses.replace(bare, policy_state=state, policy_info=info)

    def connect(self, layout: Layout, staging: Staging, deadline: Deadline, seed: int) -> HostedPolicy:
        options, policy, device = self._spec.options, self._policy, self._device
        base = BaseActions(options.base_policy, layout, staging.rows, staging.calm)
        weights = WeightsLayout.of(self._module)
        mailbox, time_step = Mailbox(weights.nbytes), layout.seen.time_step(layout.as_seen(staging.rows))
        place(policy, device).eval().requires_grad_(False)
        loader = WeightsLoader(self._module, weights, mailbox.slots, device)

        def start_runner(greedy: bool) -> tuple[PolicyRunner, str | None]:
            runner: PolicyRunner
            fallback_reason: str | None
            parts = RunnerParts(PolicyCall(policy, time_step, greedy, device), time_step, loader)
            if self._observation is None:
                runner, fallback_reason = TorchRunner(parts), "it runs only on real observations"
            else:
                map_nest(np.copyto, time_step.observation, self._observation)
                runner, fallback_reason = choose_runner(parts, self._spec.runner_factories, layout.seen)
            runner.start(seed)
            return runner, fallback_reason

        runner, fallback_reason = start_runner(options.greedy)
        greedy_runner = start_runner(greedy=True)[0] if options.greedy_episodes else None
        return HostedPolicy(runner, greedy_runner, base.update, mailbox, mailbox, weights, fallback_reason)

    def shutdown_steps(self) -> list[ShutdownStep]:
        return []
