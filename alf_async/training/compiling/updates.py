"""Puts graphs in place of an algorithm's compiled methods: machine code on the CPU, CUDA graphs on a GPU."""

import copy
import logging
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import Any, TypeAlias

import torch

from alf_async.algorithms.algorithm import Batch, OffPolicyAlgorithm
from alf_async.algorithms.optimization import UpdateCounter
from alf_async.core.nest import Nest, leaves
from alf_async.training.compiling.cpu.graph import CpuGraph, NeedsEagerCallError
from alf_async.training.compiling.cuda_graph import CudaGraph
from alf_async.training.compiling.gradients import require_whole_steps
from alf_async.training.compiling.state import NotCompilableError, UpdateState

_CHECK_SECONDS = 0.25  # This often, what the graphs have built in is checked for changes.

# It takes the leaves of a method's arguments, and returns the method's result.
Graph: TypeAlias = Callable[[list[torch.Tensor]], Nest]

_logger = logging.getLogger("alf_async")


class CompiledUpdates:
    """A method is compiled by `prepare`, or else when it is first called. If that fails, all run eagerly."""

    def __init__(self, algorithm: OffPolicyAlgorithm, label: str = "Updates") -> None:
        """`label` begins each message."""
        self._algorithm, self._label = algorithm, label
        self._state: UpdateState | None = None
        self._graphs: dict[str, tuple[Graph, list[Any]]] = {}  # each with the form of its arguments
        self._have_run_eagerly: set[str] = set()
        self._have_been_checked: set[str] = set()
        self._may_start_over, self._is_announced = True, False
        self._check_at = self._seconds = 0.0
        self._install()

    def prepare(self, example: Batch) -> None:
        """Compiles what an update calls. A copy of the algorithm shows with which arguments."""
        if not example.reward.is_cpu:
            return  # A CUDA graph takes a few milliseconds, once the method has run.
        calls: dict[str, Nest] = {}
        self.close()
        try:
            _ = self._algorithm.optimizers
            with torch.random.fork_rng(devices=[]):
                _watched_copy(self._algorithm, calls).update(example)
        except Exception as error:  # The real batches will show whether it is the example's fault.
            _logger.debug("%s are compiled later, since an example failed: %r", self._label, error)
            calls.clear()
        self._install()
        try:
            for method, arguments in calls.items():
                self._build(method, arguments)
        except NotCompilableError as error:
            self._give_up(error)

    def close(self) -> None:
        for method in self._algorithm.compiled_methods:
            vars(self._algorithm).pop(method, None)

    def _install(self) -> None:
        for method in self._algorithm.compiled_methods:
            setattr(self._algorithm, method, partial(self._call, method))

    def _call(self, method: str, *arguments: Any, **keywords: Any) -> Any:
        tensors = leaves(arguments)
        try:
            if keywords:
                raise NotCompilableError(f"{method} is given keyword arguments. Pass them by position")
            self._require_fit(method, tensors)
            if method not in self._graphs:
                self._build(method, arguments)
        except NotCompilableError as error:
            self._give_up(error)
        if self._state and method in self._graphs:
            self._state.read_rates()
            return self._graphs[method][0](tensors)
        self._have_run_eagerly.add(method)
        return getattr(type(self._algorithm), method)(self._algorithm, *arguments, **keywords)

    def _require_fit(self, method: str, tensors: list[Any]) -> None:
        """Drops the graphs at the first change that they cannot follow, and raises at the second."""
        try:
            # The caller may set the modules up for one method, as with eval(), so each first call is checked.
            if self._state and (method not in self._have_been_checked or monotonic() >= self._check_at):
                self._have_been_checked.add(method)
                self._check_at = monotonic() + _CHECK_SECONDS
                self._state.require_unchanged()
            if method in self._graphs and _form(tensors) != self._graphs[method][1]:
                raise NotCompilableError(f"the arguments of {method} change their shapes")
        except NotCompilableError:
            if not self._may_start_over:
                raise
            self._may_start_over, self._state, self._graphs = False, None, {}
            self._have_been_checked.clear()
            self._have_run_eagerly.clear()

    def _build(self, method: str, arguments: Nest) -> None:
        """It does nothing if the method must first run eagerly."""
        if not all(torch.is_tensor(leaf) and not leaf.requires_grad for leaf in leaves(arguments)):
            raise NotCompilableError(f"{method} is given something other than tensors without gradients")
        began, device = monotonic(), next(self._algorithm.parameters()).device.type
        if device not in ("cpu", "cuda"):
            raise NotCompilableError(f"the device {device} is neither the CPU nor CUDA")
        if device == "cuda" and method not in self._have_run_eagerly:
            return
        self._state = self._state or UpdateState(self._algorithm)
        self.close()  # One compiled method may call another.
        try:
            graph = (CpuGraph if device == "cpu" else CudaGraph)(self._state, method, arguments)
        except NeedsEagerCallError:
            return
        except NotCompilableError:
            raise
        except Exception as error:  # If it is the method's own, the eager call raises it again.
            raise NotCompilableError(f"recording {method} raised {error!r:.300}") from error
        finally:
            self._install()
        self._state.note_optimizer_state()
        self._graphs[method] = graph, _form(leaves(arguments))
        self._seconds += monotonic() - began
        if len(self._graphs) == len(self._algorithm.compiled_methods) and not self._is_announced:
            self._is_announced = True
            _logger.info("%s are compiled, which took %.1f s.", self._label, self._seconds)

    def _give_up(self, error: Exception) -> None:
        self.close()
        self._graphs = {}
        _logger.warning("%s are not compiled, because %s. Learning goes on, only slower.", self._label, error)


def _watched_copy(algorithm: OffPolicyAlgorithm, calls: dict[str, Nest]) -> OffPolicyAlgorithm:
    """The copy is at its first update, which calls every method, and puts their arguments into `calls`.

    It fails at a method that changes Python's objects, where the made-up batch would stay for good, and at
    one that is given gradients, which only its caller can show.
    """

    def call(name: str, method: Callable[..., Any], *arguments: Any) -> Any:
        calls[name] = arguments
        with UpdateState(watched).recording():
            return require_whole_steps(watched, name, partial(method, *arguments))

    watched = copy.deepcopy(algorithm)
    for module in watched.modules():
        if isinstance(module, UpdateCounter):
            module.count = 0
    for name in watched.compiled_methods:
        setattr(watched, name, partial(call, name, getattr(watched, name)))
    return watched


def _form(tensors: list[Any]) -> list[Any]:
    return [isinstance(tensor, torch.Tensor) and (tensor.shape, tensor.dtype) for tensor in tensors]
