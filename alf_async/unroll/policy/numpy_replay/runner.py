"""Records a policy's torch calls, and replays them in NumPy, where a small call costs a fraction."""

import contextvars
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from alf_async.core.nest import leaves, map_nest
from alf_async.core.spaces import Array, ArraySpec
from alf_async.unroll.policy.call import leaf_paths
from alf_async.unroll.policy.numpy_replay.layers import LAYERS
from alf_async.unroll.policy.numpy_replay.ops import OPERATIONS, torch_functions
from alf_async.unroll.policy.numpy_replay.values import (
    Dependency,
    Program,
    UntraceableError,
    Value,
    cast,
    instances_in,
)
from alf_async.unroll.policy.runner import Answer, RunnerParts

# Beyond this many elements per step the arithmetic outweighs the calls, and torch's kernels are the faster.
_MAX_ELEMENTS = 200_000

_TRANSLATIONS = OPERATIONS | LAYERS
_DTYPES = {
    torch.bool,
    torch.uint8,
    torch.int8,
    torch.int16,
    torch.int32,
    torch.int64,
    torch.float32,
    torch.float64,
}
_DESCRIBE = set(torch_functions("shape size dim ndim numel __len__ dtype device is_cuda is_floating_point"))
_TAKE_ONLY_THE_SHAPE = set(
    torch_functions(
        "zeros_like ones_like full_like empty_like new_zeros new_ones new_full new_empty new_tensor"
    )
)


def trace(
    function: Callable[..., list[Any]], inputs: Sequence[Array], weights: Sequence[tuple[int, Tensor]]
) -> Program:
    """Records `function`, which takes a tensor for each of `inputs` and returns tensors.

    `weights` are the tensors that a swap changes, each with its position in a slot. Any other tensor that the
    function uses is taken to be constant.

    Raises UntraceableError, with the reason, unless the program does what the function does.
    """
    constants: dict[int, Tensor] = {}
    # It runs twice, because a tensor that is new in the second run is no constant. It was kept from the run
    # before, or made by something that goes unrecorded, such as TorchScript.
    for first_run in (True, False):
        tracer = _Tracer(weights, constants, may_add_constants=first_run)
        input_values = [Value(array, Dependency.STEP) for array in inputs]
        tensors = [tracer.add_input(value) for value in input_values]
        with torch.no_grad(), np.errstate(all="ignore"):
            with tracer:
                outputs = function(*tensors)
            if tracer.failure:
                raise UntraceableError(tracer.failure)
            if not all(isinstance(output, Tensor) for output in outputs):
                raise UntraceableError("a result is not a tensor")
            output_values = [tracer.value_of(output) for output in outputs]
    program = Program(input_values, tracer.weight_values, output_values)
    if program.elements_per_step > _MAX_ELEMENTS:
        raise UntraceableError("torch is faster on arrays of this size")
    return program


