"""Decides whether to compile an algorithm's update, and puts the graphs in place of its methods."""

import logging
import math
from functools import partial
from time import monotonic
from typing import Any

import torch

from alf_async.algorithms.algorithm import OffPolicyAlgorithm
from alf_async.core.nest import Nest, leaves, map_nest
from alf_async.training.compiling.compiler import Compiler, private_cache
from alf_async.training.compiling.cuda_graph import CudaGraph
from alf_async.training.compiling.graphs import BuildJob, CpuGraph, Graph
from alf_async.training.compiling.state import NotCompilableError, UpdateState

_MOST_WATCHED_UPDATES = 200  # A method that has not been called by then stays as it is.
_CHECK_SECONDS = 0.25  # This often, what the graphs have built in is checked for changes.

# With 'auto', the seconds of eager updates that are still to come must pay for the compiler. Building takes
# the learner's core for about 40 s, and looking in the cache for about 6 s.
_MEASURING_SECONDS = 2.0
_SECONDS_THAT_PAY_FOR_A_BUILD = 120.0
_SECONDS_THAT_PAY_FOR_A_LOOK = 30.0
_LONGEST_UPDATE_THAT_GAINS = 0.1  # A longer one is all large kernels, which compiling leaves as they are.

_logger = logging.getLogger("alf_async")


class CompiledUpdates:
    """Call `advance` after each update. Until the graphs are ready, and if they fail, updates run eagerly."""

    def __init__(self, algorithm: OffPolicyAlgorithm, is_forced: bool, gives_way: bool) -> None:
        """With `gives_way` the compiler has the lowest priority, for when this process holds the clock."""
        self._algorithm, self._is_forced, self._gives_way = algorithm, is_forced, gives_way
        self._arguments: dict[str, Nest] = {}
        self._compiler: Compiler | None = None
        self._updates, self._whole_updates, self._busy_seconds = 0, 0, 0.0
        self._began: tuple[float, float] | None = None  # It holds the first update's time and fraction.
        self._step = self._watch
        self._check_at = 0.0
        self.is_compiled = False
        for method in algorithm.compiled_methods:
            setattr(algorithm, method, partial(self._call_eagerly, method))

    @property
    def is_building(self) -> bool:
        return self._compiler is not None

    def advance(self, fraction: float, was_whole: bool = True) -> None:
        """`fraction` is how much of the run is done; it stays 0 in a run without an end."""
        self._whole_updates += was_whole  # A part of one does not show which methods there are.
        try:
            self._step(fraction)
        except (NotCompilableError, OSError) as error:
            self._give_up(error)

    def close(self) -> None:
        self._step, self.is_compiled = _do_nothing, False
        self._restore_methods()
        self._end_compiler()

    def _watch(self, fraction: float) -> None:
        self._updates += 1
        self._began = self._began or (monotonic(), fraction)
        methods = self._algorithm.compiled_methods
        if len(self._arguments) < len(methods) and self._whole_updates < _MOST_WATCHED_UPDATES:
            return
        if not self._arguments:
            if self._is_forced:
                name = type(self._algorithm).__name__
                raise NotCompilableError(f"{name}.compiled_methods names no method that its update calls")
            self.close()
            return
        seconds = math.inf if self._is_forced else self._seconds_of_updates_to_come(fraction)
        if seconds >= _SECONDS_THAT_PAY_FOR_A_LOOK:
            self._start(only_cached=seconds < _SECONDS_THAT_PAY_FOR_A_BUILD)

    def _seconds_of_updates_to_come(self, fraction: float) -> float:
        assert self._began
        began_at, first_fraction = self._began
        is_too_early = monotonic() - began_at < _MEASURING_SECONDS
        if is_too_early or self._busy_seconds > self._updates * _LONGEST_UPDATE_THAT_GAINS:
            return 0.0
        if fraction == first_fraction:
            return 0.0 if fraction else math.inf
        return self._busy_seconds * (1 - fraction) / (fraction - first_fraction)

    def _start(self, only_cached: bool) -> None:
        self._restore_methods()
        if not all(map(torch.is_tensor, leaves(self._arguments))):
            raise NotCompilableError("a method in compiled_methods is given something other than tensors")
        self._arguments = map_nest(lambda leaf: leaf.detach().contiguous().clone(), self._arguments)
        self._state = state = UpdateState(self._algorithm)
        device = state.tensors[0].device.type
        if device == "cuda":
            self._install({name: CudaGraph(state, name, given) for name, given in self._arguments.items()})
        elif device == "cpu":
            job = BuildJob(
                state, self._arguments, torch.get_num_threads(), private_cache("updates"), only_cached
            )
            self._compiler, self._step = Compiler(job, self._gives_way), self._poll
        else:
            raise NotCompilableError(f"the device {device} is neither the CPU nor CUDA")

    def _poll(self, fraction: float) -> None:
        assert self._compiler
        if (built := self._compiler.poll()) is not None:
            self._end_compiler()
            self._install({method: CpuGraph(self._state, each) for method, each in built.items()})

    def _install(self, graphs: dict[str, Graph]) -> None:
        self._state.require_unchanged()
        for method, graph in graphs.items():
            setattr(
                self._algorithm,
                method,
                partial(self._call, method, graph, _form(leaves(self._arguments[method]))),
            )
        self._step, self.is_compiled = _do_nothing, bool(graphs)
        if graphs:
            _logger.info("Updates are compiled from here on.")

    def _call_eagerly(self, method: str, *arguments: Any) -> Any:
        began = monotonic()
        result = getattr(type(self._algorithm), method)(self._algorithm, *arguments)
        self._busy_seconds += monotonic() - began
        self._arguments[method] = arguments
        return result

    def _call(self, method: str, graph: Graph, form: list[Any], *arguments: Any) -> Any:
        tensors = leaves(arguments)
        try:
            if monotonic() >= self._check_at:
                self._check_at = monotonic() + _CHECK_SECONDS
                self._state.require_unchanged()
            if _form(tensors) != form:  # Machine code would read past the end of a smaller batch.
                raise NotCompilableError(f"the arguments of {method} change their shapes")
        except NotCompilableError as error:
            self._give_up(error)
            return getattr(self._algorithm, method)(*arguments)
        self._state.read_rates()
        return graph(tensors)

    def _give_up(self, error: Exception) -> None:
        self.close()
        _logger.warning("Updates are not compiled, because %s. Learning goes on, only slower.", error)

    def _restore_methods(self) -> None:
        for method in self._algorithm.compiled_methods:
            vars(self._algorithm).pop(method, None)

    def _end_compiler(self) -> None:
        if self._compiler:
            self._compiler.close()
        self._compiler = None


def _form(tensors: list[torch.Tensor]) -> list[Any]:
    return [(tensor.shape, tensor.dtype) for tensor in tensors]


def _do_nothing(fraction: float) -> None:
    pass
