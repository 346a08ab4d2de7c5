"""Keeps a copy of replay's observations and actions on a GPU, so that a batch sends it only their places."""

import logging
from collections.abc import Container, Mapping

import numpy as np
import torch

from alf_async.core.spaces import Array
from alf_async.unroll.policy.devices import signed, upload
from alf_async.unroll.realtime.memory import describe_bytes


def spare_bytes(device: torch.device) -> int:
    """Half of a GPU's memory stays free, for the networks and for other runs. Other devices get no copy."""
    if device.type != "cuda":
        return 0
    free, total = torch.cuda.mem_get_info(device)
    return max(free - total // 2, free // 50)  # Even a busy one has room for a small replay.


class DeviceColumns:
    def __init__(self, tensors: Mapping[str, torch.Tensor], device: torch.device) -> None:
        self._tensors, self._device = tensors, device

    @classmethod
    def like(cls, columns: Mapping[str, Array], device: torch.device) -> "DeviceColumns | None":
        """Returns empty ones, or None if they do not fit."""
        needed, spare = sum(column.nbytes for column in columns.values()), spare_bytes(device)
        if needed < spare:
            empty = {name: upload(each[:0], device).new_empty(each.shape) for name, each in columns.items()}
            return cls(empty, device)
        if device.type == "cuda":
            logging.getLogger("alf_async").info(
                "Replay takes %s, and the GPU can spare %s. So each batch is sent from main memory.",
                *(describe_bytes(needed), describe_bytes(spare)),
            )
        return None

    def without(self, names: Container[str]) -> "DeviceColumns":
        """Returns the others, for a batch in which these columns get new values on the CPU."""
        others = {name: own for name, own in self._tensors.items() if name not in names}
        return DeviceColumns(others, self._device)

    def write(self, columns: Mapping[str, Array], indices: Array) -> None:
        """Takes the rows that have changed in `columns`."""
        places = upload(indices, self._device)
        for name, tensor in self._tensors.items():
            signed(tensor)[places] = signed(upload(columns[name][indices], self._device))

    def take(self, group: str, indices: Array) -> dict[str, torch.Tensor]:
        """Returns those rows of the group's columns that are here, by name."""
        own = {name: tensor for name, tensor in self._tensors.items() if name.partition("/")[0] == group}
        if not own:
            return {}
        places = upload(indices.astype(np.int64), self._device)
        return {name: _rows(tensor, places) for name, tensor in own.items()}


def _rows(tensor: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
    rows = signed(tensor)[places]
    return rows if rows.dtype is tensor.dtype else rows.view(tensor.dtype)
