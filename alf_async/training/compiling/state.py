"""Finds what an update reads and writes besides its arguments: tensors, learning rates and plain values."""

import contextlib
import pickle
import random
from collections import deque
from collections.abc import Iterator, Mapping
from numbers import Number
from typing import Any

import numpy as np
import torch

from alf_async.algorithms.algorithm import OffPolicyAlgorithm
from alf_async.algorithms.optimization import UpdateCounter

_BOOKKEEPING = {*vars(torch.nn.Module()), "optimizers"} - {"training"}
_DEEPEST = 4  # Containers and objects may refer to themselves, so only this many levels count.


class NotCompilableError(Exception):
    """Its text completes the sentence "Updates are not compiled, because ..."."""


class UpdateState:
    """A compiled graph works in place on these very tensors, so checkpoints need not know of it."""

    def __init__(self, algorithm: OffPolicyAlgorithm) -> None:
        self.algorithm = algorithm
        self._groups = [group for each in algorithm.optimizers.values() for group in each.param_groups]
        self._rate_values = [float(group["lr"]) for group in self._groups]
        self._rates = [
            torch.tensor(rate, device=group["params"][0].device)
            for rate, group in zip(self._rate_values, self._groups, strict=True)
        ]
        self._built_in = self._describe()
        self.note_optimizer_state()

    @property
    def tensors(self) -> list[torch.Tensor]:
        algorithm = self.algorithm
        found: list[Any] = [*algorithm.parameters(), *algorithm.buffers(), *self._rates]
        found += [value for module in algorithm.modules() for value in vars(module).values()]
        for optimizer in algorithm.optimizers.values():
            found += [value for state in optimizer.state.values() for value in state.values()]
        return list({id(value): value for value in found if torch.is_tensor(value)}.values())

    def _describe(self) -> dict[tuple[str, str], Any]:
        """Gives what a graph has built in, by place and name: plain values, and where each tensor lies."""
        facts: dict[tuple[str, str], Any] = {}
        for place, module in self.algorithm.named_modules():
            members = {**module._parameters, **module._buffers, "forward": len(module._forward_hooks)}
            # Our own layers keep what a graph reads in tensors, and counters and the like beside them.
            if module is self.algorithm or not type(module).__module__.startswith("alf_async."):
                members |= {name: value for name, value in vars(module).items() if name not in _BOOKKEEPING}
            for name in members.keys() - self.algorithm.compiled_methods:
                facts[place, f"{type(module).__name__}.{name}"] = _fingerprint(members[name])
        for name, optimizer in self.algorithm.optimizers.items():
            # The rate may change. It is read from these very groups, which load_state_dict replaces.
            options = [{**group, "lr": id(group)} for group in optimizer.param_groups]
            facts["", f"the optimizer {name!r}"] = _fingerprint(options)
        return facts

    def _describe_optimizer_state(self) -> dict[tuple[str, str], Any]:
        return {
            (str(id(weight)), f"the state of the optimizer {name!r}"): _fingerprint(state)
            for name, optimizer in self.algorithm.optimizers.items()
            for weight, state in optimizer.state.items()
            if state
        }

    def note_optimizer_state(self) -> None:
        """An optimizer makes its state at its first step. What it has made by now must stay where it is."""
        self._optimizer_state = self._describe_optimizer_state()

    def require_unchanged(self) -> None:
        """It takes about a millisecond."""
        _require_same(self._built_in, self._describe())
        self._require_kept(self._optimizer_state)

    def _require_kept(self, optimizer_state: dict[tuple[str, str], Any]) -> None:
        now = self._describe_optimizer_state()
        _require_same(optimizer_state, {key: now.get(key) for key in optimizer_state})

    def read_rates(self) -> None:
        """Copies the optimizers' learning rates, which schedules set as floats, into their tensors."""
        for index, group in enumerate(self._groups):
            if group["lr"] != self._rate_values[index]:
                self._rate_values[index] = float(group["lr"])
                self._rates[index].fill_(self._rate_values[index])

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """In here the optimizers take their rates from tensors, so that a graph can follow a schedule.

        After a failure each module has the attributes that it had before, and each tensor its memory.
        """
        modules = list(self.algorithm.modules())
        counts = {module: module.count for module in modules if isinstance(module, UpdateCounter)}
        facts, optimizer_state = self._describe(), self._describe_optimizer_state()
        generators = _python_generators()
        tables: list[dict[str, Any]] = [
            *self._groups,
            *map(vars, modules),
            *(each._buffers for each in modules),
        ]
        before = [table.copy() for table in tables]
        memories = [(tensor, tensor.data) for tensor in self.tensors]
        for group, rate in zip(self._groups, self._rates, strict=True):
            group.update(lr=rate, capturable=rate.is_cuda)
            # On the CPU, only the fused optimizers keep their rate and count of steps away from Python.
            if rate.is_cpu and "fused" in group:
                group.update(fused=True, foreach=False)
        options = self._describe_options()
        try:
            with _unchecked_distributions():
                yield
            if self._describe_options() != options:
                raise NotCompilableError(
                    "a compiled method sets an optimizer's rate or options. Set them in the one that calls it"
                )
            _restore(self._groups, before)
            _require_same(facts, self._describe())
            self._require_kept(optimizer_state)
            if any(counter.count != count for counter, count in counts.items()):
                raise NotCompilableError(
                    "a compiled method counts updates. Count them in the one that calls it"
                )
            if _python_generators() != generators:
                raise NotCompilableError(
                    "the update draws random numbers outside torch. Draw them with torch"
                )
        except BaseException:
            _restore(tables, before)
            for tensor, memory in memories:
                tensor.data = memory
            raise

    def _describe_options(self) -> Any:
        return _fingerprint(self._groups), [rate._version for rate in self._rates]


@contextlib.contextmanager
def _unchecked_distributions() -> Iterator[None]:
    """By default a distribution checks its arguments in Python, which a graph cannot."""
    kind = torch.distributions.Distribution
    was_checking = kind._validate_args
    kind.set_default_validate_args(False)
    try:
        yield
    finally:
        kind.set_default_validate_args(was_checking)


def _restore(tables: list[dict[str, Any]], contents: list[dict[str, Any]]) -> None:
    for table, content in zip(tables, contents, strict=False):
        table.clear()
        table.update(content)


def _python_generators() -> Any:
    return random.getstate(), pickle.dumps(np.random.get_state())


def _require_same(before: dict[tuple[str, str], Any], now: dict[tuple[str, str], Any]) -> None:
    for place, name in before | now:
        if before.get((place, name)) != now.get((place, name)):
            raise NotCompilableError(
                f"{name} is changed or replaced during training. Keep what changes in a buffer or a weight, "
                "and change that in place"
            )


def _fingerprint(value: Any, depth: int = _DEEPEST) -> Any:
    if torch.is_tensor(value):
        return value.data_ptr(), value.requires_grad
    if isinstance(value, Number | str | None):
        return [value]  # In a list, a NaN equals itself.
    if isinstance(value, np.ndarray):
        return hash(value.tobytes())
    if callable(value) or not depth:
        return type(value)
    if isinstance(value, list | tuple | set | deque):
        return [_fingerprint(part, depth - 1) for part in value]
    parts = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
    return [_fingerprint(part, depth - 1) for part in parts.values()]
