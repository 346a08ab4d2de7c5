"""The unroller's parts as tests use them."""

from functools import partial

import numpy as np
import torch

from alf_async.core.nest import map_nest
from alf_async.unroll.inference.chunks import ChunkRunner
from alf_async.unroll.inference.remote import RemoteRunner
from alf_async.unroll.inference.service import BatchedPolicy
from alf_async.unroll.options import Internal, UnrollOptions
from alf_async.unroll.policy.call import PolicyCall
from alf_async.unroll.policy.runner import RunnerParts, TorchRunner
from alf_async.unroll.policy.trials import choose_runner
from alf_async.unroll.policy.weights import WeightsLayout, WeightsLoader
from alf_async.unroll.process.channel import Channel, socket_pair
from alf_async.unroll.realtime.pacer import Clock
from alf_async.unroll.spec import UnrollSpec
from alf_async.unroll.staging import Staging
from alf_async.unroll.start import RUNNER_FACTORIES, start_sync
from alf_async.unroll.status import Status
from alf_async.unroll.sync import SyncGroup


def SyncUnroller(env_factory, policy_factory, act=None, *, clock=None, runners=(), **options):
    """Takes AsyncUnroller's arguments, internal options, a fake clock, and runner factories to try first."""
    internal = {name: options.pop(name) for name in list(options) if hasattr(Internal, name)}
    spec = UnrollSpec(env_factory, policy_factory, act, UnrollOptions.from_keywords(options), runners)
    return start_sync(spec.with_options(**internal), clock).wait_until_open()


def tick_in_this_process(spec):
    """Takes the place of the function that spawns the unrollers."""
    return SyncGroup(spec, Clock())


def hosted_unroller(env_factory, host, clock, **options):
    """A sync one, whose policy is wherever `host` has it."""
    spec = UnrollSpec(env_factory, None, None, UnrollOptions(**options), host=host)
    return SyncGroup(spec, clock).wait_until_open()


class Runner:
    """The runner that an unroller would choose for a policy, with a `step` that waits for the answer."""

    def __init__(
        self, policy, time_step, slots=(), *, greedy=False, device="cpu", seed=0, module=None, factories=None
    ):
        device, module = torch.device(device), policy if module is None else module
        layout = WeightsLayout.of(module)
        policy.to(device).eval().requires_grad_(False)
        call, weights = (
            PolicyCall(policy, time_step, greedy, device),
            WeightsLoader(module, layout, slots, device),
        )
        runner, self.fallback_reason = choose_runner(
            RunnerParts(call, time_step, weights), RUNNER_FACTORIES if factories is None else factories, None
        )
        runner.start(seed)
        self._runner, self.backend = runner, runner.name
        self.use_weights, self.reset_state = runner.use_weights, runner.reset_state

    def step(self):
        self._runner.submit()
        while (answer := self._runner.poll(0.01)) is None:
            pass
        return answer


class HostedRunner(Runner):
    """Both ends of a policy in another process. The far one is served here, before each poll."""

    def __init__(self, kind, policy, layout, time_step, slots, *, greedy, device, seed):
        size, device, options = len(time_step.reward), torch.device(device), UnrollOptions(inference=kind)
        self._batched = BatchedPolicy(policy, layout, size, device, greedy, None)
        self._loader = WeightsLoader(policy, WeightsLayout.of(policy), slots, device)
        self._asker, self._line = self._batched.new_asker(greedy), socket_pair()
        self._staging, self._time_step = Staging(layout, size, 0, 0.0), time_step
        self._question = layout.time_step(self._staging.rows)
        connect = partial(RemoteRunner, self._asker.seat, Channel.over(self._line[0]), float)
        if kind == "server":
            runner = connect(self._question, self._staging.rows["policy_version"])
        else:
            runner = ChunkRunner(connect, layout, self._staging, options, Status(), Clock(), float)
        runner.start(seed)
        runner.reset_state(np.arange(size))
        self._runner, self.backend, self.reset_state = runner, runner.name, runner.reset_state

    def use_weights(self, slot):
        self._runner.use_weights(slot + 1)  # they go by versions

    def step(self):
        map_nest(np.copyto, self._question, self._time_step)
        self._staging.rows["sequence"] += 1
        self._runner.submit()
        seat = self._asker.seat
        assert seat.asked.take() is not None
        if version := int(seat.record["version"]):
            self._loader.load(version - 1)
        self._batched.answer([self._asker])
        seat.answered.put(0)
        return self._runner.poll(1)


class LateRunner(TorchRunner):
    """Answers at its third poll, as one in another process might."""

    name = "late"

    def submit(self):
        self._polls = 0

    def poll(self, seconds):
        self._polls += 1
        if self._polls < 3:
            return None
        super().submit()
        return super().poll(seconds)
