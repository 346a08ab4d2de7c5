"""Runs a method, notes the operations that it comes down to, and then takes back all that it changed."""

import contextlib
import traceback
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from torch import Tag, Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from alf_async.training.compiling.cpu import functions
from alf_async.training.compiling.cpu.formulas import FORMULAS
from alf_async.training.compiling.cpu.operations import (
    Assignment,
    Buffer,
    Operation,
    Product,
    TorchCall,
    View,
    found_in,
    replaced,
)
from alf_async.training.compiling.state import NotCompilableError

_FILLS = {form.format(fill) for fill in ("zeros", "ones", "full") for form in ("{}", "{}_like", "new_{}")}
_FILLS |= {"scalar_tensor", "zero_", "fill_"}
_COPIES = {"clone": 0, "_to_copy": 0, "copy_": 1, "fill_": 1}  # Each has the place of its source.
_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_PRODUCTS = {"mm", "bmm", "addmm", "baddbmm"}
_READERS = {"numpy", "tolist", "__array__", "__dlpack__", "__float__", "__index__"}
_READERS_OF_LISTS = {"tensor", "new_tensor", "as_tensor", "asarray", "new"}
_RESIZERS = {"resize_", "set_", "_pack_padded_sequence"}


class Watcher(TorchDispatchMode):
    """Lists the operators that a method calls. Every storage stays alive, so an address means one buffer."""

    def __init__(self) -> None:
        super().__init__()
        self._calls: list[Any] = []
        self._buffers: dict[int, Buffer] = {}
        self._found: dict[Buffer, torch.UntypedStorage] = {}  # what was there before, as it first was

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with _NoReadingOfValues(), self:
            yield

    def undo(self) -> None:
        for buffer, content in self._found.items():
            if not _have_same_content(buffer.storage, content):  # Some memory cannot be written.
                buffer.storage.copy_(content)

    def saw_the_same_as(self, other: "Watcher") -> bool:
        """A tensor that Python makes anew for each call counts as the same if its values are."""
        views = [list(found_in(each._calls, View)) for each in (self, other)]
        pairs = {(one.buffer, two.buffer) for one, two in zip(*views, strict=False)}
        return self._text() == other._text() and all(
            one.is_temporary
            or one.storage.data_ptr() == two.storage.data_ptr()
            or _have_same_content(self._found[one], other._found[two])
            for one, two in pairs
        )

    def _text(self) -> str:
        numbers: dict[Buffer, int] = {}

        def numbered(view: View) -> Any:
            return numbers.setdefault(view.buffer, len(numbers)), view.buffer.is_temporary, *view[1:]

        return repr(replaced(replaced(self._calls, View, numbered), torch.Generator, type))

    def view(self, tensor: Tensor, is_new: bool = False) -> View:
        if tensor.is_complex():  # A View cannot say that it is to be conjugated.
            raise NotCompilableError("the update has complex numbers")
        storage = tensor.untyped_storage()
        if (buffer := self._buffers.get(storage.data_ptr())) is None:
            if not tensor.is_cpu or (tensor.numel() and not storage.data_ptr()):
                raise NotCompilableError("the update has a tensor that is not in the CPU's memory")
            buffer = self._buffers[storage.data_ptr()] = Buffer(storage, is_new)
            if not is_new:
                self._found[buffer] = storage.clone()
        return View(buffer, tensor.dtype, int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride())

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if operator.namespace == "profiler":  # An optimizer marks its step for the profiler.
            return operator(*args, **kwargs)
        _require_fixed_shapes(operator, args)
        return self._dispatch(operator, args, kwargs)

    def _dispatch(self, operator: Any, args: Any, kwargs: Any) -> Any:
        self._calls.append((operator, replaced((args, kwargs), Tensor, self.view)))
        result = operator(*args, **kwargs)
        for tensor in found_in(result, Tensor):
            self.view(tensor, is_new=True)
        return result


class Recorder(Watcher):
    """Lists the operations that they come down to, which takes several times as long."""

    def __init__(self) -> None:
        super().__init__()
        self.operations: list[Operation] = []

    def _dispatch(self, operator: Any, args: Any, kwargs: Any) -> Any:
        name = (
            operator.overloadpacket.__name__ if operator.namespace == "aten" and "out" not in kwargs else ""
        )
        with self:
            if (result := _spelled_out(operator, name, args, kwargs)) is not NotImplemented:
                return result
        arguments = replaced((args, kwargs), Tensor, self.view)
        result = operator(*args, **kwargs)
        results = [self.view(tensor, is_new=True) for tensor in found_in(result, Tensor)]
        given = {view.buffer for view in found_in(arguments, View)}
        new = [None if view.buffer in given else view for view in results]
        only_makes_room = name in _ALLOCATIONS or Tag.inplace_view in operator.tags
        if only_makes_room or not (
            any(new) or operator._schema.is_mutable
        ):  # A view computes nothing either.
            return result
        own, views = None, [*results, *found_in(arguments, View)]
        if len(results) == 1 and all(view.dtype in functions.TYPES and 0 not in view.shape for view in views):
            own = _own_operation(name, arguments, results[0], args, result)
        # A tensor that is given as `out` may have been resized.
        self.operations.append(own or _torch_call(operator, replaced((args, kwargs), Tensor, self.view), new))
        return result


