"""Captures a method of an algorithm as a CUDA graph, which then stands in for it."""

import contextlib
import gc
import warnings
from collections.abc import Callable, Iterator
from numbers import Number
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from alf_async.core.nest import Nest, leaves, map_nest
from alf_async.training.compiling.gradients import require_whole_steps
from alf_async.training.compiling.state import NotCompilableError, UpdateState

_MODE = "thread_local"  # Other threads may go on using the GPU during a capture.
# After a broken capture, the allocator of torch's pinned memory may go on referring to its graph.
_BROKEN_GRAPHS: list[Any] = []


class CudaGraph:
    """Replays the method's own kernels on a batch that always lies in the same memory.

    Making one changes nothing that is learned, whether or not it succeeds.
    """

    def __init__(self, state: UpdateState, method: str, arguments: Nest) -> None:
        fixed = map_nest(lambda leaf: leaf.detach().clone(), arguments)
        self._inputs, device = leaves(fixed), state.tensors[0].device
        # The graph may add to these, so their memory must not be given away.
        self._gradients = [(weight, weight.grad) for weight in state.algorithm.parameters()]

        def run() -> Nest:
            with state.recording():
                return getattr(state.algorithm, method)(*fixed)

        try:
            with _all_on(device, state), _on_a_stream_of_its_own(device):
                with self._undone(state, device):
                    for call in (lambda: _rehearse(run, method, device), run):
                        require_whole_steps(state.algorithm, method, call)
                torch.cuda.empty_cache()  # The graph has its own memory, and cannot use what is cached.
                self._graph, result = _capture(run, device)
        except Exception as error:
            self._restore_gradients()  # Those of a capture were never computed.
            if isinstance(error, NotCompilableError):
                raise
            raise NotCompilableError(_cause(method, error)) from None
        self._result = _map_tensors(torch.Tensor.detach, result)

    def __call__(self, tensors: list[torch.Tensor]) -> Nest:
        for fixed, tensor in zip(self._inputs, tensors, strict=True):
            fixed.copy_(tensor)
        self._graph.replay()
        return _map_tensors(torch.clone, self._result)

    @contextlib.contextmanager
    def _undone(self, state: UpdateState, device: torch.device) -> Iterator[None]:
        gradients = [gradient for _, gradient in self._gradients if gradient is not None]
        saved = [(each.detach(), each.detach().clone()) for each in (*state.tensors, *gradients)]
        try:
            with torch.random.fork_rng([device], device_type="cuda"):
                yield
        finally:
            for tensor, values in saved:
                tensor.copy_(values)
            self._restore_gradients()

    def _restore_gradients(self) -> None:
        for weight, gradient in self._gradients:
            weight.grad = gradient


@contextlib.contextmanager
def _all_on(device: torch.device, state: UpdateState) -> Iterator[None]:
    """An optimizer that is not fused counts its steps on the CPU, which eager updates need to stay fast."""
    counts = [
        (own, name, value)
        for optimizer in state.algorithm.optimizers.values()
        for own in optimizer.state.values()
        for name, value in own.items()
        if "capturable" in optimizer.defaults and torch.is_tensor(value)
    ]
    for own, name, value in counts:
        own[name] = value.to(device)
    try:
        if any(tensor.device != device for tensor in state.tensors):
            raise NotCompilableError(
                f"a module or an optimizer keeps a tensor outside {device}, and a CUDA graph would go on "
                "using its first value. Make it a buffer"
            )
        yield
    except BaseException:
        for own, name, value in counts:
            own[name] = value
        raise


@contextlib.contextmanager
def _on_a_stream_of_its_own(device: torch.device) -> Iterator[None]:
    """torch captures on the current device, wherever the tensors are, and never on the default stream."""
    with torch.cuda.device(device), torch.cuda.stream(torch.cuda.Stream(device)):
        torch.cuda.synchronize()
        try:
            yield
        finally:
            torch.cuda.synchronize()


