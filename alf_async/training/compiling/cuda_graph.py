"""Captures a method of an algorithm as a CUDA graph, which then stands in for it."""

from typing import Any

import torch

from alf_async.core.nest import Nest, leaves, map_nest
from alf_async.training.compiling.state import NotCompilableError, UpdateState


class CudaGraph:
    """Replays the method's own kernels on a batch that always lies in the same memory."""

    def __init__(self, state: UpdateState, method: str, arguments: Nest) -> None:
        fixed = map_nest(torch.clone, arguments)
        self._inputs, self._graph = leaves(fixed), torch.cuda.CUDAGraph()
        try:
            # Capturing runs nothing. Other threads, such as the checkpoint's, may go on using the GPU.
            with state.recording(), torch.cuda.graph(self._graph, capture_error_mode="thread_local"):
                self._result: Any = getattr(state.algorithm, method)(*fixed)
        except RuntimeError as error:
            raise NotCompilableError(f"CUDA cannot capture {method}: {error!s:.300}") from None

    def __call__(self, tensors: list[torch.Tensor]) -> Nest:
        for fixed, tensor in zip(self._inputs, tensors, strict=True):
            fixed.copy_(tensor)
        self._graph.replay()
        return map_nest(lambda leaf: None if leaf is None else leaf.clone(), self._result)
