"""The NumPy runner with its step compiled. It can be imported where Numba is not installed."""

import importlib.util

from alf_async.unroll.policy.numpy_replay.runner import NumpyRunner, can_be_replayed
from alf_async.unroll.policy.runner import RunnerParts


def make_compiled_runner(parts: RunnerParts) -> NumpyRunner | None:
    if not (can_be_replayed(parts) and importlib.util.find_spec("numba")):
        return None
    from alf_async.unroll.policy.compiled.program import CompiledProgram, NotCompiled

    try:
        runner = NumpyRunner(parts, CompiledProgram)
    except NotCompiled:
        return None
    runner.name = "numba"
    return runner
