"""The unroller's parts as tests use them."""

import torch

from alf_async.backends.start import RUNNER_FACTORIES, start_sync
from alf_async.policy.call import PolicyCall
from alf_async.policy.choosing import choose_runner
from alf_async.policy.runner import RunnerParts
from alf_async.policy.torch_runner import TorchRunner
from alf_async.policy.weights import WeightsLayout, WeightsLoader
from alf_async.unroll.options import UnrollOptions
from alf_async.unroll.spec import UnrollSpec


def SyncUnroller(env_factory, policy_factory, act=None, *, clock=None, runners=(), **options):
    """Takes AsyncUnroller's arguments, a fake clock, and runner factories to try first."""
    spec = UnrollSpec(env_factory, policy_factory, act, UnrollOptions.from_keywords(options), runners)
    return start_sync(spec, clock).wait_until_open()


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
