"""Records a method with its backward passes and optimizer steps as one graph of torch operators."""

import random
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx

from alf_async.compiling.state import NotCompilableError, UpdateState
from alf_async.core.nest import Nest, leaves, map_nest


class Trace(NamedTuple):
    graph: fx.GraphModule  # takes the leaves of the arguments, and then the tensors of the state in `used`
    used: list[int]
    result: Nest  # what the method returned, with True in place of each tensor that the graph gives

    def describe(self) -> str:
        """Equal for graphs that compute the same."""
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
        if str(node.target).startswith("profiler."):  # an optimizer marks its step for the profiler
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
    """torch's kernel in plain operators, which the compiler can fuse with their neighbours."""
    if any(variants.values()):
        raise NotCompilableError("of Adam's variants, only the plain one can be")
    for weight, gradient, mean, square, count in zip(weights, gradients, means, squares, counts, strict=True):
        mean.lerp_(gradient, 1 - beta1)
        square.lerp_(gradient * gradient, 1 - beta2)
        correction = (1 - beta2**count).sqrt()
        weight.sub_(mean * (lr * correction / (1 - beta1**count)) / (square.sqrt() + eps * correction))
