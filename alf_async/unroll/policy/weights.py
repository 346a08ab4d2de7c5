"""A policy's weights as one block of bytes: where each tensor lies, and how it gets in and out."""

import cmath
import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from alf_async.core.errors import WeightsError
from alf_async.unroll.policy.devices import dtype_on, has_float64

Slot: TypeAlias = NDArray[np.uint8]

_ALIGNMENT = 64  # bytes: a cache line, and what torch's own allocator gives
_COMPILED = "_orig_mod"  # the attribute under which torch.compile keeps the module that it wraps


@dataclass(frozen=True)
class WeightsEntry:
    """Describes one tensor of a state_dict."""

    keys: tuple[str, ...]  # several if it is tied
    shape: tuple[int, ...]
    dtype: torch.dtype
    offset: int
    may_hold_inf: bool = field(compare=False)

    @property
    def end(self) -> int:
        return self.offset + math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class WeightsLayout:
    """Entries of one dtype lie side by side, so that one pass checks them all."""

    entries: tuple[WeightsEntry, ...]
    nbytes: int

    @classmethod
    def of(cls, module: nn.Module) -> "WeightsLayout":
        tensors = _named_tensors(module)
        tied: dict[Hashable, list[str]] = {}
        for key, tensor in tensors.items():
            tied.setdefault(_identity(_checked_tensor(key, tensor)), []).append(key)
        unbounded = {key for key, tensor in tensors.items() if _is_unbounded_buffer(tensor)}
        entries, offset = [], 0
        for keys in sorted(
            tied.values(), key=lambda keys: (str(tensors[keys[0]].dtype), keys[0] in unbounded)
        ):
            tensor = tensors[keys[0]]
            entry = WeightsEntry(tuple(keys), tuple(tensor.shape), tensor.dtype, offset, keys[0] in unbounded)
            entries.append(entry)
            offset = -(-entry.end // _ALIGNMENT) * _ALIGNMENT
        return cls(tuple(entries), offset)

    def views(self, block: Tensor) -> list[Tensor]:
        """Returns each entry as a tensor that lives in `block`, a uint8 tensor."""
        return [block[entry.offset : entry.end].view(entry.dtype).view(entry.shape) for entry in self.entries]

    def block(self, slot: Slot) -> Tensor:
        """Returns the bytes of `slot` that hold weights, without a copy."""
        if len(slot) < self.nbytes:
            raise ValueError(f"The weights take {self.nbytes} bytes, but the slot has {len(slot)}.")
        return torch.from_numpy(slot[: self.nbytes]) if self.nbytes else torch.empty(0, dtype=torch.uint8)


class WeightsPacker:
    """In the trainer, it checks weights against the acting policy's layout and copies them into a slot."""

    def __init__(self, layout: WeightsLayout) -> None:
        self._layout = layout
        self._keys = {key for entry in layout.entries for key in entry.keys}
        self._slots: dict[int, _SlotViews] = {}  # by the slot's id, which each keeps in use

    def pack(self, source: Any, slot: Slot) -> None:
        """`source` is an algorithm, a module or a state_dict. After a WeightsError the slot is unusable."""
        named = self._find_tensors(source)
        if id(slot) not in self._slots:
            self._slots[id(slot)] = _SlotViews(self._layout, slot)
        views = self._slots[id(slot)]
        with torch.no_grad():
            views.fill([_fitting_tensor(entry, named) for entry in self._layout.entries])
        views.check_finite()

    def _find_tensors(self, source: Any) -> dict[str, Any]:
        misfits = []
        for candidate in (getattr(source, "policy", None), source):
            if isinstance(candidate, nn.Module) or (candidate is source and isinstance(source, Mapping)):
                named = _named_tensors(candidate)
                if named.keys() == self._keys:
                    return named
                misfits.append(named.keys())
        if not misfits:
            raise WeightsError(
                f"Weights come from an algorithm, a module or a state_dict, not from {type(source).__name__}."
            )
        keys = min(misfits, key=lambda keys: len(keys ^ self._keys))
        problems = [("missing", self._keys - keys), ("extra", keys - self._keys)]
        raise WeightsError(
            "The weights do not fit the acting policy: "
            + "; ".join(f"{problem} {_list_keys(keys)}" for problem, keys in problems if keys)
            + ". Send those of a module that is built like it."
        )


class WeightsLoader:
    """Where the policy acts, it makes a module use the weights in one of the slots."""

    def __init__(
        self, module: nn.Module, layout: WeightsLayout, slots: Sequence[Slot], device: torch.device
    ) -> None:
        self._module, self._layout, self._device = module, layout, device
        self._blocks = [layout.block(slot) for slot in slots]
        self.slot_views = [layout.views(block) for block in self._blocks]
        state = module.state_dict(keep_vars=True)
        self._own_keys = {_plain_key(key): key for key in state}
        # Looked up anew at each swap, as a policy may assign to its own buffers.
        homes: dict[int, list[tuple[nn.Module, str]]] = {}
        for child in module.modules():
            for members in (child.named_parameters, child.named_buffers):
                for name, tensor in members(recurse=False, remove_duplicate=False):
                    homes.setdefault(id(tensor), []).append((child, name))
        # A hook may put tensors into the state_dict that only load_state_dict knows how to put back.
        self.is_direct = all(id(tensor) in homes for tensor in state.values())
        self._homes = [
            (owner, name, position)
            for position, entry in enumerate(layout.entries)
            for tensor_id in {id(state[self._own_keys[key]]) for key in entry.keys}
            for owner, name in homes.get(tensor_id, [])
        ]

    def tensors(self) -> list[tuple[int, Tensor]]:
        """Returns the module's weights, each with its position among the layout's entries."""
        return [(position, getattr(owner, name)) for owner, name, position in self._homes]

    def load(self, index: int) -> None:
        """On the CPU nothing is copied, so the slot must stay as it is until the next load."""
        views = self.slot_views[index]
        if not self.is_direct:
            entries = zip(self._layout.entries, views, strict=True)
            state = {self._own_keys[key]: view for entry, view in entries for key in entry.keys}
            self._module.load_state_dict(state)
        elif self._device.type == "cpu":
            for owner, name, position in self._homes:
                getattr(owner, name).data = views[position]
        else:
            if has_float64(self._device):
                views = self._layout.views(self._blocks[index].to(self._device))
            else:
                views = [view.to(dtype_on(self._device, view.dtype)) for view in views]
            with torch.no_grad():
                for owner, name, position in self._homes:
                    getattr(owner, name).copy_(views[position])


class _SlotViews:
    """Views a slot as tensors. That is done once, since it costs more than copying a small network."""

    def __init__(self, layout: WeightsLayout, slot: Slot) -> None:
        self._layout, self._slot = layout, slot
        self._block = layout.block(slot)
        self._views = layout.views(self._block)
        self._float_runs = []
        for (dtype, may_hold_inf), group in groupby(layout.entries, lambda e: (e.dtype, e.may_hold_inf)):
            if dtype.is_floating_point or dtype.is_complex:
                run = list(group)
                self._float_runs.append((self._block[run[0].offset : run[-1].end].view(dtype), may_hold_inf))

    def fill(self, tensors: list[Tensor]) -> None:
        device = next((tensor.device for tensor in tensors if not tensor.is_cpu and tensor.numel()), None)
        if device is not None:
            gathered = self._gather(tensors, device)
            # Not every kind of device can write into memory that is given to it.
            self._block.copy_(gathered if gathered.is_cuda else gathered.cpu())
        for view, tensor in zip(self._views, tensors, strict=True):
            if tensor.is_cpu or (tensor.device != device and tensor.numel()):
                view.copy_(tensor)

    def _gather(self, tensors: list[Tensor], device: torch.device) -> Tensor:
        """Builds the block on `device` from the tensors there, since each transfer would wait for it."""
        parts, end = [], 0
        zeros = torch.zeros(_ALIGNMENT, dtype=torch.uint8, device=device)
        for entry, tensor in zip(self._layout.entries, tensors, strict=True):
            if tensor.device == device and tensor.numel():
                if entry.offset > end:
                    parts.append(zeros[:1].expand(entry.offset - end))
                flat = tensor.flatten()
                if flat.stride(0) != 1:
                    flat = flat.clone(memory_format=torch.contiguous_format)
                parts.append(flat.view(torch.uint8))
                end = entry.end
        return torch.cat([*parts, zeros[:1].expand(self._layout.nbytes - end)])

    def check_finite(self) -> None:
        # A sum is the quickest pass. It may overflow on finite values, so only its approval is final.
        if all(
            not run.isnan().any() if may_hold_inf else cmath.isfinite(_computable(run).sum().item())
            for run, may_hold_inf in self._float_runs
        ):
            return
        for entry, view in zip(self._layout.entries, map(_computable, self._views), strict=True):
            has_nan = view.isnan().any()
            if has_nan or (not entry.may_hold_inf and view.isinf().any()):
                raise WeightsError(
                    f"The weight {entry.keys[0]!r} is not finite: it holds {'NaN' if has_nan else 'inf'}. "
                    "If training has diverged, lower the learning rate or scale the rewards and observations."
                )


def _named_tensors(source: nn.Module | Mapping[str, Any]) -> dict[str, Any]:
    state = source.state_dict(keep_vars=True) if isinstance(source, nn.Module) else source
    return {_plain_key(key): value for key, value in state.items()}


def _plain_key(key: Any) -> str:
    key = str(key)
    return ".".join(part for part in key.split(".") if part != _COMPILED) if _COMPILED in key else key


def _checked_tensor(key: str, value: Any) -> Tensor:
    if not isinstance(value, Tensor):
        raise WeightsError(
            f"The state_dict's {key!r} is of type {type(value).__name__}, but only tensors can be sent to "
            "the acting policy. Keep it in a parameter or a buffer."
        )
    if nn.parameter.is_lazy(value) or value.is_meta:
        raise WeightsError(f"The weight {key!r} has no values yet. Initialise the module, or run it once.")
    if value.layout is not torch.strided or value.is_quantized:
        raise WeightsError(f"The weight {key!r} is sparse or quantized, but only plain tensors can be sent.")
    return value


def _fitting_tensor(entry: WeightsEntry, named: dict[str, Any]) -> Tensor:
    first = None
    for key in entry.keys:
        tensor = _checked_tensor(key, named[key])
        if tensor.dtype is not entry.dtype and tensor.dtype is dtype_on(tensor.device, entry.dtype):
            tensor = tensor.cpu().to(entry.dtype)
        if tensor.shape != entry.shape or tensor.dtype is not entry.dtype:
            raise WeightsError(
                f"The weight {key!r} has shape {tuple(tensor.shape)} and dtype {tensor.dtype}, but the "
                f"acting policy's has shape {entry.shape} and dtype {entry.dtype}. Build both alike."
            )
        if first is None:
            first = tensor
        elif _identity(tensor) != _identity(first) and not _same_values(tensor, first):
            raise WeightsError(
                f"The weights {entry.keys[0]!r} and {key!r} differ, but they are one tensor in the acting "
                "policy. Tie them on both sides or on neither."
            )
    assert first is not None
    return first


def _identity(tensor: Tensor) -> Hashable:
    """It is equal for tied tensors. A state_dict gives each key its own object, so it goes by the memory."""
    if tensor.device.type not in ("cpu", "cuda") or not tensor.numel():
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def _same_values(one: Tensor, other: Tensor) -> bool:
    return bool(torch.isclose(one, other.to(one.device), rtol=0, atol=0, equal_nan=True).all())


def _is_unbounded_buffer(tensor: Tensor) -> bool:
    return not isinstance(tensor, nn.Parameter) and bool(_computable(tensor.cpu()).isinf().any())


def _computable(tensor: Tensor) -> Tensor:
    """torch stores 8-bit floats but has next to no arithmetic for them."""
    return tensor.float() if tensor.dtype.itemsize == 1 and tensor.dtype.is_floating_point else tensor


def _list_keys(keys: set[str], limit: int = 5) -> str:
    shown = ", ".join(map(repr, sorted(keys)[:limit]))
    return shown if len(keys) <= limit else f"{shown} and {len(keys) - limit} more"