class _Tracer(TorchFunctionMode):
    """Lets each call run in torch and keeps a Value for each tensor. Tensors are known by their id."""

    def __init__(
        self, weights: Sequence[tuple[int, Tensor]], constants: dict[int, Tensor], may_add_constants: bool
    ) -> None:
        super().__init__()
        self.failure: str | None = None
        self.weight_values: dict[int, Value] = {}
        self._weight_positions = {id(tensor): position for position, tensor in weights}
        self._constants = constants
        self._may_add_constants = may_add_constants
        self._tensors: dict[int, Tensor] = {}  # kept alive, so that no id is used twice
        self._values: dict[int, Value] = {}
        self._weight_memory = {_memory(tensor) for _, tensor in weights if tensor.numel()}
        self._outside_memory: set[int] = set()  # the addresses of inputs, weights and constants

    def add_input(self, value: Value) -> Tensor:
        tensor = torch.from_numpy(value.example.copy())
        self._outside_memory.add(_memory(tensor))
        self._remember(tensor, value)
        return tensor

    def value_of(self, tensor: Tensor) -> Value:
        if tensor.dtype not in _DTYPES or tensor.layout is not torch.strided:
            raise UntraceableError(f"NumPy does not compute with {tensor.type()} as torch does")
        if id(tensor) not in self._tensors:
            self._remember(tensor, self._outside_value(tensor))
            self._outside_memory.add(_memory(tensor))
        if id(tensor) not in self._values:
            raise UntraceableError("a tensor was changed in place through another view of it")
        return self._values[id(tensor)]

    def _outside_value(self, tensor: Tensor) -> Value:
        array = _as_array(tensor)
        if id(tensor) in self._weight_positions:
            return self.weight_values.setdefault(
                self._weight_positions[id(tensor)], Value(array, Dependency.WEIGHTS)
            )
        if _memory(tensor) in self._weight_memory:
            raise UntraceableError("a view of a weight is kept between steps")
        if id(tensor) not in self._constants and not self._may_add_constants:
            raise UntraceableError("a tensor comes from an earlier step or from outside torch's functions")
        self._constants[id(tensor)] = tensor
        return Value(array, Dependency.CONSTANT)

    def _remember(self, tensor: Tensor, value: Value) -> None:
        self._tensors[id(tensor)] = tensor
        self._values[id(tensor)] = value

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.failure or func in _DESCRIBE:
            return func(*args, **kwargs)
        # A failure is noted, not raised: the policy might catch it and take another branch.
        try:
            operands, named = self._as_values(args), {key: self._as_values(x) for key, x in kwargs.items()}
        except UntraceableError as error:
            self.failure = str(error)
            return func(*args, **kwargs)
        versions = [
            (tensor, _version(tensor)) for tensor in instances_in(Tensor, [args, list(kwargs.values())])
        ]
        random_state = torch.get_rng_state()
        result = func(*args, **kwargs)
        try:
            results = list(instances_in(Tensor, result))
            for tensor, version in versions:
                if _version(tensor) != version:
                    self._forget_views_of(tensor)
            random = "generator" in kwargs or not torch.equal(random_state, torch.get_rng_state())
            if random or not _is_constant(func, operands, named):
                values = _translate(func, results, operands, named)
            else:
                values = [Value(_as_array(tensor), Dependency.CONSTANT) for tensor in results]
            for tensor, value in zip(results, values, strict=True):
                self._remember(tensor, value)
        except Exception as error:
            self.failure = f"{torch.overrides.resolve_name(func) or func}: {error}"
        return result

    def _as_values(self, argument: Any) -> Any:
        if isinstance(argument, tuple | list):
            parts = [self._as_values(part) for part in argument]
            return parts if isinstance(argument, list) else tuple(parts)
        if isinstance(argument, slice) and list(
            instances_in(Tensor, [argument.start, argument.stop, argument.step])
        ):
            raise UntraceableError("a slice is bounded by a tensor")
        return self.value_of(argument) if isinstance(argument, Tensor) else argument

    def _forget_views_of(self, changed: Tensor) -> None:
        """Forgets all tensors that share memory with one that was changed in place.

        A program changes nothing in place, so only the tensor that the call returns gets the new value.
        """
        if _memory(changed) in self._outside_memory:
            raise UntraceableError("an input, a weight or a constant is changed in place")
        for key, tensor in self._tensors.items():
            if _memory(tensor) == _memory(changed):
                self._values.pop(key, None)


def _is_constant(func: Any, operands: tuple[Any, ...], named: dict[str, Any]) -> bool:
    arguments = [operands[1:] if func in _TAKE_ONLY_THE_SHAPE else operands, list(named.values())]
    return func.__name__ != "__set__" and all(
        value.dependency is Dependency.CONSTANT for value in instances_in(Value, arguments)
    )


def _translate(
    func: Any, results: list[Tensor], operands: tuple[Any, ...], named: dict[str, Any]
) -> list[Value]:
    if func not in _TRANSLATIONS or not results:
        raise UntraceableError("there is no translation to NumPy")
    specs = [ArraySpec(tuple(result.shape), _as_array(result).dtype) for result in results]
    values = list(instances_in(Value, _TRANSLATIONS[func](specs[0], *operands, **named)))
    if [value.shape for value in values] != [spec.shape for spec in specs]:
        raise UntraceableError("NumPy gives another shape")
    return [cast(value, spec.dtype) for value, spec in zip(values, specs, strict=True)]


