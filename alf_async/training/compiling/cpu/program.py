"""Runs a method's steps from tables of calls, and returns to Python only for those that torch runs."""

import ctypes
import itertools
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from alf_async.training.compiling.cpu import llvm, products, threads
from alf_async.training.compiling.cpu.fusion import Loop, Step
from alf_async.training.compiling.cpu.llvm import Call, Kernel
from alf_async.training.compiling.cpu.loops import loop_calls
from alf_async.training.compiling.cpu.memory import share_memory
from alf_async.training.compiling.cpu.operations import Buffer, Product, TorchCall, View, found_in, replaced

_WORD = 8  # bytes


class Program:
    def __init__(self, steps: Sequence[Step], results: Collection[Buffer]) -> None:
        share_memory(steps, results)
        self._threads = torch.get_num_threads() if torch.get_num_threads() > 1 and threads.open_mp() else 1
        # The tables hold only the addresses of these.
        self._storages = [view.buffer.storage for step in steps for view in step.reads + step.writes]
        self._panels = [products.new_panel() for _ in range(self._threads)]
        self._tables: list[np.ndarray] = []
        self._parts: list[Callable[[], Any]] = []
        calls: list[Call] = []
        for step in [*steps, None]:
            if isinstance(step, Loop | Product):
                calls += self._calls(step)
                continue
            if calls:
                function, table = self._entries([self._in_order(calls)])
                self._parts.append(partial(ctypes.CFUNCTYPE(None, ctypes.c_void_p)(function), table))
            calls = []
            self._parts += [_bound(step)] if step else []

    def run(self) -> None:
        for part in self._parts:
            part()

    def _calls(self, step: Loop | Product) -> list[Call]:
        parts = threads.parts_of(step, self._threads)
        count = min(len(parts), self._threads)
        strands: list[list[Call]] = [[] for _ in range(count)]
        for index, part in enumerate(parts):
            thread = index * count // len(parts)
            panel = self._panels[thread]
            strands[thread] += loop_calls(part) if isinstance(part, Loop) else products.calls(part, panel)
        return strands[0] if count == 1 else [self._side_by_side([*map(self._in_order, strands)])]

    def _in_order(self, calls: Sequence[Call]) -> Call:
        kernel = Kernel()
        entries = kernel.word(self._table(self._entries(calls)), "ptr")
        with kernel.loop(kernel.word(len(calls))) as index:
            _call_entry(kernel, entries, index)
        return kernel.call()

    def _side_by_side(self, calls: Sequence[Call]) -> Call:
        """It asks for all threads, since the runtime ends those that it is not asked for."""
        runtime, worker, kernel = threads.open_mp(), Kernel(), Kernel()
        assert runtime
        entries, count = worker.word(self._table(self._entries(calls)), "ptr"), worker.word(len(calls))
        own, team = (
            worker.value(f"zext i32 {worker.value(f'call i32 {function}()')} to i64")
            for function in [worker.word(address, "ptr") for address in runtime[1:]]
        )
        with worker.loop(count) as index:  # The runtime may give fewer threads than it is asked for.
            is_own = worker.value(f"icmp eq i64 {worker.value(f'urem i64 {index}, {team}')}, {own}")
            with worker.only_if(is_own):
                _call_entry(worker, entries, index)
        start, function, table = (
            kernel.word(address, "ptr")
            for address in [runtime.GOMP_parallel, *self._entries([worker.call()])]
        )
        kernel.do(f"call void {start}(ptr {function}, ptr {table}, i32 {self._threads}, i32 0)")
        return kernel.call()

    def _entries(self, calls: Sequence[Call]) -> list[int]:
        """Returns for each call the address of its kernel, and that of its words."""
        first = self._table([word for call in calls for word in call.words])
        tables = itertools.accumulate((_WORD * len(call.words) for call in calls[:-1]), initial=first)
        functions = llvm.machine().addresses([call.code for call in calls])
        return [address for entry in zip(functions, tables, strict=True) for address in entry]

    def _table(self, words: list[int]) -> int:
        self._tables.append(np.array(words, np.int64))
        return self._tables[-1].ctypes.data


def _call_entry(kernel: Kernel, entries: str, index: str) -> None:
    entry = kernel.moved(entries, index, 2 * _WORD)
    function, table = (kernel.value(f"load ptr, ptr {kernel.moved(entry, at, _WORD)}") for at in range(2))
    kernel.do(f"call void {function}(ptr {table})")


def _bound(call: TorchCall) -> Callable[[], Any]:
    (args, kwargs), targets = replaced([call.arguments, call.results], View, View.tensor)
    function = partial(call.function, *args, **kwargs)

    def run_and_copy() -> None:
        # An LSTM that was recorded under no_grad gives its workspace here as well.
        results = itertools.islice(found_in(function(), torch.Tensor), len(targets))
        for target, result in zip(targets, results, strict=True):
            if target is not None:
                target.copy_(result)

    return run_and_copy if any(call.results) else function