def _rehearse(run: Callable[[], Nest], method: str, device: torch.device) -> None:
    """Runs the method for real. A wait for the GPU is a plain error here, but would break a capture."""
    drawn, mode = torch.get_rng_state(), torch.cuda.get_sync_debug_mode()
    # torch warns that this mode is a prototype, and that an optimizer is ready for a capture outside one.
    with warnings.catch_warnings(action="ignore"):
        torch.cuda.set_sync_debug_mode("error")
        try:
            run()
            numbers = [_HostNumbers(device).of(run) for _ in range(2)]
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    if not torch.equal(drawn, torch.get_rng_state()):
        raise NotCompilableError(
            f"{method} draws random numbers on the CPU, and a CUDA graph would repeat them. Draw them on the "
            "device, as torch.rand_like does"
        )
    if numbers[0] != numbers[1]:
        raise NotCompilableError(
            f"{method} does not use the same constants in each call, and a CUDA graph would keep one set. "
            "Keep what varies in a buffer, and draw random numbers with torch"
        )


class _HostNumbers(TorchDispatchMode):
    """Lists torch's operations with the numbers that the CPU gives them, which a graph has built in."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device
        self._seen: list[str] = []

    def of(self, run: Callable[[], Nest]) -> list[str]:
        with self:
            run()
        return self._seen

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._seen.append(repr([operation, self._numbers([*args, *(kwargs or {}).values()])]))
        return operation(*args, **kwargs or {})

    def _numbers(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [self._numbers(part) for part in value]
        if torch.is_tensor(value):
            # Integers are left out, since attention passes its seeds that way unless it is being captured.
            is_built_in = value.device != self._device and value.is_floating_point()
            return value.tolist() if is_built_in else None
        return value if isinstance(value, Number) else None


def _capture(run: Callable[[], Nest], device: torch.device) -> tuple[Any, Nest]:
    """torch's own context stays on its stream after a failure, and hides the first error behind its own."""
    graph, pool, was_collecting = torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle(), gc.isenabled()
    gc.disable()  # Freeing an older graph would break the capture.
    try:
        graph.capture_begin(pool, capture_error_mode=_MODE)
        try:
            result = run()
        except BaseException:
            with contextlib.suppress(RuntimeError), warnings.catch_warnings(action="ignore"):
                _end_capture(graph, pool, device)
            raise
        _end_capture(graph, pool, device)
    finally:
        if was_collecting:
            gc.enable()
    return graph, result


def _end_capture(graph: Any, pool: Any, device: torch.device) -> None:
    """Before torch 2.13, a broken capture never tells the allocator or the generator that it is over."""
    try:
        graph.capture_end()
    except RuntimeError:
        _BROKEN_GRAPHS.append(graph)
        for name in ("_cuda_endAllocateToPool", "_cuda_endAllocateCurrentStreamToPool"):  # It was renamed.
            with contextlib.suppress(AttributeError, RuntimeError):  # torch may have ended it after all.
                getattr(torch._C, name)(device.index, pool)
        # The generator refuses every draw until a capture has ended well.
        scratch, trivial = torch.zeros(1, device=device), torch.cuda.CUDAGraph()
        trivial.capture_begin(None, capture_error_mode=_MODE)
        scratch.add_(1)
        trivial.capture_end()
        raise


def _cause(method: str, error: Exception) -> str:
    if "synchronizing CUDA operation" in str(error):
        return (
            f"{method} waits for the GPU, which a CUDA graph cannot. Look for .item(), a branch on a "
            "tensor's value, indexing by a mask, or a tensor that is made on the CPU"
        )
    return f"CUDA cannot capture {method}: {type(error).__name__}: {str(error).partition(chr(10))[0]:.300}"


def _map_tensors(function: Callable[[torch.Tensor], torch.Tensor], nest: Nest) -> Nest:
    return map_nest(lambda leaf: function(leaf) if torch.is_tensor(leaf) else leaf, nest)
