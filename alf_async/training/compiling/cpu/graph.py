"""Records a method of an algorithm, and builds the program that then stands in for it."""

import contextlib
import ctypes
from collections.abc import Callable, Iterator

import torch

from alf_async.core.nest import Nest, leaves, map_nest
from alf_async.training.compiling.cpu.fusion import fuse
from alf_async.training.compiling.cpu.program import Program
from alf_async.training.compiling.cpu.recorder import Recorder, Watcher
from alf_async.training.compiling.gradients import require_whole_steps
from alf_async.training.compiling.state import NotCompilableError, UpdateState


class CpuGraph:
    """Building it leaves the weights, the optimizers and torch's generator as they were."""

    def __init__(self, state: UpdateState, method: str, arguments: Nest) -> None:
        fixed = map_nest(lambda leaf: leaf.clone(memory_format=torch.contiguous_format), arguments)
        self._inputs = leaves(fixed)
        with torch.random.fork_rng(devices=[]), _new_optimizer_state(state), contextlib.ExitStack() as undo:

            def watch(watcher: Watcher) -> Nest:
                undo.callback(watcher.undo)
                with state.recording(), watcher.watching():
                    return getattr(state.algorithm, method)(*fixed)

            for _ in range(2):  # The first run also makes what is made only once.
                result = require_whole_steps(state.algorithm, method, lambda: watch(Watcher()))
            if not all(leaf is None or torch.is_tensor(leaf) for leaf in leaves(result)):
                raise NotCompilableError(f"{method} returns something other than tensors")
            watch(one := Watcher())
            watch(other := Watcher())
            if not one.saw_the_same_as(other):  # A program would repeat whatever Python decided once.
                raise NotCompilableError(
                    f"{method} does not run the same operators on the same constants each time"
                )
            result = watch(recorder := Recorder())
            _require_own_gradients(recorder, state, method, self._inputs)
            views = [recorder.view(leaf) for leaf in leaves(result) if leaf is not None]
            results = dict.fromkeys(view.buffer for view in views)
            self._program = Program(fuse(recorder.operations, results), results)
            self._program.run()  # A fault shows here, where the update can still go on eagerly.
        self._copy_of_result = _copier(
            map_nest(lambda leaf: leaf if leaf is None else views.pop(0).tensor(), result)
        )

    def __call__(self, tensors: list[torch.Tensor]) -> Nest:
        """They must have the shapes and dtypes of the arguments that it was built with."""
        for fixed, tensor in zip(self._inputs, tensors, strict=True):
            if tensor.is_cpu and tensor.is_contiguous():  # torch takes several times as long over a copy.
                ctypes.memmove(fixed.data_ptr(), tensor.data_ptr(), fixed.nbytes)
            else:
                fixed.copy_(tensor)
        self._program.run()
        return self._copy_of_result()


def _copier(nest: Nest) -> Callable[[], Nest]:
    """Walks the nest once. With small networks, a walk in each update would show in the rate."""
    if isinstance(nest, dict):
        by_key = {key: _copier(part) for key, part in nest.items()}.items()
        return lambda: {key: copy() for key, copy in by_key}
    if isinstance(nest, tuple):
        make, parts = getattr(nest, "_make", tuple), [_copier(part) for part in nest]
        return lambda: make([copy() for copy in parts])
    if nest is None or nest.dtype != torch.float32:
        return (lambda: None) if nest is None else nest.clone
    array = nest.numpy()
    return lambda: torch.from_numpy(array.copy())


class NeedsEagerCallError(Exception):
    """An optimizer has yet to make its state, and only a real step can."""


@contextlib.contextmanager
def _new_optimizer_state(state: UpdateState) -> Iterator[None]:
    """Adam starts from zeros, so the state that it made in here can stay. Any other is removed."""
    optimizers = state.algorithm.optimizers.values()
    lacking = [
        (optimizer, weight)
        for optimizer in optimizers
        for group in optimizer.param_groups
        for weight in group["params"]
        if not optimizer.state.get(weight)
    ]
    gradients = {weight: weight.grad for weight in state.algorithm.parameters()}
    try:
        yield
        for optimizer, weight in lacking:
            for value in optimizer.state.get(weight, {}).values():
                if type(optimizer) not in (torch.optim.Adam, torch.optim.AdamW):
                    raise NeedsEagerCallError
                value.zero_()
    except BaseException:
        for optimizer, weight in lacking:
            optimizer.state.pop(weight, None)
        for weight, gradient in gradients.items():
            weight.grad = gradient
        raise


def _require_own_gradients(
    recorder: Recorder, state: UpdateState, method: str, inputs: list[torch.Tensor]
) -> None:
    """A graph keeps its gradients and its copy of the arguments to itself."""
    read = {view.buffer for operation in recorder.operations for view in operation.reads}
    written = {view.buffer for operation in recorder.operations for view in operation.writes}
    if any(recorder.view(tensor).buffer in written for tensor in inputs):
        raise NotCompilableError(f"{method} changes its arguments in place. Change a copy")
    gradients = [weight.grad for weight in state.algorithm.parameters() if weight.grad is not None]
    if any(recorder.view(gradient).buffer in read - written for gradient in gradients):
        raise NotCompilableError(f"{method} uses gradients that it has not computed. Call backward() in it")
