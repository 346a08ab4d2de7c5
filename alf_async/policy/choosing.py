"""Chooses the runner for a policy, and tries it before anything moves."""

import logging
from collections.abc import Sequence

from alf_async.core.layout import Layout
from alf_async.policy.comparing import require_same_as_torch, wait_for_answer
from alf_async.policy.runner import PolicyRunner, RunnerFactory, RunnerParts
from alf_async.policy.torch_runner import TorchRunner

_TRIAL_STEPS = 3


def choose_runner(
    parts: RunnerParts, factories: Sequence[RunnerFactory], layout: Layout | None
) -> tuple[PolicyRunner, str | None]:
    """The first of the factories' runners that works, or else torch's and the reason why one did not.

    With a `layout` to make trial inputs from, it must also answer as torch does.
    """
    in_torch = _tried(TorchRunner(parts))  # whatever follows, so that a faulty policy fails in torch's words
    reason = None
    for factory in factories:
        try:
            if runner := factory(parts):
                if layout:
                    require_same_as_torch(factory, parts, layout)
                _tried(runner)
                if reason:
                    logging.getLogger("alf_async").warning("A runner was passed over: %s", reason)
                return runner, None
        except Exception as error:  # the policy ran in torch, so the fault is the runner's
            reason = reason or str(error) or type(error).__name__
    return in_torch, reason


def _tried(runner: PolicyRunner) -> PolicyRunner:
    for _ in range(_TRIAL_STEPS):
        wait_for_answer(runner)
    return runner
