"""The NumPy runner, with its step compiled."""

import importlib.util

from alf_async.backends.numpy_replay.runner import NumpyRunner, can_be_replayed
from alf_async.policy.runner import RunnerParts


def make_compiled_runner(parts: RunnerParts) -> NumpyRunner | None:
    if not (can_be_replayed(parts) and importlib.util.find_spec("numba")):
        return None
    from alf_async.backends.compiled.program import CompiledProgram, NotCompiled  # which imports Numba

    try:
        runner = NumpyRunner(parts, CompiledProgram)
    except NotCompiled:
        return None
    runner.name = "numba"
    return runner
