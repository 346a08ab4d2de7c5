"""Traces a copy of the algorithm, and builds what the cache lacks with AOTInductor."""

import hashlib
import os
import random
import shutil
import sys
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, fx
from torch._inductor.codegen.cpp import CppScheduling
from torch.fx.experimental.proxy_tensor import make_fx

from alf_async.core.nest import Nest, leaves, map_nest
from alf_async.training.compiling.graphs import BuildJob, Built
from alf_async.training.compiling.state import NotCompilableError, UpdateState

# With torch's own random kernels, a compiled update draws the same numbers as an eager one.
_OPTIONS = {"fallback_random": True, "compile_threads": 1}


class Trace(NamedTuple):
    graph: fx.GraphModule  # It takes the leaves of the arguments, and then the state's tensors in `used`.
    used: list[int]
    result: Nest  # This is what the method returned, with True in place of each tensor.

    def describe(self) -> str:
        """Gives the same text for graphs that compute the same."""
        names = [node.target for node in self.graph.graph.find_nodes(op="get_attr")]
        constants = [getattr(self.graph, name).tolist() for name in names]
        return f"{self.graph.code}\n{constants}\n{self.used}\n{self.result}"


def trace(state: UpdateState, method: str, arguments: Nest) -> Trace:
    """Runs the method twice, for real. What Python decides is built into a graph, so both runs must agree."""
    generators = _python_generators()
    first = _trace_once(state, method, arguments)
    description = first.describe()
    if _python_generators() != generators:
        raise NotCompilableError("the update draws random numbers outside torch. Draw them with torch")
    if _trace_once(state, method, arguments).describe() != description:
        raise NotCompilableError("the update does not run the same operators on the same constants each time")
    return first


def _python_generators() -> str:
    return repr((random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2:]))  # type: ignore[index]


def _trace_once(state: UpdateState, method: str, arguments: Nest) -> Trace:
    count, result = len(leaves(arguments)), None

    def run(*tensors: Tensor) -> list[Tensor]:
        # The method reaches the state through `self`. Passing the same objects makes them inputs.
        nonlocal result
        remaining = iter(tensors)
        returned = getattr(state.algorithm, method)(*map_nest(lambda _: next(remaining), arguments))
        if not all(leaf is None or torch.is_tensor(leaf) for leaf in leaves(returned)):
            raise NotCompilableError(f"{method} returns something other than tensors")
        result = map_nest(torch.is_tensor, returned)
        return [leaf for leaf in leaves(returned) if leaf is not None]

    with state.recording():
        graph = make_fx(run, {torch.ops.aten._fused_adam_.tensor_lr: _adam})(
            *leaves(arguments), *state.tensors
        )
    for node in list(graph.graph.nodes):
        if str(node.target).startswith("profiler."):  # An optimizer marks its step for the profiler.
            node.replace_all_uses_with(None)
            graph.graph.erase_node(node)
    used = []
    for index, node in enumerate(graph.graph.find_nodes(op="placeholder")[count:]):
        if node.users:
            used.append(index)
        else:
            graph.graph.erase_node(node)
    graph.graph.set_codegen(fx.graph.CodeGen())
    graph.recompile()
    return Trace(graph, used, result)


def _adam(
    weights: list[Tensor],
    gradients: list[Tensor],
    means: list[Tensor],
    squares: list[Tensor],
    largest_squares: list[Tensor],
    counts: list[Tensor],
    *,
    lr: Tensor,
    beta1: float,
    beta2: float,
    eps: float,
    **variants: Any,
) -> None:
    """Spells torch's kernel out in plain operators, which the compiler can fuse with their neighbours."""
    if any(variants.values()):
        raise NotCompilableError("of Adam's variants, only the plain one can be")
    for weight, gradient, mean, square, count in zip(weights, gradients, means, squares, counts, strict=True):
        mean.lerp_(gradient, 1 - beta1)
        square.lerp_(gradient * gradient, 1 - beta2)
        correction = (1 - beta2**count).sqrt()
        weight.sub_(mean * (lr * correction / (1 - beta1**count)) / (square.sqrt() + eps * correction))


def build(job: BuildJob) -> dict[str, Built]:
    """Leaves out the methods that are not in the cache, if the job only looks there."""
    torch.set_num_threads(job.threads)
    return {method: built for method in job.arguments if (built := _build_method(job, method))}


def _build_method(job: BuildJob, method: str) -> Built | None:
    traced = trace(job.state, method, job.arguments[method])
    tensors = [*leaves(job.arguments[method]), *(job.state.tensors[index] for index in traced.used)]
    facts = [
        traced.describe(),
        [(tensor.shape, tensor.stride(), tensor.dtype) for tensor in tensors],
        (torch.__version__, job.threads, _OPTIONS, np.show_config("dicts")["SIMD Extensions"]),
    ]
    path = job.cache / f"{hashlib.sha256(repr(facts).encode()).hexdigest()[:32]}.pt2"
    if not path.exists() or path.lstat().st_uid != os.geteuid():  # The folder may once have been open.
        if job.only_cached:
            return None
        _compile(traced.graph, tensors, path)
    return Built(path, traced.used, traced.result)


def _compile(graph: torch.fx.GraphModule, tensors: list[torch.Tensor], path: Path) -> None:
    compiler = os.environ.get("CXX", "clang++" if sys.platform == "darwin" else "g++")  # Torch chooses alike.
    if not shutil.which(compiler):
        raise NotCompilableError(f"there is no C++ compiler. Install {compiler}, or name one in CXX")
    # This fusion fails on some graphs that write to their inputs, and gains nothing measurable on ours.
    CppScheduling.can_fuse_vertical_outer_loop = lambda *_: False  # type: ignore[method-assign]
    partial = path.with_suffix(f".{os.getpid()}.pt2")
    with torch.no_grad():
        program = torch.export.export(graph, tuple(tensor.detach() for tensor in tensors), strict=False)
        torch._inductor.aoti_compile_and_package(
            program, package_path=str(partial), inductor_configs=_OPTIONS
        )
    partial.replace(path)
