"""Defines what stands in for a method once it is compiled: machine code on the CPU, a CUDA graph on a GPU."""

from pathlib import Path
from typing import NamedTuple, Protocol

import torch

from alf_async.core.nest import Nest, map_nest
from alf_async.training.compiling.state import NotCompilableError, UpdateState


class BuildJob(NamedTuple):
    """Asks the compiler for the machine code of an algorithm's compiled methods."""

    state: UpdateState
    arguments: dict[str, Nest]  # Each method has an example.
    threads: int
    cache: Path
    only_cached: bool


class Built(NamedTuple):
    """Says where the machine code of one method is. `used` and `result` are those of its Trace."""

    path: Path
    used: list[int]
    result: Nest


class Graph(Protocol):
    def __call__(self, tensors: list[torch.Tensor]) -> Nest:
        """Takes the leaves of the method's arguments, and returns its result."""


class CpuGraph:
    def __init__(self, state: UpdateState, built: Built) -> None:
        try:
            # aoti_load_package ends in this call, after it has spent seconds on probing the C++ compiler.
            loader = torch._C._aoti.AOTIModelPackageLoader(str(built.path), "model", True, 1, -1)
        except Exception as error:
            built.path.unlink(missing_ok=True)
            raise NotCompilableError(
                f"{built.path} did not load. The next run builds it anew: {error}"
            ) from None
        self._run = loader.boxed_run
        self._state = [state.tensors[index].detach() for index in built.used]
        self._result = built.result

    def __call__(self, tensors: list[torch.Tensor]) -> Nest:
        outputs = iter(self._run([tensor.contiguous() for tensor in tensors] + self._state))
        return map_nest(lambda is_tensor: next(outputs) if is_tensor else None, self._result)