def _own_operation(name: str, arguments: Any, target: View, args: Any, result: Tensor) -> Operation | None:
    """Returns None for an operator, or a case of one, that is left to torch."""
    (operands, options), dtype = arguments, target.dtype
    if name in _PRODUCTS:
        return None if options or dtype != torch.float32 else _product(target, operands)
    if name in functions.REDUCING and (shape := operands[0].shape):
        axes = [axis % len(shape) for axis in (*operands, None)[1] or range(len(shape))]
        totals = result.view([1 if axis in axes else size for axis, size in enumerate(shape)])
        target = target._replace(shape=totals.shape, strides=totals.stride()).broadcast(shape)
        operands = operands[:1]
    elif name in _COPIES and isinstance(source := operands[_COPIES[name]], View):
        name, operands = "copy", [source]
    elif name in _FILLS:
        name, operands = "copy", [result.flatten()[0].item()]
    elif options or name in functions.REDUCING:
        return None
    elif name in functions.COMPARISONS:
        dtype = torch.result_type(*args)
    if not functions.can_compute(name, dtype, len(operands)):
        return None
    axes = [axis for axis, size in enumerate(target.shape) if size != 1]
    operands = replaced(operands, View, lambda view: view.broadcast(target.shape).permute(axes))
    return Assignment(name, target.permute(axes), operands, dtype)


def _product(target: View, operands: list[View]) -> Product | None:
    *bias, left, right, target = (view.broadcast((1, 1, *view.shape)[-3:]) for view in [*operands, target])
    addend = bias[0].broadcast(target.shape) if bias else None
    has_whole_rows = all(view.strides[2] == 1 for view in filter(None, [target, addend]))
    return Product(target, left, right, addend) if has_whole_rows else None


def _torch_call(operator: Any, arguments: Any, results: list[View | None]) -> TorchCall:
    parameters = operator._schema.arguments
    by_name = dict(zip((each.name for each in parameters), arguments[0], strict=False)) | arguments[1]
    changed = [
        by_name.get(each.name)
        for each in parameters
        # Batch norm does not declare that it changes its running statistics.
        if (each.alias_info and each.alias_info.is_write) or each.name.startswith("running_")
    ]
    reads, writes = list(found_in(arguments, View)), list(found_in([changed, results], View))
    return TorchCall(
        operator, arguments, results, reads, writes, Tag.nondeterministic_seeded in operator.tags
    )


def _spelled_out(operator: Any, name: str, args: Any, kwargs: Any) -> Any:
    """Runs the operator as simpler ones, or returns NotImplemented."""
    if name in FORMULAS and (result := FORMULAS[name](*args, **kwargs)) is not NotImplemented:
        return result
    if name.endswith("_") and (name[:-1] in FORMULAS or name[:-1] in functions.INSTRUCTIONS):
        return args[0].copy_(getattr(torch.ops.aten, name[:-1])(*args, **kwargs))
    return operator.decompose(*args, **kwargs)


def _require_fixed_shapes(operator: Any, args: Any) -> None:
    name, tags = operator.overloadpacket.__name__, operator.tags
    if Tag.data_dependent_output in tags:
        _refuse_reading("`if`, float() or item()")
    if name == "index" and all(index.dtype.itemsize > 1 for index in found_in(args[1], Tensor)):
        return  # It has the tag because an index may be a mask.
    if Tag.dynamic_output_shape in tags or name in _RESIZERS:
        raise NotCompilableError(f"the shape that {operator} gives is not fixed. Choose with torch.where")


class _NoReadingOfValues(TorchFunctionMode):
    """Sees the functions that go to a tensor's memory without showing an operator."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if name in _READERS or (name == "tensor_split" and list(found_in([args[1:], kwargs], Tensor))):
            _refuse_reading(f"{name}()")
        lists = [*args, *kwargs.values()] if name in _READERS_OF_LISTS else []
        if name in ("__getitem__", "__setitem__"):
            lists = list(args[1]) if isinstance(args[1], tuple) else [args[1]]
        if any(list(found_in(each, Tensor)) for each in lists if not isinstance(each, Tensor)):
            _refuse_reading("a list of tensors in place of torch.stack")
        if function is torch.nn.functional.one_hot:
            return _one_hot(*args, **kwargs)
        return function(*args, **kwargs)


def _one_hot(input: Tensor, num_classes: int = -1) -> Tensor:
    """torch's own reads the values to check their range, which scatter_ checks too."""
    if num_classes < 0:
        _refuse_reading("one_hot() without num_classes")
    return input.new_zeros(*input.shape, num_classes).scatter_(-1, input[..., None], 1)


def _refuse_reading(means: str) -> NoReturn:
    """It names the line, which may be in a library, such as that of an optimizer."""
    frame, line = next(
        (frame, line)
        for frame, line in traceback.walk_stack(None)
        if not frame.f_globals.get("__name__", "").startswith((__name__, "torch._", "torch.overrides"))
    )
    raise NotCompilableError(
        f"{frame.f_code.co_filename}:{line} reads the value of a tensor, with {means}. Keep it a tensor, and "
        "choose with torch.where"
    )


def _have_same_content(*storages: torch.UntypedStorage) -> bool:
    first, second = (torch.empty(0, dtype=torch.uint8).set_(storage) for storage in storages)
    return first.equal(second)
