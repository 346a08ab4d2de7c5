"""Stands in for torch.cuda on the CPU, so that CI runs the code that captures a graph, and its tests.

It follows what torch 2.11's source does, and shows nothing about a real GPU. All tensors count as the GPU's.
A draw counts as the CPU's if it is given no tensor, as that of `torch.rand(3)`.
"""

import contextlib

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
WAITS = {aten._local_scalar_dense.default, aten.nonzero.default, aten.lift_fresh.default}


def tensors_in(nest):
    return [leaf for leaf in tree_leaves(nest) if torch.is_tensor(leaf)]


class PretendedGpu(TorchDispatchMode):
    def __init__(self, monkeypatch):
        super().__init__()
        self.generator, self.debug_mode = torch.Generator().manual_seed(0), 0
        self.graph, self.generator_is_capturing = None, False
        functions = {
            "CUDAGraph": lambda: PretendedGraph(self),
            "device": contextlib.nullcontext,
            "stream": contextlib.nullcontext,
            "is_current_stream_capturing": lambda: self.graph is not None,
            "get_sync_debug_mode": lambda: self.debug_mode,
            "set_sync_debug_mode": lambda mode: setattr(self, "debug_mode", mode),
            "manual_seed_all": self.generator.manual_seed,
            "get_rng_state": lambda device: self.generator.get_state(),
            "set_rng_state": lambda state, device: self.generator.set_state(state),
        }
        idle = dict.fromkeys(("Stream", "synchronize", "empty_cache", "graph_pool_handle"), lambda *_: None)
        for name, function in (functions | idle).items():
            monkeypatch.setattr(torch.cuda, name, function)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs, graph = kwargs or {}, self.graph
        if operation in WAITS and graph:
            graph.is_broken = True
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
        if operation in WAITS and self.debug_mode == "error":
            raise RuntimeError("called a synchronizing CUDA operation")
        if graph and operation.namespace == "aten" and not operation.is_view:
            return graph.record(operation, args, kwargs, lambda: self._run(operation, args, kwargs))
        return self._run(operation, args, kwargs)

    def _run(self, operation, args, kwargs):
        if torch.Tag.nondeterministic_seeded not in operation.tags or not tensors_in(args):
            return operation(*args, **kwargs)
        if self.generator_is_capturing and not self.graph:
            raise RuntimeError("Offset increment outside graph capture encountered unexpectedly.")
        own = torch.get_rng_state()
        torch.set_rng_state(self.generator.get_state())
        result = operation(*args, **kwargs)
        if not self.graph:
            self.generator.set_state(torch.get_rng_state())
        torch.set_rng_state(own)
        return result


class PretendedGraph:
    """A capture computes nothing: afterwards old tensors are as they were, and new ones hold NaN."""

    def __init__(self, gpu):
        self._gpu, self._calls, self._before, self.is_broken = gpu, [], [], False

    def capture_begin(self, pool, capture_error_mode):
        self._gpu.graph, self._gpu.generator_is_capturing = self, True

    def record(self, operation, args, kwargs, run):
        if is_in_place := operation._schema.is_mutable:
            self._before += [(tensor.data, tensor.data.clone()) for tensor in tensors_in(args)]
        result = run()
        self._calls.append((operation, args, kwargs, [] if is_in_place else tensors_in(result)))
        return result

    def capture_end(self):
        self._gpu.graph = None
        for tensor, values in reversed(self._before):
            if 0 not in tensor.stride():
                tensor.copy_(values)
        for *_, outputs in self._calls:
            for tensor in outputs:
                tensor.data.fill_(torch.nan if tensor.is_floating_point() else 0)
        if self.is_broken:
            raise RuntimeError("CUDA error: operation failed due to a previous error during capture")
        self._gpu.generator_is_capturing = False

    @torch.no_grad()
    def replay(self):
        for operation, args, kwargs, outputs in self._calls:
            for tensor, values in zip(outputs, tensors_in(operation(*args, **kwargs)), strict=False):
                tensor.data.copy_(values)
