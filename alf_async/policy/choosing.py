"""Chooses the runner for a policy, and tries it before anything moves."""

from collections.abc import Sequence

from alf_async.policy.runner import PolicyRunner, RunnerFactory, RunnerParts
from alf_async.policy.torch_runner import TorchRunner

_TRIAL_STEPS = 3
_TRIAL_POLL_SECONDS = 1.0


def choose_runner(parts: RunnerParts, factories: Sequence[RunnerFactory]) -> tuple[PolicyRunner, str | None]:
    """The first of the factories' runners that works, or else torch's and the reason why one did not."""
    in_torch = _tried(TorchRunner(parts))  # whatever follows, so that a faulty policy fails in torch's words
    reason = None
    for factory in factories:
        try:
            if runner := factory(parts):
                return _tried(runner), None
        except Exception as error:  # the policy ran in torch, so the fault is the runner's
            reason = reason or str(error)
    return in_torch, reason


def _tried(runner: PolicyRunner) -> PolicyRunner:
    for _ in range(_TRIAL_STEPS):
        runner.submit()
        while runner.poll(_TRIAL_POLL_SECONDS) is None:  # the watchdog has the time limit
            pass
    return runner
