"""What an update reads and writes besides its arguments: tensors, learning rates and plain Python values."""

import contextlib
from collections import deque
from collections.abc import Iterator
from numbers import Number
from typing import Any

import torch

from alf_async.algorithms.algorithm import Algorithm
from alf_async.algorithms.optimization import UpdateCounter

_NO_OPTIONS = ("params", "lr")


class NotCompilableError(Exception):
    """Its text completes the sentence "Updates are not compiled, because ..."."""


class UpdateState:
    """A compiled graph works in place on these very tensors, so checkpoints need not know of it."""

    def __init__(self, algorithm: Algorithm) -> None:
        self.algorithm = algorithm
        self._groups = [group for each in algorithm.optimizers.values() for group in each.param_groups]
        self._rate_values = [float(group["lr"]) for group in self._groups]
        self._rates = [
            torch.tensor(rate, device=group["params"][0].device)
            for rate, group in zip(self._rate_values, self._groups, strict=True)
        ]
        self.tensors = self._find_tensors()
        # torch's layers and ours keep what changes in tensors, so only the others need watching.
        watched = [
            module
            for module in algorithm.modules()
            if module is algorithm or not type(module).__module__.startswith(("torch.", "alf_async."))
        ]
        self._values = [
            (module, name, value)
            for module in watched
            for name, value in [*vars(module).items(), *module.named_buffers(recurse=False)]
            if isinstance(value, Number | str | torch.Tensor | None)
        ]
        self._containers = [
            value
            for module in watched
            for value in vars(module).values()
            if isinstance(value, list | dict | set | deque)
        ]
        self._weights = list(algorithm.parameters())
        self._switches = self._read_switches()

    def _find_tensors(self) -> list[torch.Tensor]:
        algorithm = self.algorithm
        found: list[Any] = [*algorithm.parameters(), *algorithm.buffers(), *self._rates]
        found += [value for module in algorithm.modules() for value in vars(module).values()]
        for optimizer in algorithm.optimizers.values():
            found += [value for state in optimizer.state.values() for value in state.values()]
        return list({id(value): value for value in found if torch.is_tensor(value)}.values())

    def _read_switches(self) -> list[Any]:
        options = [value for group in self._groups for key, value in group.items() if key not in _NO_OPTIONS]
        return [options, [weight.requires_grad for weight in self._weights], list(map(len, self._containers))]

    def require_unchanged(self) -> None:
        """A graph has plain values built in, and knows a tensor by its memory."""
        for module, name, before in self._values:
            now = getattr(module, name, None)
            if now is not before and (torch.is_tensor(now) or torch.is_tensor(before) or now != before):
                raise NotCompilableError(
                    f"{type(module).__name__}.{name} is given new values during training. Keep it in a "
                    "buffer, and change that in place"
                )
        if self._read_switches() != self._switches:
            raise NotCompilableError(
                "a module's list or dict, a weight's requires_grad or an optimizer's option changes during "
                "training"
            )

    def read_rates(self) -> None:
        """Copies the optimizers' learning rates, which schedules set as floats, into their tensors."""
        for index, group in enumerate(self._groups):
            if group["lr"] != self._rate_values[index]:
                self._rate_values[index] = float(group["lr"])
                self._rates[index].fill_(self._rate_values[index])

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """In here the optimizers take their rates from tensors, so that a graph can follow a schedule."""
        counters = [module for module in self.algorithm.modules() if isinstance(module, UpdateCounter)]
        counts = [counter.count for counter in counters]
        before = [group.copy() for group in self._groups]
        for group, rate in zip(self._groups, self._rates, strict=True):
            group.update(lr=rate, capturable=rate.is_cuda)
        try:
            yield
        finally:
            for group, original in zip(self._groups, before, strict=True):
                group.update(original)
        self.require_unchanged()
        if counts != [counter.count for counter in counters]:
            raise NotCompilableError("a compiled method counts updates. Count them in the one that calls it")
