"""Checks a device setting, and puts modules and arrays on a device in a dtype that it has."""

from typing import TypeVar

import torch
from torch import nn

from alf_async.core.errors import ConfError
from alf_async.core.spaces import Array

LACKING_FLOAT64 = {"mps"}
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}

_Module = TypeVar("_Module", bound=nn.Module)


def find_device(name: str, setting: str) -> torch.device:
    """The name 'auto' stands for CUDA if there is one, and otherwise the CPU."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        (one := torch.ones(1, device=name)).add(one).item()  # some devices hold tensors, and compute nothing
        return one.device
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).splitlines()[0][:200]
        raise ConfError(
            f"{setting} is {name!r}, which torch cannot use here: {reason}. Try 'cpu'.", setting=setting
        ) from None


def has_float64(device: torch.device) -> bool:
    return device.type not in LACKING_FLOAT64


def dtype_on(device: torch.device, dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype is torch.float64 and not has_float64(device) else dtype


def place(module: _Module, device: torch.device) -> _Module:
    """Moves a module, as its `to` does."""
    if not has_float64(device):
        narrow(module)
    return module.to(device)


def narrow(module: nn.Module) -> None:
    """Turns its float64 tensors into float32, and leaves the others as they are."""
    for tensor in (*module.parameters(), *module.buffers()):
        if tensor.dtype is torch.float64:
            tensor.data = tensor.float()


def upload(array: Array, device: torch.device) -> torch.Tensor:
    """It does not wait for a GPU, yet the array may be changed at once. On the CPU it copies nothing."""
    tensor = torch.from_numpy(array)
    if device.type == "cpu":
        return tensor
    if device.type == "cuda" and tensor.numel():
        # torch reuses the pinned memory only once the transfer is done.
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(dtype_on(device, tensor.dtype)).to(device)


def signed(tensor: torch.Tensor) -> torch.Tensor:
    """Views the same bits, as torch cannot index unsigned integers wider than a byte on every device."""
    return tensor.view(_SIGNED[tensor.dtype]) if tensor.dtype in _SIGNED else tensor