def _as_array(tensor: Tensor) -> Array:
    return tensor.numpy(force=True).copy()


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _version(tensor: Tensor) -> int:
    """Counts changes in place. A tensor from inference mode has no count, and torch refuses to change it."""
    return 0 if tensor.is_inference() else tensor._version


def can_be_replayed(parts: RunnerParts) -> bool:
    return parts.call.policy.traceable and parts.call.device.type == "cpu"


def make_numpy_runner(parts: RunnerParts) -> "NumpyRunner | None":
    return NumpyRunner(parts) if can_be_replayed(parts) else None


class NumpyRunner:
    """A PolicyRunner that replays the recorded step.

    A program's results own their memory and are never changed, so the state needs no copy.
    """

    name = "numpy"

    def __init__(self, parts: RunnerParts, convert: Callable[[Program], Any] = lambda same: same) -> None:
        """`convert` may replace the step's Program by something that acts like it."""
        call, time_step, loader = parts
        if not loader.is_direct or any(map(_is_compiled, call.policy.modules())):
            raise UntraceableError("a module is compiled or loads its weights in its own way")
        with torch.no_grad():
            initial = call.initial_state()
        self._inputs, self._state = leaves(time_step), [leaf.numpy() for leaf in leaves(initial)]
        actions = slice(len(self._state), len(self._state) + len(leaves(time_step.prev_action)))
        self._parts = slice(actions.start), actions, slice(actions.stop, None)  # of the step's results

        def step(*tensors: Tensor) -> list[Tensor]:
            remaining = iter(tensors)
            inputs, state = map_nest(lambda _: next(remaining), (time_step, initial))
            recorded = call.recorded_state(state)
            answer = call.run(inputs, state)
            new_state = call.pick("state", answer.state, leaf_paths(initial))
            if [(x.shape, x.dtype) for x in new_state] != [(x.shape, x.dtype) for x in leaves(initial)]:
                raise UntraceableError("the state's shapes or dtypes differ from the initial state's")
            return [*new_state, *call.actions(answer), *recorded, *call.info(answer)]

        weights = loader.tensors()
        self._programs = [
            convert(trace(step, [*self._inputs, *self._state], weights)),
            trace(lambda: leaves(call.unchecked_initial_state()), [], weights),
        ]
        self._slots = [self._select(dict(enumerate(views))) for views in loader.slot_views]
        # Like torch, it is silent on overflow and NaN. Entering a context costs far less than np.errstate.
        with np.errstate(all="ignore"):
            self._quietly = contextvars.copy_context().run
        self._bind(self._select(dict(weights)))
        self.start(None)

    def _select(self, weights: dict[int, Tensor]) -> list[list[Array]]:
        return [
            [weights[at].numpy(force=True) for at in program.weight_positions] for program in self._programs
        ]

    def _bind(self, weights: list[list[Array]]) -> None:
        self._step = self._quietly(self._programs[0].bind, *weights[0])
        self._initial_state = self._quietly(self._programs[1].bind, *weights[1])

    def use_weights(self, slot: int) -> None:
        self._bind(self._slots[slot])

    def start(self, seed: int | None) -> None:
        # It uses a child of the seed's generator, since an env with the same seed draws from the parent.
        (generator,) = np.random.default_rng(seed).spawn(1)
        for program in self._programs:
            program.draw_from(generator)
        self._state = self._quietly(self._initial_state)

    def reset_state(self, envs: Array) -> None:
        self._state = [leaf.copy() for leaf in self._state]  # two leaves may be one array
        for leaf, fresh in zip(self._state, self._quietly(self._initial_state), strict=True):
            leaf[envs] = fresh[envs]

    def submit(self) -> None:
        results = self._quietly(self._step, *self._inputs, *self._state)
        state, actions, recorded = self._parts
        self._state, self._answer = results[state], Answer(results[actions], results[recorded])

    def poll(self, seconds: float) -> Answer:
        return self._answer


def _is_compiled(module: torch.nn.Module) -> bool:
    scripted = isinstance(module, torch.jit.ScriptModule)
    return scripted or "_orig_mod" in module._modules or module._compiled_call_impl is not None
